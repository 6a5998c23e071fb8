"""Makes a warehouse fit to write to: its schema, and what only the archive remembers."""

import asyncio

from jetstream_ingest.archive.catalog import Archive
from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.marts.registry import Registry
from jetstream_ingest.warehouse import positions, schema
from jetstream_ingest.warehouse.loader import forgotten


async def prepare(warehouse: ClickHouse, registry: Registry, *archives: Archive | None) -> None:
    await schema.migrate(warehouse, registry.tables)
    for archive in filter(None, archives):
        await share_notes(warehouse, archive)


async def share_notes(warehouse: ClickHouse, archive: Archive) -> None:
    """Copy the gaps and the forgotten accounts that the warehouse does not know yet."""
    gaps = set(await asyncio.to_thread(archive.gaps))
    await positions.save_gaps(warehouse, gaps - set(await positions.gaps(warehouse)))
    await note_forgotten(warehouse, await asyncio.to_thread(archive.forgotten))


async def note_forgotten(warehouse: ClickHouse, digests: set[str]) -> None:
    if digests and (new := digests - await forgotten(warehouse)):
        await warehouse.insert("forgotten_accounts (did_sha256)", "TSV", [digest.encode() for digest in new])
