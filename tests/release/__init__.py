"""What each release stored and promised, and the tests that today's code still honours it.

`recorded/<release>/` is written once, by `python -m tests.release.record`, and never edited.
"""

from pathlib import Path

RECORDED = Path(__file__).parent / "recorded"
RELEASES = sorted(folder.name for folder in RECORDED.glob("*") if folder.is_dir())
MARTS = Path(__file__).parent / "marts"
"""A user's marts, one of each kind."""
MARTS_ENV = {"MY_COHORT": "north"}
