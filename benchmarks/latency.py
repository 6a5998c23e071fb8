"""From the feed to bluesky_live and to gold, at 2,000 events a second, with the default settings.

An event's latency runs from its time_us to the end of the first query that sees it, so the polling counts against us.
The view has an event from the moment silver has, and is too costly to poll, so silver is polled and the view checked.
"""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.rig import report
from tests.support.harness import Database, wait_for

RATE = 2000
SECONDS = 190
TARGETS = {"bluesky_dedup": ("bluesky_live", 2), "bluesky": ("gold", 70)}


def start(rig, rate=RATE):
    """A daemon on a live feed, past its first marts. Returns it, its database and its folder."""
    folder = rig.folder()
    daemon = rig.daemon(rig.feed("--rate", rate), folder=folder)
    db = Database(folder / "data/clickhouse")
    wait_for(lambda: "likes_per_post_about_clickhouse" in db.tables(), "the marts")
    return daemon, db, folder


def newest(db, table, since):
    recent = f"bluesky_ts > toDateTime({int(since)}) - 5"
    return db.value(f"SELECT toUnixTimestamp64Micro(max(scrape_ts)) FROM {table} WHERE {recent}") / 1e6


def ask_the_view(db, seen, until):
    """Every few seconds, as a dashboard would. Returns how long each answer took."""
    answers = []
    while (asked := time.time()) < until:
        in_silver = seen["bluesky_dedup"]
        assert newest(db, "bluesky_live", in_silver) >= in_silver
        answers.append(time.time() - asked)
        time.sleep(5)
    return answers


def spread(seconds):
    ordered = sorted(seconds)
    p99 = ordered[len(ordered) * 99 // 100]
    return f"median {ordered[len(ordered) // 2]:.2f} s, p99 {p99:.2f} s", p99


def run(rig):
    _, db, _ = start(rig)
    until = time.time() + SECONDS
    seen = dict.fromkeys(TARGETS, newest(db, "bluesky_dedup", time.time() - 60))
    latencies = {table: [] for table in TARGETS}
    answers = rig.enter_context(ThreadPoolExecutor()).submit(ask_the_view, db, seen, until)
    while time.time() < until:
        for table in TARGETS:
            reached, now = newest(db, table, seen[table]), time.time()
            while seen[table] + 0.01 <= reached:  # events are spread evenly, so sample them every 10 ms
                seen[table] += 0.01
                latencies[table].append(now - seen[table])
        time.sleep(0.1)
    for table, (name, target) in TARGETS.items():
        figure, p99 = spread(latencies[table])
        report(f"to {name}", figure, f"p99 under {target} s", p99 < target)
    report("a query on bluesky_live takes", spread(answers.result())[0])
