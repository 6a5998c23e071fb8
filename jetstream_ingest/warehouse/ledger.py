"""The ledger of runs, and the state that each job leaves for its next run."""

import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.clock import now_us, to_datetime
from jetstream_ingest.errors import IngestError, Unavailable


@dataclass
class Run:
    """Filled in by the job as it goes. `state` counts only if the job succeeds."""

    rows: int = 0
    span_us: tuple[int, int] | None = None
    state: dict[str, str] = field(default_factory=dict)


class Saved(NamedTuple):
    value: str = ""
    at_us: int = 0


def timestamp(time_us: int) -> str:
    return to_datetime(time_us).strftime("%Y-%m-%d %H:%M:%S.%f")


@asynccontextmanager
async def recorded(warehouse: ClickHouse, job: str, name: str) -> AsyncIterator[Run]:
    """Write a row to `etl_runs` when the block ends, well or badly."""
    run, started_us, started = Run(), now_us(), time.monotonic()

    async def write(error: str) -> None:
        row = {
            "job": job,
            "name": name,
            "range_from": timestamp(run.span_us[0]) if run.span_us else None,
            "range_to": timestamp(run.span_us[1]) if run.span_us else None,
            "rows": run.rows,
            "started_at": timestamp(started_us),
            "duration_seconds": round(time.monotonic() - started, 3),
            "status": "failed" if error else "ok",
            "error": error,
            "state": run.state,
        }
        await warehouse.insert("etl_runs", "JSONEachRow", [orjson.dumps(row)])

    try:
        yield run
    except IngestError as error:
        with suppress(Unavailable):
            await write(str(error))
        raise
    await write("")


async def load(warehouse: ClickHouse, job: str, name: str, keys: Collection[str] | None = None) -> dict[str, Saved]:
    """A job's state, or its part from the least of `keys` on: old keys pile up, and are never asked for again."""
    rows = await warehouse.rows(
        "SELECT key, value, toUnixTimestamp64Micro(updated_at) AS at_us FROM etl_state FINAL "
        "WHERE job = {job:String} AND name = {name:String} AND key >= {least:String} AND value != ''",
        {"job": job, "name": name, "least": min(keys or [""])},
    )
    return {row["key"]: Saved(row["value"], row["at_us"]) for row in rows}


async def save(warehouse: ClickHouse, job: str, name: str, state: Mapping[str, object]) -> None:
    """Change a job's state without a run. An empty value removes its key."""
    rows = (orjson.dumps({"job": job, "name": name, "key": key, "value": str(value)}) for key, value in state.items())
    await warehouse.insert("etl_state (job, name, key, value)", "JSONEachRow", list(rows))
