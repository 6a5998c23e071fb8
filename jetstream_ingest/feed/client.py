"""Reads Jetstream without end: batches frames, and reconnects from where it was."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from time import monotonic

from websockets.exceptions import ConnectionClosed

from jetstream_ingest import metrics
from jetstream_ingest.batch import Bookmark, Delivery
from jetstream_ingest.clock import DAY, now_us, parse_time
from jetstream_ingest.errors import ConfigError, Unavailable, printable
from jetstream_ingest.feed.connection import Connection
from jetstream_ingest.feed.frames import validate
from jetstream_ingest.feed.hosts import Hosts
from jetstream_ingest.feed.intake import Intake
from jetstream_ingest.feed.resume import Cursor
from jetstream_ingest.feed.subscription import Refused, Zstd, subscribe
from jetstream_ingest.feed.wire import BATCH_BYTES
from jetstream_ingest.logs import log
from jetstream_ingest.settings import Settings


class Feed:
    """Hands everything to `deliver` in order. The cursor moves only after that returns, so `read` may be cancelled."""

    def __init__(
        self,
        settings: Settings,
        position_us: int,
        bookmark: Bookmark,
        deliver: Callable[[Delivery], Awaitable[None]],
        report: Callable[[str], None],
    ) -> None:
        """`report` is told what is wrong with the host, or "" once nothing is."""
        self._settings, self._report, self._problem = settings, report, ""
        report("Not connected to Jetstream yet")
        position_us = position_us or bookmark.start_us
        since_us = 0 if settings.since == "now" else parse_time(settings.since, now_us())
        self._cursor = Cursor.at_start(position_us, since_us, len(settings.jetstream), now_us())
        self._filtered = bool(settings.collections or settings.dids)
        probe = self._first_unfiltered if self._filtered else None
        self._intake = Intake(self._cursor, bookmark, deliver, probe, fresh=not position_us)
        self._zstd = Zstd(settings.zstd_dictionary, settings.max_frame_bytes) if settings.zstd_dictionary else None
        self._hosts = Hosts(settings.jetstream)
        self._bad_requests: set[str] = set()

    @property
    def position_us(self) -> int:
        return self._cursor.position_us

    async def hand_over(self) -> None:
        """Deliver what a cancelled `read` had gathered."""
        await self._intake.hand_over()

    async def read(self) -> None:
        await self._intake.settle()
        while True:
            host, before_us = self._hosts.current, self._cursor.time_us
            metrics.reconnects.labels(await self._try_host()).inc()
            healthy = self._cursor.time_us > before_us or not self._problem
            await self._intake.settle()
            wait = self._hosts.choose(monotonic(), healthy=healthy)
            if self._hosts.current != host:
                self._cursor.change_host()
            if self._problem:
                log.warning("Reconnecting", problem=self._problem, retry_seconds=round(wait, 1))
            await asyncio.sleep(wait)

    async def _try_host(self) -> str:
        """One connection, to its end. Returns why it ended."""
        host, cursor_us, opened_us = self._hosts.current, self._cursor.time_us, now_us()
        try:
            async with subscribe(self._settings, host, cursor_us) as socket:
                log.info("Subscribed", host=host, cursor=cursor_us or "live")
                self._blame("")
                self._bad_requests.clear()
                self._intake.opened(opened_us)
                with metrics.feed_connected.track_inprogress():
                    reason = await self._follow(socket)
        except Refused as refusal:
            self._blame(refusal)
            if refusal.status == 400:
                self._bad_requests.add(host)
                if self._bad_requests == set(self._settings.jetstream):
                    raise ConfigError(f"{host} {refusal}. Check collections, dids and zstd_dictionary") from None
            if refusal.status == 400 or refusal.retry_after > 0:
                self._hosts.turned_away(monotonic() + refusal.retry_after)
            return "refused"
        except Unavailable as error:
            self._blame(error)
            return "unreachable"
        if reason == "idle" and self._filtered:
            await self._intake.went_quiet()
        elif reason == "idle":
            self._blame(f"sent nothing for {self._settings.idle_seconds:g} s")
        return reason

    def _blame(self, what: object) -> None:
        self._problem = f"Jetstream host {self._hosts.current} {what}" if what else ""
        self._report(self._problem)

    async def _follow(self, socket: Connection) -> str:
        try:
            while frames := await socket.batch(self._settings.idle_seconds):
                await self._take(frames)
        except ConnectionClosed as error:
            self._blame(f"ended the connection ({printable(str(error))})")
            return "closed"
        return "idle"

    async def _take(self, frames: list[bytes]) -> None:
        size, limit, keep = 0, self._settings.max_frame_bytes, self._intake.frames.append
        for frame in self._unpacked(frames):
            if len(frame) <= limit:
                keep(frame)
            else:
                self._intake.skip(frame)
            size += len(frame)
            if size > 2 * BATCH_BYTES:  # a batch of zstd frames can unpack to far more than it was
                await self.hand_over()
                size = 0
        await self.hand_over()

    def _unpacked(self, frames: list[bytes]) -> Iterable[bytes]:
        return map(self._zstd.unpack, frames) if self._zstd else frames

    async def _first_unfiltered(self, cursor_us: int) -> int:
        host = self._hosts.current
        with suppress(Unavailable, ConnectionClosed, TimeoutError):
            async with asyncio.timeout(3), subscribe(self._settings, host, cursor_us, filtered=False) as socket:
                while True:
                    for frame in self._unpacked(await socket.batch(3)):
                        if first_us := validate([frame], now_us=now_us()).high_us:
                            return first_us
        log.warning("The host did not say how far back it reaches; assuming a day", host=host)
        return now_us() - DAY
