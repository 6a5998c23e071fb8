"""What the kinds share: knowing whether a mart's table is current, and building it anew."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from jetstream_ingest import metrics
from jetstream_ingest.clickhouse.client import ClickHouse, literal
from jetstream_ingest.clock import DAY, parse_time
from jetstream_ingest.marts import tables
from jetstream_ingest.marts.definition import EVENTS, Mart, fingerprint, tables_of
from jetstream_ingest.marts.registry import Registry
from jetstream_ingest.warehouse import parts, runs
from jetstream_ingest.warehouse.grouping import groups
from jetstream_ingest.warehouse.schema import GOLD
from jetstream_ingest.warehouse.statements import engine

_MAX_EVENTS = 5_000_000  # in one statement, unless a single day has more
_SETTINGS = (
    "fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1, allow_nullable_key = 1"
)


class Day(NamedTuple):
    events: int
    fingerprint: str


@dataclass
class Refresh:
    """One pass over the marts: what was asked for, and what is read once for all of them."""

    warehouse: ClickHouse
    registry: Registry
    built: dict[str, tables.Built]
    skipped_paths: list[str]
    force: Collection[str] = ()
    span_us: tuple[int, int] | None = None
    scheduled: bool = False
    _days: dict[str, Day] | None = None
    _partitions: dict[str, list[parts.Partition]] = field(default_factory=dict)

    async def days(self) -> dict[str, Day]:
        """Answered by gold's projection, which has a row for each day of each part."""
        if self._days is None:
            rows = await self.warehouse.rows(
                "SELECT toDate(bluesky_ts) AS date, count() AS n, sum(dedup_hash) AS hashes FROM bluesky GROUP BY date"
            )
            self._days = {row["date"]: Day(row["n"], f"{row['n']}:{row['hashes']}") for row in rows}
        return self._days

    async def partitions(self, table: str) -> list[parts.Partition]:
        if table not in self._partitions:
            self._partitions[table] = await parts.partitions(self.warehouse, table)
        return self._partitions[table]


class Builder(ABC):
    family = "MergeTree"
    hidden_columns = ""

    def __init__(self, mart: Mart, refresh: Refresh) -> None:
        self.mart, self.refresh, self.warehouse = mart, refresh, refresh.warehouse
        self.select = mart.select
        self.params: dict[str, str] = {}

    @property
    def partition_by(self) -> str:
        return ""

    @abstractmethod
    async def update(self) -> bool:
        """Bring the mart up to date. Returns whether that took any work."""

    def check(self, columns: Mapping[str, str]) -> None:
        """Refuse a SELECT whose columns, given with their types, do not suit this kind."""
        if missing := [name for name in self.mart.grain if name not in columns]:
            raise tables.MartError(f"The grain names {missing[0]}, which the SELECT does not return")

    @property
    def checksum(self) -> str:
        """Skipping a path changes gold's rows but not their count, and what a mart took from it must go too."""
        return fingerprint(self.refresh.registry.checksum(self.mart), self.refresh.skipped_paths)

    @property
    def current(self) -> bool:
        """Whether its table was built from today's SQL."""
        built = self.refresh.built.get(self.mart.name)
        return built is not None and built.checksum == self.checksum

    @property
    def forced(self) -> bool:
        return self.mart.name in self.refresh.force

    @property
    def generation(self) -> str:
        return self.refresh.built[self.mart.name].generation

    @asynccontextmanager
    async def recorded(self, job: str = "mart") -> AsyncIterator[runs.Run]:
        with metrics.mart_build.measure():
            async with runs.recorded(self.warehouse, job, self.mart.name) as run:
                yield run

    async def rebuild(self, run: runs.Run) -> None:
        mart = self.mart
        await tables.refuse_foreign(self.warehouse, mart.tables)
        if earlier := self.refresh.built.get(mart.name):  # it may have been of another kind
            for table in set(tables_of(earlier.name, earlier.kind)) - set(mart.tables):
                await tables.drop(self.warehouse, table)
        label = tables.Built(mart.name, mart.kind, list(mart.reads), self.checksum, uuid.uuid4().hex[:12], True)
        await self.create(label, run)
        self.refresh.built[mart.name] = label

    async def create(self, label: tables.Built, run: runs.Run) -> None:
        """Fill a new table, and swap it in."""
        async with tables.stage(self.warehouse, self.mart.table, await self.shape(label)) as staged:
            await self.fill(staged, run)
            await tables.publish(self.warehouse, staged, self.mart.table)

    async def fill(self, staged: str, run: runs.Run) -> None:
        run.rows = await self.warehouse.execute(f"INSERT INTO `{staged}` {self.select}", self.params)

    async def shape(self, label: tables.Built) -> str:
        """The columns and the engine of a table for what the SELECT returns."""
        describe = f"DESCRIBE ({self.select.replace(EVENTS, GOLD)})"
        described = await self.warehouse.output(describe, self.params, form="JSONCompactEachRow")
        columns = dict(orjson.loads(line)[:2] for line in described.splitlines())
        self.check(columns)
        return (
            f"({', '.join(f'`{name}` {kind} CODEC(ZSTD(1))' for name, kind in columns.items())}{self.hidden_columns}) "
            f"ENGINE = {engine(self.family, self.warehouse.settings)} {self.partition_by} "
            f"ORDER BY ({', '.join(f'`{name}`' for name in self.mart.grain)}) "
            f"SETTINGS {_SETTINGS} COMMENT {label.comment}"
        )

    async def insert_days(self, table: str, days: Collection[str], *, shared: bool = False) -> int:
        rows = 0
        for group in day_groups(days, await self.refresh.days()):
            rows += await self.insert(table, f"{GOLD} PREWHERE toDate(bluesky_ts) IN {literal(group)}", shared=shared)
        return rows

    async def insert(self, table: str, events: str, *, shared: bool = False) -> int:
        select = self.select.replace(EVENTS, events)
        sql = f"INSERT INTO `{table}` " + (f"(*, _shared) SELECT *, 1 FROM ({select})" if shared else select)
        return await self.warehouse.execute(sql, optimize_on_insert="0", insert_allow_materialized_columns="1")


def day_groups(wanted: Collection[str], days: Mapping[str, Day]) -> Iterator[list[str]]:
    return groups(sorted(wanted), lambda day: days[day].events if day in days else 0, _MAX_EVENTS)


def span_of(days: Collection[str]) -> tuple[int, int] | None:
    return (parse_time(min(days), 0), parse_time(max(days), 0) + DAY) if days else None
