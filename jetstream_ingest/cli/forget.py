import asyncio
import re

import click

from jetstream_ingest.cli.options import archive_of, prepared, with_settings
from jetstream_ingest.cli.output import report_marts, say
from jetstream_ingest.marts import tables
from jetstream_ingest.marts.registry import Registry
from jetstream_ingest.marts.runner import Runner
from jetstream_ingest.operations.forget import erase
from jetstream_ingest.operations.prepare import note_forgotten
from jetstream_ingest.settings import DID, Settings
from jetstream_ingest.warehouse.loader import digest


@click.command()
@click.argument("accounts", metavar="DID...", nargs=-1, required=True)
@with_settings()
async def forget(settings: Settings, accounts: tuple[str, ...]) -> None:
    """Erase an account's events from the warehouse, and keep them out. This cannot be undone."""
    if bad := [did for did in accounts if not re.fullmatch(DID, did, re.ASCII)]:
        raise click.BadParameter(f"{bad[0]!r} is not a DID such as did:plc:abc123; handles do not work here")
    registry, digests = Registry(settings), set(map(digest, accounts))
    if archive := archive_of(settings):  # first, so that it holds even if the warehouse is down, or rebuilt later
        for one in digests:
            await asyncio.to_thread(archive.save_forgotten, one)
        say(f"Noted in {archive.location}. Its chunks keep the events until they expire: see docs/privacy.md.")
    if settings.has_warehouse:
        async with prepared(settings, registry) as warehouse:
            await note_forgotten(warehouse, digests)
            say(f"Erased {await erase(warehouse):,} events from gold, and their copies from the other layers.")
            built = await tables.built(warehouse)
            if left := sorted(name for name in built if not (settings.build_marts and registry.get(name))):
                say(f"Not rebuilt, so may still show it: {', '.join(left)}. `flush` with their files, or retire them.")
            if settings.build_marts:
                report_marts(await Runner(warehouse, registry).refresh())
