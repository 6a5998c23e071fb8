"""Where and when to reconnect, without sockets."""

from hypothesis import given, settings
from hypothesis import strategies as st

from jetstream_ingest.feed.hosts import Hosts
from jetstream_ingest.feed.resume import Cursor, find_gap
from tests.support.model import T0

S = 10**6
# Each event has the seconds since the last, and how much earlier each of two hosts stamps it, out of order.
EVENTS = st.lists(st.tuples(st.sampled_from([0, 1, 4, 200]), st.integers(0, 5), st.integers(0, 5)), max_size=40)
CONNECTIONS = st.lists(st.tuples(st.integers(0, 12), st.sampled_from(["reconnect", "fail over", "restart"])))


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(EVENTS, st.integers(0, 115), CONNECTIONS)
def test_resuming_never_skips_an_event(events, second_host_lag, connections):
    stamps, clock = [], T0 + 5 * S
    for pause, early_first, early_second in events:
        clock += pause * S
        stamps.append((clock - early_first * S, clock + (second_host_lag - early_second) * S))
    now = clock + 200 * S
    cursor, host, seen = Cursor.at_start(0, T0, 2, now), 0, set()
    for count, ending in [*connections, (len(events), "reconnect")]:
        offered = [n for n, stamp in enumerate(stamps) if stamp[host] >= cursor.time_us]
        for n in offered[:count]:
            before = cursor.position_us
            cursor.delivered(stamps[n][host], now)
            assert cursor.position_us >= before
            seen.add(n)
        if ending == "fail over":
            host = 1 - host
            cursor.change_host()
        elif ending == "restart":
            host, cursor = 0, Cursor.at_start(cursor.position_us, T0, 2, now)
    assert seen == set(range(len(events)))


def test_a_cursor_is_never_ahead_of_the_clock_where_it_would_mean_live():
    cursor = Cursor()
    cursor.delivered(T0 + 29 * S, T0)
    assert cursor.time_us == Cursor.at_start(cursor.position_us, 0, 1, T0).time_us == T0 - 5 * S


def test_only_a_first_event_well_past_what_we_have_is_a_gap():
    assert [find_gap(T0, T0 + seconds * S) for seconds in (-5, 0, 5)] == [None] * 3
    assert find_gap(T0, T0 + 6 * S) == (T0, T0 + 6 * S, "retention")


def test_failing_hosts_get_two_tries_each_and_waits_that_grow_to_half_a_minute():
    hosts = Hosts(["a", "b", "c"])
    tries = [(hosts.current, hosts.choose(0, healthy=False)) for _ in range(9)]
    assert "".join(host for host, _ in tries) == "aabbccaab"
    assert all(
        most / 2 <= wait <= most for (_, wait), most in zip(tries, [0.5, 1, 2, 4, 8, 16, 30, 30, 30], strict=True)
    )
    assert hosts.choose(0, healthy=True) <= 0.25
    assert hosts.current == "b"
