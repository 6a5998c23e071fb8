"""The embedded engine's process: chDB behind the part of ClickHouse's HTTP interface that the client uses.

Started by `launcher.Engine` as `python -m jetstream_ingest.clickhouse.server FOLDER MEMORY_MB`.
"""

import asyncio
import contextlib
import ctypes
import fcntl
import importlib
import importlib.util
import os
import re
import signal
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from jetstream_ingest.clickhouse.launcher import ALREADY_RUNNING, PRIVATE, SOCKET

_NOT_SETTINGS = {"query", "query_id", "database", "default_format", "wait_end_of_query"}
_CONFIG = """<clickhouse>
  <max_server_memory_usage>{memory}</max_server_memory_usage>
  <mark_cache_size>{cache}</mark_cache_size>
  <primary_index_cache_size>{cache}</primary_index_cache_size>
  <query_condition_cache_size>0</query_condition_cache_size>
  <max_table_size_to_drop>0</max_table_size_to_drop>
  <max_partition_size_to_drop>0</max_partition_size_to_drop>
  <zookeeper><implementation>testkeeper</implementation></zookeeper>
</clickhouse>"""


def _import_connect() -> Any:
    """Import chDB without its `__init__`, which starts and stops an engine. S3Queue streams only in the first one."""
    spec = importlib.util.find_spec("chdb")
    assert spec and spec.origin, "chdb-core is not installed"
    if sys.platform == "linux":
        for library in Path(spec.origin).parent.glob("_chdb*.so"):
            ctypes.CDLL(str(library), mode=sys.getdlopenflags() | os.RTLD_DEEPBIND)
    sys.modules["chdb"] = importlib.util.module_from_spec(spec)
    importlib.import_module("chdb._chdb")
    return importlib.import_module("chdb.state.sqlitelike").connect


class Server:
    def __init__(self, connect: Any, location: str) -> None:
        self._connect = partial(connect, location)
        self._keep_open = self._connect()
        self._threads = ThreadPoolExecutor(16)
        self._running: set[str] = set()

    async def handle(self, request: web.Request) -> web.Response:
        body, query_id = await request.read(), request.query.get("query_id", "")
        if query_id in self._running:
            return _failure(f"Code: 216. DB::Exception: Query with id = {query_id} is already running.")
        if query_id:
            self._running.add(query_id)
        try:
            output, rows = await asyncio.wrap_future(self._threads.submit(self.run, request.query, body))
        except Exception as error:  # chDB raises several types, and none of them is a reason to stop serving
            return _failure(str(error))
        finally:
            self._running.discard(query_id)
        return web.Response(body=output, headers={"X-ClickHouse-Summary": f'{{"written_rows":"{rows}"}}'})

    def run(self, options: Mapping[str, str], body: bytes) -> tuple[bytes, int]:
        """One statement, on a connection of its own: those take a millisecond, and run in parallel."""
        params = {key.removeprefix("param_"): value for key, value in options.items() if key.startswith("param_")}
        settings = {key: value for key, value in options.items() if key not in _NOT_SETTINGS and key[:6] != "param_"}
        quoted = {key: value.replace("\\", "\\\\").replace("'", "\\'") for key, value in settings.items()}
        prelude = [f"USE `{options.get('database', 'default')}`"]
        prelude += ["SET " + ", ".join(f"{key} = '{value}'" for key, value in quoted.items())] if quoted else []
        with self._connect() as connection:
            connection.query("; ".join(prelude))
            if insert := re.fullmatch(r"(.*)\sFORMAT (\w+)", options.get("query", ""), re.DOTALL):
                with connection.send_insert(insert[1], insert[2]) as stream:
                    stream.append(body)
                    return b"", stream.finish().rows_written
            sql = options.get("query") or body.decode()
            result = connection.query(sql, options.get("default_format", "TabSeparated"), params=params)
            return result.bytes(), result.rows_written()


def _failure(message: str) -> web.Response:
    code = re.search(r"Code: (\d+)\..*", message, re.DOTALL)
    headers = {"X-ClickHouse-Exception-Code": code[1] if code else "1002"}
    return web.Response(status=500, body=(code[0] if code else message).encode(errors="replace"), headers=headers)


async def _serve(server: Server, private: Path) -> None:
    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/", server.handle)
    runner = web.AppRunner(app, access_log=None, max_line_size=1 << 20, shutdown_timeout=2)
    await runner.setup()
    (private / SOCKET).unlink(missing_ok=True)
    with contextlib.chdir(private):  # a socket's path may be only about 100 bytes long
        await web.UnixSite(runner, SOCKET).start()
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, stop.set)
    await stop.wait()
    await runner.cleanup()


def _end_with_parent() -> None:
    os.read(0, 1)  # the parent holds the pipe's other end, and never writes
    os._exit(0)


def main(folder: Path, memory_mb: int) -> None:
    # A service manager may signal every process of the unit, but the parent needs us while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    private = folder / PRIVATE
    with (private / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(ALREADY_RUNNING)
        config = private / "config.xml"
        config.write_text(_CONFIG.format(memory=memory_mb << 20, cache=memory_mb << 15))
        server = Server(_import_connect(), f"{folder}?config-file={config}")
        asyncio.run(_serve(server, private))
        os._exit(0)  # everything acknowledged is on disk, and an orderly close would wait for running merges


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
