"""Placements: which rank holds which rectangle of a table.

Note [A placement is a grid]
Row boundaries × column boundaries → rank, with at most one rectangle of a table on a rank, so a shard is one ordinary
2-D tensor. Table-wise, row-wise, column-wise and table-row-wise are names for grids. Routing is a search in the row
boundaries; loading a checkpoint and resharding are intersections of rectangles. `data_parallel` is the one other
case: every rank holds the whole table.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

BUCKET = 32  # rows of a keyed table that must stay together


@dataclass(frozen=True)
class Shard:
    """One rectangle of a table, and the rank that holds it."""

    rank: int
    rows: range
    cols: range


@dataclass(frozen=True, kw_only=True)
class TablePlan:
    """The placement of one table. Shards are ordered by row band, then by column band."""

    rows: int
    cols: int
    sharding: str
    shards: tuple[Shard, ...]
    storage: str = "device"
    kernel: str = "torch"
    cache_load_factor: float = 0.2
    max_l1_cache_size: float | None = None

    @property
    def replicated(self) -> bool:
        return self.sharding == "data_parallel"

    def shard_on(self, rank: int) -> Shard | None:
        return next((shard for shard in self.shards if shard.rank == rank), None)


def overlap(first: range, second: range) -> range:
    """The indices in both ranges; empty if there are none."""
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def intersections(
    old: Sequence[Shard], new: Sequence[Shard], rank: int, dimensions: int = 2
) -> Iterator[tuple[Shard, Shard, range, range]]:
    """The rectangles that `rank` sends or receives in a move from `old` to `new`: sender, receiver, rows and columns.

    Where several ranks hold the same values, a receiver takes them from itself if it can.
    """
    if dimensions == 1:  # one value a row: the column shards of a row band are copies
        old = [replace(shard, cols=range(1)) for shard in old]
        new = [replace(shard, cols=range(1)) for shard in new]
    holders: dict[tuple[range, range], dict[int, Shard]] = {}  # by rectangle, then by rank
    for shard in old:
        holders.setdefault((shard.rows, shard.cols), {})[shard.rank] = shard
    own = [shard for shard in new if shard.rank == rank]
    for (held_rows, held_cols), copies in holders.items():
        senders = list(copies.values())
        receivers = new if rank in copies else own
        for receiver in receivers:
            sender = copies.get(receiver.rank) or senders[receiver.rank % len(senders)]
            if rank in (sender.rank, receiver.rank):
                rows = overlap(held_rows, receiver.rows)
                cols = overlap(held_cols, receiver.cols)
                if rows and cols:
                    yield sender, receiver, rows, cols


def split_evenly(size: int, parts: int) -> list[range]:
    """Cut `size` items into at most `parts` non-empty ranges whose lengths differ by at most one."""
    parts = min(parts, size)
    length, longer = divmod(size, parts)
    edges = [part * length + min(part, longer) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def grid(row_bands: Sequence[range], col_bands: Sequence[range], ranks: Sequence[int]) -> tuple[Shard, ...]:
    """Give the cells of a grid to `ranks`, row by row. Ranks beyond the last cell get nothing."""
    cells = list(product(row_bands, col_bands))
    return tuple(Shard(rank, rows, cols) for rank, (rows, cols) in zip(ranks[: len(cells)], cells, strict=True))


def in_buckets(shards: Sequence[Shard]) -> tuple[Shard, ...]:
    """With each row boundary moved to the nearest edge of a bucket. Shards that become empty are left out."""
    moved = []
    for shard in shards:
        rows = range(_nearest_bucket_edge(shard.rows.start), _nearest_bucket_edge(shard.rows.stop))
        if rows:
            moved.append(replace(shard, rows=rows))
    return tuple(moved)


def _nearest_bucket_edge(row: int) -> int:
    return (row + BUCKET // 2) // BUCKET * BUCKET


def pools_on_owner(ids: float, bags: float, rows: int, row_bands: int) -> bool:
    """Whether the owners should sum a lookup's bags instead of sending each distinct row once.

    Decided from shapes alone, so that runs repeat and no hint is needed. Pooling returns up to one row a bag from each
    row band; fetching returns at most one row an id, and a third to a half of that on skewed ids. Bags that span bands
    must also be sorted and summed again by the rank that asks, so they need more ids to gain.
    """
    sums = bags * row_bands
    least_ids_a_sum = 1.5 if row_bands == 1 else 3
    return rows > 3 * sums and ids > least_ids_a_sum * sums
