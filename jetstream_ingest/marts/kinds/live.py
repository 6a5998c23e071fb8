"""A live mart starts from gold, and then takes in each new block of silver and of the late events.

One that also reads `bluesky_dlq` takes the events that are held back from gold for their time too.
"""

from collections.abc import Mapping

from jetstream_ingest.clickhouse.client import literal
from jetstream_ingest.marts import tables
from jetstream_ingest.marts.kinds.base import Builder, span_of
from jetstream_ingest.warehouse import parts, runs
from jetstream_ingest.warehouse.dead_letters import HELD_FOR_TIME
from jetstream_ingest.warehouse.grouping import groups
from jetstream_ingest.warehouse.schema import DEAD_LETTERS, HELD, SILVER
from jetstream_ingest.warehouse.state import TAKEN_IN, LiveInput
from jetstream_ingest.warehouse.statements import OURS

_MAX_WINDOWS = 72  # in one statement
# Rows come more than once and in any order, and only these give the same answer regardless.
_IDEMPOTENT = ("max", "min", "argMax", "argMin", "uniq", "groupUniqArray", "groupBitOr", "groupBitAnd")


class Live(Builder):
    family = "AggregatingMergeTree"

    def check(self, columns: Mapping[str, str]) -> None:
        super().check(columns)
        for name, kind in columns.items():
            if name not in self.mart.grain and not kind.partition("AggregateFunction(")[2].startswith(_IDEMPOTENT):
                raise tables.MartError(f"{name} must be in the grain, or a state of one of {', '.join(_IDEMPOTENT)}")

    async def create(self, label: tables.Built, run: runs.Run) -> None:
        await super().create(label, run)
        await tables.publish_view(self.warehouse, self.mart.name, self.mart.view, literal(f"{OURS} {label.generation}"))

    async def fill(self, staged: str, run: runs.Run) -> None:
        days = await self.refresh.days()
        run.rows, run.span_us = await self.insert_days(staged, days), span_of(days)

    async def update(self) -> bool:
        saved = await TAKEN_IN.of(self.mart.name).load(self.warehouse)
        whole = not self.current or self.forced or saved.get("missed") == LiveInput(self.generation, {})
        if whole:
            async with self.recorded() as run:
                await self.rebuild(run)
        seen = saved.get("seen", LiveInput("", {}))
        if fresh := seen.generation != self.generation:  # a new table takes in all that silver still holds
            seen = LiveInput(self.generation, {})
        held = DEAD_LETTERS in self.mart.reads
        now = {
            table: {found.id: found.parts for found in await self.refresh.partitions(table) if held or found.for_gold}
            for table in ((SILVER, DEAD_LETTERS, HELD) if held else (SILVER, DEAD_LETTERS))
        }
        inserts = []
        for table, partitions in now.items():
            new = {id_: blocks for id_, found in partitions.items() if (blocks := found.since(seen.of(table, id_)))}
            for ids in groups(new, lambda _: 1, _MAX_WINDOWS):
                sound = f" AND (for_gold OR ({HELD_FOR_TIME}))" if table == DEAD_LETTERS else ""
                inserts.append(f"{table} PREWHERE {parts.condition({id_: new[id_] for id_ in ids})}{sound}")
        if inserts or fresh:
            async with self.recorded("live") as run:
                for events in inserts:
                    run.rows += await self.insert(self.mart.table, events)
                run.state = TAKEN_IN.encode({"seen": LiveInput(self.generation, now)})
        return whole or bool(inserts)
