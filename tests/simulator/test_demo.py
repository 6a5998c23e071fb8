import subprocess

from tests.support.harness import COMMAND


def test_the_demo_ends_with_every_event_in_gold_and_leaves_nothing_behind(tmp_path):
    shown = subprocess.run([*COMMAND, "demo"], cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    def count(ending):
        (line,) = (line for line in shown.splitlines() if line.strip().endswith(ending))
        return next(int(word) for word in line.split() if word.isdigit())

    assert count("late ones included") == count("distinct events on time") + count(" late") > 20_000
    assert "app.bsky.feed.like" in shown
    assert "https://bsky.app/profile/" in shown
    assert not list(tmp_path.iterdir())
