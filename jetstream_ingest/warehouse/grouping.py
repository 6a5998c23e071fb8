"""Cuts work into statements of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")
_MAX_ITEMS = 100


def groups(items: Iterable[_T], rows_of: Callable[[_T], int], max_rows: int) -> Iterator[list[_T]]:
    """Runs of windows or days with at most `max_rows` between them. One that has more goes alone."""
    group: list[_T] = []
    rows = 0
    for item in items:
        if group and (len(group) == _MAX_ITEMS or rows + rows_of(item) > max_rows):
            yield group
            group, rows = [], 0
        group.append(item)
        rows += rows_of(item)
    if group:
        yield group
