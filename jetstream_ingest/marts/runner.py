"""Decides which marts are out of date, has them built, and keeps the ledger."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

import orjson

from jetstream_ingest import metrics
from jetstream_ingest.backoff import backoff
from jetstream_ingest.clickhouse.client import ClickHouse, ClickHouseError
from jetstream_ingest.clock import DAY, HOUR, iso, now_us
from jetstream_ingest.marts import builds, retirement, tables
from jetstream_ingest.marts.definition import Mart, fingerprint, tables_of
from jetstream_ingest.marts.registry import KPI_HOURLY, Registry
from jetstream_ingest.warehouse import ledger, parts
from jetstream_ingest.warehouse.schema import DEAD_LETTERS, SILVER, skipped_paths


@dataclass
class Outcome:
    built: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)


@dataclass
class _Round:
    """What is known at the start of a pass over the marts, and what was asked for."""

    built: dict[str, tables.Built]
    skipped_paths: list[str]
    force: Collection[str] = ()
    span_us: tuple[int, int] | None = None
    patient: bool = False
    days: dict[str, builds.Day] | None = None
    arrivals: builds.Arrivals | None = None


class Runner:
    def __init__(self, warehouse: ClickHouse, registry: Registry) -> None:
        self._warehouse, self._registry = warehouse, registry

    async def refresh(
        self, force: Collection[str] = (), span_us: tuple[int, int] | None = None, *, patient: bool = False
    ) -> Outcome:
        """Build what is new, changed or dirty, and the marts in `force` (their days in `span_us`, if given).

        When `patient`, a past day is rebuilt at most hourly.
        """
        away = await retirement.retired(self._warehouse, self._registry)
        wanted = [mart for mart in self._registry.marts if mart.name in force or mart.name not in away]
        if revived := away & set(force):
            await retirement.revive(self._warehouse, revived)
        return await self._each(wanted, replace(await self._start(), force=force, span_us=span_us, patient=patient))

    async def refresh_live(self) -> Outcome:
        """Bring the live marts up to the second. One that needs a backfill is left to `refresh`."""
        round_ = await self._start()
        live = [mart for mart in self._registry.marts if mart.kind == "live" and self._is_current(mart, round_)]
        return await self._each(live, round_)

    async def refresh_kpi_table(self) -> Outcome:
        """Only join the KPIs anew, if that table is in use."""
        round_ = await self._start()
        return await self._each(
            [m for m in self._registry.marts if m.name == KPI_HOURLY and m.name in round_.built], round_
        )

    async def _start(self) -> _Round:
        return _Round(await tables.built(self._warehouse), sorted(await skipped_paths(self._warehouse)))

    async def _each(self, marts: list[Mart], round_: _Round) -> Outcome:
        outcome = Outcome()
        for mart in marts:
            try:
                if await self._refresh_in_turn(mart, round_):
                    outcome.built.append(mart.name)
            except (ClickHouseError, tables.Superseded) as error:
                outcome.failed[mart.name] = str(error)
            metrics.mart_failing.labels(mart.name).set(mart.name in outcome.failed)
        return outcome

    async def _refresh_in_turn(self, mart: Mart, round_: _Round) -> bool:
        """If another process takes the build over, give it time, then see what is left to do."""
        for attempt in range(1, 7):
            try:
                return await self._refresh(mart, round_)
            except tables.Superseded:
                await asyncio.sleep(backoff(attempt, cap=30))
                round_.built = await tables.built(self._warehouse)
        return await self._refresh(mart, round_)

    async def _refresh(self, mart: Mart, round_: _Round) -> bool:
        whole = not self._is_current(mart, round_) or mart.name in round_.force
        if mart.kind in ("daily", "kpi"):
            return await self._refresh_days(mart, round_)
        if mart.kind == "live":
            return await self._refresh_live(mart, round_, whole)
        if mart.kind == "snapshot":
            return await self._refresh_snapshot(mart, round_, whole)
        if whole or mart.kind == "source":
            async with self._recorded(mart) as run:
                await self._build_whole(mart, round_, run)
        return whole or mart.kind == "source"

    async def _refresh_days(self, mart: Mart, round_: _Round) -> bool:
        days, saved = await self._days(round_), await ledger.load(self._warehouse, "mart", mart.name)
        forced = mart.name in round_.force
        whole = not self._is_current(mart, round_) or (forced and not round_.span_us)
        from_us, to_us = round_.span_us or (0, 0)

        def is_dirty(day: str) -> bool:
            if whole or (forced and from_us - DAY < builds.day_start_us(day) <= to_us):
                return True
            last = saved.get(day, ledger.Saved())
            if round_.patient and day < iso(now_us())[:10] and now_us() - last.at_us < HOUR:
                return False
            return last.value != builds.day_state(round_.built[mart.name].generation, days.get(day))

        dirty = [day for day in {*days, *saved} if day[0].isdigit() and is_dirty(day)]
        if not whole and not dirty:
            return False
        async with self._recorded(mart) as run:
            if whole:
                await self._build_whole(mart, round_, run)
            else:
                await builds.replace_days(self._warehouse, mart, dirty, days, run)
            run.state = {day: builds.day_state(round_.built[mart.name].generation, days.get(day)) for day in dirty}
        return True

    async def _refresh_live(self, mart: Mart, round_: _Round, whole: bool) -> bool:
        last = (await ledger.load(self._warehouse, "live", mart.name)).get("seen", ledger.Saved())
        generation, _, state = last.value.partition(" ")
        if not whole and generation == round_.built[mart.name].generation:
            whole = await self._missed_expired_rows(orjson.loads(state), last.at_us)
        if whole:
            async with self._recorded(mart) as run:
                await self._build_whole(mart, round_, run)
        # A new table has gold in it, and takes in all that silver still holds.
        current = round_.built[mart.name].generation
        seen = orjson.loads(state) if generation == current else {}
        arrivals = await self._arrivals(round_)
        new = builds.new_arrivals(arrivals, seen)
        if new or generation != current:
            async with self._recorded(mart, "live") as run:
                run.rows = await builds.take_in(self._warehouse, mart, new)
                run.state = {"seen": f"{current} {builds.encode(arrivals)}"}
        return whole or bool(new)

    async def _missed_expired_rows(self, seen: builds.Arrivals, since_us: int) -> bool:
        """Whether retention has dropped rows that the mart never took in, while it was failing or switched off."""
        dropped = await self._warehouse.rows(
            "SELECT name, key, value FROM etl_state "
            "WHERE job = 'expire' AND updated_at > fromUnixTimestamp64Micro({since:Int64})",
            {"since": since_us},
        )
        return not all(parts.covered(d["value"], seen.get(d["name"], {}).get(d["key"], "")) for d in dropped)

    async def _refresh_snapshot(self, mart: Mart, round_: _Round, whole: bool) -> bool:
        inputs = [one.name for one in self._registry.inputs(mart)]
        if mart.name == KPI_HOURLY:
            inputs = sorted(name for name, one in round_.built.items() if one.kind == "kpi")
            mart = replace(mart, select=builds.kpi_select(inputs))
        last_changes = await self._warehouse.value(
            "SELECT (max(updated_at), (SELECT count() FROM forgotten_accounts)) FROM etl_state "
            "WHERE job IN ('mart', 'live') AND name IN {inputs:Array(String)}",
            {"inputs": inputs},
        )
        generations = [round_.built[name].generation for name in inputs if name in round_.built]
        stamp = fingerprint(last_changes, generations, sorted((await self._days(round_)).items()))
        last = (await ledger.load(self._warehouse, "mart", mart.name)).get("inputs", ledger.Saved())
        if not whole and last.value == f"{round_.built[mart.name].generation} {stamp}":
            return False
        async with self._recorded(mart) as run:
            await self._build_whole(mart, round_, run)
            run.state = {"inputs": f"{round_.built[mart.name].generation} {stamp}"}
        return True

    async def _build_whole(self, mart: Mart, round_: _Round, run: ledger.Run) -> None:
        params = {name: value for name, value in self._registry.credentials().items() if name in mart.env}
        self._warehouse.keep_secret(params.values())
        if earlier := round_.built.get(mart.name):  # it may have been of another kind
            for table in set(tables_of(earlier.name, earlier.kind)) - set(mart.tables):
                await tables.drop(self._warehouse, table)
        checksum, days = self._checksum(mart, round_), await self._days(round_)
        round_.built[mart.name] = await builds.build_whole(self._warehouse, mart, checksum, days, params, run)

    def _checksum(self, mart: Mart, round_: _Round) -> str:
        """Skipping a path changes gold's rows but not their count, and what a mart took from it must go too."""
        return fingerprint(self._registry.checksum(mart), round_.skipped_paths)

    def _is_current(self, mart: Mart, round_: _Round) -> bool:
        built = round_.built.get(mart.name)
        # The wide table goes by the KPIs in the warehouse, whichever files this process was given.
        return built is not None and (mart.name == KPI_HOURLY or built.checksum == self._checksum(mart, round_))

    async def _days(self, round_: _Round) -> dict[str, builds.Day]:
        if round_.days is None:
            round_.days = await builds.gold_days(self._warehouse)
        return round_.days

    async def _arrivals(self, round_: _Round) -> builds.Arrivals:
        if round_.arrivals is None:
            round_.arrivals = {
                table: {p.id: p.state for p in await parts.partitions(self._warehouse, table) if p.for_gold}
                for table in (SILVER, DEAD_LETTERS)
            }
        return round_.arrivals

    @asynccontextmanager
    async def _recorded(self, mart: Mart, job: str = "mart") -> AsyncIterator[ledger.Run]:
        with metrics.mart_build.measure():
            async with ledger.recorded(self._warehouse, job, mart.name) as run:
                yield run
