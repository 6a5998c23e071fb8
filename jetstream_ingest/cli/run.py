import click

from jetstream_ingest.cli.options import with_settings
from jetstream_ingest.daemon.main import Daemon, stop_on_signals
from jetstream_ingest.settings import Settings


@click.command()
@with_settings(shown=Settings.model_fields)
async def run(settings: Settings) -> None:
    """Run the daemon: feed to archive to warehouse."""
    await Daemon(settings).run(stop_on_signals())
