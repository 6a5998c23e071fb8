"""Bronze, silver and gold in the engine, against a schema in the published pipeline's style.

Two engines get the same batches in turn. Their CPU counts until their merges have ended.
"""

from itertools import islice
from pathlib import Path

from benchmarks.rig import cpu_seconds, poll, report

EVENTS = 200_000
BATCH = 20_000


def run(rig):
    (our_engine, ours), (their_engine, theirs) = rig.engine(), rig.engine()
    ours.cli("migrate")
    theirs.rows("CREATE DATABASE bluesky", "system")
    for statement in Path(__file__).with_name("published_style.sql").read_text().split(";\n")[:-1]:
        theirs.rows(statement)
    before = [cpu_seconds(engine.pid) for engine in (our_engine, their_engine)]

    with rig.traffic(EVENTS, mess=False).open("rb") as file:
        while batch := b"".join(islice(file, BATCH)):
            ours.cli("load", "-", stdin=batch)
            theirs.rows(f"INSERT INTO bluesky_raw (data) FORMAT JSONAsObject\n{batch.decode()}")
    ours.flush()
    theirs.rows("INSERT INTO bluesky SELECT data, kind, bluesky_ts FROM bluesky_dedup FINAL")
    poll(lambda: not ours.count("system.merges") and not theirs.count("system.merges"))

    our_cpu, their_cpu = (
        (cpu_seconds(engine.pid) - start) / EVENTS
        for engine, start in zip((our_engine, their_engine), before, strict=True)
    )
    ratio = our_cpu / their_cpu
    figure = f"{our_cpu * 1e6:.0f} µs against {their_cpu * 1e6:.0f}, ratio {ratio:.2f}"
    report("engine CPU an event", figure, "at most 0.8", ratio <= 0.8)
    assert ours.count() == EVENTS
    our_size, their_size = gold_bytes(ours), gold_bytes(theirs)
    ratio = our_size / their_size
    report(
        "gold bytes an event",
        f"{our_size:.0f} against {their_size:.0f}, ratio {ratio:.2f}",
        "at most 0.65",
        ratio <= 0.65,
    )
    sizes = (
        "SELECT table, round(sum(bytes_on_disk) / sum(rows)) FROM system.parts WHERE active AND table LIKE 'bluesky_%'"
    )
    report("bytes an event in our other layers", dict(ours.rows(f"{sizes} GROUP BY table")))


def gold_bytes(db):
    db.rows("OPTIMIZE TABLE bluesky FINAL")
    return db.value("SELECT sum(bytes_on_disk) / sum(rows) FROM system.parts WHERE active AND table = 'bluesky'")
