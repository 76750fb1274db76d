"""Where each row of a store lies, on every rank.

Note [A routing key names a row's owner and slot]
A store holds a rank's shards of one width end to end, so that one operator serves many tables, and every rank knows
every rank's layout. A row of a column band therefore has one key, `owner × stride + slot`, where the slot is its row in
the owner's store. Sorting keys removes duplicates and groups them by owner at once, and the owner needs no search. In a
replicated store, which is alike on all ranks, keys are slots.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from lightning_shard.plan.placement import Shard


class StoredTable(Protocol):
    """A `Table`, as a store sees it. A table uses its stores, and they only tell their tables apart."""

    @property
    def name(self) -> str: ...


_TableT = TypeVar("_TableT", bound=StoredTable)


class BandLayout(NamedTuple):
    """One column band of a table."""

    cols: range
    shards: tuple[Shard, ...]  # its row bands, top to bottom
    first_keys: tuple[int, ...]  # the key of each shard's first row
    base: int  # where its rows begin, if those of all the store's column bands are numbered in one run


class KeyLayout:
    def __init__(
        self, shards: Mapping[_TableT, Sequence[Shard]], ranks: int, replicated: bool, device: torch.device
    ) -> None:
        """`shards` has each table's shards of this store's kind."""
        self.sizes = [0] * ranks  # rows on each rank
        self.starts: dict[tuple[StoredTable, int], int] = {}  # (table, rank) -> the shard's first slot
        for table, own in shards.items():
            for shard in own:
                self.starts[table, shard.rank] = self.sizes[shard.rank]
                self.sizes[shard.rank] += len(shard.rows)
        self.stride = max(self.sizes)
        self.key_limit = self.stride * ranks
        self.key_dtype = torch.int32 if self.key_limit < 2**31 else torch.int64
        self.rank_edges = torch.arange(ranks + 1, device=device) * self.stride

        self.bands: dict[StoredTable, list[BandLayout]] = {}  # some of these tables may have moved out since
        owner_stride = 0 if replicated else self.stride
        edges = []  # for each shard, the position of its first row
        shifts = []  # for each shard, what turns a position into a key
        base = 0
        for table, own in shards.items():
            for cols in dict.fromkeys(shard.cols for shard in own):
                band = tuple(shard for shard in own if shard.cols == cols)
                first_keys = tuple(shard.rank * owner_stride + self.starts[table, shard.rank] for shard in band)
                self.bands.setdefault(table, []).append(BandLayout(cols, band, first_keys, base))
                for shard, first_key in zip(band, first_keys, strict=True):
                    position = base + shard.rows.start
                    edges.append(position)
                    shifts.append(first_key - position)
                base += band[-1].rows.stop
        self._edges = torch.tensor(edges[1:], dtype=torch.int64, device=device)
        self._shifts = torch.tensor(shifts, dtype=torch.int64, device=device)

    def keys(self, positions: Tensor) -> Tensor:
        """The keys of rows given as `band.base + id`."""
        shard_numbers = torch.bucketize(positions, self._edges, right=True)
        return positions + self._shifts.index_select(0, shard_numbers)
