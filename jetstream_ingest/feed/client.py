"""Reads Jetstream without end: batches frames, reconnects from where it was, and reports what it could not get."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from jetstream_ingest import metrics
from jetstream_ingest.backoff import backoff
from jetstream_ingest.batch import Batch, Bookmark, Gap
from jetstream_ingest.clock import SECOND, now_us, parse_time
from jetstream_ingest.errors import ConfigError, Unavailable, printable
from jetstream_ingest.feed.frames import validate
from jetstream_ingest.feed.resume import REWIND_US, Place, find_gap
from jetstream_ingest.feed.subscription import Refused, Zstd, subscribe
from jetstream_ingest.logs import log
from jetstream_ingest.settings import Settings

BATCH_SECONDS = 0.1
BATCH_BYTES = 1 << 20  # validating this much holds the event loop for a few milliseconds
_TRIES_PER_HOST = 2
_FRAME_OVERHEAD = 64  # counted with each frame, so that a flood of empty ones also fills a batch

Delivery = Batch | Gap | Bookmark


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
        self._problems = problems
        problems["feed"] = "Not connected to Jetstream yet"
        self._settings, self._bookmark, self._deliver = settings, bookmark, deliver
        since_us = 0 if settings.since == "now" else parse_time(settings.since, now_us())
        self._place = Place.at_start(position_us or bookmark.start_us, since_us, len(settings.jetstream))
        self._started = bool(position_us or bookmark.start_us)
        self._filtered = bool(settings.collections or settings.dids)
        self._zstd = Zstd(settings.zstd_dictionary, settings.max_frame_bytes) if settings.zstd_dictionary else None
        self._host = settings.jetstream[0]
        self._failures = 0
        self._bad_requests: set[str] = set()
        self._frames: list[bytes] = []
        self._asked_us = 0
        self._gap_checked = False
        self._oversize_tries = 0
        self._past_oversize_us = 0

    @property
    def position_us(self) -> int:
        return self._place.position_us

    async def read(self) -> None:
        while True:
            before_us = self._place.cursor_us
            reason, at_least = await self._try_host()
            metrics.reconnects.labels(reason).inc()
            healthy = self._place.cursor_us > before_us or "feed" not in self._problems
            self._failures = 0 if healthy else self._failures + 1
            wait = max(at_least, backoff(self._failures, cap=30))
            if problem := self._problems.get("feed"):
                log.warning(f"{problem}. Trying again in {wait:.1f} s")
            hosts = self._settings.jetstream
            if self._failures and self._failures % _TRIES_PER_HOST == 0 and len(hosts) > 1:
                self._host = hosts[(hosts.index(self._host) + 1) % len(hosts)]
                self._place.change_host()
            await asyncio.sleep(wait)

    async def _try_host(self) -> tuple[str, float]:
        """One connection, to its end. Returns why it ended, and the least seconds to wait."""
        try:
            return await self._subscribe(), 0
        except Refused as refusal:
            self._blame(refusal)
            if refusal.status == 400:
                self._bad_requests.add(self._host)
                if self._bad_requests == set(self._settings.jetstream):
                    raise ConfigError(f"{self._host} {refusal}. Check collections, dids and zstd_dictionary") from None
            return "refused", refusal.retry_after
        except Unavailable as error:
            self._blame(error)
            return "unreachable", 0
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG and not closed.rcvd_then_sent:
                await self._skip_oversize()
                return "oversize", 0
            self._blame(f"ended the connection ({printable(str(closed))})")
            return "closed", 0

    def _blame(self, what: object) -> None:
        self._problems["feed"] = f"Jetstream host {self._host} {what}"

    async def _subscribe(self) -> str:
        await self.hand_over()  # what a cancelled connection left
        self._asked_us, self._gap_checked, opened_us = self._place.cursor_us, False, now_us()
        skipping = self._oversize_tries > 0
        async with subscribe(self._settings, self._host, self._asked_us, skip_oversize=skipping) as socket:
            log.info("Subscribed", host=self._host, cursor=self._asked_us or "live")
            self._problems.pop("feed", None)
            self._bad_requests.clear()
            with metrics.feed_connected.track_inprogress():
                try:
                    while await self._gather(socket):
                        await self.hand_over()
                        if skipping and not self._oversize_tries:
                            return "oversize"  # past it: subscribe again without the size filter
                except ConnectionClosed:
                    await self.hand_over()
                    raise
                finally:
                    if not self._place.position_us:  # "now" was this moment: the next connection must not skip ahead
                        self._place.delivered(opened_us, opened_us)
        if not self._filtered:
            self._blame(f"sent nothing for {self._settings.idle_seconds:g} s")
        else:
            await self._check_gap(opened_us)
            self._started = True
            self._bookmark = Bookmark(self._bookmark.start_us or self._place.position_us, opened_us)
            await self._deliver(self._bookmark)
        return "idle"

    async def _gather(self, socket: ClientConnection) -> bool:
        """Wait for a frame, then for the rest of its batch. False if none came."""
        size, receive, keep = 0, socket.recv, self._frames.append
        frame: bytes | None = b""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.idle_seconds) as timer:
                while size < BATCH_BYTES:
                    frame = await receive(False)
                    if not size:
                        timer.reschedule(asyncio.get_running_loop().time() + BATCH_SECONDS)
                    if self._zstd and (frame := self._zstd.unpack(frame)) is None:
                        break
                    keep(frame)
                    size += len(frame) + _FRAME_OVERHEAD
        if frame is None:
            await self.hand_over()
            await self._report_oversize(0)
        return size > 0 or frame is None

    async def hand_over(self) -> None:
        """Validate and deliver the frames gathered so far."""
        if not self._frames:
            return
        batch = validate(self._frames, now_us=now_us(), cursor_us=self._asked_us)
        early = len(self._frames) - len(batch)
        first_us = self._asked_us if early else min(filter(None, batch.times), default=0)
        if first_us:
            await self._check_gap(first_us)
        if not self._started and (start_us := self._place.position_us or first_us):
            self._bookmark = self._bookmark._replace(start_us=start_us)
            await self._deliver(self._bookmark)
            self._started = True
        if batch:
            await self._deliver(batch)
        self._frames.clear()
        metrics.events_in.inc(len(batch))
        metrics.bytes_in.inc(batch.size)
        metrics.events_dropped.labels("before_cursor").inc(early)
        if self._oversize_tries and batch.high_us > self._place.position_us:
            # The skipped frame lies before the first new event, so a cursor beyond that event is clear of it.
            self._past_oversize_us = self._past_oversize_us or batch.high_us
        self._place.delivered(batch.high_us, now_us())
        if self._past_oversize_us and self._place.cursor_us > self._past_oversize_us:
            self._oversize_tries = self._past_oversize_us = 0

    async def _check_gap(self, first_us: int) -> None:
        """Once a connection, report what lies between the events we have and the host's first."""
        if not self._gap_checked:
            read_until_us = max(self._place.position_us, self._bookmark.quiet_us) if self._asked_us else 0
            gap = find_gap(read_until_us, first_us)
            if gap and self._filtered:
                gap = find_gap(read_until_us, min(first_us, await self._first_unfiltered(read_until_us)))
            if gap:
                await self._deliver(gap)
            self._gap_checked = True

    async def _first_unfiltered(self, cursor_us: int) -> int:
        """A filter's silence proves nothing, so ask the host for its first event of any kind."""
        with suppress(Unavailable, ConnectionClosed, TimeoutError):
            async with asyncio.timeout(3), subscribe(self._settings, self._host, cursor_us, filtered=False) as socket:
                while True:
                    frame = await socket.recv(False)
                    text = (self._zstd.unpack(frame) or b"") if self._zstd else frame
                    if first_us := validate([text], now_us=now_us()).high_us:
                        return first_us
        log.warning("The host did not say how far back it reaches; assuming a day", host=self._host)
        return now_us() - 86400 * SECOND

    async def _skip_oversize(self) -> None:
        """Have the host leave the frame out. If it sends it all the same, jump ahead, further each time."""
        jump_us = REWIND_US * 2 ** (self._oversize_tries - 1) if self._oversize_tries else 0
        await self._report_oversize(jump_us)
        self._oversize_tries = min(self._oversize_tries + 1, 16)
        if jump_us:
            self._place.cursor_us = self._place.position_us + jump_us

    async def _report_oversize(self, length_us: int) -> None:
        from_us = self._place.position_us or now_us()
        await self._deliver(Gap(from_us, from_us + length_us, "oversize"))
        metrics.events_dropped.labels("oversize").inc()
