"""A daily mart: each day that has changed in gold is recomputed, and put in the place of the old one."""

from collections.abc import Mapping

from jetstream_ingest.clock import DAY, HOUR, iso, now_us, parse_time
from jetstream_ingest.marts import tables
from jetstream_ingest.marts.kinds.base import Builder, day_groups, span_of
from jetstream_ingest.warehouse import runs
from jetstream_ingest.warehouse.state import BUILT_FROM, MartInput
from jetstream_ingest.warehouse.statements import OURS


class Daily(Builder):
    partition_by = "PARTITION BY day"

    def check(self, columns: Mapping[str, str]) -> None:
        super().check(columns)
        if "day" in self.mart.grain and columns["day"] != "Date":
            raise tables.MartError(f"day is a {columns['day']}: select the day of $events as it is")

    async def update(self) -> bool:
        days, saved = await self.refresh.days(), await BUILT_FROM.of(self.mart.name).load_dated(self.warehouse)
        whole = not self.current or (self.forced and not self.refresh.span_us)
        from_us, to_us = self.refresh.span_us or (0, 0)

        def in_gold(day: str) -> MartInput | None:
            return MartInput(self.generation, days[day].fingerprint) if day in days else None

        def is_dirty(day: str) -> bool:
            if whole or day not in saved or (self.forced and from_us - DAY < parse_time(day, 0) <= to_us):
                return True
            if self.refresh.scheduled and day < iso(now_us())[:10] and 0 <= now_us() - saved[day].at_us < HOUR:
                return False
            return saved[day].value != in_gold(day)

        dirty = [day for day in {*days, *saved} if day[0].isdigit() and is_dirty(day)]
        if not whole and not dirty:
            return False
        async with self.recorded() as run:
            await (self.rebuild(run) if whole else self._replace(dirty, run))
            run.state = BUILT_FROM.encode({day: in_gold(day) for day in dirty})
        return True

    async def _replace(self, dirty: list[str], run: runs.Run) -> None:
        table, run.span_us = self.mart.table, span_of(dirty)
        async with tables.stage(self.warehouse, table, f"AS `{table}` COMMENT '{OURS}'") as staged:
            for group in day_groups(dirty, await self.refresh.days()):
                run.rows += await self.insert_days(staged, group)
                filled = await self.warehouse.value(f"SELECT groupUniqArray(_partition_id) FROM `{staged}`")
                # ClickHouse refuses to replace a partition from nothing, so a day without rows is dropped.
                changes = [
                    f"REPLACE PARTITION ID '{id_}' FROM `{staged}`" if id_ in filled else f"DROP PARTITION ID '{id_}'"
                    for id_ in (day.replace("-", "") for day in group)
                ]
                await self.warehouse.execute(f"ALTER TABLE `{table}` {', '.join(changes)}")
