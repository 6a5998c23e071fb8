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
_STRIKES = 3


@dataclass
class _Search:
    suspects: list[list[bytes]]
    found: dict[bytes, str] = field(default_factory=dict)
    strikes: int = 0


class LastDefence:
    """Halves a batch that keeps failing while other inserts work, until the frames that fail stand alone.

    If ClickHouse stays away, the search ends with that error, and goes on when the same batch comes again.
    """

    def __init__(self, control: Callable[[list[bytes]], Awaitable[None]]) -> None:
        """`control` makes a harmless insert, of frames that have gone in before, if there are any."""
        self._control = control
        self._sound: list[bytes] = []
        self._searches: dict[int, _Search] = {}
        self._one_at_a_time = asyncio.Lock()  # or one search's crashes would count against the other's frames

    async def insert(self, frames: list[bytes], insert: Insert) -> dict[bytes, str]:
        if not self._searches or hash(tuple(frames)) not in self._searches:
            try:
                return await self._try(frames, insert)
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

    async def _try(self, frames: list[bytes], insert: Insert) -> dict[bytes, str]:
        refused = await insert(frames)
        if frames and frames[0] not in refused:
            self._sound = frames[:1]
        return refused

    async def _search(self, search: _Search, insert: Insert) -> None:
        await self._control(self._sound)
        while search.suspects:
            group = search.suspects[-1]
            try:
                search.found |= await self._try(group, insert)
            except Unavailable as error:
                if not _overwhelmed(error):
                    raise
                if len(group) > 1:
                    search.suspects[-1:] = [group[len(group) // 2 :], group[: len(group) // 2]]
                search.strikes += len(group) == 1
                if search.strikes < _STRIKES:
                    await self._control(self._sound)
                    continue
                if not self._sound and len(search.found) >= _STRIKES:  # nothing shows that any insert can work
                    search.suspects, search.found, search.strikes = [[*search.found], *search.suspects], {}, 0
                    raise
                log.error("An event keeps failing ClickHouse, and becomes a dead letter", size=len(group[0]))
                search.found[group[0]] = f"It failed alone {_STRIKES} times, while other inserts worked. {error}"
            search.suspects.pop()
            search.strikes = 0


def _overwhelmed(error: Unavailable) -> bool:
    return not isinstance(error, ClickHouseError) or error.code in _OVERWHELMED
