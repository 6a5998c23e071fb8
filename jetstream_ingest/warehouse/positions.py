"""How much of the feed the warehouse has: how far it is loaded, and what is missing before that."""

from collections.abc import Iterable, Mapping

from jetstream_ingest.batch import Gap
from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.warehouse import ledger


async def load(warehouse: ClickHouse) -> dict[str, int]:
    """How far bronze has been loaded, by kind of position."""
    return {key: int(saved.value) for key, saved in (await ledger.load(warehouse, "position", "bronze")).items()}


def reached_us(saved: Mapping[str, int]) -> int:
    """The furthest of the positions from `load`: a chunk's name, or a `time_us` from a run with no archive."""
    return max(saved.get("chunk", 0), saved.get("time_us", 0))


async def save(warehouse: ClickHouse, **times_us: int) -> None:
    await ledger.save(warehouse, "position", "bronze", times_us)


async def gaps(warehouse: ClickHouse) -> list[Gap]:
    rows = await warehouse.rows(
        "SELECT toUnixTimestamp64Micro(from_ts) AS from_us, toUnixTimestamp64Micro(to_ts) AS to_us, reason "
        "FROM feed_gaps FINAL ORDER BY from_ts"
    )
    return [Gap(**row) for row in rows]


async def save_gaps(warehouse: ClickHouse, new: Iterable[Gap]) -> None:
    rows = ["\t".join((ledger.timestamp(gap.from_us), ledger.timestamp(gap.to_us), gap.reason)).encode() for gap in new]
    if rows:
        await warehouse.insert("feed_gaps", "TSV", rows)
