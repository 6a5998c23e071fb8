import click

from jetstream_ingest.cli.options import with_settings
from jetstream_ingest.cli.output import report_marts, say
from jetstream_ingest.marts.registry import Registry
from jetstream_ingest.marts.runner import Runner
from jetstream_ingest.operations.connect import prepared
from jetstream_ingest.settings import Settings
from jetstream_ingest.warehouse.flush import flush as flush_to_gold


@click.command()
@with_settings()
async def flush(settings: Settings) -> None:
    """Bring gold and the marts up to date, once. Safe beside a running daemon."""
    registry = Registry(settings).with_credentials()
    async with prepared(settings) as warehouse:
        say(f"Flushed {await flush_to_gold(warehouse):,} events to gold.")
        if settings.build_marts:
            report_marts(await Runner(warehouse, registry).refresh())
