"""Looks into the dead letters, and sends some on to gold."""

from typing import Any

from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.warehouse import parts, runs
from jetstream_ingest.warehouse.schema import DEAD_LETTERS
from jetstream_ingest.warehouse.state import REDRIVEN

REDRIVABLE = ("late", "backdated", "future")
HELD_FOR_TIME = "reason IN ('backdated', 'future', 'no_time') AND (kind != 'commit' OR data.commit.rkey != '')"
"""SQL for the dead letters that are well-formed, and so count for current state."""
COLUMNS = "data, kind, scrape_ts, bluesky_ts, dedup_hash, reason"
_CHOSEN = (
    "reason IN {reasons:Array(String)} AND toUnixTimestamp64Micro(scrape_ts) BETWEEN {from_us:Int64} AND {to_us:Int64}"
)


class Selection:
    """The dead letters with one of some reasons, delivered within a range of `time_us`."""

    def __init__(self, warehouse: ClickHouse, reasons: list[str], from_us: int, to_us: int) -> None:
        self._warehouse = warehouse
        self._params = {"reasons": reasons, "from_us": from_us, "to_us": to_us}

    async def counts(self) -> list[dict[str, Any]]:
        return await self._warehouse.rows(
            "SELECT reason, count() AS events, countIf(for_gold) AS sent_to_gold, "
            "toDateTime(min(scrape_ts)) AS first_delivered, toDateTime(max(scrape_ts)) AS last_delivered "
            f"FROM bluesky_dlq FINAL WHERE {_CHOSEN} GROUP BY reason ORDER BY events DESC, reason",
            self._params,
        )

    async def samples(self, each: int) -> list[dict[str, Any]]:
        """The latest few of each reason. They show no record, since its author may have deleted it since."""
        return await self._warehouse.rows(
            "SELECT reason, toDateTime(scrape_ts) AS delivered, toValidUTF8(if(did = '', "
            "concat(substring(error, 1, 120), ' | ', substring(raw, 1, 100)), "
            "concat(did, ' ', if(collection = '', kind, collection), ' at ', toString(bluesky_ts)))) AS sample "
            f"FROM bluesky_dlq FINAL WHERE {_CHOSEN} ORDER BY reason, scrape_ts DESC LIMIT {each:d} BY reason",
            self._params,
        )

    async def redrive(self) -> int:
        """Mark them for gold, which the next flush sees to. Returns how many."""
        async with runs.recorded(self._warehouse, "redrive", "bluesky_dlq") as run:
            run.rows = await self._warehouse.execute(
                f"INSERT INTO bluesky_dlq ({COLUMNS}, for_gold) SELECT {COLUMNS}, 1 FROM bluesky_dlq FINAL "
                f"WHERE {_CHOSEN} AND reason IN {REDRIVABLE} AND NOT for_gold",
                self._params,
            )
        return run.rows


async def redrive_new(warehouse: ClickHouse) -> None:
    """Mark for gold what has arrived with a reason that the setting `redrive` lists."""
    for reason in warehouse.settings.redrive:
        waiting = [found for found in await parts.partitions(warehouse, DEAD_LETTERS) if not found.for_gold]
        now = {found.id: found.parts for found in waiting}
        seen = await REDRIVEN.of(reason).load(warehouse)
        if new := {id_: blocks for id_ in now if (blocks := now[id_].since(seen.get(id_, parts.Parts())))}:
            async with runs.recorded(warehouse, "redrive", reason) as run:
                run.state = REDRIVEN.encode(dict.fromkeys(seen.keys() - now.keys()) | {id_: now[id_] for id_ in new})
                run.rows = await warehouse.execute(
                    f"INSERT INTO {DEAD_LETTERS} ({COLUMNS}, for_gold) SELECT {COLUMNS}, 1 FROM {DEAD_LETTERS} "
                    f"WHERE reason = '{reason}' AND {parts.condition(new)}{parts.on_its_replica(warehouse, waiting[0])}"
                )
