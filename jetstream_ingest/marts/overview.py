"""Where each mart stands."""

from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.marts import tables
from jetstream_ingest.marts.registry import Registry
from jetstream_ingest.marts.retirement import retired


async def overview(warehouse: ClickHouse, registry: Registry) -> list[tuple[str, ...]]:
    """Name, kind, grain, reads, state and last build: of each file, and of each table whose file is gone."""
    built, gone = await tables.built(warehouse), await retired(warehouse, registry)
    rows = await warehouse.rows(
        "SELECT name, toDateTime(max(started_at)) AS at, argMax(error, started_at) AS error FROM etl_runs "
        "WHERE job IN ('mart', 'live') GROUP BY name"
    )
    runs = {row["name"]: row for row in rows}

    def last(name: str, key: str) -> str:
        return str(runs[name][key]) if name in runs else ""

    def state(name: str) -> str:
        if name in gone:
            return "retired"
        return (
            f"failed: {error[:200]}" if (error := last(name, "error")) else "ok" if name in built else "not built yet"
        )

    return sorted(
        [
            (m.name, m.kind, ", ".join(m.grain), ", ".join(m.reads), state(m.name), last(m.name, "at"))
            for m in registry.marts
        ]
        + [
            (b.name, b.kind, "", ", ".join(b.reads), "no file", last(b.name, "at"))
            for b in built.values()
            if not registry.get(b.name)
        ]
    )
