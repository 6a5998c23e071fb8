"""Which bookmark is safe to save while the events before it are still in buffers. No I/O."""

from collections import deque

from jetstream_ingest.batch import UNKNOWN, Bookmark


class Bookmarks:
    """What makes a restart go further back is saved at once. What spares it that waits until the events are durable."""

    def __init__(self, saved: Bookmark) -> None:
        self._saved = self._settled = self._latest = saved
        self._waiting: deque[tuple[int, Bookmark]] = deque()

    def add(self, bookmark: Bookmark, *, after_buffers: int) -> None:
        self._latest = bookmark
        if self._settled.lag_us == UNKNOWN:  # the first lag holds for the events so far, too
            self._settled = bookmark
        else:
            self._waiting.append((after_buffers, bookmark))

    def to_save(self, stored_buffers: int) -> Bookmark | None:
        """None if that is what it was the last time."""
        while self._waiting and self._waiting[0][0] <= stored_buffers:
            self._settled = self._waiting.popleft()[1]
        lag_us = max([self._settled.lag_us, *(bookmark.lag_us for _, bookmark in self._waiting)])
        before, self._saved = self._saved, self._latest._replace(lag_us=lag_us, relay_us=self._settled.relay_us)
        return None if self._saved == before else self._saved
