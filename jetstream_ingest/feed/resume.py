"""Where to resume, and what counts as a gap. No I/O and no clock."""

from dataclasses import dataclass
from typing import Self

from jetstream_ingest.batch import Gap
from jetstream_ingest.clock import SECOND

REWIND_US = 5 * SECOND
"""Covers events that share a `time_us` or come out of order."""
FAILOVER_REWIND_US = 120 * SECOND
"""Covers the next host's own stamps, which differ from the last one's."""


@dataclass
class Cursor:
    """How far the feed has been read. 0 means not known yet."""

    position_us: int = 0
    """The highest `time_us` that any host delivered."""
    time_us: int = 0
    """What to ask the current host for. 0 asks for the live feed."""
    since_us: int = 0
    """The user asked for nothing earlier."""

    @classmethod
    def at_start(cls, position_us: int, since_us: int, hosts: int, now_us: int) -> Self:
        if not position_us:
            return cls(since_us, since_us, since_us)
        # With several hosts, nothing says which of them stamped the stored position.
        return cls(position_us, min(position_us, now_us) - (FAILOVER_REWIND_US if hosts > 1 else REWIND_US))

    def delivered(self, high_us: int, now_us: int) -> None:
        if high_us:
            self.position_us = max(self.position_us, high_us)
            # A host takes a cursor in the future to mean live, which would skip events.
            self.time_us = max(self.time_us, min(high_us, now_us) - REWIND_US)

    def change_host(self) -> None:
        if self.position_us:
            self.time_us = max(self.since_us, self.position_us - FAILOVER_REWIND_US)


def find_gap(read_until_us: int, first_us: int) -> Gap | None:
    """The cursor lies before what we have read, so a host that still covers it starts with events we know."""
    if read_until_us and first_us > read_until_us + REWIND_US:
        return Gap(read_until_us, first_us, "retention")
    return None
