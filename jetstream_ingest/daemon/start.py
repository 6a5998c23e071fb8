"""Where an archive with no chunks starts: the one thing that the recorder ever asks the warehouse."""

import asyncio

from jetstream_ingest.batch import Bookmark
from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.clock import CLOCK_SKEW_US, now_us, parse_time
from jetstream_ingest.daemon.tasks import first_of
from jetstream_ingest.logs import log
from jetstream_ingest.retry import Retry
from jetstream_ingest.settings import Settings
from jetstream_ingest.warehouse import positions, schema

# Recording cannot wait long. Without an answer, what it skips becomes a gap.
_REFUSED_SECONDS, _SILENT_SECONDS = 10, 30


async def start_of_empty_archive(settings: Settings, warehouse: ClickHouse | None, own: Bookmark) -> Bookmark:
    """Its `own` bookmark, unless the warehouse has come further."""
    if not warehouse or not (found := await _ask(warehouse)):
        return own
    end_us = found.latest_us or found.bookmark.start_us
    if not own.start_us < end_us <= now_us() + CLOCK_SKEW_US:  # a time ahead of the clock would mean live
        return own
    if not own.start_us and parse_time(settings.since, now_us()) + CLOCK_SKEW_US < end_us:
        return Bookmark(quiet_us=end_us)  # `since` asks for more, but what the warehouse has is no gap
    log.warning("The archive has no chunks, so starting where the warehouse ends. Was its disk or bucket lost?")
    return found.bookmark._replace(start_us=end_us)


async def _ask(warehouse: ClickHouse) -> positions.Position | None:
    async def read() -> positions.Position:
        return (
            await positions.load(warehouse) if "etl_state" in await schema.tables(warehouse) else positions.Position()
        )

    async def give_up() -> None:
        await first_of(retry.outage.wait(), asyncio.sleep(_SILENT_SECONDS - _REFUSED_SECONDS))
        await asyncio.sleep(_REFUSED_SECONDS)
        log.warning("The archive has no chunks and the warehouse does not answer, so starting without its position")

    retry = Retry(lambda task, problem: None, Exception)
    found: positions.Position | None = await first_of(retry("position", read), give_up())
    return found
