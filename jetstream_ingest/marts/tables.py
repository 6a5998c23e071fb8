"""The tables that marts are built into: what each says of itself, and how one is replaced unseen."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import orjson

from jetstream_ingest.clickhouse.client import ClickHouse, ClickHouseError, Params, literal
from jetstream_ingest.errors import Unavailable
from jetstream_ingest.marts.definition import Mart, tables_of
from jetstream_ingest.warehouse import schema
from jetstream_ingest.warehouse.statements import DURABLE, OURS, engine

_STAGE = "_stage_"
_MARK = f"{OURS} mart "
_PARTITIONS = {"daily": "PARTITION BY day", "kpi": "PARTITION BY toDate(hour, 'UTC')"}


class Built(NamedTuple):
    """Kept in the table's comment, so it changes in the same instant as the table."""

    name: str
    kind: str
    reads: list[str]
    checksum: str
    generation: str
    """New with each full build. Saved state counts only for the generation that it names."""

    @property
    def comment(self) -> str:
        return literal(_MARK + orjson.dumps(self._asdict()).decode())


class Superseded(Unavailable):
    """Another process started to build the same mart."""


async def built(warehouse: ClickHouse) -> dict[str, Built]:
    """The marts whose tables all exist, and come from the same build."""
    comments = await schema.tables(warehouse)
    found = (Built(**orjson.loads(text.removeprefix(_MARK))) for text in comments.values() if text.startswith(_MARK))
    return {
        mart.name: mart
        for mart in found
        if all(mart.generation in comments.get(table, "") for table in tables_of(mart.name, mart.kind))
    }


async def definition(warehouse: ClickHouse, mart: Mart, select: str, params: Params) -> str:
    """The columns and the engine of a table for what `select` returns."""
    described = await warehouse.output(f"DESCRIBE ({select})", params, form="JSONCompactEachRow")
    columns = dict(orjson.loads(line)[:2] for line in described.splitlines())
    if missing := [name for name in mart.grain if name not in columns]:
        raise ClickHouseError(f"the grain names {missing[0]}, which the SELECT does not return")
    if mart.kind == "daily" and columns["day"] != "Date":
        raise ClickHouseError(f"day is a {columns['day']}: select the day of $events as it is")
    if mart.kind == "kpi" and (columns.keys() != {"hour", "value"} or not columns["hour"].startswith("DateTime")):
        raise ClickHouseError("a KPI selects two columns: toStartOfHour(bluesky_ts) AS hour, and value")
    if mart.kind == "live":
        # Rows come more than once and in any order, and only these give the same answer regardless.
        idempotent = ("max", "min", "argMax", "argMin", "uniq", "groupUniqArray", "groupBitOr", "groupBitAnd")
        for name, kind in columns.items():
            if name not in mart.grain and not kind.partition("AggregateFunction(")[2].startswith(idempotent):
                raise ClickHouseError(f"{name} must be in the grain, or a state of one of {', '.join(idempotent)}")
    family = "AggregatingMergeTree" if mart.kind == "live" else "MergeTree"
    return (
        f"({', '.join(f'`{name}` {kind} CODEC(ZSTD(1))' for name, kind in columns.items())}) "
        f"ENGINE = {engine(family, warehouse.settings)} {_PARTITIONS.get(mart.kind, '')} "
        f"ORDER BY ({', '.join(f'`{name}`' for name in mart.grain)}) SETTINGS {DURABLE}, allow_nullable_key = 1"
    )


@asynccontextmanager
async def stage(warehouse: ClickHouse, table: str, shape: str) -> AsyncIterator[str]:
    """An empty table for one build.

    Making it drops every other stage of the same table. That clears up after crashes, and it fences: a build that
    started earlier, in another process, can no longer put its older rows over ours.
    """
    name = f"{_STAGE}{uuid.uuid4().hex[:12]}_{table}"
    await warehouse.execute(f"CREATE TABLE `{name}` {shape}")
    try:
        await drop_stages(warehouse, table, keep=name)
        yield name
    except ClickHouseError as error:
        if name not in await schema.tables(warehouse):
            raise Superseded(f"Another process is building {table}: try again when it is done") from error
        with suppress(Unavailable):
            await drop(warehouse, name)
        raise
    await drop(warehouse, name)


async def drop_stages(warehouse: ClickHouse, table: str = "", keep: str = "") -> None:
    """Those of one table, or all. A build whose stage is gone starts again."""
    for name in await schema.tables(warehouse):
        if name.startswith(_STAGE) and table in ("", name[len(_STAGE) + 13 :]) and name != keep:
            await drop(warehouse, name)


async def publish(warehouse: ClickHouse, staged: str, table: str) -> None:
    if table in await schema.tables(warehouse):
        await warehouse.execute(f"EXCHANGE TABLES `{staged}` AND `{table}`")
    else:
        await warehouse.execute(f"RENAME TABLE `{staged}` TO `{table}`")


async def drop(warehouse: ClickHouse, table: str) -> None:
    # Not SYNC, which would wait for whoever still reads it.
    await warehouse.execute(f"DROP TABLE IF EXISTS `{table}`", max_table_size_to_drop="0")
