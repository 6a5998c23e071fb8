"""Reads the files under sql/ and fills in their `$names`."""

import re
from collections.abc import Iterable
from importlib.resources import files
from string import Template

from jetstream_ingest.settings import Settings

OURS = "jetstream-ingest"
"""Every table of ours has a comment that starts with this."""

DURABLE = "fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1"
SQL = files(__package__) / "sql"
_EVENT_PARTS = (
    # A wide part has files for every path, each to be synced, which only pays in a large one.
    "min_bytes_for_wide_part = 268435456, "
    # Merging more parts at a time rewrites each event less often. At the default of 5, merges cost twice as much.
    "merge_selector_base = 20, "
    # With the default layout, one event with 200,000 keys adds half a minute to every merge of its part.
    "object_shared_data_serialization_version = 'map', "
    "object_shared_data_serialization_version_for_zero_level_parts = 'map'"
)
_RECURSIVE_PATHS = ("commit.record.reply.root.record", "commit.record.value.value")


def json_type(skip_paths: Iterable[str] = ()) -> str:
    """The type of every `data` column."""
    skips = ", ".join(f"SKIP `{path}`" for path in sorted({*_RECURSIVE_PATHS, *skip_paths}))
    return " ".join(Template(_read("json_type.sql")).substitute(skips=skips).split())


def engine(name: str, settings: Settings) -> str:
    """ClickHouse Cloud swaps in its own engines, so only a replicated cluster needs other names."""
    return f"Replicated{name}" if settings.topology == "replicated" else name


def statements(file: str, settings: Settings, **names: str) -> list[str]:
    names = {"json": json_type(), "aliases": _read("aliases.sql"), "ours": OURS, "durable": DURABLE} | names
    names |= {"event_parts": _EVENT_PARTS, "replicated": engine("", settings)}
    text = Template(_read(file)).safe_substitute(names)
    return [statement.strip() for statement in re.split(r";\s*$", text, flags=re.MULTILINE) if statement.strip()]


def _read(file: str) -> str:
    return re.sub(r"^\s*--.*\n", "", SQL.joinpath(file).read_text("utf-8"), flags=re.MULTILINE).strip()
