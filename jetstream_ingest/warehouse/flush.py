"""Moves silver and late events to gold, each event once."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from jetstream_ingest import metrics
from jetstream_ingest.clickhouse.client import ClickHouse, ClickHouseError, literal
from jetstream_ingest.warehouse import dead_letters, parts, runs
from jetstream_ingest.warehouse.grouping import groups
from jetstream_ingest.warehouse.schema import DEAD_LETTERS, REDATED, SILVER
from jetstream_ingest.warehouse.state import FLUSHED, Saved
from jetstream_ingest.warehouse.statements import statements

WINDOW_SECONDS = 1200
_MAX_ROWS = 2_000_000  # in one statement, which holds their keys in memory


class Window(NamedTuple):
    """A partition that is bound for gold, and what its last flush saw of it."""

    partition: parts.Partition
    flushed: Saved[parts.Parts]

    @property
    def dirty(self) -> bool:
        return self.partition.parts != self.flushed.value

    @property
    def new_blocks(self) -> parts.Blocks:
        return self.partition.parts.since(self.flushed.value)


async def windows(warehouse: ClickHouse, table: str) -> list[Window]:
    found = [partition for partition in await parts.partitions(warehouse, table) if partition.for_gold]
    # The keys of earlier partitions pile up, and are never asked for again.
    flushed = await FLUSHED.of(table).load_dated(warehouse, found[0].id) if found else {}
    return [Window(partition, flushed.get(partition.id, Saved(parts.Parts(), 0))) for partition in found]


async def dirty_windows(warehouse: ClickHouse) -> list[Window]:
    return [window for table in (SILVER, DEAD_LETTERS) for window in await windows(warehouse, table) if window.dirty]


async def unflushed(warehouse: ClickHouse, table: str) -> str:
    """SQL for the rows of `table` that no flush has seen. A merge makes a window dirty, but adds no such row."""
    dirty = [window for window in await windows(warehouse, table) if window.dirty]
    never_flushed = [window.partition.id for window in dirty if not window.flushed.at_us]
    return parts.condition({w.partition.id: w.new_blocks for w in dirty if w.flushed.at_us}, never_flushed)


async def flush(warehouse: ClickHouse) -> int:
    """Flush every dirty window, and return the rows that gold gained. One that fails does not hold up the rest."""
    rows, failure = 0, None
    with metrics.flush.measure():
        try:
            await dead_letters.redrive_new(warehouse)
        except ClickHouseError as error:
            failure = error
        dirty = await dirty_windows(warehouse)
        metrics.dirty_windows.set(len(dirty))
        for group in _groups(dirty):
            try:
                rows += await _flush(warehouse, group)
                metrics.dirty_windows.dec(len(group))
            except ClickHouseError as error:
                failure = error
        if failure:
            raise failure
    return rows


def _groups(dirty: list[Window]) -> Iterator[list[Window]]:
    for _, same_table in groupby(dirty, lambda window: window.partition.table):
        yield from groups(same_table, lambda window: window.partition.rows, _MAX_ROWS)


async def _flush(warehouse: ClickHouse, group: list[Window]) -> int:
    table = group[0].partition.table
    if table == SILVER:
        ids = [window.partition.id for window in group]
        scope = f"_partition_id IN {literal(ids)}"
        probe = " OR ".join(f"(bluesky_ts >= {start} AND bluesky_ts < {start} + {WINDOW_SECONDS})" for start in ids)
    else:
        # A day of late events is scattered all over gold, so take only what is new, and probe by key.
        scope = parts.condition({window.partition.id: window.new_blocks for window in group})
        probe = f"(bluesky_ts, dedup_hash) IN (SELECT bluesky_ts, dedup_hash FROM {table} WHERE {scope})"
    async with runs.recorded(warehouse, "flush", table) as run:
        run.state = FLUSHED.encode({window.partition.id: window.partition.parts for window in group})
        redated = f"SELECT * FROM (SELECT own_ts AS bluesky_ts, dedup_hash FROM {REDATED}) WHERE {probe}"
        first_us, last_us, any_redated = await warehouse.value(
            "SELECT [toUnixTimestamp64Micro(min(bluesky_ts)), toUnixTimestamp64Micro(max(bluesky_ts)), "
            f"max(own_ts != bluesky_ts OR (own_ts, dedup_hash) IN ({redated}))] FROM {table} WHERE {scope}"
        )
        run.span_us = (first_us, last_us) if last_us else None
        scope += parts.on_its_replica(warehouse, group[0].partition)
        usual, choose_times, with_those_times = statements(
            "flush.sql", warehouse.settings, source=table, scope=scope, probe=probe, redated=redated
        )
        run.rows = await warehouse.write_gold(usual)
        if any_redated:
            await warehouse.write_gold(choose_times)
            run.rows += await warehouse.write_gold(with_those_times)
    metrics.events_out.labels("gold").inc(run.rows)
    return run.rows
