import asyncio
import os
from contextlib import suppress
from typing import BinaryIO

import click

from jetstream_ingest.cli.options import prepared, with_settings, with_span
from jetstream_ingest.cli.output import progress, say
from jetstream_ingest.errors import IngestError, Unavailable
from jetstream_ingest.operations.load import Source, archives_among, find_sources
from jetstream_ingest.operations.replay import Loaded, load_file
from jetstream_ingest.settings import Settings
from jetstream_ingest.warehouse.loader import Loader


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
    found = await asyncio.to_thread(find_sources, sources or [settings.archive], span_us)
    total, problems = Loaded(), []
    async with prepared(settings, None, *archives_among(sources)) as warehouse:
        loader = Loader(warehouse)
        with progress() as bar:
            task = bar.add_task("Loading", total=len(found))

            async def load_one(done: int, source: Source, file: BinaryIO) -> Loaded:
                def show(frames: int) -> None:
                    total.frames += frames
                    bar.update(task, completed=done + _share_read(file), description=f"Loaded {total.frames:,} frames")

                with file:
                    when = source.received_us
                    return await load_file(
                        loader, file, source.name, received_us=when, trusted=bool(when), on_batch=show
                    )

            for done, source in enumerate(found):
                try:
                    file = await asyncio.to_thread(source.open)
                    loaded = await load_one(done, source, file) if file else Loaded(problem="it does not exist")
                except OSError as error:
                    loaded = Loaded(problem=f"it cannot be opened ({error.strerror})")
                except Unavailable as error:
                    raise IngestError(f"Stopped at {source.label}; it is safe to load again. {error}") from None
                total.unparsed += loaded.unparsed
                if loaded.problem:
                    problems.append(f"{source.label}: {loaded.problem}. {loaded.frames:,} frames were loaded from it")
    unparsed = f" ({total.unparsed:,} malformed or rejected: see `dlq`)" if total.unparsed else ""
    say(f"Loaded {total.frames:,} frames{unparsed} from {len(found):,} file{'s' * (len(found) != 1)}.")
    if total.frames:
        say("They are in bluesky_live now. `flush`, or a running daemon, takes them to gold and the marts.")
    if problems:
        raise IngestError("\n".join(problems))


def _share_read(file: BinaryIO) -> float:
    with suppress(OSError, ZeroDivisionError):  # a pipe has no size
        return file.tell() / os.fstat(file.fileno()).st_size
    return 0
