"""Keeps bronze up with the feed: from the lane while it can, from the archive when it has fallen behind."""

import asyncio
import time
from itertools import islice

from jetstream_ingest import metrics
from jetstream_ingest.archive.catalog import Archive
from jetstream_ingest.batch import Batch, Bookmark, Gap
from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.daemon.lane import Lane, Sealed
from jetstream_ingest.daemon.tasks import until
from jetstream_ingest.daemon.vitals import Vitals
from jetstream_ingest.errors import Unavailable
from jetstream_ingest.logs import log
from jetstream_ingest.marts.registry import Registry
from jetstream_ingest.operations.prepare import prepare
from jetstream_ingest.operations.replay import load_entry
from jetstream_ingest.warehouse import positions, s3queue
from jetstream_ingest.warehouse.loader import INSERT_BYTES, Loader
from jetstream_ingest.warehouse.schema import Drifted

TASK = "warehouse"
_INSERT_SECONDS = 1.0
_POSITION_SECONDS = 5.0


def report_gap(gap: Gap) -> None:
    log.error(f"Gap in the feed: events from {gap} are missing for good", **gap._asdict())
    metrics.gaps.inc()
    metrics.gap_seconds.inc((gap.to_us - gap.from_us) / 1e6)


class Follower:
    def __init__(
        self, warehouse: ClickHouse, registry: Registry, archive: Archive | None, lane: Lane, vitals: Vitals
    ) -> None:
        self.ready = asyncio.Event()
        """Set while the schema is in place and the last attempt worked."""
        self._warehouse, self._registry, self._archive = warehouse, registry, archive
        self._lane, self._vitals = lane, vitals
        self._direct = warehouse.settings.load_mode == "direct"
        self._position_key = "chunk" if self._direct else "rejected"
        self._loader = Loader(warehouse)
        self._work: Batch | Sealed | None = None
        self.head_us = 0
        self._unsaved_us = 0
        self._saved_at = self._inserted_at = 0.0
        self._hurry = self._following = False

    async def recover(self) -> tuple[int, Bookmark]:
        """Where to resume when there is no archive to say."""

        async def read() -> dict[str, int]:
            await prepare(self._warehouse, self._registry)
            return await positions.load(self._warehouse)

        saved = await self._vitals.persist(TASK, read)
        bookmark = Bookmark(saved.get("start_us", 0), saved.get("quiet_us", 0))
        return positions.reached_us(saved), bookmark

    async def run(self, head_us: int) -> None:
        """`head_us` is the archive's newest chunk."""
        self.head_us = head_us
        while True:
            try:
                await self._connect()
                while self.ready.is_set():
                    await self._step()
                    self._vitals.recovered(TASK)
            except Unavailable as error:
                if isinstance(error, Drifted):
                    metrics.schema_drift.set(len(error.changes))
                self.ready.clear()
                metrics.warehouse_up.set(0)
                await self._vitals.wait_after(TASK, error)
            self._lane.doubt()

    def recheck(self) -> None:
        """Something else met an error. Look at the warehouse anew, in case it was emptied."""
        self.ready.clear()

    async def drain(self) -> None:
        self._hurry = True
        await until(lambda: not (self._work or self._lane or self._unsaved_us or self._may_trail_archive()))

    def _may_trail_archive(self) -> bool:
        return bool(self._archive) and not (self._following and self.ready.is_set())

    async def _connect(self) -> None:
        self._following = False
        await prepare(self._warehouse, self._registry, self._archive)
        await s3queue.reconcile(self._warehouse)
        metrics.schema_drift.set(0)
        metrics.warehouse_up.set(1)
        self.ready.set()
        if self._archive:
            await self._catch_up(self._archive)
        self._following = True

    async def _step(self) -> None:
        lane, fed_us = self._lane, self._vitals.reached_us["feed"]
        await self._save_notes()
        if self._work is None:
            urgent = self._hurry or lane.fill > 0.5 or lane.has_seal
            if urgent or time.monotonic() - self._inserted_at >= _INSERT_SECONDS:
                self._work = lane.take(INSERT_BYTES)
        if isinstance(self._work, Batch):
            await self._insert(self._work)
        elif self._work and self._archive:
            await self._pass(self._archive, self._work)
        else:
            if self._direct and not lane and not lane.has_hole:
                self._vitals.reach("bronze", fed_us)
            await asyncio.sleep(0.05)
        if isinstance(self._work, Batch) and not self._archive:
            self._unsaved_us = max(self._unsaved_us, self._work.high_us)
        self._work = None

    async def _insert(self, batch: Batch) -> None:
        # While there is a backlog, go straight on to the next insert.
        self._inserted_at = 0 if self._lane.fill > 0.1 else time.monotonic()
        await self._loader.insert(batch)
        if not self._lane.has_hole:
            self._vitals.reach("bronze", batch.high_us)

    async def _save_notes(self) -> None:
        lane = self._lane
        if gaps := list(lane.gaps):
            await positions.save_gaps(self._warehouse, gaps)
            del lane.gaps[: len(gaps)]
        if bookmark := lane.bookmark:
            await positions.save(self._warehouse, **bookmark._asdict())
            lane.bookmark = None if lane.bookmark == bookmark else lane.bookmark
        if self._unsaved_us and (self._hurry or time.monotonic() - self._saved_at >= _POSITION_SECONDS):
            saved_us = (await positions.load(self._warehouse)).get("time_us", 0)
            await positions.save(self._warehouse, time_us=max(saved_us, self._unsaved_us))
            self._unsaved_us, self._saved_at = 0, time.monotonic()

    async def _pass(self, archive: Archive, chunk: Sealed) -> None:
        """Move the position past a chunk, reading it and any before it that did not all come through the lane."""
        self.head_us = chunk.time_us
        if self._direct and self._lane.whole(chunk) and await self._position() == chunk.previous_us:
            await positions.save(self._warehouse, chunk=chunk.time_us)
        else:
            await self._catch_up(archive)

    async def _position(self) -> int:
        return (await positions.load(self._warehouse)).get(self._position_key, 0)

    async def _catch_up(self, archive: Archive) -> None:
        """In s3queue mode ClickHouse pulls the chunks, and only the rejected frames are left to us."""
        position_us, head_us = await self._position(), self.head_us
        if position_us == head_us:
            return
        if position_us > head_us:  # it followed another archive, and would skip this one's next chunks
            await positions.save(self._warehouse, **{self._position_key: head_us})
            return
        entries = (archive.entries if self._direct else archive.rejected)(position_us + 1, head_us)
        while page := await asyncio.to_thread(lambda: list(islice(entries, 100))):
            if self._direct:
                log.info("Loading the warehouse from the archive", next=page[0].name)
                self._vitals.fall_back(position_us or page[0].time_us, "bronze", "gold")
            for entry in page:
                loaded = await load_entry(self._loader, archive, entry)
                if loaded.problem:
                    log.error(f"Chunk {entry.name} was loaded only in part: {loaded.problem}", frames=loaded.frames)
                    gap = Gap(position_us or entry.time_us, entry.time_us, "damaged")
                    await positions.save_gaps(self._warehouse, [gap])
                    report_gap(gap)
                if entry.is_chunk:
                    await positions.save(self._warehouse, chunk=entry.time_us)
                    self._vitals.reached_us["bronze"] = position_us = entry.time_us
                    if not self.ready.is_set():  # the jobs wait for a recheck, and a rebuild can take hours
                        return
                self._vitals.recovered(TASK)
        if not self._direct:
            await positions.save(self._warehouse, rejected=head_us)
