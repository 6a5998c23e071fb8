"""One term as leader: feed -> archive -> bronze -> gold -> marts."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from jetstream_ingest import metrics
from jetstream_ingest.archive.catalog import Archive
from jetstream_ingest.archive.stores.base import Lease
from jetstream_ingest.batch import Batch, Bookmark, Gap
from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.clock import now_us
from jetstream_ingest.daemon import archiver, follower
from jetstream_ingest.daemon.lane import Lane
from jetstream_ingest.daemon.scheduler import Scheduler
from jetstream_ingest.daemon.tasks import first_of, until
from jetstream_ingest.daemon.vitals import Vitals
from jetstream_ingest.errors import ConfigError, IngestError, Unavailable
from jetstream_ingest.feed.client import Delivery, Feed
from jetstream_ingest.logs import log
from jetstream_ingest.marts.registry import Registry
from jetstream_ingest.settings import Settings

DRAIN_SECONDS = 20  # Kubernetes kills after 30


class Pipeline:
    def __init__(
        self,
        settings: Settings,
        registry: Registry | None,
        archive: Archive | None,
        lease: Lease | None,
        warehouse: ClickHouse | None,
        vitals: Vitals,
    ) -> None:
        self._settings, self._vitals = settings, vitals
        self._deliveries: asyncio.Queue[Delivery | None] = asyncio.Queue(2)
        self._lane = Lane()
        self._fresh = False
        self._archiver = self._follower = self._scheduler = None
        if archive and lease:
            self._archiver = archiver.Archiver(settings, archive, lease, self._lane if warehouse else None, vitals)
        if warehouse and registry:
            self._follower = follower.Follower(warehouse, registry, archive, self._lane, vitals)
            self._scheduler = Scheduler(warehouse, registry, archive, self._follower, vitals)
        # The sink that holds the position: the feed runs only as fast as it does.
        self._log_tasks = archiver.TASKS if self._archiver else (follower.TASK,)
        metrics.buffer_fill.labels("warehouse").set_function(lambda: self._lane.fill)

    async def run(self, stop: asyncio.Event, on_archived: Callable[[], None]) -> None:
        """Run until `stop`, then drain. Calls `on_archived` as soon as the next leader may start."""
        log_keeper = self._archiver or self._follower
        assert log_keeper
        if not (start := await first_of(log_keeper.recover(), until(stop.is_set))):
            return
        position_us, bookmark = start
        feed = Feed(self._settings, position_us, bookmark, self._deliveries.put, self._vitals.problems)
        self._vitals.reached_us = dict.fromkeys(self._vitals.stages, feed.position_us or now_us())
        self._fresh = not feed.position_us
        background = [self._archiver.upload()] if self._archiver else []
        if self._follower and self._scheduler:
            background += [self._follower.run(position_us), *self._scheduler.jobs()]
        await first_of(self._read_and_drain(feed, stop, on_archived), self._distribute(), *background)

    async def _read_and_drain(self, feed: Feed, stop: asyncio.Event, on_archived: Callable[[], None]) -> None:
        refusal = None
        try:
            await first_of(self._read(feed), until(stop.is_set))
        except ConfigError as error:  # the hosts refuse our filters; what was read before must still be stored
            refusal = error
        self._vitals.role = "draining"
        deadline = asyncio.get_running_loop().time() + DRAIN_SECONDS
        try:
            async with asyncio.timeout_at(deadline):
                await feed.hand_over()
                await self._deliveries.put(None)
                await self._deliveries.join()
                if self._follower and not self._archiver:
                    await self._follower.drain()
        except TimeoutError:
            why = "; ".join(self._vitals.problems.get(task, "") for task in self._log_tasks).strip("; ") or "too slow"
            raise IngestError(f"Could not store the last events ({why}). The next start reads them again") from None
        on_archived()
        if self._follower and self._scheduler:
            with suppress(TimeoutError, Unavailable):  # the next start finishes whatever is left
                async with asyncio.timeout_at(deadline):
                    await first_of(self._follower.drain(), until(lambda: self._vitals.failing(follower.TASK)))
                    if self._follower.ready.is_set():
                        await self._scheduler.flush()
        if refusal:
            raise refusal

    async def _read(self, feed: Feed) -> None:
        """While the log is failing, hang up: Jetstream is the buffer."""
        while True:
            await first_of(feed.read(), until(lambda: self._vitals.failing(*self._log_tasks)))
            log.warning("Hanging up until events can be stored again; the feed will replay them")
            metrics.reconnects.labels("sink").inc()
            await until(lambda: not self._vitals.failing(*self._log_tasks))

    async def _distribute(self) -> None:
        while True:
            try:
                async with asyncio.timeout(0.1):
                    item = await self._deliveries.get()
            except TimeoutError:
                pass
            else:
                await self._pass_on(item)
                self._deliveries.task_done()
            if self._archiver:
                await self._archiver.tick()

    async def _pass_on(self, item: Delivery | None) -> None:
        match item:
            case Batch():
                if self._archiver:
                    await self._archiver.add(item)
                else:
                    await until(lambda: self._lane.fill < 1)
                    self._lane.put(item)
                if not self._follower:
                    for frame in item.invalid:
                        metrics.dead_letters.labels(frame.reason).inc()
                self._vitals.reach("feed", item.high_us)
            case Gap():
                follower.report_gap(item)
                if self._archiver:
                    await self._archiver.note(item)
                if self._follower:
                    self._lane.gaps.append(item)
            case Bookmark():
                if self._archiver:
                    await self._archiver.note(item)
                else:
                    self._lane.bookmark = item
                if self._fresh:  # until now, lag could only be counted from our own start
                    self._vitals.reached_us.update(dict.fromkeys(self._vitals.stages, item.start_us))
                    self._fresh = False
                self._vitals.reach("feed", item.quiet_us)
            case None if self._archiver:
                await self._archiver.drain()
