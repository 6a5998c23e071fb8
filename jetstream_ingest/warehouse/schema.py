"""Creates and upgrades the tables, refuses a database that is not ours to change, and notices drift."""

import re
from collections.abc import Collection
from itertools import dropwhile
from typing import NamedTuple

import orjson

from jetstream_ingest.clickhouse.client import ClickHouse, literal
from jetstream_ingest.errors import IngestError, Unavailable
from jetstream_ingest.logs import log
from jetstream_ingest.settings import Settings
from jetstream_ingest.warehouse.statements import OURS, SQL, json_type, statements

BRONZE, SILVER, DEAD_LETTERS, GOLD = "bluesky_raw", "bluesky_dedup", "bluesky_dlq", "bluesky"
HELD, REDATED = "bluesky_held", "bluesky_redated"
_APPLIED = "schema_migrations"


class Migration(NamedTuple):
    version: int
    name: str
    statements: list[str]


class Drifted(Unavailable):
    """Somebody changed our tables. Loading waits until they are put back."""

    def __init__(self, changes: list[str]) -> None:
        self.changes = changes
        super().__init__(
            f"The schema has drifted: {'; '.join(changes[:8])}. Put it back (`migrate --dry-run --all` prints it), "
            "or name a new database to rebuild from the archive"
        )


def migrations(settings: Settings) -> list[Migration]:
    names = sorted(file.name for file in SQL.joinpath("migrations").iterdir() if file.name.endswith(".sql"))
    return [Migration(int(name[:4]), name, statements(f"migrations/{name}", settings)) for name in names]


def preamble(settings: Settings) -> list[str]:
    """The database, and the table that lists the applied migrations."""
    database = f"CREATE DATABASE IF NOT EXISTS `{settings.database}`"
    if settings.topology == "replicated":  # this engine repeats all later DDL on every replica
        path = f"/clickhouse/databases/{settings.database}"
        database += f" ON CLUSTER {literal(settings.cluster)} ENGINE = Replicated('{path}', '{{shard}}', '{{replica}}')"
    return [database, *statements(f"{_APPLIED}.sql", settings)]


def core_tables(settings: Settings) -> set[str]:
    sql = " ".join(preamble(settings) + [text for step in migrations(settings) for text in step.statements])
    return set(re.findall(r"(?:TABLE|VIEW) IF NOT EXISTS (\w+)", sql))


async def tables(warehouse: ClickHouse) -> dict[str, str]:
    """Each table of the database, with its comment. Empty if there is no such database."""
    sql = "SELECT name, comment FROM system.tables WHERE database = {database:String}"
    rows = await warehouse.rows(sql, {"database": warehouse.settings.database}, database="system")
    return {row["name"]: row["comment"] for row in rows}


async def pending(warehouse: ClickHouse, also_ours: Collection[str] = ()) -> list[Migration]:
    """The migrations still to apply. Changes nothing, and refuses a database that must be left alone."""
    settings, existing = warehouse.settings, await tables(warehouse)
    wanted = core_tables(settings) | set(also_ours)
    if foreign := sorted(name for name, comment in existing.items() if name in wanted and not comment.startswith(OURS)):
        raise IngestError(
            f"Database {settings.database} has tables that jetstream-ingest did not create: {', '.join(foreign)}. "
            "Nothing was changed. Choose another database with --database, or rename them"
        )
    known = migrations(settings)
    applied = await _applied(warehouse) if _APPLIED in existing else {}
    if (newest := max(applied, default=0)) > known[-1].version:
        raise IngestError(
            f"Database {settings.database} has schema version {newest}, from a newer release; this one knows up to "
            f"{known[-1].version}. Nothing was changed. Upgrade jetstream-ingest, or choose another --database"
        )
    # Step 0 is for a new warehouse, so one that has had step 1 is past it.
    return list(dropwhile(lambda step: applied.get(step.version) or applied.get(step.version or 1), known))


async def _applied(warehouse: ClickHouse) -> dict[int, dict[str, str]]:
    """By version, the columns that each migration left. One that has only begun has none."""
    return {row["version"]: row["columns"] for row in await warehouse.rows(f"SELECT * FROM {_APPLIED} FINAL")}


async def migrate(warehouse: ClickHouse, also_ours: Collection[str] = ()) -> list[Migration]:
    """Bring the schema up to date. Every statement can be repeated, so a crash or a second migrator does no harm."""
    steps = await pending(warehouse, also_ours)
    if steps:
        database, applied = preamble(warehouse.settings)
        await warehouse.execute(database, database="system")
        await warehouse.execute(applied)
    if changes := await drift(warehouse):
        raise Drifted(changes)
    for step in steps:
        row = {"version": step.version, "name": step.name}
        await warehouse.insert(_APPLIED, "JSONEachRow", [orjson.dumps(row)])
        for statement in step.statements:
            await warehouse.execute(statement)
        columns = await _our_columns(warehouse, step)
        await warehouse.insert(_APPLIED, "JSONEachRow", [orjson.dumps(row | {"columns": columns})])
        log.info("Applied a migration", migration=step.name)
    await _skip_paths(warehouse)
    return steps


async def drift(warehouse: ClickHouse) -> list[str]:
    """Our tables and columns that are no longer as the last migration left them. Added ones are the user's affair."""
    applied = await _applied(warehouse)
    if not applied or not all(applied.values()):  # what a half-applied migration has changed is no drift
        return []
    left = applied[max(applied)]
    found = await _columns(warehouse)
    present = {column.partition(".")[0] for column in found}
    changes = set()
    for column, kind in left.items():
        if (table := column.partition(".")[0]) not in present:
            changes.add(f"{table} is missing")
        elif column not in found:
            changes.add(f"{column} is missing")
        elif found[column] != kind:
            changes.add(f"{column} is {found[column]}, not {kind}")
    return sorted(changes)


async def _our_columns(warehouse: ClickHouse, step: Migration) -> dict[str, str]:
    """As a migration has left them, without those that the user added, which stay theirs to remove."""
    earlier = {name for version, left in (await _applied(warehouse)).items() if version < step.version for name in left}
    old_tables, sql = {name.partition(".")[0] for name in earlier}, " ".join(step.statements)
    added = set(map(".".join, re.findall(r"ALTER TABLE (\w+) ADD COLUMN IF NOT EXISTS (\w+)", sql)))
    found = (await _columns(warehouse)).items()
    return {name: kind for name, kind in found if name in earlier | added or name.partition(".")[0] not in old_tables}


async def _columns(warehouse: ClickHouse) -> dict[str, str]:
    rows = await warehouse.rows(
        "SELECT table, name, type FROM system.columns "
        "WHERE database = currentDatabase() AND table IN {t:Array(String)}",
        {"t": core_tables(warehouse.settings)},
    )
    # A JSON type's parameters change with skip_paths, and their spelling with ClickHouse's version.
    return {f"{row['table']}.{row['name']}": "JSON" if row["type"][:5] == "JSON(" else row["type"] for row in rows}


async def skipped_paths(warehouse: ClickHouse) -> list[str]:
    paths: list[str] = await warehouse.value("SELECT groupUniqArray(path) FROM skipped_paths")
    return paths


async def _skip_paths(warehouse: ClickHouse) -> None:
    """Add newly configured paths. None is ever taken off, so a command run without the setting cannot store one."""
    if not (wanted := set(warehouse.settings.skip_paths)):
        return
    skipped = set(await skipped_paths(warehouse))
    if new := wanted - skipped:
        log.warning("Rewriting the stored events without the newly skipped paths", paths=sorted(new))
        change = f"MODIFY COLUMN data {json_type(wanted | skipped)}"
        for table in (BRONZE, SILVER, DEAD_LETTERS, HELD):
            await warehouse.execute(f"ALTER TABLE {table} {change}")
        await warehouse.write_gold(f"ALTER TABLE {GOLD} {change}")
        keys = [f'"{path.rpartition(".")[2]}"' for path in new]
        await warehouse.execute(
            f"ALTER TABLE {DEAD_LETTERS} UPDATE raw = '', error = '' WHERE multiSearchAny(raw, {literal(keys)})"
        )
        await warehouse.insert("skipped_paths", "TSV", [path.encode() for path in new])
