import pytest

from tests.support import model
from tests.support.harness import cli
from tests.support.mart_model import LIKE, PROFILE, assert_marts_match
from tests.support.model import T0, commit, notice

DID = "did:plc:forgetme"
DAY = 86400 * 10**6
THEIRS = [
    commit(1, did=DID, text="their words"),
    commit(2, did=DID, collection=PROFILE, displayName="their name"),
    commit(3, T0 + DAY, at=T0, did=DID, collection=LIKE, subject={"uri": "at://did:plc:u5/p/r5", "cid": "cid5"}),
    commit(4, did=DID, createdAt="2012-01-01T00:00:00Z"),
    commit(4, did=DID, text="their words")[:-9],
    notice("identity", DID, handle="their.test"),
]
OTHERS = [commit(5, text="stays"), b"junk"]


def tables_that_hold(db, pattern):
    stored = db.rows("SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'")
    return {
        name
        for (name,) in stored
        if db.count(f"(SELECT formatRow('TSV', *) AS r FROM {name}) WHERE match(r, '{pattern}')")
    }


def test_a_forgotten_account_leaves_every_table_and_no_load_rebuild_or_audit_brings_it_back(db, tmp_path):
    (tmp_path / f"{T0 + DAY}.csv.gz").write_bytes(model.write_chunk(THEIRS + OTHERS))
    db.cli("load", "--archive", tmp_path)
    db.cli("flush")
    assert tables_that_hold(db, "forgetme|their") >= {"bluesky_raw", "bluesky_dlq", "bluesky", "accounts_state"}

    db.cli("forget", DID, "--archive", tmp_path)
    assert tables_that_hold(db, "forgetme|their") == set()
    assert_marts_match(db, OTHERS)
    db.cli("audit", "--archive", tmp_path)

    db.drop()
    db.cli("load", tmp_path)
    db.flush()
    db.assert_holds(OTHERS)


def test_a_skipped_path_is_erased_and_never_stored_again_even_without_the_setting(db):
    db.load(
        [commit(1, text="secret", langs=["en"]), commit(2, at=T0 - DAY, text="secret"), commit(3, text="secret")[:-3]]
    )
    db.cli("flush")
    assert len(tables_that_hold(db, "secret")) == 5
    db.cli("migrate", "--skip-paths", "commit.record.text")
    db.load([commit(4, text="secret"), commit(5, text="secret")[:-3], b"junk"])
    db.cli("flush")
    assert tables_that_hold(db, "secret") == set()
    assert db.rows("SELECT data.commit.record.langs FROM bluesky ORDER BY rkey") == [(["en"],), (None,), (None,)]
    assert db.rows("SELECT raw FROM bluesky_dlq WHERE reason = 'malformed' ORDER BY raw") == [("",), ("",), ("junk",)]


@pytest.mark.parametrize(
    "path", ["did", "commit", "commit.record", "commit.rev", "commit.record.created", "account.time"]
)
def test_a_path_that_identity_or_time_needs_cannot_be_skipped(path):
    assert "identity or time needs it" in cli("config", "--skip-paths", path, expect=78).err
