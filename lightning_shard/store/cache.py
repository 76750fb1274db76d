"""A bounded write-back cache of one shard's hot rows, on the compute device."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lightning_shard.store.kernels.stock import write_rows
from lightning_shard.tensors.arrays import where_true
from lightning_shard.tensors.waits import Reading, pinned_like, start_download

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
        # Its last entry takes the writes for slots that were empty.
        self._slot_of = torch.full((rows + 1,), -1, dtype=torch.int32, device=device)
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

    def stage(self, rows: Tensor) -> Reading[bool]:
        """Bring `rows` in, which may repeat, if all fit. It waits twice for an accelerator."""
        self._clock += 1
        rows = rows.sort().values
        slots, is_first = self._slot_of.index_select(0, rows).long(), rows.diff(prepend=rows[:1] - 1).bool()
        absent = is_first & (slots < 0)
        distinct, count = yield torch.stack([is_first.sum(), absent.sum()])
        if distinct > self.capacity:
            return False
        self.hits, self.misses = self.hits + distinct - count, self.misses + count
        self._used_at.index_fill_(0, slots[where_true(is_first & ~absent, distinct - count)], self._clock)
        if not count:
            return True
        missing, victims = rows[where_true(absent, count)], self._victims(distinct, count)
        evicted = self._row_in[victims]
        ids = start_download(torch.stack([missing, evicted.masked_fill(~self._dirty[victims], -1)]))
        leaving = [start_download(resident.index_select(0, victims)) for _, resident in self._arrays.values()]
        yield victims[:1]
        wanted, changed = ids.numpy()
        places = torch.from_numpy(np.flatnonzero(changed >= 0))
        for (backing, resident), values in zip(self._arrays.values(), leaving, strict=True):
            backing.index_copy_(0, ids[1][places], values[places])
            arriving = torch.index_select(
                backing, 0, torch.from_numpy(wanted), out=pinned_like(backing, count, self.device)
            )
            resident.index_copy_(0, victims, arriving.to(self.device, non_blocking=True))
        self._dirty.index_fill_(0, victims, False)
        self._replace(victims, missing)
        return True

    def slots_of(self, rows: Tensor, *, write: bool) -> Tensor:
        """Of rows that `stage` has brought in, while `version` is still what it was then. Others get -1."""
        slots = self._slot_of.index_select(0, rows).long()
        if write:
            self._dirty.index_fill_(0, slots, True)
        return slots

    @property
    def version(self) -> int:
        return self._clock

    def write_back(self) -> None:
        """Make the backing arrays current."""
        self._save(self._dirty.nonzero().squeeze(1))

    def clear(self) -> None:
        """Write back and empty the cache, before the backing arrays are changed directly."""
        self.write_back()
        self._clock += 1
        self._slot_of.fill_(-1)
        self._row_in.fill_(-1)
        self._used_at.zero_()

    def drop(self, rows: Tensor) -> None:
        """`clear`, for some distinct rows."""
        self._clock += 1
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
        victims = self._victims(len(rows), len(missing))
        self._save(victims[self._dirty[victims]])
        for backing, resident in self._arrays.values():
            _copy(backing, missing, resident, victims)
        self._replace(victims, missing)
        slots[absent] = victims
        return slots

    def _victims(self, needed: int, missing: int) -> Tensor:
        # At most `needed - missing` slots of the window are in use by this call, so enough others remain.
        size = min(self.capacity, needed + 4 * missing)
        window = torch.arange(self._hand, self._hand + size, device=self.device) % self.capacity
        self._hand = (self._hand + size) % self.capacity
        return window[self._used_at[window].topk(missing, largest=False, sorted=False).indices]

    def _replace(self, victims: Tensor, rows: Tensor) -> None:
        self._slot_of.index_fill_(0, self._row_in[victims] % len(self._slot_of), -1)
        self._slot_of.index_copy_(0, rows, victims.int())
        self._row_in.index_copy_(0, victims, rows)
        self._used_at.index_fill_(0, victims, self._clock)

    def _save(self, slots: Tensor) -> None:
        for backing, resident in self._arrays.values():
            _copy(resident, slots, backing, self._row_in[slots])
        self._dirty[slots] = False


def _copy(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    source_rows, target_rows = source_rows.to(source.device), target_rows.to(target.device)
    for start in range(0, len(source_rows), _COPY_ROWS):
        block = slice(start, start + _COPY_ROWS)
        write_rows(target, target_rows[block], source.index_select(0, source_rows[block]).to(target.device))
