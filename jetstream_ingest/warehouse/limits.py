"""The shapes of JSON that ClickHouse must never see. Each limit is here for the loader, and in SQL for S3Queue."""

import re
from collections import Counter
from collections.abc import Iterable

MAX_DEPTH = 100
"""Arrays nested 250 deep go in without complaint, and then fail every merge. ClickHouse 25.8 has no limit to set."""

# ClickHouse spells out each value's whole path, so long keys above many others multiply, past any memory limit.
# The keys above each key may come to 16 times the frame's size, but always to the least and never past the most.
_PATH_RATIO, _LEAST_PATH_BYTES, _MOST_PATH_BYTES = 16, 128 << 10, 16 << 20
_SMALL_FRAME = 1500  # too short to reach the least
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"(?:\s*:)?|[][{}]')

EXCEEDED_SQL = rf"""arrayExists(tokens -> arrayExists((depths, sizes) -> arrayMax(depths) > {MAX_DEPTH} OR arrayExists(
    (longest, keys) -> arraySum((n, upto, own) -> n * (upto - own), keys, arrayCumSum(longest), longest)
        > greatest({_LEAST_PATH_BYTES}, least({_MOST_PATH_BYTES}, {_PATH_RATIO} * length(raw))),
    [arrayReduce('maxMap', [arrayFilter((d, n) -> n > 0, depths, sizes)], [arrayFilter(n -> n > 0, sizes)]).2],
    [arrayReduce('sumMap', [depths], [arrayMap(n -> n > 0, sizes)]).2]),
    [arrayCumSum(t -> (t IN ('[', '{{')) - (t IN (']', '}}')), tokens)],
    [arrayMap(t -> endsWith(t, ':') * length(t), tokens)]),
    [extractAll(
        if(length(raw) > {_SMALL_FRAME} OR countSubstrings(raw, '[') + countSubstrings(raw, '{{') > {MAX_DEPTH},
            raw, ''),
        '"(?:[^"\\\\]|\\\\.)*"(?:\\s*:)?|[][{{}}]')])"""
"""Of the column `raw`. Arrays of one stand in for variables."""


def exceeded(frames: Iterable[bytes]) -> dict[bytes, str]:
    """The frames past a limit, each with why."""
    suspects = (
        frame
        for frame in frames
        if frame.count(b"[") + frame.count(b"{") > MAX_DEPTH
        or (len(frame) > _SMALL_FRAME and len(frame) * frame.count(b":") > _LEAST_PATH_BYTES)
    )
    return {frame: why for frame in suspects if (why := _judge(frame))}


def _judge(frame: bytes) -> str:
    """Takes the longest key of each level for all its keys, which errs on the high side and can be done in SQL."""
    depth, longest = 0, [0] * (MAX_DEPTH + 1)
    keys: Counter[int] = Counter()
    for match in _TOKEN.finditer(frame):
        token = match[0]
        if token.endswith(b":"):
            keys[depth] += 1
            longest[depth] = max(longest[depth], len(token))
        elif token in b"[]{}" and (depth := depth + (1 if token in b"[{" else -1)) > MAX_DEPTH:
            return f"nested over {MAX_DEPTH} deep"
    paths = sum(count * sum(longest[:level]) for level, count in keys.items())
    limit = max(_LEAST_PATH_BYTES, min(_MOST_PATH_BYTES, _PATH_RATIO * len(frame)))
    return f"its paths come to {paths:,} bytes once flattened, over the limit of {limit:,}" if paths > limit else ""
