"""The run log, `etl_runs`: a row for each flush, build, redrive, repair and expiry."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import orjson

from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.clock import now_us, timestamp
from jetstream_ingest.errors import IngestError, Unavailable


@dataclass
class Run:
    """Filled in by the job as it goes."""

    rows: int = 0
    span_us: tuple[int, int] | None = None
    state: dict[str, str] = field(default_factory=dict)
    """From `State.encode`. It is saved with the run, and only if that succeeds."""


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
