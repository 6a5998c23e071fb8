import json

from tests import model
from tests.model import EDGE_CASES

FRAMES = [case["frame"].encode() for case in EDGE_CASES]


def test_each_edge_case_has_its_outcome_through_load(db):
    db.load(FRAMES)
    db.flush()
    db.assert_holds(FRAMES)
