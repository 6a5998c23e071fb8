"""How each kind of mart is filled. Every build can be killed and repeated."""

import uuid
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import orjson

from jetstream_ingest.clickhouse.client import ClickHouse, Params, literal
from jetstream_ingest.clock import DAY, SECOND
from jetstream_ingest.marts import tables
from jetstream_ingest.marts.definition import EVENTS, Mart
from jetstream_ingest.warehouse import ledger, parts
from jetstream_ingest.warehouse.grouping import groups
from jetstream_ingest.warehouse.schema import GOLD
from jetstream_ingest.warehouse.statements import OURS

_MAX_WINDOWS = 72
_MAX_EVENTS = 5_000_000  # in one statement, unless a single day has more
Arrivals = dict[str, dict[str, str]]
"""For silver and the dead letters, the state of each partition that is bound for gold."""


class Day(NamedTuple):
    events: int
    fingerprint: str


async def gold_days(warehouse: ClickHouse) -> dict[str, Day]:
    """Answered by gold's projection, which has a row for each day of each part."""
    rows = await warehouse.rows(
        "SELECT toDate(bluesky_ts) AS date, count() AS events, sum(dedup_hash) AS hashes FROM bluesky GROUP BY date"
    )
    return {row["date"]: Day(row["events"], f"{row['events']}:{row['hashes']}") for row in rows}


def day_start_us(day: str) -> int:
    return int(datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp()) * SECOND


def day_state(generation: str, day: Day | None) -> str:
    return f"{generation}:{day.fingerprint}" if day else ""


async def build_whole(
    warehouse: ClickHouse, mart: Mart, checksum: str, days: Mapping[str, Day], params: Params, run: ledger.Run
) -> tables.Built:
    """Fill a new table, and swap it in."""
    label = tables.Built(mart.name, mart.kind, list(mart.reads), checksum, uuid.uuid4().hex[:12])
    if mart.kind == "view":
        await warehouse.execute(f"CREATE OR REPLACE VIEW `{mart.name}` AS ({mart.select}) COMMENT {label.comment}")
        return label
    select = mart.select
    if mart.kind == "source":
        select = (
            "SELECT ifNull(toString(source_id), '') AS id, CAST(row, 'JSON') AS doc, now64(6, 'UTC') AS loaded_at FROM "
            f"(SELECT id AS source_id, formatRowNoNewline('JSONEachRow', *) AS row FROM ({select}))"
        )
    shape = await tables.definition(warehouse, mart, select.replace(EVENTS, GOLD), params)
    async with tables.stage(warehouse, mart.table, f"{shape} COMMENT {label.comment}") as staged:
        if EVENTS in select:
            for group in _groups(days, days):
                run.rows += await _insert_days(warehouse, mart, staged, group)
            run.span_us = _span(days)
        else:
            run.rows = await warehouse.execute(f"INSERT INTO `{staged}` {select}", params)
        await tables.publish(warehouse, staged, mart.table)
    if mart.view:
        await warehouse.execute(
            f"CREATE OR REPLACE VIEW `{mart.name}` AS ({mart.view}) COMMENT '{OURS} {label.generation}'"
        )
    return label


async def replace_days(
    warehouse: ClickHouse, mart: Mart, dirty: Collection[str], days: Mapping[str, Day], run: ledger.Run
) -> None:
    """Recompute some days from gold, and put each in the place of the old one."""
    run.span_us = _span(dirty)
    async with tables.stage(warehouse, mart.table, f"AS `{mart.table}` COMMENT '{OURS}'") as staged:
        for group in _groups(dirty, days):
            run.rows += await _insert_days(warehouse, mart, staged, group)
            filled = await warehouse.value(f"SELECT groupUniqArray(_partition_id) FROM `{staged}`")
            ids = [day.replace("-", "") for day in group]
            # ClickHouse refuses to replace a partition from nothing, so a day without rows is dropped.
            changes = [
                f"REPLACE PARTITION ID '{id_}' FROM `{staged}`" if id_ in filled else f"DROP PARTITION ID '{id_}'"
                for id_ in ids
            ]
            await warehouse.execute(f"ALTER TABLE `{mart.table}` {', '.join(changes)}")


def new_arrivals(now: Arrivals, seen: Arrivals) -> dict[str, dict[str, parts.Blocks]]:
    """By table and partition, the blocks that a live mart has yet to take in."""
    new = {
        table: {id_: parts.unseen(state, seen.get(table, {}).get(id_, "")) for id_, state in states.items()}
        for table, states in now.items()
    }
    return {table: {i: b for i, b in blocks.items() if b} for table, blocks in new.items() if any(blocks.values())}


async def take_in(warehouse: ClickHouse, mart: Mart, new: Mapping[str, Mapping[str, parts.Blocks]]) -> int:
    rows = 0
    for table, blocks in new.items():
        ids = list(blocks)
        for start in range(0, len(ids), _MAX_WINDOWS):
            scope = parts.condition({id_: blocks[id_] for id_ in ids[start : start + _MAX_WINDOWS]})
            rows += await _insert(warehouse, mart, mart.table, f"{table} PREWHERE {scope}")
    return rows


def encode(arrivals: Arrivals) -> str:
    return orjson.dumps(arrivals).decode()


def kpi_select(names: list[str]) -> str:
    """The KPIs side by side. The join leaves NULL where one has no row for an hour."""
    hours = " UNION DISTINCT ".join([f"SELECT hour FROM `kpi_{name}`" for name in names])
    columns = "".join(f", `k_{name}`.value AS `{name}`" for name in names)
    joins = "".join(
        f" ANY LEFT JOIN (SELECT hour, toNullable(value) AS value FROM `kpi_{name}`) AS `k_{name}`"
        f" ON `k_{name}`.hour = hours.hour"
        for name in names
    )
    no_hours = "SELECT toDateTime(0, 'UTC') AS hour LIMIT 0"
    return f"SELECT hours.hour AS hour{columns} FROM ({hours or no_hours}) AS hours{joins}"


async def _insert_days(warehouse: ClickHouse, mart: Mart, table: str, days: list[str]) -> int:
    return await _insert(warehouse, mart, table, f"{GOLD} PREWHERE toDate(bluesky_ts) IN {literal(days)}")


async def _insert(warehouse: ClickHouse, mart: Mart, table: str, events: str) -> int:
    return await warehouse.execute(
        f"INSERT INTO `{table}` {mart.select.replace(EVENTS, events)}", optimize_on_insert="0"
    )


def _groups(wanted: Collection[str], days: Mapping[str, Day]) -> Iterator[list[str]]:
    return groups(sorted(wanted), lambda day: days[day].events if day in days else 0, _MAX_EVENTS)


def _span(days: Collection[str]) -> tuple[int, int] | None:
    return (day_start_us(min(days)), day_start_us(max(days)) + DAY) if days else None
