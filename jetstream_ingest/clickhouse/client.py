"""The one way to ClickHouse, whether a server or the embedded engine. Every failure is `Unavailable`."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import aiohttp
import orjson
from aiochclient import ChClient

from jetstream_ingest.clickhouse.launcher import Engine
from jetstream_ingest.errors import Unavailable, printable
from jetstream_ingest.settings import Settings

Params = Mapping[str, object]
_T = TypeVar("_T")

JSON_SETTINGS = {
    # Without these, text that looks like a date is rewritten, and a repeated or dotted key fails the insert.
    "input_format_try_infer_dates": "0",
    "input_format_try_infer_datetimes": "0",
    "type_json_skip_duplicated_paths": "1",
    "json_type_escape_dots_in_keys": "1",
}
_SETTINGS = JSON_SETTINGS | {
    "wait_end_of_query": "1",
    "http_write_exception_in_output_format": "0",
    "output_format_json_quote_64bit_integers": "0",
    "session_timezone": "UTC",
    "async_insert": "0",
    "insert_deduplicate": "0",  # after a crash it would swallow the retry that fills the views
    "input_format_allow_errors_num": "0",
    "input_format_allow_errors_ratio": "0",
    "materialized_views_ignore_errors": "0",
    "max_partitions_per_insert_block": "0",
    "mutations_sync": "2",
    "max_query_size": str(16 << 20),  # a year of windows, by name
}
_TOPOLOGY = {
    "single": {},
    # Without the second, every mart build would wait for a replica that is down.
    "replicated": {"insert_quorum": "auto", "distributed_ddl_output_mode": "throw_only_active"},
    "cloud": {"select_sequential_consistency": "1"},
}
# For gold alone: Keeper then remembers a table's last part, which stands in the way of dropping or replacing it.
_READ_OWN_WRITES = {"insert_quorum_parallel": "0", "select_sequential_consistency": "1"}
_ANOTHER_WRITE_RUNS = (216, 286)  # the same query_id; an insert that still waits for its quorum
_SHORT_SECONDS = 120
_LONG_SECONDS = 6 * 3600  # a backfill or a deletion sends nothing until it is done
_REMEDIES = {
    (192, 193, 194, 516): "Check clickhouse_user and clickhouse_password",
    (164, 497): "Grant the user ALL on the database",
    (81,): "If the database is new, `migrate` creates it",
    (241,): "Give ClickHouse more memory (engine_memory_mb, if embedded)",
    (243,): "Free space on ClickHouse's disk",
}
_LATE_ERROR = re.compile(rb"Code: \d+\. DB::\w*Exception: .*\(version [^\n]*\s*(\d+ \w+\s+__exception__\s*)?\Z", re.S)


class ClickHouseError(Unavailable):
    """ClickHouse answered with an error."""

    def __init__(self, words: str, code: int = 0) -> None:
        found = re.search(r"Code: (\d+)\..*", words, re.DOTALL)
        self.code = code or (int(found[1]) if found else 0)
        self.words = re.sub(r"\s+", " ", re.sub(r"\(version .*", "", found[0] if found else words)).strip()
        remedy = next((f" {remedy}." for codes, remedy in _REMEDIES.items() if self.code in codes), "")
        super().__init__(f"ClickHouse: {printable(self.words[:700])}{remedy}")


def literal(value: object) -> str:
    """A value as SQL, for the few places that take no parameter."""
    if isinstance(value, str):
        return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
    return f"[{','.join(map(literal, value))}]" if isinstance(value, Iterable) else str(value)


def tsv(text: bytes) -> bytes:
    return text.replace(b"\\", b"\\\\").replace(b"\t", b"\\t").replace(b"\n", b"\\n").replace(b"\r", b"\\r")


def _parameter(value: object) -> str:
    return tsv(value.encode(errors="replace")).decode() if isinstance(value, str) else literal(value)


async def _body(lines: Sequence[bytes]) -> AsyncIterator[bytes]:
    """In pieces, so that a large insert is not in memory twice."""
    for start in range(0, len(lines), 200):
        yield b"\n".join([*lines[start : start + 200], b""])


class ClickHouse:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._url = settings.clickhouse
        self._engine = None if "://" in self._url else Engine(Path(self._url), settings.engine_memory_mb)
        password = settings.secret("clickhouse_password")
        self._secrets = {password, settings.secret("s3queue_secret"), settings.secret("s3queue_key_id")}
        headers = {"X-ClickHouse-User": settings.clickhouse_user} | ({"X-ClickHouse-Key": password} if password else {})
        if self._engine:
            self._url = "http://engine/"
        self._session = aiohttp.ClientSession(
            # A server closes idle connections after a few seconds, and a request on one of those fails.
            connector=aiohttp.UnixConnector(str(self._engine.socket), force_close=True)
            if self._engine
            else aiohttp.TCPConnector(keepalive_timeout=2),
            headers=headers,
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SHORT_SECONDS),
            raise_for_status=self._raise_for_error,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()
        if self._engine:
            await self._engine.close()

    def keep_secret(self, secrets: Iterable[str]) -> None:
        """Blank these out of every error, since ClickHouse quotes statements back."""
        self._secrets.update(secrets)

    async def rows(self, sql: str, params: Params | None = None, *, database: str = "") -> list[dict[str, Any]]:
        """The result of a short read."""
        client = ChClient(self._session, self._url, json=orjson, **self._options(params, {}, database))

        async def fetch() -> list[dict[str, Any]]:
            try:
                rows: list[dict[str, Any]] = await client.fetch(sql, json=True)
            except (orjson.JSONDecodeError, AssertionError) as error:  # how aiochclient meets an error after a 200
                raise self._error(getattr(error, "doc", "the answer was cut short")) from None
            if rows and rows[-1].keys() == {"exception"}:
                raise self._error(rows[-1]["exception"])
            return rows

        return await self._send(fetch)

    async def value(self, sql: str, params: Params | None = None) -> Any:
        """The one value of a short read."""
        ((value,),) = (row.values() for row in await self.rows(sql, params))
        return value

    async def output(
        self, sql: str, params: Params | None = None, *, form: str, database: str = "", **settings: str
    ) -> bytes:
        """The result of any statement, however long it takes, in one of ClickHouse's output formats."""
        body, _ = await self._post(self._options(params, settings | {"default_format": form}, database), [sql.encode()])
        if late := _LATE_ERROR.search(body[-16384:]):
            raise self._error(late[0].decode(errors="replace"))
        return body

    async def execute(self, sql: str, params: Params | None = None, *, database: str = "", **settings: str) -> int:
        """Run a statement that has no result. Returns the rows it wrote."""
        return await self._write(self._options(params, settings, database), [sql.encode()])

    async def insert(self, into: str, form: str, rows: Sequence[bytes], **settings: str) -> None:
        """Each row goes on a line of its own."""
        options = self._options(None, settings | {"query": f"INSERT INTO {into} FORMAT {form}"})
        await self._write(options, rows, _SHORT_SECONDS)

    async def write_gold(self, sql: str) -> int:
        """Change gold, after any other such statement has ended, even one whose client has died."""
        settings = {"query_id": f"jetstream-ingest-gold-{self.settings.database}"}
        if self.settings.topology == "replicated":
            settings |= _READ_OWN_WRITES
        return await self._write(self._options(None, settings), [sql.encode()])

    def _options(self, params: Params | None, settings: Mapping[str, str], database: str = "") -> dict[str, str]:
        return {
            **_SETTINGS,
            **_TOPOLOGY[self.settings.topology],
            **settings,
            **{f"param_{name}": _parameter(value) for name, value in (params or {}).items()},
            "database": database or self.settings.database,
        }

    async def _write(self, options: dict[str, str], lines: Sequence[bytes], seconds: int = _LONG_SECONDS) -> int:
        while True:
            try:
                body, summary = await self._post(options, lines, seconds)
            except ClickHouseError as error:
                if error.code not in _ANOTHER_WRITE_RUNS:
                    raise
                await asyncio.sleep(0.2)
                continue
            # A write has nothing to say, but for the status of DDL on a cluster.
            if b"Exception" in body or (body.strip() and self.settings.topology == "single"):
                raise self._error(body.decode(errors="replace"))
            return int(orjson.loads(summary).get("written_rows", 0))

    async def _post(
        self, options: dict[str, str], lines: Sequence[bytes], seconds: int = _LONG_SECONDS
    ) -> tuple[bytes, str]:
        async def post() -> tuple[bytes, str]:
            timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=10)
            headers = {"Content-Length": str(sum(map(len, lines)) + len(lines))}
            request = self._session.post(self._url, params=options, data=_body(lines), headers=headers, timeout=timeout)
            async with request as response:
                return await response.read(), response.headers.get("X-ClickHouse-Summary", "{}")

        return await self._send(post)

    async def _send(self, request: Callable[[], Awaitable[_T]]) -> _T:
        try:
            try:
                return await request()
            except aiohttp.ClientConnectorError:
                if not self._engine:
                    raise
                await self._engine.ensure_running()
                return await request()
        except (aiohttp.ClientError, OSError) as error:
            # The text of aiohttp's other errors holds the URL, and with it the parameters.
            cause = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
            raise Unavailable(
                f"ClickHouse at {self.settings.clickhouse} did not answer ({cause}): check that it is running"
            ) from None

    async def _raise_for_error(self, response: aiohttp.ClientResponse) -> None:
        code = response.headers.get("X-ClickHouse-Exception-Code", "")
        if code or response.status != 200:
            words = (await response.read())[-65536:].decode(errors="replace")
            raise self._error(words if code else f"HTTP {response.status} {words}", int(code or 0))

    def _error(self, words: str, code: int = 0) -> ClickHouseError:
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            # Whole words only: blanking a short secret inside other words would give it away.
            for spelling in (literal(secret)[1:-1], secret):
                words = re.sub(rf"(?<![A-Za-z0-9]){re.escape(spelling)}(?![A-Za-z0-9])", "[hidden]", words)
        return ClickHouseError(words, code)
