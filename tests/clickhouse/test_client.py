"""The ClickHouse client, against real servers and ones that misbehave."""

import asyncio
import contextlib
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from structlog.testing import capture_logs

from jetstream_ingest.clickhouse import client, transport
from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.errors import Unavailable
from jetstream_ingest.settings import Settings
from tests.support.harness import Database, in_warehouse
from tests.support.proxy import Proxy

ERROR = b"Code: 241. DB::Exception: Out of memory, hunter2. (MEMORY_LIMIT_EXCEEDED) (version 25.8.1.1)\n"
CALLS = {
    "rows": lambda warehouse: warehouse.rows("SELECT 1"),
    "long rows": lambda warehouse: warehouse.rows("SELECT 1" + " + 1" * 200),
    "stream": lambda warehouse: anext(warehouse.stream("SELECT 1", form="TSV"), None),
    "output": lambda warehouse: warehouse.output("SELECT 1", form="TSV"),
    "execute": lambda warehouse: warehouse.execute("DROP TABLE t"),
    "insert": lambda warehouse: warehouse.insert("t", "TSV", [b"1"]),
    "write_gold": lambda warehouse: warehouse.write_gold("INSERT INTO bluesky SELECT 1"),
}


@contextlib.asynccontextmanager
async def connected(answer, version=lambda: "25.8.1.1", **settings):
    requests = []

    async def handle(request):
        if await request.read() == b"SELECT version()\n":
            return web.Response(text=f"{version()}\n")
        requests.append(request)
        return answer()

    app = web.Application()
    app.router.add_post("/{path:.*}", handle)
    async with Server(app, host="127.0.0.1") as server:
        settings["clickhouse"] = str(server.make_url("/"))
        async with ClickHouse(Settings(clickhouse_user="me", clickhouse_password="hunter2", **settings)) as warehouse:
            yield warehouse, requests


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
    assert sent == [["auto", None, None]] * (len(CALLS) - 1) + [["auto", "0", "1"]]


@pytest.fixture
def empty(db):
    db.rows(f"CREATE DATABASE {db.name}", "system")
    return db


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr(transport, "_PROBE_SECONDS", 0.3)


def sleep(seconds):
    return f"SELECT sum(sleepEachRow(0.1)) FROM numbers({seconds * 10}) SETTINGS max_block_size = 1"


RANGES = " OR ".join(f"number BETWEEN {4 * i} AND {4 * i + 1}" for i in range(1500))


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (f"SELECT count() FROM numbers(8000) WHERE {RANGES}", 3000),
        ("SELECT 1 + " + "(" * 120 + "1" + ")" * 120, 2),
        ("(SELECT 3)", 3),
        ("SELECT 4 -- a comment", 4),
        ("SELECT 5;", 5),
        ("SELECT 6 AS exception", 6),
        ("SELECT unhex('ff')", "\ufffd"),
    ],
    ids=["long", "deep", "in brackets", "comment", "semicolon", "named like an error", "not UTF-8"],
)
def test_a_read_may_be_any_sql(empty, sql, expected):
    assert in_warehouse(empty, lambda warehouse: warehouse.value(sql)) == expected


def test_parameters_too_long_for_a_url_arrive_unchanged(empty):
    names = [f"did:plc:{i:024}'\\\n\té{{n:UInt8}}" for i in range(30_000)]
    params = {"names": names, "text": "".join(names[:99]), "n": 7}
    sql = "SELECT ({names:Array(String)}, /* it's */ { text : String }, {n:UInt8}, '{text:String}') AS found"
    assert in_warehouse(empty, lambda warehouse: warehouse.value(sql, params)) == [*params.values(), "{text:String}"]


def test_a_gold_write_says_that_it_waits_and_gives_up_in_the_end(empty, monkeypatch):
    monkeypatch.setattr(client, "_QUIET_WAIT_SECONDS", 0)
    monkeypatch.setattr(client, "_MAX_WAIT_SECONDS", 0.5)

    async def two_writes(warehouse):
        writes = [warehouse.write_gold(f"{sleep(2)} FORMAT Null") for _ in range(2)]
        return await asyncio.gather(*writes, return_exceptions=True)

    with capture_logs() as logs:
        (failure,) = [str(one) for one in in_warehouse(empty, two_writes) if isinstance(one, Unavailable)]
    assert "another write to gold is still running" in failure
    assert f"KILL QUERY WHERE query_id = 'jetstream-ingest-gold-{empty.name}'" in failure
    assert [entry["event"] for entry in logs] == ["Waiting for another write"]


@pytest.mark.parametrize("call", ["value", "write_gold"])
def test_a_long_statement_outlasts_the_probes(empty, quick_probes, call):
    with Proxy(empty.location) as proxy:
        probed = proxy.watch(b"replace_running_query=0&wait_end_of_query=1 ")
        sql = sleep(2) if call == "value" else f"{sleep(2)} FORMAT Null"
        through = Database(proxy.url, empty.name)
        assert in_warehouse(through, lambda warehouse: getattr(warehouse, call)(sql)) == 0
        assert probed.is_set()


@pytest.mark.parametrize(("call", "words"), [("rows", b"SELECT 2"), ("execute", b"DROP TABLE t")])
def test_a_statement_whose_connection_went_silent_is_given_up(empty, quick_probes, call, words):
    with Proxy(empty.location) as proxy:
        proxy.intercept(words, b"")
        with pytest.raises(Unavailable, match="the statement no longer runs"):
            in_warehouse(Database(proxy.url, empty.name), lambda warehouse: getattr(warehouse, call)(words.decode()))
        assert proxy.fired["intercept"] == 1


async def test_on_a_cluster_a_replica_that_does_not_know_the_statement_proves_nothing(empty, quick_probes):
    with Proxy(empty.location) as proxy:
        proxy.intercept(b"DROP TABLE t", b"")
        settings = Settings(clickhouse=proxy.url, database=empty.name, topology="cloud", **getattr(empty, "login", {}))
        async with ClickHouse(settings) as warehouse:
            statement = asyncio.create_task(warehouse.execute("DROP TABLE t"))
            for _ in range(5):
                assert await asyncio.to_thread(proxy.watch(b"replace_running_query=0&wait_end_of_query=1 ").wait, 30)
            assert not statement.done()
            proxy.refuse()
            with pytest.raises(Unavailable):
                await statement


async def test_connections_to_a_server_have_keepalive():
    async with connected(web.Response) as (warehouse, _):
        await warehouse.execute("DROP TABLE t")
        ((connection, _),), *_ = warehouse._transport.session.connector._conns.values()
        assert connection.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


@pytest.mark.parametrize("by_select", [False, True], ids=["rows", "INSERT SELECT"])
def test_a_repeated_insert_is_never_dropped_as_a_copy(empty, by_select):
    empty.rows(
        "CREATE TABLE t (v String) ENGINE = MergeTree ORDER BY v SETTINGS non_replicated_deduplication_window = 9"
    )

    async def write(warehouse):
        for value in "ABA":
            if by_select:
                await warehouse.execute(f"INSERT INTO t SELECT '{value}' ORDER BY ALL")
            else:
                await warehouse.insert("t", "TSV", [value.encode()])

    in_warehouse(empty, write)
    assert empty.rows("SELECT v FROM t ORDER BY _block_number") == [("A",), ("B",), ("A",)]


async def test_settings_follow_the_version_which_is_asked_again_after_a_lost_connection():
    def answer():
        if len(requests) == 2:
            requests[-1].transport.abort()
        return web.Response()

    async with connected(answer, iter(["25.8.1.1", "26.2.1.1"]).__next__, topology="cloud") as (warehouse, requests):
        await warehouse.execute("DROP TABLE t")
        with pytest.raises(Unavailable, match="did not answer"):
            await warehouse.execute("DROP TABLE t")
        await warehouse.execute("DROP TABLE t")
    assert [request.query.get("deduplicate_insert") for request in requests] == [None, None, "disable"]
    assert {request.query["alter_sync"] for request in requests} == {"2"}


@pytest.mark.parametrize(
    ("version", "words"),
    [("25.3.6.56", "version 25.3.6.56, which is too old: upgrade it to 25.8"), ("<html>", "not answer as ClickHouse")],
)
async def test_an_old_server_is_refused_before_any_statement(version, words):
    async with connected(web.Response, lambda: version) as (warehouse, requests):
        with pytest.raises(Unavailable, match=words):
            await warehouse.execute("DROP TABLE t")
    assert not requests


@pytest.mark.parametrize(
    ("missing", "grant"),
    [
        ("SELECT(name, rows) ON system.parts", "SELECT(name, rows) ON system.parts"),
        ("SELECT for at least one column on system.parts", "SELECT on system.parts"),
        ("CREATE DATABASE ON bluesky.*", "CREATE DATABASE ON bluesky.*"),
    ],
)
async def test_a_missing_grant_is_named_in_the_remedy(missing, grant):
    body = (
        "Code: 497. DB::Exception: me: Not enough privileges. To execute this query, it's necessary to have the grant "
        f"{missing}. (ACCESS_DENIED) (version 26.7.1.1)"
    )
    async with connected(lambda: web.Response(text=body, status=403)) as (warehouse, _):
        with pytest.raises(Unavailable) as raised:
            await warehouse.value("SELECT 1")
    assert str(raised.value).endswith(f"run: GRANT {grant} TO <clickhouse_user>")
