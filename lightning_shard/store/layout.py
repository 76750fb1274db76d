"""Where each row of a store lies, on every rank.

Note [A routing key names a row's owner and slot]
A store holds a rank's shards of one width end to end, so that one operator serves many tables, and every rank knows
every rank's layout. A row of a column band therefore has one key, `owner × stride + slot`, where the slot is its row in
the owner's store. Sorting keys removes duplicates and groups them by owner at once, and the owner needs no search. In a
replicated store, which is alike on all ranks, keys are slots.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_shard.plan.placement import FIRST_COL, FIRST_ROW, RANK, ROW_STOP, Shard, group_shards, shard_array


class StoredTable(Protocol):
    """A `Table`, as a store sees it. A table uses its stores, and they only tell their tables apart."""

    @property
    def name(self) -> str: ...


_TableT = TypeVar("_TableT", bound=StoredTable)


class BandLayout(NamedTuple):
    """One column band of a table."""

    cols: range
    shards: Sequence[Shard]  # its row bands, top to bottom
    first_keys: Sequence[int]  # the key of each shard's first row
    base: int  # where its rows begin, if those of all the store's column bands are numbered in one run


class ShardStarts:
    """Each shard's first slot, by table and rank."""

    def __init__(self, starts: Mapping[StoredTable, np.ndarray]) -> None:
        self._starts = starts  # [ranks]: -1 where the table has no shard

    def __contains__(self, shard: tuple[StoredTable, int]) -> bool:
        table, rank = shard
        return table in self._starts and bool(self._starts[table][rank] >= 0)

    def __getitem__(self, shard: tuple[StoredTable, int]) -> int:
        if shard not in self:
            raise KeyError(shard)
        table, rank = shard
        return int(self._starts[table][rank])


class KeyLayout:
    def __init__(
        self, shards: Mapping[_TableT, Sequence[Shard]], ranks: int, replicated: bool, device: torch.device
    ) -> None:
        """`shards` has each table's shards of this store's kind."""
        sizes = np.zeros(ranks, dtype=np.int64)
        starts: dict[StoredTable, np.ndarray] = {}
        for table, own in shards.items():
            rectangles = shard_array(own)
            owners = rectangles[:, RANK]
            starts[table] = np.full(ranks, -1, dtype=np.int64)
            starts[table][owners] = sizes[owners]
            sizes[owners] += rectangles[:, ROW_STOP] - rectangles[:, FIRST_ROW]
        self.starts = ShardStarts(starts)
        self.sizes: list[int] = sizes.tolist()  # rows on each rank
        self.stride = max(self.sizes)
        self.key_limit = self.stride * ranks
        self.key_dtype = torch.int32 if self.key_limit < 2**31 else torch.int64
        self.rank_edges = torch.arange(ranks + 1, device=device) * self.stride

        self.bands: dict[StoredTable, list[BandLayout]] = {}  # some of these tables may have moved out since
        owner_stride = 0 if replicated else self.stride
        count = sum(len(own) for own in shards.values())
        edges = np.empty(count, dtype=np.int64)  # for each shard, the position of its first row
        shifts = np.empty(count, dtype=np.int64)  # for each shard, what turns a position into a key
        base = 0
        filled = 0
        for table, own in shards.items():
            for band in group_shards(own, shard_array(own)[:, FIRST_COL]).values():
                rectangles = shard_array(band)
                owners = rectangles[:, RANK]
                first_keys = owners * owner_stride + starts[table][owners]
                layout = BandLayout(band[0].cols, band, array("q", first_keys.tobytes()), base)
                self.bands.setdefault(table, []).append(layout)
                part = slice(filled, filled + len(band))
                edges[part] = base + rectangles[:, FIRST_ROW]
                shifts[part] = first_keys - edges[part]
                base += band[-1].rows.stop
                filled = part.stop
        self._edges = torch.as_tensor(edges[1:], device=device)
        self._shifts = torch.as_tensor(shifts, device=device)

    @property
    def shard_map(self) -> tuple[Tensor, Tensor]:
        """For a kernel that does the work of `keys` itself."""
        return self._edges, self._shifts

    def keys(self, positions: Tensor) -> Tensor:
        """The keys of rows given as `band.base + id`."""
        shard_numbers = torch.bucketize(positions, self._edges, right=True)
        return positions + self._shifts.index_select(0, shard_numbers)
