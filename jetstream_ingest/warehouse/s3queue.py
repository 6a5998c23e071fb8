"""The load mode in which ClickHouse pulls the chunks from the bucket itself."""

import hashlib
from typing import NamedTuple

from jetstream_ingest.clickhouse.client import JSON_SETTINGS, ClickHouse, ClickHouseError, literal
from jetstream_ingest.clock import EARLIEST_US, LATEST_US
from jetstream_ingest.errors import IngestError
from jetstream_ingest.settings import Settings
from jetstream_ingest.warehouse import schema
from jetstream_ingest.warehouse.limits import EXCEEDED_SQL
from jetstream_ingest.warehouse.statements import OURS, json_type, statements

_QUEUE = "bluesky_queue"
_VIEWS = ("bluesky_queue_mv", "bluesky_queue_events_mv", "bluesky_queue_unparsed_mv")
TABLES = (*_VIEWS, "bluesky_queue_rows", _QUEUE)
_ENVELOPE = (
    "(JSONType(raw, 'did') = 'String' AND JSONType(raw, 'kind') = 'String' "
    "AND JSONType(raw, 'time_us') IN ('Int64', 'UInt64') "
    f"AND JSONExtractInt(raw, 'time_us') BETWEEN {EARLIEST_US} AND {LATEST_US - 1})"
)


class Health(NamedTuple):
    attached: bool
    keeper_up: bool
    failed_files: int
    last_file_us: int
    """The time in the name of the last chunk loaded, or 0."""
    last_loaded_us: int


def ddl(settings: Settings, skipped_paths: list[str], *, reveal: bool = False) -> list[str]:
    """The statements that set the queue up. They hold its key only with `reveal`."""
    names = _names(settings, skipped_paths)
    if reveal:
        names["bucket"] = _bucket(settings, settings.secret("s3queue_key_id"), settings.secret("s3queue_secret"))
    return statements("s3queue.sql", settings, **names)


def _bucket(settings: Settings, key_id: str, secret: str) -> str:
    folder = settings.s3queue_url or settings.archive.replace("gs://", "https://storage.googleapis.com/")
    url = literal(f"{folder.rstrip('/')}/*.gz")
    if settings.s3queue_collection:
        return f"{settings.s3queue_collection}, url = {url}, format = 'CSVWithNames'"
    return f"{url}, {literal(key_id)}, {literal(secret)}, 'CSVWithNames'"


def _names(settings: Settings, skipped_paths: list[str]) -> dict[str, str]:
    queue = {
        "bucket": _bucket(settings, "[hidden]", "[hidden]"),
        "keeper_path": literal(f"/jetstream-ingest/{settings.database}/{settings.s3queue_keeper_suffix}"),
        "buckets": str(settings.s3queue_buckets),
        "threads": str(settings.s3queue_threads),
    }
    views = {
        "json": json_type(skipped_paths),
        "envelope": _ENVELOPE,
        "exceeded": EXCEEDED_SQL,
        "json_settings": ", ".join(f"{name} = {value}" for name, value in JSON_SETTINGS.items()),
    }
    # A new secret comes with a new key id, so the id alone shows that the key was rotated.
    checksums = {"queue_checksum": (queue, settings.secret("s3queue_key_id")), "views_checksum": views}
    return queue | views | {name: hashlib.sha256(repr(of).encode()).hexdigest()[:12] for name, of in checksums.items()}


async def reconcile(warehouse: ClickHouse) -> None:
    """Create the queue, replace what the settings have outdated, or remove it in direct mode."""
    settings, existing = warehouse.settings, await schema.tables(warehouse)
    if settings.load_mode != "s3queue":
        await _drop(warehouse, [name for name in TABLES if existing.get(name, "").startswith(OURS)])
        return
    skipped = await schema.skipped_paths(warehouse)
    names = _names(settings, skipped)
    outdated = {
        table
        for table, checksum in ((_QUEUE, "queue_checksum"), (_VIEWS[0], "views_checksum"))
        if table in existing and existing[table] != f"{OURS} {names[checksum]}"
    }
    if outdated:
        await _drop(warehouse, [*_VIEWS, _QUEUE] if _QUEUE in outdated else list(_VIEWS))
    for statement in ddl(settings, skipped, reveal=True):
        try:
            await warehouse.execute(statement)
        except ClickHouseError as error:
            if "Existing table metadata" in error.words:
                raise IngestError(f"{error} Keeper remembers other settings: change s3queue_keeper_suffix") from None
            raise


async def _drop(warehouse: ClickHouse, names: list[str]) -> None:
    for name in names:
        await warehouse.execute(f"DROP TABLE IF EXISTS {name} SYNC")


async def health(warehouse: ClickHouse) -> Health:
    """Read from system tables and bronze only: a SELECT on the queue itself would consume it."""
    settings = warehouse.settings
    try:
        await warehouse.rows("SELECT count() FROM system.zookeeper WHERE path = '/'")
        keeper_up = True
    except ClickHouseError:
        keeper_up = "://" not in settings.clickhouse  # the embedded engine has a Keeper inside, and no such table
    system = await warehouse.value(
        "SELECT groupArray(name) FROM system.tables WHERE database = 'system' "
        "AND name IN ('s3queue', 's3queue_metadata_cache', 'asynchronous_loader')"
    )
    failed_to_load = "asynchronous_loader" in system and await warehouse.value(
        "SELECT count() FROM system.asynchronous_loader WHERE status = 'FAILED' AND endsWith(job, {table:String})",
        {"table": f" {settings.database}.{_QUEUE}"},
    )
    files = "s3queue_metadata_cache" if "s3queue_metadata_cache" in system else "s3queue"  # renamed after 25.8
    failed_files = await warehouse.value(
        f"SELECT count() FROM system.{files} WHERE status = 'Failed' AND endsWith(zookeeper_path, {{path:String}})",
        {"path": f"/{settings.database}/{settings.s3queue_keeper_suffix}"},
    )
    last_file_us, last_loaded = await warehouse.value(
        "SELECT [max(toInt64OrZero(extract(_file, '^(\\\\d{16})\\\\.csv\\\\.gz$'))), toInt64(max(loaded_at))] "
        "FROM bluesky_raw WHERE loaded_at >= (SELECT max(loaded_at) FROM bluesky_raw) - 60"
    )
    attached = not failed_to_load and {_QUEUE, _VIEWS[0]} <= (await schema.tables(warehouse)).keys()
    return Health(attached, keeper_up, failed_files, last_file_us, last_loaded * 1_000_000)
