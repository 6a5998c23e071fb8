"""The accounts whose events must not be stored. Each is known by a digest, so that its DID is not kept."""

import hashlib

from jetstream_ingest.clickhouse.client import ClickHouse


def digest(did: str) -> str:
    return hashlib.sha256(did.encode()).hexdigest()


async def load(warehouse: ClickHouse) -> set[str]:
    return set(await warehouse.value("SELECT groupArray(did_sha256) FROM forgotten_accounts"))


async def save(warehouse: ClickHouse, digests: set[str]) -> None:
    if digests and (new := digests - await load(warehouse)):
        await warehouse.insert("forgotten_accounts (did_sha256)", "TSV", [one.encode() for one in new])
