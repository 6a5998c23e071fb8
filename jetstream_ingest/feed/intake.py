"""Turns the frames of one connection after another into batches, gaps and bookmarks, and moves the cursor."""

import re
from collections import deque
from collections.abc import Awaitable, Callable

from jetstream_ingest import metrics
from jetstream_ingest.batch import Bookmark, Delivery, Gap
from jetstream_ingest.clock import now_us
from jetstream_ingest.feed.frames import validate
from jetstream_ingest.feed.resume import Cursor, find_gap

_HEAD_BYTES = 512  # holds the DID, the time and the record's key
_TIME = re.compile(rb'"time_us": ?([1-9]\d{15})\b')


class Intake:
    """State moves only after `deliver` has returned, so every call may be cancelled and made again."""

    def __init__(
        self,
        cursor: Cursor,
        bookmark: Bookmark,
        deliver: Callable[[Delivery], Awaitable[None]],
        probe: Callable[[int], Awaitable[int]] | None,
        *,
        fresh: bool,
    ) -> None:
        """Under a filter, `probe` gives the time of the host's first event of any kind from a cursor on."""
        self.cursor = cursor
        self.frames: list[bytes] = []
        self._bookmark, self._deliver, self._probe, self._fresh = bookmark, deliver, probe, fresh
        self._asked_us = self._opened_us = 0
        self._gap_checked = False
        self._oversize: list[bytes] = []
        self._reported: deque[bytes] = deque(maxlen=1000)  # a rewind brings the same frames again

    async def settle(self) -> None:
        """Finish with the last connection."""
        await self.hand_over()
        if not self.cursor.position_us:  # "now" was when that one opened: the next must not skip ahead
            self.cursor.delivered(self._opened_us, self._opened_us)

    def opened(self, at_us: int) -> None:
        self._asked_us, self._opened_us, self._gap_checked = self.cursor.time_us, at_us, False

    def skip(self, frame: bytes) -> None:
        """Note a frame past the limit."""
        self._oversize.append(frame[:_HEAD_BYTES])

    async def hand_over(self) -> None:
        """Validate and deliver the frames gathered so far."""
        while self._oversize:
            await self._report_oversize(self._oversize[0])
            del self._oversize[0]
        if not self.frames:
            return
        batch = validate(self.frames, now_us=now_us(), cursor_us=self._asked_us)
        early = len(self.frames) - len(batch)
        if first_us := self._asked_us if early else min(filter(None, batch.times), default=0):
            await self._check_gap(first_us)
        if self._fresh and (start_us := self.cursor.position_us or first_us):
            await self._mark(self._bookmark._replace(start_us=start_us))
        if batch:
            await self._deliver(batch)
        self.frames.clear()
        self.cursor.delivered(batch.high_us, now_us())
        metrics.events_in.inc(len(batch))
        metrics.bytes_in.inc(batch.size)
        metrics.events_dropped.labels("before_cursor").inc(early)

    async def went_quiet(self) -> None:
        """The host has nothing more for our filter."""
        await self.settle()
        await self._check_gap(self._opened_us)
        await self._mark(Bookmark(self._bookmark.start_us or self.cursor.position_us, self._opened_us))

    async def _mark(self, bookmark: Bookmark) -> None:
        await self._deliver(bookmark)
        self._bookmark, self._fresh = bookmark, False

    async def _check_gap(self, first_us: int) -> None:
        """Once a connection, report what lies between the events we have and the host's first."""
        if self._asked_us and not self._gap_checked:
            read_until_us = max(self.cursor.position_us, self._bookmark.quiet_us)
            gap = find_gap(read_until_us, first_us)
            if gap and self._probe:  # a filter's silence proves nothing
                gap = find_gap(read_until_us, min(first_us, await self._probe(self._asked_us)))
            if gap:
                await self._deliver(gap)
            self._gap_checked = True

    async def _report_oversize(self, head: bytes) -> None:
        stated = _TIME.search(head)
        time_us = min(int(stated[1]), now_us()) if stated else self.cursor.position_us or now_us()
        if head not in self._reported and time_us >= self._asked_us:
            await self._deliver(Gap(time_us, time_us, "oversize"))
            self._reported.append(head)
            metrics.events_dropped.labels("oversize").inc()
