"""From the feed to bluesky_live and to gold, at 2,000 events a second, with the default settings.

An event's latency runs from its time_us to the end of the first query that sees it, so the polling counts against us.
"""

import time

from benchmarks.rig import report
from tests.harness import Database, wait_for

RATE = 2000
SECONDS = 190
TARGETS = {"bluesky_live": 2, "bluesky": 70}


def start(rig):
    """A daemon on a live feed, past its first marts. Returns it, its database and its folder."""
    folder = rig.folder()
    daemon = rig.daemon(rig.feed("--rate", RATE), folder=folder)
    db = Database(folder / "data/clickhouse")
    wait_for(lambda: "likes_per_post_about_clickhouse" in db.tables(), "the marts")
    return daemon, db, folder


def run(rig):
    _, db, _ = start(rig)
    started = time.time()
    seen, latencies = dict.fromkeys(TARGETS, started), {table: [] for table in TARGETS}
    while time.time() < started + SECONDS:
        for table in TARGETS:
            recent = f"bluesky_ts > toDateTime({int(seen[table])}) - 5"
            newest = db.value(f"SELECT toUnixTimestamp64Micro(max(scrape_ts)) FROM {table} WHERE {recent}") / 1e6
            now = time.time()
            while seen[table] + 0.01 <= newest:  # events are spread evenly, so sample them every 10 ms
                seen[table] += 0.01
                latencies[table].append(now - seen[table])
        time.sleep(0.1)
    for table, target in TARGETS.items():
        ordered = sorted(latencies[table])
        median, p99 = ordered[len(ordered) // 2], ordered[len(ordered) * 99 // 100]
        report(f"to {table}", f"median {median:.2f} s, p99 {p99:.2f} s", f"p99 under {target} s", p99 < target)
