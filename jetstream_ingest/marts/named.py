"""The named queries: one file each under queries/, whose first line says what it answers."""

import re
from importlib.resources import files
from typing import NamedTuple

DEFAULTS = {"limit": "10"}


class NamedQuery(NamedTuple):
    about: str
    sql: str

    @property
    def parameters(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r"\{(\w+):\w+\}", self.sql)))


def named_queries() -> dict[str, NamedQuery]:
    found = {file.name: file.read_text("utf-8") for file in (files(__package__) / "queries").iterdir()}
    return {
        name.removesuffix(".sql"): NamedQuery(text.partition("\n")[0].removeprefix("-- "), text)
        for name, text in sorted(found.items())
    }
