"""`load`: reads the user's files into bronze. It never moves the warehouse's position."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

from jetstream_ingest.errors import IngestError, Unavailable
from jetstream_ingest.operations.connect import prepared
from jetstream_ingest.operations.replay import Loaded, load_file
from jetstream_ingest.operations.sources import Source, archives_among, find_sources
from jetstream_ingest.settings import Settings
from jetstream_ingest.warehouse.loader import Loader


@dataclass
class Report:
    files: int
    files_done: float = 0
    frames: int = 0
    unparsed: int = 0
    problems: list[str] = field(default_factory=list)


async def load(
    settings: Settings,
    places: Sequence[str],
    span_us: tuple[int, int] | None = None,
    on_progress: Callable[[Report], None] = lambda report: None,
) -> Report:
    """A file that cannot be read is among the report's problems, and the others are still loaded."""
    sources = await asyncio.to_thread(find_sources, places, span_us)
    report = Report(len(sources))

    async def load_one(done: int, source: Source, file: BinaryIO) -> Loaded:
        def count(frames: int) -> None:
            report.frames, report.files_done = report.frames + frames, done + _share_read(file)
            on_progress(report)

        with file:
            when = source.received_us
            return await load_file(loader, file, source.name, received_us=when, trusted=bool(when), on_batch=count)

    async with prepared(settings, *archives_among(places)) as warehouse:
        loader = Loader(warehouse)
        for done, source in enumerate(sources):
            before = report.frames
            try:
                file = await asyncio.to_thread(source.open)
                loaded = await load_one(done, source, file) if file else Loaded(problem="it does not exist")
            except OSError as error:
                loaded = Loaded(report.frames - before, problem=f"it cannot be read ({error.strerror})")
            except Unavailable as error:
                raise IngestError(f"Stopped at {source.label}; it is safe to load again. {error}") from None
            report.unparsed += loaded.unparsed
            if loaded.problem:
                report.problems.append(
                    f"{source.label}: {loaded.problem}. {loaded.frames:,} frames were loaded from it"
                )
    return report


def _share_read(file: BinaryIO) -> float:
    with suppress(OSError, ZeroDivisionError):  # a pipe has no size
        return file.tell() / os.fstat(file.fileno()).st_size
    return 0
