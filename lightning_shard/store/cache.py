"""A bounded write-back cache of one shard's hot rows, on the compute device. One code path serves CPU and CUDA."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_shard.store.kernels.stock import write_rows

_COPY_ROWS = 1 << 14  # bounds the temporaries of a load or a write-back


class RowCache:
    """Mirrors the same rows of several backing arrays (weights, optimizer state) in the same slots.

    Eviction takes the least recently used slots from a window that sweeps the cache, so that its cost follows the
    step and not the cache's size.
    """

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self.hits = self.misses = 0
        self._arrays: dict[int, tuple[Tensor, Tensor]] = {}  # the backing's address -> (backing, resident)
        self._slot_of = torch.full((rows,), -1, dtype=torch.int32, device=device)
        self._row_in = torch.full((capacity,), -1, dtype=torch.int64, device=device)
        self._used_at = torch.zeros(capacity, dtype=torch.int64, device=device)
        self._dirty = torch.zeros(capacity, dtype=torch.bool, device=device)
        self._clock = self._hand = 0

    def resident(self, backing: Tensor) -> Tensor:
        """The slots that mirror `backing`, made and filled on first use."""
        if backing.data_ptr() not in self._arrays:
            with torch.inference_mode(False):
                resident = torch.empty(self.capacity, *backing.shape[1:], dtype=backing.dtype, device=self.device)
            self._arrays[backing.data_ptr()] = (backing, resident)
            slots = (self._row_in >= 0).nonzero().squeeze(1)
            _copy(backing, self._row_in[slots], resident, slots)
        return self._arrays[backing.data_ptr()][1]

    def keep_only(self, backing: Tensor) -> None:
        """Stop mirroring every other array."""
        self.write_back()
        self._arrays = {key: pair for key, pair in self._arrays.items() if key == backing.data_ptr()}

    def visit(self, rows: Tensor, *, write: bool) -> Iterator[tuple[slice, Tensor]]:
        """Bring distinct `rows` in, as many at a time as fit. Yields each stretch of `rows` with its slots."""
        for start in range(0, len(rows), self.capacity):
            stretch = slice(start, start + self.capacity)
            slots = self._admit(rows[stretch], count=not write)
            if write:
                self._dirty[slots] = True
            yield stretch, slots

    def write_back(self) -> None:
        """Make the backing arrays current."""
        self._save(self._dirty.nonzero().squeeze(1))

    def clear(self) -> None:
        """Write back and empty the cache, before the backing arrays are changed directly."""
        self.write_back()
        self._slot_of.fill_(-1)
        self._row_in.fill_(-1)
        self._used_at.zero_()

    def drop(self, rows: Tensor) -> None:
        """`clear`, for some distinct rows."""
        slots = self._slot_of[rows].long()
        slots = slots[slots >= 0]
        self._save(slots[self._dirty[slots]])
        self._slot_of[rows], self._row_in[slots], self._used_at[slots] = -1, -1, 0

    def _admit(self, rows: Tensor, count: bool) -> Tensor:
        self._clock += 1
        slots = self._slot_of[rows].long()
        absent = slots < 0
        missing = rows[absent]
        self._used_at[slots[~absent]] = self._clock
        if count:
            self.hits += len(rows) - len(missing)
            self.misses += len(missing)
        if not len(missing):
            return slots
        # At most `len(rows) - len(missing)` slots of the window are in use by this call, so enough others remain.
        size = min(self.capacity, len(rows) + 4 * len(missing))
        window = torch.arange(self._hand, self._hand + size, device=self.device) % self.capacity
        self._hand = (self._hand + size) % self.capacity
        victims = window[self._used_at[window].topk(len(missing), largest=False, sorted=False).indices]
        self._save(victims[self._dirty[victims]])
        evicted = self._row_in[victims]
        self._slot_of[evicted[evicted >= 0]] = -1
        for backing, resident in self._arrays.values():
            _copy(backing, missing, resident, victims)
        self._slot_of[missing] = victims.int()
        self._row_in[victims] = missing
        self._used_at[victims] = self._clock
        slots[absent] = victims
        return slots

    def _save(self, slots: Tensor) -> None:
        for backing, resident in self._arrays.values():
            _copy(resident, slots, backing, self._row_in[slots])
        self._dirty[slots] = False


def _copy(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    source_rows, target_rows = source_rows.to(source.device), target_rows.to(target.device)
    for start in range(0, len(source_rows), _COPY_ROWS):
        block = slice(start, start + _COPY_ROWS)
        write_rows(target, target_rows[block], source.index_select(0, source_rows[block]).to(target.device))
