"""The ClickHouse client against servers that misbehave, and the embedded engine's process."""

import contextlib
import stat
import subprocess

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.errors import Unavailable
from jetstream_ingest.settings import Settings
from tests.support.harness import COMMAND

ERROR = b"Code: 241. DB::Exception: Out of memory, hunter2. (MEMORY_LIMIT_EXCEEDED) (version 25.8.1.1)\n"
CALLS = {
    "rows": lambda warehouse: warehouse.rows("SELECT 1"),
    "output": lambda warehouse: warehouse.output("SELECT 1", form="TSV"),
    "execute": lambda warehouse: warehouse.execute("DROP TABLE t"),
    "insert": lambda warehouse: warehouse.insert("t", "TSV", [b"1"]),
    "write_gold": lambda warehouse: warehouse.write_gold("INSERT INTO bluesky SELECT 1"),
}


@contextlib.asynccontextmanager
async def connected(answer, **settings):
    requests = []

    async def handle(request):
        requests.append(request)
        return answer()

    app = web.Application()
    app.router.add_post("/{path:.*}", handle)
    async with Server(app, host="127.0.0.1") as server:
        settings["clickhouse"] = str(server.make_url("/"))
        async with ClickHouse(Settings(clickhouse_user="me", clickhouse_password="hunter2", **settings)) as client:
            yield client, requests


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "answer",
    [
        lambda: web.Response(body=b'{"1":1}\n' + ERROR),
        lambda: web.Response(body=ERROR, headers={"X-ClickHouse-Exception-Code": "241"}),
        lambda: web.Response(body=ERROR, status=500),
    ],
    ids=["after a 200", "in a header", "as a 500"],
)
async def test_an_error_is_an_error_however_it_arrives_and_holds_no_password(call, answer):
    async with connected(answer) as (warehouse, requests):
        with pytest.raises(Unavailable, match=r"Out of memory, \[hidden\]"):
            await CALLS[call](warehouse)
    (request,) = requests
    assert (request.headers["X-ClickHouse-User"], request.headers["X-ClickHouse-Key"]) == ("me", "hunter2")
    assert "hunter2" not in request.path_qs


async def test_on_a_cluster_writes_wait_for_a_quorum_and_a_gold_write_sees_the_earlier_ones():
    async with connected(web.Response, topology="replicated") as (warehouse, requests):
        for call in CALLS.values():
            await call(warehouse)
    keys = ("insert_quorum", "insert_quorum_parallel", "select_sequential_consistency")
    sent = [[request.query.get(key) for key in keys] for request in requests]
    assert sent == [["auto", None, None]] * 4 + [["auto", "0", "1"]]


def test_commands_share_one_private_engine_in_a_folder_with_a_long_name(tmp_path):
    folder = tmp_path / ("a long näme " * 12).strip()
    command = [*COMMAND, "query", "SELECT 6 * 7", "--format", "TSV", "--clickhouse", folder]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert [(process.communicate()[0], process.returncode) for process in both] == [(b"42\n", 0)] * 2
    assert stat.S_IMODE((folder / ".engine").stat().st_mode) == 0o700
