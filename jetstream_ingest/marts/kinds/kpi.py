"""A KPI is a daily mart of one value an hour. `kpi_hourly` is a snapshot of them all, side by side."""

from collections.abc import Mapping

from jetstream_ingest.marts import tables
from jetstream_ingest.marts.kinds.daily import Daily
from jetstream_ingest.marts.kinds.snapshot import Snapshot


class Kpi(Daily):
    day = "toDate(hour, 'UTC')"

    def check(self, columns: Mapping[str, str]) -> None:
        if columns.keys() != {"hour", "value"} or not columns["hour"].startswith("DateTime"):
            raise tables.MartError("A KPI selects two columns: toStartOfHour(bluesky_ts) AS hour, and value")


class KpiHourly(Snapshot):
    """It goes by the KPIs in the warehouse, whichever files this process was given."""

    @property
    def current(self) -> bool:
        return self.mart.name in self.refresh.built

    def inputs(self) -> list[str]:
        return sorted(name for name, built in self.refresh.built.items() if built.kind == "kpi")

    async def update(self) -> bool:
        names = self.inputs()
        hours = " UNION DISTINCT ".join([f"SELECT hour FROM `kpi_{name}`" for name in names])
        columns = "".join(f", `k_{name}`.value AS `{name}`" for name in names)
        joins = "".join(  # they leave NULL where a KPI has no row for an hour
            f" ANY LEFT JOIN (SELECT hour, toNullable(value) AS value FROM `kpi_{name}`) AS `k_{name}`"
            f" ON `k_{name}`.hour = hours.hour"
            for name in names
        )
        no_hours = "SELECT toDateTime(0, 'UTC') AS hour LIMIT 0"
        self.select = f"SELECT hours.hour AS hour{columns} FROM ({hours or no_hours}) AS hours{joins}"
        return await super().update()
