"""The daemon as a real process, while ClickHouse, the bucket or the disk fails."""

import os
import resource
import signal
import socket
import struct
import sys
import time
from random import Random

import pytest

from tests.support import model
from tests.support.feed_server import settle
from tests.support.harness import Database, wait_for
from tests.support.proxy import BRONZE_INSERT, clickhouse_error

pytestmark = pytest.mark.slow
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reaches into another process as only Linux can")


def reached(one, stage):
    """The feed time that a stage's lag stands for, in seconds after the first frame; never too little."""
    lag = one.metric("lag_seconds", stage=stage)
    return time.time() - lag - model.T0 / 1e6


def test_archiving_goes_on_while_clickhouse_is_down_and_the_seam_has_no_hole(feed, run, folder, db, proxy):
    proxy.refuse()
    feed.publish(100)
    one = run(folder, proxy.db, "--chunk-events", 40)
    wait_for(lambda: folder.holds(feed.frames))
    wait_for(lambda: "check that it is running" in one.get("/readyz")[1])
    proxy.heal()
    feed.publish(100)
    settle(db, feed.frames)

    proxy.refuse()
    feed.publish(1000)
    wait_for(lambda: folder.holds(feed.frames) and one.metric("warehouse_up") == 0)
    wait_for(lambda: reached(one, "archive") >= 1199)
    for stage in ("bronze", "gold"):
        assert reached(one, stage) < 600
        assert one.metric("lag_seconds", stage=stage) < one.metric("lag_seconds", stage=stage)
    proxy.heal()
    feed.publish(100)
    settle(db, feed.frames)
    wait_for(lambda: reached(one, "gold") >= 1299 and one.get("/readyz")[0] == 200)

    proxy.refuse()
    assert one.stop() == 0


def test_what_overflows_the_channel_behind_a_stalled_clickhouse_is_read_from_the_archive(feed, run, folder, db, proxy):
    feed.publish(10)
    one = run(folder, proxy.db, "--chunk-events", 100)
    settle(db, feed.frames)
    proxy.stall()
    wait_for(lambda: proxy.fired["stall"])
    feed.publish(150, text="x" * 200_000)
    wait_for(lambda: one.metric("events_out_total", sink="archive") >= 160)
    assert one.metric("buffer_fill_ratio", buffer="warehouse") <= 1
    proxy.heal()
    feed.publish(10)
    settle(db, feed.frames)
    assert "Loading the warehouse from the archive" in one.log


def test_a_failing_server_makes_no_dead_letters_and_loses_nothing(feed, run, db, proxy):
    """With no archive to fall back on."""
    feed.publish(10)
    one = run(None, proxy.db)
    settle(db, feed.frames)
    for reply in (clickhouse_error(241, after_200=True), clickhouse_error(117)):
        failures = one.metric("insert_failures_total")
        proxy.intercept(BRONZE_INSERT, reply)
        feed.publish(10)
        wait_for(lambda: one.metric("insert_failures_total") >= failures + 2)  # noqa: B023
        proxy.heal()
        settle(db, feed.frames)
    assert db.count("bluesky_dlq") == 0

    wait_for(lambda: db.value("SELECT max(value) FROM etl_state WHERE key = 'time_us'") == str(model.T0 + 29 * 10**6))
    proxy.refuse()
    wait_for(lambda: one.metric("warehouse_up") == 0)
    assert one.stop() == 0, "nothing was left to store"


def test_an_empty_or_dropped_database_is_rebuilt_with_the_open_chunk_too(feed, run, folder, db):
    feed.publish(100)
    archiver = run(folder, None)
    wait_for(lambda: folder.holds(feed.frames))
    assert archiver.stop() == 0

    feed.publish(20)
    one = run(folder, db, "--chunk-seconds", 600)
    settle(db, feed.frames)
    db.drop()  # the last 20 are in no chunk yet, and the feed is quiet, so a job notices before an insert does
    wait_for(lambda: db.count() == 100)
    assert one.stop() == 0
    db.flush()
    db.assert_holds(feed.frames)


def test_a_warehouse_that_is_ahead_of_a_new_archive_still_follows_it(feed, run, folder, db, proxy):
    db.cli("migrate")
    db.rows(f"INSERT INTO etl_state (job, name, key, value) VALUES ('position', 'bronze', 'chunk', '{2 * model.T0}')")
    proxy.refuse()
    feed.publish(150, text="x" * 200_000)
    one = run(folder, proxy.db, "--chunk-events", 150, "--chunk-seconds", 600)
    wait_for(lambda: one.metric("events_out_total", sink="archive") == 150)
    proxy.heal()
    settle(db, feed.frames)


@linux_only
def test_a_killed_engine_is_started_again_and_ends_with_its_parent(feed, run, folder, tmp_path_factory):
    def engine_pid():
        with socket.socket(socket.AF_UNIX) as connection:
            if not connection.connect_ex(f"{db.location}/.engine/socket"):
                return struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        return None

    db = Database(tmp_path_factory.mktemp("e"))
    feed.publish(50)
    one = run(folder, db)
    settle(db, feed.frames)
    os.kill(engine_pid(), signal.SIGKILL)
    feed.publish(50)
    settle(db, feed.frames)
    assert engine_pid()
    one.stop(signal.SIGKILL)
    wait_for(lambda: not engine_pid(), "the engine to end")


def test_a_failing_bucket_means_hanging_up_and_no_chunk_is_skipped(feed, run, bucket):
    gcs = bucket.gcs
    gcs.fail(503, times=2)
    feed.publish(50)
    one = run(bucket, None, "--chunk-events", 20)
    wait_for(lambda: bucket.holds(feed.frames))
    for hang_ups, (status, remedy) in enumerate([(503, "check the network"), (403, "grant this account")], 1):
        gcs.fail(status, match=".csv.gz")
        feed.publish(200)
        wait_for(lambda: one.metric("reconnects_total", reason="sink") == hang_ups)  # noqa: B023
        assert one.metric("feed_connected") == 0
        assert f"({status}): {remedy}" in one.get("/readyz")[1]
        gcs.heal()
        wait_for(lambda: bucket.holds(feed.frames))
    gcs.lose_reply(2, ".csv.gz")
    feed.publish(50)
    wait_for(lambda: bucket.holds(feed.frames))
    assert one.stop() == 0
    assert gcs.fired["lose_reply"] == 2
    assert "choosing the next" not in one.log
    assert bucket.in_order()


@linux_only
def test_a_full_disk_means_hanging_up_until_there_is_space(feed, run, folder):
    feed.publish(5)
    one = run(folder, None)
    wait_for(lambda: folder.holds(feed.frames))
    limits = resource.prlimit(one.process.pid, resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    feed.publish(5, text=Random(1).randbytes(200_000).hex())
    wait_for(lambda: one.metric("reconnects_total", reason="sink"))
    assert "free space" in one.get("/readyz")[1]
    assert feed.frames[5] not in folder.frames()
    resource.prlimit(one.process.pid, resource.RLIMIT_FSIZE, limits)
    wait_for(lambda: folder.holds(feed.frames))
    assert one.stop() == 0


def test_a_taken_name_is_left_alone_and_flush_beside_the_daemon_doubles_nothing(feed, run, bucket, db):
    feed.publish(10)
    one = run(bucket, db, "--flush-seconds", 0.05)
    wait_for(lambda: bucket.holds(feed.frames))
    taken, foreign = model.T0 + 19 * 10**6, model.commit("foreign", model.T0)
    bucket.gcs.put(f"p/{taken}.csv.gz", model.write_chunk([foreign]))
    feed.publish(10)
    wait_for(lambda: f"{taken + 1}.csv.gz" in bucket.files())
    assert model.read_chunk(bucket.files()[f"{taken}.csv.gz"]) == [foreign]
    for _ in range(5):
        feed.publish(500)
        db.flush()
    settle(db, [*feed.frames, foreign])
    assert one.stop() == 0
