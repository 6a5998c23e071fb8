from random import Random

import pytest

from jetstream_ingest.batch import Batch
from jetstream_ingest.daemon.lane import Lane, Sealed


def batch(*numbers):
    return Batch([b"%900d" % n for n in numbers], list(numbers))


def test_batches_are_merged_up_to_a_size_but_never_across_a_seal():
    lane = Lane()
    for n in (1, 2, 3):
        lane.offer(batch(n), 0)
    lane.sealed(seal := Sealed(0, 0, 3))
    lane.offer(batch(4), 1)
    assert [lane.take(1500) for _ in range(5)] == [batch(1, 2), batch(3), seal, batch(4), None]
    assert lane.fill == 0


def test_an_overflow_leaves_a_hole_until_its_chunk_is_handed_over():
    lane = Lane(1500)
    lane.offer(batch(1, 2), 0)
    lane.offer(batch(3), 0)
    lane.offer(batch(4), 1)
    assert lane.take(9000) == batch(4)
    assert lane.has_hole
    lane.sealed(Sealed(0, 0, 3))
    assert not lane.whole(lane.take(9000))
    assert not lane.has_hole
    assert lane.whole(Sealed(1, 3, 4))


def test_seals_do_not_pile_up_while_the_warehouse_is_down():
    lane = Lane()
    for serial in range(1000):
        lane.doubt()
        lane.sealed(Sealed(serial, serial, serial + 1))
    assert [lane.take(1), lane.take(1)] == [Sealed(999, 999, 1000), None]


@pytest.mark.parametrize("seed", range(20))
def test_a_chunk_counts_as_whole_only_if_the_present_warehouse_was_given_all_of_it(seed):
    rng, lane = Random(seed), Lane(6000)
    chunks, stored, given, wholes = [set()], 0, set(), 0
    for n in range(3000):
        step = rng.choices(("offer", "close", "store", "take", "empty"), (30, 10, 15, 30, 1))[0]
        if step == "offer":
            chunks[-1].add(n)
            lane.offer(batch(n), len(chunks) - 1)
        elif step == "close" and chunks[-1] and stored == len(chunks) - 1:
            chunks.append(set())
        elif step == "store" and stored < len(chunks) - 1:
            lane.sealed(Sealed(stored, stored, stored + 1))
            stored += 1
        elif step == "empty":
            given.clear()
            lane.doubt()
        elif step == "take" and (taken := lane.take(2000)):
            if isinstance(taken, Batch):
                given.update(taken.times)
            elif lane.whole(taken):
                assert chunks[taken.serial] <= given
                wholes += 1
        assert lane.fill <= 1
    assert wholes
