"""Which rows of each shard training has touched, for `TableStats`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lightning_shard.checkpoint.items import TensorPart
from lightning_shard.comm.channel import Channel
from lightning_shard.plan.placement import Shard
from lightning_shard.reshard.transfer import Move, transfer
from lightning_shard.store.base import RowStore
from lightning_shard.store.source import SavedArray, read_shard
from lightning_shard.store.table import Table
from lightning_shard.store.unsummed import UnsummedGradients

PURPOSE = "the tables' statistics"  # what an error says that the ranks were waiting for
# A row's mark. It is 0 if the row has never been touched.
EARLIER = 1  # touched, but not since the last log
RECENT = 2  # touched since the last log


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
    """One byte for each row of a rank's shard. After a reshard they keep the old layout until the next step."""

    def __init__(self, table: Table) -> None:
        assert table.plan is not None
        self.plan = table.plan
        self.shard = table.shard
        self.values = torch.zeros(table.local_shape[0], dtype=torch.uint8, device=table.local.device)
        # The shards of each column band, each of which sees only its own columns' gradients.
        bands: dict[int, list[Shard]] = {}
        counted = self.plan.shards[:1] if self.plan.replicated else self.plan.shards  # one copy is enough
        for shard in counted:
            bands.setdefault(shard.cols.start, []).append(shard)
        self.bands = list(bands.values())
        # The index of this rank's band, or None if it has no shard that counts.
        self.band = next((index for index, band in enumerate(self.bands) if self.shard in band), None)

    def counts(self) -> tuple[int, int]:
        """Of the rows that were ever touched, and of those that were since the last log."""
        values = self.values.cpu().numpy()  # which counts bytes several times faster than torch
        return int(np.count_nonzero(values)), int(np.count_nonzero(values == RECENT))

    def saved(self) -> TensorPart:
        """[rows, column bands], which each rank writes its part of. Saving thus needs no collective of its own."""
        pieces: list[tuple[tuple[int, ...], Tensor]] = []
        if self.shard is not None and self.band is not None:
            pieces = [((self.shard.rows.start, self.band), self.values[:, None])]
        return TensorPart(torch.Size((self.plan.rows, len(self.bands))), torch.uint8, pieces)

    def load(self, saved: SavedArray) -> None:
        """`saved` is [rows, column bands] under any plan. A row counts as touched if it was in any band."""
        if self.shard is not None:
            bands = self.values.new_empty(len(self.values), saved.shape[1])  # [this rank's rows, column bands]
            read_shard(saved, bands, replace(self.shard, cols=range(saved.shape[1])))
            self.values.copy_(bands.amax(1))


def merge_columns(channel: Channel, table_marks: Sequence[Marks]) -> None:
    """A collective. Afterwards the first column band of each table has the marks of whole rows."""
    for index in range(1, max((len(marks.bands) for marks in table_marks), default=0)):
        split = [marks for marks in table_marks if index < len(marks.bands)]
        moves = [Move(x.bands[index], x.values, x.bands[0], torch.zeros_like(x.values)) for x in split]
        transfer(channel, PURPOSE, moves)
        for move in moves:
            torch.maximum(move.source, move.target, out=move.source)


class StoreMarks:
    """Marks for whole stores, which take one operator a step and need no `.grad`, until they are flushed."""

    def __init__(self) -> None:
        self._arrays: WeakKeyDictionary[RowStore, Tensor] = WeakKeyDictionary()
        # Each table's part of those arrays, and its padding row in that part. The key is the table's name and the
        # array's address, since a table can be copied to another store and keep its plan when a neighbour is resharded.
        self._parts: dict[tuple[str, int], tuple[Tensor, int | None]] = {}

    def mark(self, unsummed: UnsummedGradients) -> None:
        for store, arrived in unsummed.stores.items():
            if store not in self._arrays:
                self._arrays[store] = torch.zeros(store.layout.stride, dtype=torch.uint8, device=store.device)
            marks = self._arrays[store]
            store.kernel.mark(marks, arrived.gradients, RECENT)
            address = marks.data_ptr()
            for table in arrived.tables:
                if (table.name, address) not in self._parts and table.shard is not None:
                    padding = None
                    if table.padding_idx is not None and table.padding_idx in table.shard.rows:
                        padding = table.padding_idx - table.shard.rows.start
                    self._parts[table.name, address] = marks[table.start : table.stop], padding

    def flush_into(self, table_marks: Mapping[str, Marks]) -> None:
        """Move the stores' marks to each table's own."""
        while self._parts:
            (name, _), (part, padding) = self._parts.popitem()
            if padding is not None:
                part[padding] = 0
            values = table_marks[name].values
            torch.maximum(values, part.to(values.device), out=values)
            part.zero_()
