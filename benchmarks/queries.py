"""The named queries on 10 million events, against the same answers from gold.

The events pass through bronze's rules straight into gold, since only gold and the marts are measured here.
"""

import subprocess
import sys
from pathlib import Path
from statistics import median
from string import Template

from benchmarks.rig import LIVE_RATE, START_US, poll, report, seconds
from jetstream_ingest.clickhouse.client import JSON_SETTINGS
from jetstream_ingest.marts.named import named_queries
from jetstream_ingest.simulator.traffic import generate
from tests.support.harness import Database

EVENTS = 10_000_000
WRITERS = 2
TEN_TIMES = ("when_people_use_bluesky", "top_event_types", "top_event_types_by_users")
_URI = "concat('at://', did, '/app.bsky.feed.post/', rkey) AS uri"
PIECES = {
    "inactive": "SELECT did FROM bluesky WHERE kind = 'account' GROUP BY did "
    "HAVING NOT argMax(data.account.active.:Bool, bluesky_ts)",
    "deleted": f"SELECT {_URI} FROM bluesky WHERE collection = 'app.bsky.feed.post' AND operation = 'delete'",
    "posts": f"SELECT {_URI}, data.commit.record.text.:String AS text FROM bluesky "
    "WHERE collection = 'app.bsky.feed.post' AND operation = 'create'",
}


def write_share(folder, share):
    """One writer's stretch of the traffic."""
    count = EVENTS // WRITERS
    start_us = START_US + share * count * 10**6 // LIVE_RATE
    settings = ", ".join(f"{name} = {value}" for name, value in JSON_SETTINGS.items())
    batch = []
    for _, frame in generate(seed=share, start_us=start_us, rate=LIVE_RATE, count=count, mess=False):
        batch.append(frame.decode())
        if len(batch) == 100_000:
            Database(folder).rows(
                f"INSERT INTO way_in (data) SETTINGS {settings} FORMAT JSONAsObject\n" + "\n".join(batch)
            )
            batch.clear()


def fill(db):
    db.drop()
    db.cli("migrate")
    db.rows("CREATE TABLE way_in AS bluesky_raw ENGINE = Null")
    db.rows("CREATE MATERIALIZED VIEW way_in_mv TO bluesky AS SELECT data, kind, bluesky_ts, dedup_hash FROM way_in")
    writers = [subprocess.Popen([sys.executable, "-m", __name__, db.location, str(share)]) for share in range(WRITERS)]
    assert not any(writer.wait() for writer in writers)


def run(rig):
    _, db = rig.engine(rig.cache / "queries")
    if "way_in" not in db.tables() or db.count() != EVENTS:
        fill(db)
    db.cli("flush")
    poll(lambda: not db.count("system.merges"))
    for statement in Path(__file__).with_name("from_gold.sql").read_text().split("\n\n")[1:]:
        for name in statement.partition("\n")[0].split()[1:]:
            collection = f"app.bsky.feed.{'repost' if 'reposted' in name else 'like'}"
            named = named_queries()[name].sql.replace("{limit:UInt32}", "10").replace("{topic:String}", "'clickhouse'")
            compare(db, name, named, Template(statement).substitute(PIECES, collection=collection))
    sizes = (
        "SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND table NOT IN ('bluesky', 'etl_runs', 'etl_state')"
    )
    report("the marts' bytes an event", round(db.value(sizes) / EVENTS))


def compare(db, name, named, from_gold):
    assert db.rows(named) == db.rows(from_gold), name
    runs = [(seconds(lambda: db.rows(named)), seconds(lambda: db.rows(from_gold))) for _ in range(5)]
    ours, gold = map(median, zip(*runs, strict=True))
    figure = f"{ours * 1e3:,.0f} ms against {gold * 1e3:,.0f}, {gold / ours:.1f} times as fast"
    if name == "total_events":  # it is gold's own count, so any difference is noise
        report(name, figure)
    else:
        wanted = 10 if name in TEN_TIMES else 1
        report(name, figure, f"at least {wanted}", gold / ours >= wanted)


if __name__ == "__main__":
    write_share(sys.argv[1], int(sys.argv[2]))
