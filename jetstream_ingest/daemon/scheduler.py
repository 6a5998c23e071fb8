"""The warehouse's recurring jobs. Each runs in a task of its own, so a slow or failing one holds up no other."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from jetstream_ingest import metrics
from jetstream_ingest.archive.catalog import Archive
from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.clock import SECOND, now_us
from jetstream_ingest.daemon.follower import Follower
from jetstream_ingest.daemon.vitals import Vitals
from jetstream_ingest.errors import ConfigError, Unavailable
from jetstream_ingest.logs import log
from jetstream_ingest.marts.registry import Registry
from jetstream_ingest.marts.runner import Outcome, Runner
from jetstream_ingest.operations import forget
from jetstream_ingest.operations.prepare import share_notes
from jetstream_ingest.warehouse import flush, parts, retention, s3queue, schema

_WATCH_SECONDS = 5
_TIDY_SECONDS = 60


class Scheduler:
    def __init__(
        self, warehouse: ClickHouse, registry: Registry, archive: Archive | None, follower: Follower, vitals: Vitals
    ) -> None:
        self._warehouse, self._archive, self._follower, self._vitals = warehouse, archive, follower, vitals
        self._runner = Runner(warehouse, registry)
        self._letters_seen: dict[str, str] | None = None
        self._started = int(time.time())

    def jobs(self) -> list[Coroutine[Any, Any, None]]:
        settings = self._warehouse.settings
        jobs = [
            self._every(settings.flush_seconds, "flush", self.flush),
            self._every(min(_WATCH_SECONDS, settings.flush_seconds), "dead letter count", self._count_dead_letters),
            self._every(_TIDY_SECONDS, "schema check", self._check_schema),
            self._every(_TIDY_SECONDS, "retention", self._tidy),
        ]
        if settings.build_marts:
            jobs.append(self._every(settings.marts_seconds, "marts", self._build_marts))
            jobs.append(self._every(settings.live_seconds, "live marts", self._update_live_marts))
        if settings.load_mode == "s3queue":
            jobs.append(self._watch_queue())
        return jobs

    async def _every(self, seconds: float, name: str, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            await self._follower.ready.wait()
            started = time.monotonic()
            try:
                await job()
                wait = seconds - (time.monotonic() - started)
            except Unavailable as error:
                wait = min(seconds, 10)
                log.warning(f"The {name} job failed, and runs again in {wait:g} s. {error}")
                self._follower.recheck()
            await asyncio.sleep(max(wait, seconds / 10))

    async def flush(self) -> None:
        reached_us = self._vitals.reached_us["bronze"]
        if rows := await flush.flush(self._warehouse):
            log.info("Flushed to gold", events=rows)
        self._vitals.reached_us["gold"] = min(reached_us, self._vitals.reached_us["bronze"])  # it may have fallen back

    async def _build_marts(self) -> None:
        try:  # the files are read anew each time, so that one can be added without a restart
            self._runner = Runner(self._warehouse, await asyncio.to_thread(Registry, self._warehouse.settings))
            metrics.mart_failing.labels("(files)").set(0)
        except ConfigError as error:
            log.error(f"{error}. Going on with the files as they were")
            metrics.mart_failing.labels("(files)").set(1)
        _report(await self._runner.refresh(patient=True))

    async def _update_live_marts(self) -> None:
        _report(await self._runner.refresh_live())

    async def _check_schema(self) -> None:
        changes = await schema.drift(self._warehouse)
        metrics.schema_drift.set(len(changes))
        if changes:
            raise schema.Drifted(changes)

    async def _tidy(self) -> None:
        if self._archive:
            with suppress(Unavailable):  # a bucket that is down is no reason to doubt the warehouse
                await share_notes(self._warehouse, self._archive)
        await forget.erase(self._warehouse, only_settled=True)
        await retention.expire(self._warehouse, now_us())

    async def _count_dead_letters(self) -> None:
        """Most reasons are given in SQL, so count what has arrived in the table. Also notes what waits for a flush."""
        metrics.dirty_windows.set(len(await flush.dirty_windows(self._warehouse)))
        now = {p.id: p.state for p in await parts.partitions(self._warehouse, schema.DEAD_LETTERS)}
        if now != self._letters_seen:
            new = {id_: parts.unseen(state, (self._letters_seen or {}).get(id_, "")) for id_, state in now.items()}
            for row in await self._warehouse.rows(
                "SELECT reason, count() AS events FROM bluesky_dlq WHERE for_gold = (reason = 'late') "
                f"AND loaded_at >= toDateTime({self._started}) AND {parts.condition(new)} GROUP BY reason"
            ):
                metrics.dead_letters.labels(row["reason"]).inc(row["events"])
        self._letters_seen = now

    async def _watch_queue(self) -> None:
        """Runs whether or not the warehouse is ready, since a queue that cannot attach is one cause of that."""
        reached_us, last_loaded_us = self._vitals.reached_us, now_us()
        with metrics.s3queue_enabled.track_inprogress():
            while True:
                try:
                    health = await s3queue.health(self._warehouse)
                    metrics.s3queue_attached.set(health.attached)
                    metrics.s3queue_keeper_up.set(health.keeper_up)
                    metrics.s3queue_failed_files.set(health.failed_files)
                    last_loaded_us = health.last_loaded_us or last_loaded_us
                    if health.last_file_us:
                        caught_up = health.last_file_us >= self._follower.head_us
                        reached_us["bronze"] = reached_us["archive"] if caught_up else health.last_file_us
                except Unavailable as error:
                    metrics.s3queue_attached.set(0)
                    log.debug(f"Cannot read the queue's health. {error}")
                metrics.s3queue_last_file_age.set(max(0, now_us() - last_loaded_us) / SECOND)
                await asyncio.sleep(min(_WATCH_SECONDS, self._warehouse.settings.flush_seconds))


def _report(outcome: Outcome) -> None:
    for name, error in outcome.failed.items():
        log.error(f"Mart {name} failed, and will be tried again. {error}", mart=name)
