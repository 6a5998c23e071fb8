import asyncio
import base64
import hashlib
import json
import re
import socket
import subprocess
import time
from html.parser import HTMLParser

import aiohttp

from jetstream_ingest.archive.catalog import Archive
from jetstream_ingest.batch import Gap
from jetstream_ingest.clickhouse.client import ClickHouse, literal
from jetstream_ingest.clock import SECOND, iso, now_us
from jetstream_ingest.daemon.health import Health
from jetstream_ingest.settings import Settings
from jetstream_ingest.web import endpoints
from jetstream_ingest.web.page_sources import Shared
from tests.support.harness import COMMAND, wait_for

MARKUP = "</td><script>alert(1)</script><img src=x>"


class Page(HTMLParser):
    """What a browser would make of the document: its elements and its text."""

    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self._words = html, set(), []
        self.feed(html)
        self.text = " ".join(self._words)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self._words += data.split()


def closed_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


async def look(role="leader", problems=(), **options):
    """Serve the endpoints in this process, and fetch the page once every read has answered."""
    settings = Settings(listen=f"127.0.0.1:{closed_port()}", **{"archive": "none"} | options)
    health = Health(settings)
    health.role, health.problems, health.connected = role, dict(problems), role == "leader"
    archive = Archive(settings.archive) if settings.has_archive else None
    async with (
        ClickHouse(settings) as warehouse,
        endpoints.serve(settings, health, archive, warehouse),
        aiohttp.ClientSession(raise_for_status=True) as session,
    ):
        while True:
            async with session.get(f"http://{settings.listen}/") as response:
                if "Waiting for an answer" not in (html := await response.text()):
                    return Page(html), response.headers


def test_markup_in_an_event_or_an_error_stays_text(db):
    time_us = now_us() - 60 * SECOND
    commit = {"operation": "create", "collection": f"event{MARKUP}", "rkey": "a", "record": {"createdAt": iso(time_us)}}
    db.load([json.dumps({"did": "did:plc:a", "time_us": time_us, "kind": "commit", "commit": commit}).encode(), b"{"])
    db.flush()
    db.rows(
        "INSERT INTO etl_runs (job, name, started_at, status, error) "
        f"SELECT 'mart', 'broken', now(), 'failed', {literal(f'run{MARKUP}')}"
    )

    page, _ = asyncio.run(look(problems={"feed": f"host{MARKUP}"}, clickhouse=db.location, database=db.name))

    assert not page.tags & {"script", "img"}
    for source in ("event", "run", "host"):
        assert source + MARKUP in page.text
    assert "in gold, by event time" in page.text
    assert "malformed 1" in page.text
    assert "silver 1" in page.text
    assert "Shown once the marts are built" in page.text


def test_a_mart_that_cannot_be_read_costs_only_its_own_panel(db):
    db.rows(f"CREATE DATABASE {db.name}", "system")
    db.rows("CREATE VIEW events_per_hour_of_day AS SELECT 1 AS unexpected")
    db.rows("CREATE VIEW bluesky AS SELECT now() - 5 AS bluesky_ts, 'commit' AS kind, 'app.test.item' AS collection")

    page, _ = asyncio.run(look(clickhouse=db.location, database=db.name))

    assert "app.test.item 1" in page.text
    assert "Needs attention" in page.text


async def test_a_standby_does_not_start_the_embedded_engine(tmp_path):
    page, _ = await look("standby", clickhouse=str(tmp_path / "engine"))

    assert "See the leader's page" in page.text
    assert not (tmp_path / "engine").exists()


async def test_the_policy_allows_the_inline_style_and_nothing_from_elsewhere(tmp_path):
    page, headers = await look("standby", clickhouse=str(tmp_path / "engine"))

    digest = hashlib.sha256(re.search(r"<style>(.*)</style>", page.html, re.DOTALL)[1].encode()).digest()
    allowed = f"default-src 'none'; style-src 'sha256-{base64.b64encode(digest).decode()}';"
    assert headers["Content-Security-Policy"].startswith(allowed)
    assert not re.search(r"style=|(src|href)=\"(https?:)?//", page.html)


async def test_many_viewers_share_one_read():
    reads = []

    async def read():
        reads.append(1)
        await asyncio.sleep(0)
        return {"gaps": []}

    shared = Shared(read)
    assert not reads
    assert await asyncio.gather(*(shared.get() for _ in range(20))) == [{"gaps": []}] * 20
    assert len(reads) == 1


def test_the_page_is_useful_while_clickhouse_is_down(daemon, tmp_path):
    from_us = (int(time.time()) - 7200) * SECOND
    Archive(str(tmp_path / "archive")).save_gap(Gap(from_us, from_us + 600 * SECOND, "retention"))
    simulate = [*COMMAND, "simulate", "--listen", "127.0.0.1:0", "--rate", "20", "--seed", "1"]
    with subprocess.Popen(simulate, stdout=subprocess.PIPE, text=True) as feed:
        try:
            running = daemon(
                *("--jetstream", feed.stdout.readline().strip(), "--archive", tmp_path / "archive"),
                *("--clickhouse", f"http://127.0.0.1:{closed_port()}"),
                env={"JETSTREAM_INGEST_CLICKHOUSE_PASSWORD": "not-for-the-page"},
            )
            wait_for(lambda: running.metric("events_in_total"), "events")
            wait_for(lambda: "Not known just now" not in running.get("/")[1], "the archive's gaps")
            html = wait_for(lambda: "check that it is running" in (html := running.get("/")[1]) and html)
        finally:
            feed.kill()

    page = Page(html)
    assert "Needs attention" in page.text
    assert re.search(r"Feed read from Jetstream [\d.]+ s", page.text)
    assert 'aria-label="Events a minute"' in html
    assert html.count('<li class="bad">') == 2  # bronze and gold
    assert "retention 10 min" in page.text
    assert "not-for-the-page" not in html
