"""What a release offered is still there, and the migrations that it ran still say the same."""

import re

import pytest

from tests.release import RECORDED, RELEASES, surface
from tests.support.harness import cli


@pytest.mark.slow
def test_all_that_any_release_offered_remains(db, tmp_path):
    promised = {fact for name in RELEASES for fact in (RECORDED / name / "surface.txt").read_text().splitlines()}
    assert promised
    missing = sorted(promised - set(surface.survey(cli, tmp_path, db.flags)))
    assert not missing, "\n".join(["Gone:", *missing])


def sections(script):
    _, *parts = re.split(r"^-- (the database|\d{4}_\S+)\n", script, flags=re.MULTILINE)
    return list(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("topology", ["single", "replicated"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_migration_renders_to_the_same_sql_for_ever(release, topology):
    released = sections((RECORDED / release / f"schema-{topology}.sql").read_text())
    assert len(released) >= 3
    assert [one for one in sections(surface.schema(cli, topology)) if one[0] in dict(released)] == released
