"""Made-up frames whose clocks cannot be believed, by name. Each release stored them in the database `wrong_clocks`."""

from pathlib import Path

from tests.support.model import T0, commit, counted, notice

SECOND = 10**6
HOUR = 3600 * SECOND
COUNTER, FAST, GONE = "did:plc:counter", "did:plc:fast", "did:plc:gone"
FOLLOW, PROFILE = "app.bsky.graph.follow", "app.bsky.actor.profile"


def _file(name):
    return (Path(__file__).parents[1] / "data" / name).read_bytes().splitlines()


FRAMES = {
    "counter_rev": _file("counter-rev.jsonl"),
    "recreated_post": _file("recreated-post.jsonl"),
    "counter_creates": [
        counted(1001, commit(1, did=COUNTER, text="deleted later")),
        counted(1002, commit(2, did=COUNTER, text="edited later")),
        counted(1003, commit(3, did=COUNTER, collection=FOLLOW, subject=FAST)),
        counted(1004, commit(4, did=COUNTER, collection=PROFILE, displayName="Before")),
    ],
    "counter_changes_redriven": [
        counted(1005, commit(1, T0 + 60 * SECOND, did=COUNTER, operation="delete")),
        counted(1006, commit(2, T0 + 61 * SECOND, did=COUNTER, operation="update", text="edited")),
        counted(1007, commit(3, T0 + 62 * SECOND, did=COUNTER, collection=FOLLOW, operation="delete")),
        counted(
            1008, commit(4, T0 + 63 * SECOND, did=COUNTER, collection=PROFILE, operation="update", displayName="After")
        ),
    ],
    "fast_creates": [commit(5, did=FAST, text="its delete was redriven"), commit(6, did=FAST, text="its delete waits")],
    "future_delete_redriven": [commit(5, T0 + 70 * SECOND, did=FAST, operation="delete", at=T0 + 5 * HOUR)],
    "future_delete_waiting": [commit(6, T0 + 71 * SECOND, did=FAST, operation="delete", at=T0 + 6 * HOUR)],
    "inactive_accounts_post": [commit(7, did=GONE, text="its author left")],
    "inactive_without_time": [notice("account", GONE, T0 + 80 * SECOND, active=False, status="deleted", time="soon")],
}
REDRIVEN = ("counter_changes_redriven", "future_delete_redriven")
"""These were loaded first and redriven. The other dead letters were not."""
