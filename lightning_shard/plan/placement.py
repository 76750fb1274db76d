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
from functools import lru_cache
from itertools import pairwise, product
from typing import overload

import numpy as np

BUCKET = 32  # rows of a keyed table that must stay together
MOST_UNPACKED = 32  # shards of a table that are kept as a tuple


@dataclass(frozen=True)
class Shard:
    """One rectangle of a table, and the rank that holds it."""

    rank: int
    rows: range
    cols: range


# The columns of `shard_array`.
RANK, FIRST_ROW, ROW_STOP, FIRST_COL, COL_STOP = range(5)


class PackedShards(Sequence[Shard]):
    """Acts as a tuple of shards, in a seventh of the memory. Every rank knows all shards, which can be millions."""

    def __init__(self, array: np.ndarray) -> None:
        self._data = array.astype(np.int64, copy=False).tobytes()
        self._length = len(array)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self._data, dtype=np.int64).reshape(self._length, 5)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Shard: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Shard]: ...

    def __getitem__(self, index: int | slice) -> Shard | Sequence[Shard]:
        if isinstance(index, slice):
            return shards_from(self.array[index])
        return _shard_from(*self.array[index].tolist())

    def __iter__(self) -> Iterator[Shard]:
        return iter(_unpacked(self._data))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, PackedShards):
            return self._data == other._data
        return tuple(self) == other

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))


def _shard_from(rank: int, first_row: int, row_stop: int, first_col: int, col_stop: int) -> Shard:
    return Shard(rank, range(first_row, row_stop), range(first_col, col_stop))


@lru_cache(maxsize=16)  # the planner goes through one table's shards many times
def _unpacked(data: bytes) -> tuple[Shard, ...]:
    return tuple(_shard_from(*row) for row in np.frombuffer(data, dtype=np.int64).reshape(-1, 5).tolist())


def shard_array(shards: Sequence[Shard]) -> np.ndarray:
    """[shards, 5], for reading."""
    if isinstance(shards, PackedShards):
        return shards.array
    rows = [(shard.rank, shard.rows.start, shard.rows.stop, shard.cols.start, shard.cols.stop) for shard in shards]
    return np.array(rows, dtype=np.int64).reshape(-1, 5)


def shards_from(array: np.ndarray) -> Sequence[Shard]:
    """The inverse of `shard_array`."""
    if len(array) > MOST_UNPACKED:
        return PackedShards(array)
    return tuple(_shard_from(*row) for row in array.tolist())


def group_shards(shards: Sequence[Shard], values: np.ndarray) -> dict[int, Sequence[Shard]]:
    """By a value that each shard has, in the order in which those first appear."""
    if (values == values[0]).all():
        return {int(values[0]): shards}
    array = shard_array(shards)
    return {value: shards_from(array[values == value]) for value in dict.fromkeys(values.tolist())}


def by_width(shards: Sequence[Shard]) -> dict[int, Sequence[Shard]]:
    array = shard_array(shards)
    return group_shards(shards, array[:, COL_STOP] - array[:, FIRST_COL])


@dataclass(frozen=True, kw_only=True)
class TablePlan:
    """The placement of one table. Shards are ordered by row band, then by column band."""

    rows: int
    cols: int
    sharding: str
    shards: Sequence[Shard]
    storage: str = "device"
    kernel: str = "torch"
    cache_load_factor: float = 0.2
    max_l1_cache_size: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.shards, tuple) and len(self.shards) > MOST_UNPACKED:
            object.__setattr__(self, "shards", PackedShards(shard_array(self.shards)))

    @property
    def replicated(self) -> bool:
        return self.sharding == "data_parallel"

    def shard_on(self, rank: int) -> Shard | None:
        if isinstance(self.shards, PackedShards):
            places = np.flatnonzero(self.shards.array[:, RANK] == rank)
            return self.shards[places[0]] if len(places) else None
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


def grid(row_bands: Sequence[range], col_bands: Sequence[range], ranks: Sequence[int]) -> Sequence[Shard]:
    """Give the cells of a grid to `ranks`, row by row. Ranks beyond the last cell get nothing."""
    count = len(row_bands) * len(col_bands)
    if count <= MOST_UNPACKED:
        cells = product(row_bands, col_bands)
        return tuple(Shard(rank, rows, cols) for rank, (rows, cols) in zip(ranks[:count], cells, strict=True))
    array = np.empty((len(row_bands), len(col_bands), 5), dtype=np.int64)
    array[..., RANK] = np.reshape(ranks[:count], array.shape[:2])
    array[..., FIRST_ROW].T[:] = [rows.start for rows in row_bands]
    array[..., ROW_STOP].T[:] = [rows.stop for rows in row_bands]
    array[..., FIRST_COL] = [cols.start for cols in col_bands]
    array[..., COL_STOP] = [cols.stop for cols in col_bands]
    return PackedShards(array.reshape(count, 5))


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
