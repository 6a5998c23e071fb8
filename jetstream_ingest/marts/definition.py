"""One mart: a SQL file with a short header."""

import hashlib
import os
import re
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from typing import Literal, cast, get_args

from jetstream_ingest.errors import ConfigError
from jetstream_ingest.text import decode

Kind = Literal["daily", "kpi", "snapshot", "live", "view", "source"]
EVENTS = "$events"
"""In a daily, kpi or live mart, the events that this build covers."""

_INCREMENTAL = ("daily", "kpi", "live")
_KEYS = ("name", "kind", "grain", "reads", "env")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/|;""", re.DOTALL)
_MAX_BYTES = 100_000


@dataclass(frozen=True)
class Mart:
    name: str
    kind: Kind
    grain: tuple[str, ...]
    """The columns that tell one row from another."""
    reads: tuple[str, ...]
    select: str
    view: str = ""
    """How a live mart's state is shown under the mart's own name."""
    env: tuple[str, ...] = ()
    about: str = ""
    file: str = ""

    @property
    def checksum(self) -> str:
        return fingerprint(self.kind, self.grain, self.select, self.view)

    @property
    def tables(self) -> tuple[str, ...]:
        return tables_of(self.name, self.kind)

    @property
    def table(self) -> str:
        """The one that holds the rows."""
        return self.tables[0]

    def credentials(self) -> dict[str, str]:
        """What a source takes from the environment."""
        if missing := [name for name in self.env if not os.environ.get(name)]:
            raise ConfigError(f"Source {self.name} ({self.file}) needs {', '.join(missing)}: set it in the environment")
        return {name: os.environ[name] for name in self.env}


def fingerprint(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def tables_of(name: str, kind: str) -> tuple[str, ...]:
    return {"kpi": (f"kpi_{name}",), "source": (f"stg_{name}",), "live": (f"{name}_state", name)}.get(kind, (name,))


def parse(file: Traversable) -> Mart:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES:,} bytes")
        text = decode(content)
        return _parse(text.replace("\r\n", "\n"), str(file))
    except (OSError, ValueError) as error:
        raise ConfigError(f"Mart file {file}: {error}. See docs/marts.md for the format") from None


def _parse(text: str, file: str) -> Mart:
    header, about = {}, []
    for line in re.findall(r"--[ \t]*(.*)", re.split(r"^\s*(?!--)\S", text, maxsplit=1, flags=re.MULTILINE)[0]):
        key, colon, value = line.partition(":")
        if colon and key.strip().lower() in _KEYS:
            header[key.strip().lower()] = tuple(value.replace(",", " ").split())
        else:
            about.append(line.strip())
    for key in ("name", "kind", "grain"):
        if not header.get(key):
            raise ValueError(f"the header states no {key}: add a line `-- {key}: ...` above the SQL")
    name, kind = " ".join(header["name"]), " ".join(header["kind"])
    grain, reads, env = header["grain"], header.get("reads", ()), header.get("env", ())
    if kind not in get_args(Kind):
        raise ValueError(f"the kind {kind!r} is not one of {', '.join(get_args(Kind))}")
    if unsafe := [word for word in (name, *grain, *reads, *env) if not _NAME.fullmatch(word)]:
        raise ValueError(f"{unsafe[0]!r} is not a safe name: use a letter, then letters, digits or underscores")
    select, *views = _statements(text) or [""]
    if not re.match(r"(?i)[\s(]*(SELECT|WITH)\b", select) or len(views) > (kind == "live"):
        raise ValueError("it must hold one SELECT (a live mart may add a second, for its view)")
    if (kind in _INCREMENTAL) != (EVENTS in select):
        raise ValueError(f"daily, kpi and live marts, and only those, select FROM {EVENTS}")
    if kind in _INCREMENTAL and set(reads) - ({"bluesky_dlq"} if kind == "live" else set()) != {"bluesky"}:
        raise ValueError(f"a {kind} mart has `-- reads: bluesky`; join other marts in a snapshot or a view")
    if kind == "daily" and "day" not in grain:
        raise ValueError("a daily mart's grain includes day")
    if (fixed := {"kpi": "hour", "source": "id"}.get(kind)) and grain != (fixed,):
        raise ValueError(f"the grain of a {kind} is {fixed}")
    if env and kind != "source":
        raise ValueError("only a source takes env")
    view = next(iter(views), f"SELECT * FROM {name}_state FINAL") if kind == "live" else ""
    return Mart(name, cast(Kind, kind), grain, reads, select, view, env, " ".join(about).strip(), file)


def _statements(text: str) -> list[str]:
    """Without comments, so that rewording one does not set off a backfill."""
    bare = _TOKEN.sub(lambda t: {"-": "", "/": " ", ";": "\0"}.get(t[0][0], t[0]), text)
    return [re.sub(r"\s*\n(\s*\n)*", "\n", part).strip() for part in bare.split("\0") if part.strip()]
