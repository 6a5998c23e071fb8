"""Catching up with everything on, embedded, the feed on the same cores.

The clock runs from the daemon's start until gold and every mart hold all of the backlog.
"""

import time

from benchmarks.rig import LIVE_RATE, cpu_seconds, memory_mb, poll, process_ids, report
from tests.support.harness import Database

CHUNKS = 4
EVENTS = CHUNKS * 500_000 + 2000  # bad frames do not fill a chunk, and a chunk that is not full waits for its minute


def run(rig):
    folder, feed = rig.folder(), rig.feed(rig.traffic(EVENTS))
    started = time.monotonic()
    daemon = rig.daemon(feed, "--compression", "none", folder=folder)
    poll(lambda: daemon.metric("events_in_total") == EVENTS)
    report("into the archive", f"{EVENTS / (time.monotonic() - started):,.0f} events a second")
    poll(lambda: daemon.metric("chunks_total") >= CHUNKS)
    poll(lambda: daemon.metric("lag_seconds", stage="bronze") - daemon.metric("lag_seconds", stage="feed") < 1)
    report("into bronze", f"{EVENTS / (time.monotonic() - started):,.0f} events a second")
    db = Database(folder / "data/clickhouse")
    db.cli("flush")  # rather than wait for the scheduler's next turn
    rate = EVENTS / (time.monotonic() - started)
    assert db.count() > 0.98 * EVENTS  # the rest are copies and dead letters
    figure = f"{rate:,.0f} events a second, {rate / LIVE_RATE:.0f} times the live feed"
    report("into gold and the marts", figure, "40 times or more", rate >= 40 * LIVE_RATE)
    pids = process_ids(daemon)
    report("CPU an event", ", ".join(f"{name} {cpu_seconds(pid) / EVENTS * 1e6:.0f} µs" for name, pid in pids.items()))
    peak = memory_mb(pids["daemon"])
    report(
        "peak memory",
        f"daemon {peak:.0f} MB, engine {memory_mb(pids['engine']):.0f} MB",
        "daemon under 150",
        peak < 150,
    )
