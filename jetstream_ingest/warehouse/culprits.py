"""The last defence against an event that exhausts or kills ClickHouse in a way that no limit foresaw."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from jetstream_ingest.clickhouse.client import ClickHouseError
from jetstream_ingest.errors import Unavailable
from jetstream_ingest.logs import log

Insert = Callable[[list[bytes]], Awaitable[dict[bytes, str]]]
"""Returns the frames that it left out, each with why."""

# Out of memory or time, or a bug. Any other error, such as a full disk's, is no event's fault.
_OVERWHELMED = {49, 159, 173, 241, 1001, 1002}
# A server that fails at random, however often, meets both of these for under one event in 10,000.
_STRIKES, _CONTROLS = 4, 6


@dataclass
class _Search:
    suspects: list[list[bytes]]
    found: dict[bytes, str] = field(default_factory=dict)
    strikes: int = 0
    """Of the last suspect, if that is one frame."""
    error: str = ""


class LastDefence:
    """Halves a batch that keeps failing while other inserts work, until the frames that fail stand alone.

    If ClickHouse stays away, the search ends with that error, and goes on when the same batch comes again.
    """

    def __init__(self, control: Callable[[], Awaitable[bool]]) -> None:
        """`control` makes a harmless insert, and says whether it had anything to insert."""
        self._control = control
        self._searches: dict[int, _Search] = {}
        self._one_at_a_time = asyncio.Lock()  # or one search's crashes would count against the other's frames

    async def insert(self, frames: list[bytes], insert: Insert) -> dict[bytes, str]:
        if not self._searches or hash(tuple(frames)) not in self._searches:
            try:
                return await insert(frames)
            except Unavailable as error:
                if not _overwhelmed(error):
                    raise
        key = hash(tuple(frames))
        search = self._searches.setdefault(key, _Search([frames]))
        self._searches = dict(list(self._searches.items())[-4:])  # a batch may never come again
        async with self._one_at_a_time:
            await self._search(search, insert)
        self._searches.pop(key, None)
        return search.found

    async def _search(self, search: _Search, insert: Insert) -> None:
        put_off = 0
        while search.suspects:
            if not await self._others_go_in(search) and search.strikes:
                # A new warehouse has nothing to compare with, until another part of the batch is in.
                search.strikes, put_off = 0, put_off + 1
                search.suspects.insert(0, search.suspects.pop())
                if put_off > _STRIKES:
                    raise Unavailable(search.error)
            group = search.suspects[-1]
            if search.strikes == _STRIKES:
                log.error("An event keeps failing ClickHouse, and becomes a dead letter", size=len(group[0]))
                search.found[group[0]] = f"It failed alone {_STRIKES} times, while other inserts worked. {search.error}"
            else:
                try:
                    search.found |= await insert(group)
                except Unavailable as error:
                    if not _overwhelmed(error):
                        raise
                    if len(group) > 1:
                        search.suspects[-1:] = [group[len(group) // 2 :], group[: len(group) // 2]]
                    search.strikes, search.error = search.strikes + (len(group) == 1), str(error)
                    continue
            search.suspects.pop()
            search.strikes = 0

    async def _others_go_in(self, search: _Search) -> bool:
        """Only the first control may find ClickHouse gone, since the suspect may have killed it."""
        for tried in range(_CONTROLS if search.strikes else 1):
            try:
                if not await self._control():
                    return False
            except Unavailable as error:
                if tried or isinstance(error, ClickHouseError):
                    search.strikes = 0
                raise
        return True


def _overwhelmed(error: Unavailable) -> bool:
    return not isinstance(error, ClickHouseError) or error.code in _OVERWHELMED
