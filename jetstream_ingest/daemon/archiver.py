"""Fills chunks from the feed, and stores them in order."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from jetstream_ingest import metrics
from jetstream_ingest.archive.catalog import Archive
from jetstream_ingest.archive.chunk import Spool, chunk_name, next_time
from jetstream_ingest.archive.stores.base import Lease, NameTaken
from jetstream_ingest.batch import Batch, Bookmark, Gap
from jetstream_ingest.clock import now_us
from jetstream_ingest.daemon.lane import Lane, Sealed
from jetstream_ingest.daemon.vitals import Vitals
from jetstream_ingest.logs import log
from jetstream_ingest.settings import Settings

_T = TypeVar("_T")
TASKS = ("archive", "upload")


@dataclass
class _Chunk:
    serial: int
    frames: Spool = field(default_factory=Spool)
    rejected: Spool = field(default_factory=Spool)
    high_us: int = 0
    opened: float = field(default_factory=time.monotonic)

    def add(self, batch: Batch) -> None:
        self.frames.add(batch.frames)
        self.rejected.add([frame.raw for frame in batch.invalid])
        self.high_us = max(self.high_us, batch.high_us)

    def save(self) -> None:
        for spool in (self.frames, self.rejected):
            if spool.rows:
                spool.save()


class Archiver:
    """At most one chunk fills while another uploads. When both places are taken, `add` waits, and so does the feed."""

    def __init__(self, settings: Settings, archive: Archive, lease: Lease, lane: Lane | None, vitals: Vitals) -> None:
        self._settings, self._archive, self._lease, self._lane, self._vitals = settings, archive, lease, lane, vitals
        self._position_us = self._start_us = 0
        self._open: _Chunk | None = None
        self._serial = 0
        self._sealed: asyncio.Queue[_Chunk] = asyncio.Queue()
        self._uploading = False

    async def recover(self) -> tuple[int, Bookmark]:
        self._position_us = await self._persist(lambda: self._archive.newest(now_us()))
        bookmark = await self._persist(self._archive.bookmark)
        self._start_us = bookmark.start_us
        return self._position_us, bookmark

    async def add(self, batch: Batch) -> None:
        while batch:
            if not self._open:
                self._open, self._serial = _Chunk(self._serial), self._serial + 1
            chunk = self._open
            part, batch = batch.split(self._settings.chunk_events - chunk.frames.rows)
            await asyncio.to_thread(chunk.add, part)
            await self._persist(chunk.save)
            if self._lane is not None and self._settings.load_mode == "direct":
                self._lane.offer(part, chunk.serial)
            metrics.buffer_fill.labels("chunk").set(chunk.frames.rows / self._settings.chunk_events)
            if chunk.frames.rows >= self._settings.chunk_events:
                await self._seal()

    async def note(self, item: Gap | Bookmark) -> None:
        if isinstance(item, Gap):
            await self._persist(partial(self._archive.save_gap, item))
        else:
            await self._persist(partial(self._archive.save_bookmark, item))
            self._start_us = item.start_us

    async def tick(self) -> None:
        if self._open and time.monotonic() - self._open.opened >= self._settings.chunk_seconds:
            await self._seal()
        if not self._open and not self._uploading:
            self._vitals.reach("archive", self._vitals.reached_us["feed"])

    async def drain(self) -> None:
        await self._seal()
        await self._sealed.join()

    async def _seal(self) -> None:
        if self._open:
            await self._sealed.join()
            self._sealed.put_nowait(self._open)
            self._open, self._uploading = None, True
            metrics.buffer_fill.labels("chunk").set(0)

    async def upload(self) -> None:
        while True:
            chunk = await self._sealed.get()
            time_us = await self._store(chunk)
            if self._lane is not None:
                self._lane.sealed(Sealed(chunk.serial, self._position_us, time_us))
            self._position_us = time_us
            self._vitals.reach("archive", chunk.high_us)
            metrics.chunks.inc()
            metrics.events_out.labels("archive").inc(chunk.frames.rows + chunk.rejected.rows)
            metrics.bytes_out.labels("archive").inc(chunk.frames.size + chunk.rejected.size)
            log.info("Stored a chunk", name=chunk_name(time_us), events=chunk.frames.rows, rejected=chunk.rejected.rows)
            chunk.frames.close()
            chunk.rejected.close()
            self._uploading = False
            self._sealed.task_done()

    async def _store(self, chunk: _Chunk) -> int:
        def write(time_us: int) -> None:
            with metrics.upload.measure():
                self._lease.confirm()
                self._archive.write(time_us, chunk.frames, chunk.rejected)

        # A chunk with no usable time must not move the position, so it stays where reading began.
        high_us = chunk.high_us or self._position_us or self._start_us or self._vitals.reached_us["feed"]
        while True:
            time_us = next_time(self._position_us, high_us)
            try:
                await self._persist(partial(write, time_us), "upload")
                return time_us
            except NameTaken:
                log.warning("Another writer has used this chunk's name; choosing the next", name=chunk_name(time_us))
                await self._persist(self._lease.renew, "upload")
                self._position_us = max(time_us, await self._persist(lambda: self._archive.newest(now_us()), "upload"))

    async def _persist(self, blocking: Callable[[], _T], task: str = "archive") -> _T:
        return await self._vitals.persist(task, partial(asyncio.to_thread, blocking))
