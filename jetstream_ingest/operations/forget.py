"""Erases forgotten accounts from the warehouse. The loader keeps their later events out."""

from jetstream_ingest.clickhouse.client import ClickHouse, literal
from jetstream_ingest.clock import SECOND, now_us
from jetstream_ingest.marts import tables
from jetstream_ingest.marts.definition import tables_of
from jetstream_ingest.warehouse import ledger
from jetstream_ingest.warehouse.schema import BRONZE, DEAD_LETTERS, GOLD, SILVER

_SETTLED_US = 150 * SECOND  # longer than any insert that began before the account was forgotten
_RAW_DID = """extract(raw, '"did"\\\\s*:\\\\s*"([^"]*)"')"""


async def erase(warehouse: ClickHouse, *, only_settled: bool = False) -> int:
    """Delete the events of the accounts not known to be gone for good. Returns how many gold held.

    An insert that was under way may yet commit, so an account counts as gone only after a pass that starts later.
    """
    done = await ledger.load(warehouse, "forget", "accounts")
    rows = await warehouse.rows(
        "SELECT did_sha256, toUnixTimestamp64Micro(min(forgotten_at)) AS at_us FROM forgotten_accounts GROUP BY 1"
    )
    waiting = {
        row["did_sha256"]: row["at_us"] + _SETTLED_US < now_us() for row in rows if row["did_sha256"] not in done
    }
    digests = [digest for digest, settled in waiting.items() if settled or not only_settled][:2000]
    if not digests:
        return 0

    def is_theirs(did: str) -> str:
        return f"lower(hex(SHA256({did}))) IN {literal(digests)}"

    async with ledger.recorded(warehouse, "forget", "accounts") as run:
        await _delete(warehouse, BRONZE, is_theirs("data.did"))
        await _delete(warehouse, SILVER, is_theirs("data.did"))
        await _delete(warehouse, DEAD_LETTERS, is_theirs(f"if(raw = '', data.did, {_RAW_DID})"))
        await warehouse.write_gold("SELECT 1 FORMAT Null")  # waits for a flush that may have read their rows
        run.rows = await _delete(warehouse, GOLD, is_theirs("data.did"))
        await tables.drop_stages(warehouse)  # a build under way may have read their rows
        for mart in (await tables.built(warehouse)).values():
            table = tables_of(mart.name, mart.kind)[0]
            if mart.kind != "live":
                continue  # the others notice that gold has changed
            if await _has_did(warehouse, table):
                await _delete(warehouse, table, is_theirs("did"))
            elif run.rows or not only_settled:
                await warehouse.execute(f"ALTER TABLE `{table}` MODIFY COMMENT {mart._replace(checksum='').comment}")
        run.state = {digest: "gone" for digest in digests if waiting[digest]}
    return run.rows


async def _has_did(warehouse: ClickHouse, table: str) -> bool:
    sql = (
        "SELECT count() FROM system.columns WHERE database = currentDatabase() AND table = {t:String} AND name = 'did'"
    )
    return bool(await warehouse.value(f"{sql} AND is_in_sorting_key", {"t": table}))


async def _delete(warehouse: ClickHouse, table: str, condition: str) -> int:
    """A mutation, which rewrites the parts. A lightweight DELETE would leave the bytes on disk."""
    rows = int(await warehouse.output(f"SELECT count() FROM `{table}` WHERE {condition}", form="TSV"))
    if rows:
        write = warehouse.write_gold if table == GOLD else warehouse.execute
        await write(f"ALTER TABLE `{table}` DELETE WHERE {condition}")
    return rows
