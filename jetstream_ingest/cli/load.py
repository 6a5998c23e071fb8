import click

from jetstream_ingest.cli.options import with_settings, with_span
from jetstream_ingest.cli.output import progress, say
from jetstream_ingest.errors import IngestError
from jetstream_ingest.operations.load import Report
from jetstream_ingest.operations.load import load as run_load
from jetstream_ingest.settings import Settings


@click.command()
@click.argument("sources", nargs=-1)
@with_span
@with_settings()
async def load(settings: Settings, sources: tuple[str, ...], span_us: tuple[int, int] | None) -> None:
    """Load files, folders or gs:// archives into bronze.

    Takes JSON lines or one-column CSV, plain, gzip or zstd. A source of - is standard input, and none at all is the
    configured archive. --from and --to choose among an archive's chunks.
    """
    if not sources and not settings.has_archive:
        raise click.UsageError("Name a file, a folder, a gs:// URL, or - for standard input")
    with progress() as bar:
        task = bar.add_task("Loading", total=None)

        def show(now: Report) -> None:
            bar.update(task, completed=now.files_done, total=now.files, description=f"Loaded {now.frames:,} frames")

        report = await run_load(settings, sources or [settings.archive], span_us, show)
    unparsed = f" ({report.unparsed:,} malformed or rejected: see `dlq`)" if report.unparsed else ""
    say(f"Loaded {report.frames:,} frames{unparsed} from {report.files:,} file{'s' * (report.files != 1)}.")
    if report.frames:
        say("They are in bluesky_live now. `flush`, or a running daemon, takes them to gold and the marts.")
    if report.problems:
        raise IngestError("\n".join(report.problems))
