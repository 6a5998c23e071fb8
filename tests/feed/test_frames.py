"""Validation of the envelope."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetstream_ingest.feed.frames import validate
from tests.support.model import T0, commit


def envelope(**changes):
    return json.dumps({"did": "did:plc:a", "time_us": T0, "kind": "novel", **changes}).encode()


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (b"", "not JSON"),
        (commit(1)[:-1], "not JSON"),
        (b'{"did":"\xff"}', "not JSON"),
        *((frame, "not a JSON object") for frame in (b"null", b"[]", b'"time_us"', b"7")),
        (b"{}", "did"),
        (envelope(did=1), "did"),
        (envelope(kind=None), "kind"),
        *((envelope(time_us=wrong), "time_us") for wrong in (str(T0), float(T0), True, T0 // 1000, T0 * 1000, 10**30)),
    ],
)
def test_a_malformed_frame_is_kept_with_what_is_wrong_and_spares_its_neighbours(frame, words):
    batch = validate([envelope(), frame, envelope(cursor=1)], now_us=T0)
    assert batch.frames == [envelope(), envelope(cursor=1)]
    ((raw, reason, error),) = batch.invalid
    assert (raw, reason) == (frame, "malformed")
    assert words in error


def test_very_deep_nesting_is_rejected_not_malformed():
    frame = envelope(record=[]).replace(b"[]", b"[" * 100_000 + b"]" * 100_000)
    assert [one.reason for one in validate([frame], now_us=T0).invalid] == ["rejected"]


def test_the_cursor_is_inclusive_and_a_time_well_ahead_of_the_clock_does_not_count():
    frames = [envelope(time_us=T0 + offset) for offset in (-1, 0, 30_000_000, 30_000_001)]
    batch = validate(frames, now_us=T0, cursor_us=T0)
    assert (batch.frames, batch.times) == (frames[1:], [T0, T0 + 30_000_000, 0])


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary() | st.builds(envelope, time_us=st.integers() | st.just(T0))))
def test_every_frame_comes_out_once_byte_for_byte(frames):
    batch = validate(frames, now_us=T0)
    assert sorted(batch.frames + [one.raw for one in batch.invalid]) == sorted(frames)
