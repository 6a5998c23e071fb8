"""Tells from a table's parts what has arrived since a job last looked.

Timestamps cannot: an insert may be stamped before a job reads the table, and commit after. But each insert takes a
block number, a part's name gives the numbers it spans, and a merge never spans an insert that is still to commit.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from jetstream_ingest.clickhouse.client import ClickHouse, literal
from jetstream_ingest.warehouse.schema import DEAD_LETTERS

Blocks = list[tuple[int, int]]


class Partition(NamedTuple):
    table: str
    id: str
    state: str
    """`name:checksum` of each part. Names alone come round again, after a table is emptied and ClickHouse restarts."""
    rows: int
    host: str
    """The replica that has these parts."""

    @property
    def for_gold(self) -> bool:
        """Whether a partition of silver or the dead letters is to be flushed."""
        return self.table != DEAD_LETTERS or self.id.startswith("1-")

    @property
    def part_names(self) -> list[str]:
        return [part.partition(":")[0] for part in self.state.split()]


async def partitions(warehouse: ClickHouse, table: str) -> list[Partition]:
    rows = await warehouse.rows(
        "SELECT partition_id, name, hash_of_all_files, rows, hostName() AS host FROM system.parts "
        f"WHERE database = currentDatabase() AND table = '{table}' AND active ORDER BY partition_id, name"
    )
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["partition_id"]].append(row)
    return [
        Partition(
            table,
            partition_id,
            " ".join(f"{part['name']}:{part['hash_of_all_files'][:8]}" for part in parts),
            sum(part["rows"] for part in parts),
            parts[0]["host"],
        )
        for partition_id, parts in grouped.items()
    ]


def unseen(now: str, seen: str) -> Blocks:
    """The block numbers in the state `now` that the earlier state `seen` did not cover."""
    now_sums, seen_sums = (dict(part.split(":") for part in state.split()) for state in (now, seen))
    now_blocks, seen_blocks = _blocks(now_sums), _blocks(seen_sums)
    reused = any(now_sums.get(name, checksum) != checksum for name, checksum in seen_sums.items())
    if reused or _without(seen_blocks, now_blocks):  # parts were dropped, so trust nothing of the earlier state
        return now_blocks
    return _without(now_blocks, seen_blocks)


def covered(part_state: str, seen: str) -> bool:
    """Whether the state `seen` spans all the blocks of `part_state`."""
    return not _without(_blocks(part_state.split()), _blocks(seen.split()))


def condition(blocks: Mapping[str, Blocks], whole: Collection[str] = ()) -> str:
    """SQL for the rows of these blocks, given by partition id, and of the `whole` partitions."""
    choices = [f"_partition_id IN {literal(whole)}"] if whole else []
    for partition_id, spans in blocks.items():
        if numbers := " OR ".join(f"_block_number BETWEEN {low} AND {high}" for low, high in spans):
            choices.append(f"(_partition_id = {literal(partition_id)} AND ({numbers}))")
    return f"(_partition_id IN {literal([*blocks, *whole])} AND ({' OR '.join(choices)}))" if choices else "0"


def _blocks(names: Iterable[str]) -> Blocks:
    joined: Blocks = []
    for low, high in sorted((int(name.split("_")[1]), int(name.split("_")[2])) for name in names):
        if joined and low <= joined[-1][1] + 1:
            low = joined.pop()[0]
        joined.append((low, high))
    return joined


def _without(ranges: Blocks, holes: Blocks) -> Blocks:
    rest = []
    for low, high in ranges:
        for hole_low, hole_high in holes:
            if hole_low <= high and hole_high >= low:
                if hole_low > low:
                    rest.append((low, hole_low - 1))
                low = hole_high + 1
        if low <= high:
            rest.append((low, high))
    return rest
