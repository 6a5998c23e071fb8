"""Which host to try next, and when. No I/O and no clock."""

from collections.abc import Sequence

from jetstream_ingest.retry import backoff

_TRIES_PER_HOST = 2


class Hosts:
    def __init__(self, urls: Sequence[str]) -> None:
        self.current = urls[0]
        self._urls = urls
        self._failures = self._failures_here = 0
        self._not_before: dict[str, float] = {}

    def turned_away(self, until: float) -> None:
        """The current host has said no, so a second try there is no use."""
        self._not_before[self.current] = until
        self._failures_here = _TRIES_PER_HOST

    def choose(self, now: float, *, healthy: bool) -> float:
        """After a connection has ended, settle `current`. Returns the seconds to wait."""
        self._failures, self._failures_here = (0, 0) if healthy else (self._failures + 1, self._failures_here + 1)
        if self._failures_here >= _TRIES_PER_HOST:
            after = self._urls.index(self.current) + 1
            in_turn = [*self._urls[after:], *self._urls[:after]]
            self.current = min(in_turn, key=lambda url: max(now, self._not_before.get(url, now)))
            self._failures_here = 0
        return max(backoff(self._failures, cap=30), self._not_before.get(self.current, now) - now)
