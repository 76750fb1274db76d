"""One array of a cache, and the arrays off the device whose rows it holds."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lightning_shard.store.kernels.stock import write_rows
from lightning_shard.store.memory import track
from lightning_shard.tensors.waits import pinned_like

_COPY_ROWS = 1 << 14  # bounds the temporaries of a load or a write-back


class Mirror:
    """Its backing arrays cover disjoint spans of a store's rows, so neighbouring state blocks take one array's memory.

    A slot whose row none of them covers holds anything. `rows` are the store's, and `slots` the cache's.
    """

    def __init__(self, like: Tensor, capacity: int, store_rows: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.resident = track(torch.empty(capacity, *like.shape[1:], dtype=like.dtype, device=device))
        self.backings: dict[range, Tensor] = {}
        self._store_rows = store_rows

    def has_room_for(self, backing: Tensor, span: range) -> bool:
        is_alike = (backing.shape[1:], backing.dtype) == (self.resident.shape[1:], self.resident.dtype)
        return is_alike and not self.overlapping(span)

    def overlapping(self, span: range) -> list[range]:
        return [own for own in self.backings if own.start < span.stop and span.start < own.stop]

    def add(self, backing: Tensor, span: range, rows: Tensor, slots: Tensor) -> None:
        """`rows` are those of `span` that are in the cache."""
        _copy(backing, rows - span.start, self.resident, slots)
        self.backings[span] = backing

    def load(self, rows: Tensor, slots: Tensor) -> None:
        for backing, own, places in self._by_backing(rows, slots):
            _copy(backing, own, self.resident, places)

    def save(self, rows: Tensor, slots: Tensor) -> None:
        for backing, own, places in self._by_backing(rows, slots):
            _copy(self.resident, places, backing, own)

    def save_downloaded(self, rows: np.ndarray, values: Tensor) -> None:
        """`save`, for values that are on the host already. Rows of -1 need no saving."""
        for span, backing in self.backings.items():
            inside = np.flatnonzero((rows >= span.start) & (rows < span.stop))
            backing.index_copy_(0, torch.from_numpy(rows[inside] - span.start), values[torch.from_numpy(inside)])

    def start_load(self, wanted: np.ndarray, slots: Tensor) -> None:
        """`load` without a wait, through pinned memory. The `wanted` rows ascend."""
        arriving = pinned_like(self.resident, len(wanted), self.resident.device)
        for span, backing in self.backings.items():
            first, stop = np.searchsorted(wanted, [span.start, span.stop])
            loaded_rows = torch.from_numpy(wanted[first:stop] - span.start)
            torch.index_select(backing, 0, loaded_rows, out=arriving[first:stop])
        self.resident.index_copy_(0, slots, arriving.to(self.resident.device, non_blocking=True))

    def _by_backing(self, rows: Tensor, slots: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each backing array, with the rows that it covers, counted from its start, and their slots."""
        for span, backing in self.backings.items():
            if len(span) == self._store_rows:
                yield backing, rows, slots
            else:
                inside = ((rows >= span.start) & (rows < span.stop)).nonzero().squeeze(1)
                yield backing, rows[inside] - span.start, slots[inside]


def _copy(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    """`target[target_rows] = source[source_rows]`, across devices."""
    source_rows = source_rows.to(source.device)
    target_rows = target_rows.to(target.device)
    for start in range(0, len(source_rows), _COPY_ROWS):
        block = slice(start, start + _COPY_ROWS)
        values = source.index_select(0, source_rows[block]).to(target.device)
        write_rows(target, target_rows[block], values)
