"""Records a release into `recorded/NAME/`: its data, its public surface and its schema.

    python -m tests.release.record CHECKOUT NAME

CHECKOUT holds the release, installed in its own `.venv` (`make .venv/installed`).
"""

import contextlib
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.release import RECORDED, story, surface
from tests.support.harness import COMMAND, Result


def cli(*arguments, stdin=b"", expect=0):
    ended = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, check=False)
    result = Result(ended.returncode, ended.stdout.decode(), ended.stderr.decode())
    assert expect in (None, result.code), (arguments, result)
    return result


def _anonymous(member):
    """Leaves out what belongs to a running process, and the owner."""
    if Path(member.name).name == ".engine" or member.name in ("clickhouse/status", "archive/state/lease"):
        return None
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def record(checkout, target):
    target.mkdir(parents=True)
    COMMAND[0] = str(checkout / ".venv/bin/python")  # from here on, every process is the release's
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    # Elsewhere, since `python -m` would find today's package in the working directory.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        story.store(cli)
        with tarfile.open(target / "data.tar.xz", "w:xz") as tar:
            for name in ("frames.json", "marts", "archive", "clickhouse"):
                tar.add(name, filter=_anonymous)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        facts = surface.survey(cli, Path(folder), ["--clickhouse", f"{folder}/clickhouse"])
        (target / "surface.txt").write_text("".join(f"{fact}\n" for fact in facts))
        for topology in ("single", "replicated"):
            (target / f"schema-{topology}.sql").write_text(surface.schema(cli, topology))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    record(Path(sys.argv[1]).resolve(), RECORDED / sys.argv[2])
