"""What keeping up with the live feed costs, with the default settings, in a new warehouse."""

import time

from benchmarks import latency
from benchmarks.rig import LIVE_RATE, cpu_seconds, memory_mb, process_ids, report

SECONDS = 120


def run(rig):
    daemon, _, _ = latency.start(rig, LIVE_RATE)
    pids = process_ids(daemon)
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    time.sleep(SECONDS)
    for name, pid in pids.items():
        report(name, f"{(cpu_seconds(pid) - before[name]) / SECONDS:.2f} cores, {memory_mb(pid):.0f} MB at its peak")
