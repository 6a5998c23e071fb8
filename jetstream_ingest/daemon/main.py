"""The daemon's life: stand by, lead while the lease is held, and drain on a signal."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, suppress
from functools import partial

from jetstream_ingest import __version__, metrics
from jetstream_ingest.archive.catalog import Archive
from jetstream_ingest.archive.stores.base import Lease, LeaseLost
from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.daemon import systemd
from jetstream_ingest.daemon.pipeline import DRAIN_SECONDS, Pipeline
from jetstream_ingest.daemon.tasks import first_of, until
from jetstream_ingest.daemon.vitals import Vitals
from jetstream_ingest.errors import Unavailable
from jetstream_ingest.logs import log
from jetstream_ingest.marts.registry import Registry
from jetstream_ingest.settings import Settings
from jetstream_ingest.web import endpoints

_STANDBY_POLL_SECONDS = 0.5


def stop_on_signals() -> asyncio.Event:
    """The first SIGTERM or SIGINT drains. A second, or a drain that hangs, ends the process at once, which is safe."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def abort() -> None:
        log.warning("Ending without a full drain. The next start reads again whatever was not stored")
        os._exit(1)

    def on_signal() -> None:
        if stop.is_set():
            abort()
        log.info("Draining; signal again to end at once")
        systemd.notify("STOPPING=1")
        loop.call_later(DRAIN_SECONDS + 7, abort)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, on_signal)
    return stop


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._registry = Registry(settings) if settings.has_warehouse else None
        if self._registry:
            self._registry.credentials()
        self._archive = Archive(settings.archive) if settings.has_archive else None
        self._vitals = Vitals(settings)

    async def run(self, stop: asyncio.Event) -> None:
        settings = self._settings
        log.info("Starting", version=__version__, archive=settings.archive, clickhouse=settings.clickhouse)
        async with AsyncExitStack() as stack:
            warehouse = await stack.enter_async_context(ClickHouse(settings)) if settings.has_warehouse else None
            await stack.enter_async_context(endpoints.serve(settings, self._vitals, self._archive, warehouse))
            systemd.notify("READY=1")
            await first_of(self._serve_terms(warehouse, stop), systemd.feed_watchdog())
        log.info("Stopped")

    async def _serve_terms(self, warehouse: ClickHouse | None, stop: asyncio.Event) -> None:
        while not stop.is_set():
            lease = self._archive.store.lease(self._settings.lease_seconds) if self._archive else None
            try:
                if not lease or await first_of(self._stand_by(lease), until(stop.is_set)):
                    await self._lead(lease, warehouse, stop)
            except LeaseLost as error:
                log.warning(f"{error}. Standing by; whoever leads reads again what this replica had not stored")
            finally:
                await _release(lease)
                self._vitals.reached_us = {}
                self._vitals.clear()
                metrics.warehouse_up.set(0)
                metrics.schema_drift.set(0)
                metrics.mart_failing.clear()

    async def _stand_by(self, lease: Lease) -> bool:
        self._vitals.role = "starting"
        while not await self._vitals.persist("lease", partial(asyncio.to_thread, lease.acquire)):
            if self._vitals.role != "standby":
                log.info("Standing by: another replica holds the lease")
            self._vitals.role = "standby"
            await asyncio.sleep(_STANDBY_POLL_SECONDS)
        return True

    async def _lead(self, lease: Lease | None, warehouse: ClickHouse | None, stop: asyncio.Event) -> None:
        log.info("Leading")
        self._vitals.role = "leader"
        archived = asyncio.Event()
        pipeline = Pipeline(self._settings, self._registry, self._archive, lease, warehouse, self._vitals)
        await first_of(pipeline.run(stop, archived.set), self._hold(lease, archived))

    async def _hold(self, lease: Lease | None, archived: asyncio.Event) -> None:
        """Renew the lease, and give it up as soon as the last chunk is stored, ahead of the rest of the drain."""

        async def renew(lease: Lease) -> None:
            while True:
                await asyncio.sleep(lease.renew_seconds)
                await self._vitals.persist("lease", partial(asyncio.to_thread, lease.renew))

        if lease:
            await first_of(renew(lease), archived.wait())
            await _release(lease)
        await asyncio.Event().wait()


async def _release(lease: Lease | None) -> None:
    with suppress(Unavailable):  # then it expires
        if lease:
            await asyncio.to_thread(lease.release)
