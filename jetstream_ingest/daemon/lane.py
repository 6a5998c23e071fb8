"""The bounded buffer between the feed and bronze. No I/O.

With an archive, batches may be dropped from it, because the warehouse can read their chunks instead. So it tracks, by
each chunk's serial number, whether all of that chunk has gone through.
"""

from collections import deque
from typing import NamedTuple

from jetstream_ingest.batch import FRAME_OVERHEAD, Batch, Bookmark, Gap

LANE_BYTES = 16 << 20


class Sealed(NamedTuple):
    """A chunk is in the archive. All of its batches are ahead of this in the lane, or were dropped."""

    serial: int
    previous_us: int
    time_us: int


class _Queued(NamedTuple):
    batch: Batch
    cost: int


class Lane:
    def __init__(self, limit: int = LANE_BYTES) -> None:
        self.gaps: list[Gap] = []
        self.bookmark: Bookmark | None = None
        self._limit = limit
        self._items: deque[_Queued | Sealed] = deque()
        self._bytes = 0
        self._serial = 0
        self._dropped_through = -1
        self._doubtful_through = -1
        self._taken_through = -1

    def __bool__(self) -> bool:
        return bool(self._items or self.gaps or self.bookmark)

    @property
    def fill(self) -> float:
        return self._bytes / self._limit

    @property
    def has_hole(self) -> bool:
        """Batches were dropped, and their chunk's seal has not been taken yet."""
        return self._taken_through < self._dropped_through

    @property
    def has_seal(self) -> bool:
        return any(isinstance(item, Sealed) for item in self._items)

    def put(self, batch: Batch) -> None:
        """For a caller with no archive, who waits while the lane is full."""
        self._items.append(queued := _Queued(batch, batch.size + len(batch) * FRAME_OVERHEAD))
        self._bytes += queued.cost

    def offer(self, batch: Batch, serial: int) -> None:
        """Never waits. If the lane overflows, all of it is dropped, and so is the rest of this chunk."""
        self._serial = serial
        if serial > self._dropped_through:
            self.put(batch)
        if self.fill > 1:
            self._dropped_through = self._doubtful_through = serial
            self._items = deque([item for item in self._items if isinstance(item, Sealed)][-1:])
            self._bytes = 0

    def sealed(self, chunk: Sealed) -> None:
        if not self.whole(chunk) and self._items and isinstance(self._items[-1], Sealed):
            self._items.pop()  # catching up to the newer one covers it
        self._items.append(chunk)
        self._serial = max(self._serial, chunk.serial + 1)

    def doubt(self) -> None:
        """After a failure the warehouse may be another one, so what it has been given so far counts for nothing."""
        self._doubtful_through = self._serial

    def whole(self, chunk: Sealed) -> bool:
        return chunk.serial > self._doubtful_through

    def take(self, max_bytes: int) -> Batch | Sealed | None:
        """The next seal, or the batches before it as one."""
        if self._items and isinstance(first := self._items[0], Sealed):
            self._items.popleft()
            self._taken_through = first.serial
            return first
        merged, before = Batch(), self._bytes
        while self._items and isinstance(first := self._items[0], _Queued) and before - self._bytes < max_bytes:
            self._items.popleft()
            merged.extend(first.batch)
            self._bytes -= first.cost
        return merged or None
