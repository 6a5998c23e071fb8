"""Reads Jetstream without end: batches frames, and reconnects from where it was."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed, PayloadTooBig

from jetstream_ingest import metrics
from jetstream_ingest.batch import FRAME_OVERHEAD, Bookmark
from jetstream_ingest.clock import DAY, now_us, parse_time
from jetstream_ingest.errors import ConfigError, Unavailable, printable
from jetstream_ingest.feed.frames import validate
from jetstream_ingest.feed.hosts import Hosts
from jetstream_ingest.feed.intake import Delivery, Intake
from jetstream_ingest.feed.resume import Place
from jetstream_ingest.feed.subscription import Refused, Zstd, subscribe
from jetstream_ingest.logs import log
from jetstream_ingest.settings import Settings

__all__ = ["Delivery", "Feed"]

BATCH_SECONDS = 0.1
BATCH_BYTES = 1 << 20  # validating this much holds the event loop for a few milliseconds


class Feed:
    """Hands everything to `deliver` in order. The place moves only after that returns, so `read` may be cancelled."""

    def __init__(
        self,
        settings: Settings,
        position_us: int,
        bookmark: Bookmark,
        deliver: Callable[[Delivery], Awaitable[None]],
        problems: dict[str, str],
    ) -> None:
        """`problems` has an entry `feed` whenever the host is at fault."""
        self._settings, self._problems = settings, problems
        problems["feed"] = "Not connected to Jetstream yet"
        position_us = position_us or bookmark.start_us
        since_us = 0 if settings.since == "now" else parse_time(settings.since, now_us())
        self._place = Place.at_start(position_us, since_us, len(settings.jetstream), now_us())
        self._filtered = bool(settings.collections or settings.dids)
        probe = self._first_unfiltered if self._filtered else None
        self._intake = Intake(self._place, bookmark, deliver, probe, fresh=not position_us)
        self._zstd = Zstd(settings.zstd_dictionary, settings.max_frame_bytes) if settings.zstd_dictionary else None
        self._hosts = Hosts(settings.jetstream)
        self._bad_requests: set[str] = set()
        self._oversize_us = 0  # when a frame past the limit last came: only a later cursor is clear of it

    @property
    def position_us(self) -> int:
        return self._place.position_us

    async def hand_over(self) -> None:
        """Deliver what a cancelled `read` had gathered."""
        await self._intake.hand_over()

    async def read(self) -> None:
        await self._intake.settle()
        while True:
            host, before_us = self._hosts.current, self._place.cursor_us
            metrics.reconnects.labels(await self._try_host()).inc()
            problem = self._problems.get("feed")
            healthy = self._place.cursor_us > before_us or not problem
            await self._intake.settle()
            wait = self._hosts.choose(monotonic(), healthy=healthy)
            if self._hosts.current != host:
                self._place.change_host()
            if problem:
                log.warning(f"{problem}. Trying again in {wait:.1f} s")
            await asyncio.sleep(wait)

    async def _try_host(self) -> str:
        """One connection, to its end. Returns why it ended."""
        host, cursor_us, opened_us = self._hosts.current, self._place.cursor_us, now_us()
        trimming = cursor_us < self._oversize_us
        try:
            async with subscribe(self._settings, host, cursor_us, trimming=trimming) as socket:
                log.info("Subscribed", host=host, cursor=cursor_us or "live")
                self._problems.pop("feed", None)
                self._bad_requests.clear()
                self._intake.opened(opened_us)
                with metrics.feed_connected.track_inprogress():
                    reason = await self._follow(socket, trimming=trimming)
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
        self._problems["feed"] = f"Jetstream host {self._hosts.current} {what}"

    async def _follow(self, socket: ClientConnection, *, trimming: bool) -> str:
        closed = None
        try:
            while await self._gather(socket):
                await self.hand_over()
                if trimming and self._place.cursor_us >= self._oversize_us:
                    return "oversize"  # past it: subscribe again, with compression
        except ConnectionClosed as error:
            closed = error
            await self.hand_over()
        # Not read from the close code: if the host ignores our close, all we see is silence.
        if isinstance(socket.protocol.parser_exc, PayloadTooBig):
            self._oversize_us = now_us()
            return "oversize"
        if closed:
            self._blame(f"ended the connection ({printable(str(closed))})")
        return "closed" if closed else "idle"

    async def _gather(self, socket: ClientConnection) -> bool:
        """Wait for a frame, then for the rest of its batch. False if none came."""
        size, limit, receive, keep = 0, self._settings.max_frame_bytes, socket.recv, self._intake.frames.append
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.idle_seconds) as timer:
                while size < BATCH_BYTES:
                    frame = await receive(False)
                    if not size:
                        timer.reschedule(asyncio.get_running_loop().time() + BATCH_SECONDS)
                    if self._zstd:
                        frame = self._zstd.unpack(frame)
                    if len(frame) <= limit:
                        keep(frame)
                    else:
                        self._intake.skip(frame)
                        self._oversize_us = now_us()
                    size += len(frame) + FRAME_OVERHEAD
        return size > 0

    async def _first_unfiltered(self, cursor_us: int) -> int:
        host = self._hosts.current
        with suppress(Unavailable, ConnectionClosed, TimeoutError):
            async with asyncio.timeout(3), subscribe(self._settings, host, cursor_us, filtered=False) as socket:
                while True:
                    frame = await socket.recv(False)
                    text = self._zstd.unpack(frame) if self._zstd else frame
                    if first_us := validate([text], now_us=now_us()).high_us:
                        return first_us
        log.warning("The host did not say how far back it reaches; assuming a day", host=host)
        return now_us() - DAY
