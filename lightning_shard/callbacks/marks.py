"""Which rows of each shard training has touched, for `TableStats`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lightning_shard.checkpoint.writer import TensorPart
from lightning_shard.comm.channel import Channel
from lightning_shard.plan.placement import Shard
from lightning_shard.reshard.transfer import Move, transfer
from lightning_shard.store.base import RowStore
from lightning_shard.store.table import Table, read_shard
from lightning_shard.store.unsummed import UnsummedGradients

WHAT = "the tables' statistics"
EARLIER, RECENT = 1, 2  # a row's mark: touched before the last log, or since. 0 is never


def rows_with_gradient(table: Table) -> Tensor | None:
    """The rows of this rank's shard that a sparse gradient lists, or in which a dense one is not all zero.

    Build unsummed gradients first. It runs for every table in every step, so it reads no sparse gradient's values.
    """
    gradient = None if table.shard is None else table.gradient.value
    if gradient is None:
        return None
    if gradient.is_sparse:
        return gradient._indices().select(0, 0)  # torch's way to read them without coalescing
    return gradient.amax(1).logical_or(gradient.amin(1)).nonzero().squeeze(1)  # `any` is five times slower on CPU


class Marks:
    """One byte for each row of a rank's shard. They keep their own layout, and follow the table at the next step."""

    def __init__(self, table: Table) -> None:
        assert table.plan is not None
        self.plan, self.shard = table.plan, table.shard
        self.values = torch.zeros(table.local_shape[0], dtype=torch.uint8, device=table.local.device)
        # The shards of each column band, each of which sees only its own columns' gradients. Of copies, one counts.
        bands: dict[int, list[Shard]] = {}
        for shard in self.plan.shards[:1] if self.plan.replicated else self.plan.shards:
            bands.setdefault(shard.cols.start, []).append(shard)
        self.bands = list(bands.values())
        self.band = next((index for index, band in enumerate(self.bands) if self.shard in band), None)  # this rank's

    def counts(self) -> tuple[int, int]:
        """Of the rows that were ever touched, and of those that were since the last log."""
        values = self.values.cpu().numpy()  # which counts bytes several times faster than torch
        return int(np.count_nonzero(values)), int(np.count_nonzero(values == RECENT))

    def saved(self) -> TensorPart:
        """[rows, column bands], which each rank writes its part of. Saving thus needs no collective of its own."""
        pieces: Any = []
        if self.shard is not None and self.band is not None:
            pieces = [((self.shard.rows.start, self.band), self.values[:, None])]
        return TensorPart(torch.Size((self.plan.rows, len(self.bands))), torch.uint8, pieces)

    def load(self, saved: Any) -> None:
        if self.shard is not None:
            bands = self.values.new_empty(len(self.values), saved.shape[1])
            read_shard(saved, bands, replace(self.shard, cols=range(saved.shape[1])))
            self.values.copy_(bands.amax(1))


def merge_columns(channel: Channel, everyone: Sequence[Marks]) -> None:
    """A collective. Afterwards the first column band of each table has the marks of whole rows."""
    for index in range(1, max((len(marks.bands) for marks in everyone), default=0)):
        split = [marks for marks in everyone if index < len(marks.bands)]
        moves = [Move(x.bands[index], x.values, x.bands[0], torch.zeros_like(x.values)) for x in split]
        transfer(channel, WHAT, moves)
        for move in moves:
            torch.maximum(move.source, move.target, out=move.source)


class StoreMarks:
    """Marks for whole stores, which take one operator a step and need no `.grad`, until they are shared out."""

    def __init__(self) -> None:
        self._arrays: WeakKeyDictionary[RowStore, Tensor] = WeakKeyDictionary()
        # Each table's view of those, and its padding row. By the array's address too: when a neighbour is resharded, a
        # table can be copied to another store and keep its plan.
        self._parts: dict[tuple[str, int], tuple[Tensor, int | None]] = {}

    def mark(self, unsummed: UnsummedGradients) -> None:
        for store, arrived in unsummed.stores.items():
            if store not in self._arrays:
                self._arrays[store] = torch.zeros(store.layout.stride, dtype=torch.uint8, device=store.device)
            store.kernel.mark(marks := self._arrays[store], arrived.gradients, RECENT)
            address = marks.data_ptr()
            for table in arrived.tables:
                if (table.name, address) not in self._parts and table.shard is not None:
                    row, rows = table.padding_idx, table.shard.rows
                    padding = row - rows.start if row is not None and row in rows else None
                    self._parts[table.name, address] = marks[table.start : table.stop], padding

    def share_out(self, everyone: Mapping[str, Marks]) -> None:
        while self._parts:
            (name, _), (part, padding) = self._parts.popitem()
            if padding is not None:
                part[padding] = 0
            values = everyone[name].values
            torch.maximum(values, part.to(values.device), out=values)
            part.zero_()
