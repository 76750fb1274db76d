"""A bounded write-back cache of one store's hot rows, on the compute device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_shard.store.memory import track
from lightning_shard.store.mirror import Mirror
from lightning_shard.tensors.arrays import where_true
from lightning_shard.tensors.waits import Download, Reading


class RowCache:
    """Mirrors the same rows of several backing arrays (weights, optimizer state) in the same slots.

    A *row* is an index into the backing arrays, and a *slot* is one into the cache. Eviction takes the least recently
    used slots from a window that sweeps the cache, so that its cost follows the step and not the cache's size.

    `stage` does not wait for the rows that it evicts to reach the host. So whatever goes to a backing array, or changes
    the mirrors, calls `_finish_eviction` first.
    """

    def __init__(self, rows: int, capacity: int, device: torch.device, starts: Sequence[int] = (0,)) -> None:
        """Hits are counted for each of the shards that begin at `starts`."""
        self.device = device
        self._rows = range(rows)
        self._edges = torch.tensor([*starts, rows], device=device)
        # For each edge, the reads and the misses of all rows before it.
        self._reads = torch.zeros_like(self._edges)
        self._misses = torch.zeros_like(self._edges)
        # Each row's slot, or -1. An empty slot holds row -1, so a spare last entry takes the writes for that row.
        self._slot_of = track(torch.full((rows + 1,), -1, dtype=torch.int32, device=device))
        self._clock = 0  # rises whenever rows may come or go
        self.is_empty = True
        self._leaving: Download | None = None  # the rows that `stage` has evicted, then each mirror's values for them
        self.resize(capacity)

    def resize(self, capacity: int) -> None:
        """Begin again, empty and with no mirrors."""
        self.clear()
        self.capacity = capacity
        self._mirrors: list[Mirror] = []
        # For each slot: its row or -1, the clock at its last use, and whether it must be written back.
        self._row_in = track(torch.full((capacity,), -1, dtype=torch.int64, device=self.device))
        self._used_at = track(torch.zeros(capacity, dtype=torch.int64, device=self.device))
        self._dirty = track(torch.zeros(capacity, dtype=torch.bool, device=self.device))
        self._window_start = 0

    def resident(self, backing: Tensor, start: int = 0) -> Tensor:
        """The slots that mirror `backing`, which has the rows from `start` on. They are filled on first use."""
        span = range(start, start + len(backing))
        for mirror in self._mirrors:
            if span in mirror.backings and mirror.backings[span].data_ptr() == backing.data_ptr():
                return mirror.resident
        self._finish_eviction()
        mirror = self._mirror_with_room(backing, span)
        slots = self._slots_in(span)
        mirror.add(backing, span, self._row_in[slots], slots)
        return mirror.resident

    def _mirror_with_room(self, backing: Tensor, span: range) -> Mirror:
        for mirror in self._mirrors:
            if mirror.has_room_for(backing, span):
                return mirror
        mirror = Mirror(backing, self.capacity, len(self._rows), self.device)
        self._mirrors.append(mirror)
        return mirror

    def keep_only(self, backing: Tensor, span: range) -> None:
        """Stop mirroring every other array that has rows in `span`."""
        self.write_back()
        for mirror in self._mirrors:
            for own in mirror.overlapping(span):
                if mirror.backings[own] is not backing:
                    del mirror.backings[own]
        self._mirrors = [mirror for mirror in self._mirrors if mirror.backings]

    def take_counts(self) -> list[tuple[int, int]]:
        """Each shard's hits and reads since the last call."""
        hits, reads = torch.stack([self._reads - self._misses, self._reads]).diff().tolist()
        self._reads.zero_()
        self._misses.zero_()
        return list(zip(hits, reads, strict=True))

    def visit(self, rows: Tensor, *, write: bool) -> Iterator[tuple[slice, Tensor]]:
        """Bring distinct `rows` in, as many at a time as fit. Yields each stretch of `rows` with its slots.

        Reads are counted, which needs ascending rows.
        """
        for start in range(0, len(rows), self.capacity):
            stretch = slice(start, start + self.capacity)
            slots = self._admit(rows[stretch], count=not write)
            if write:
                self._dirty[slots] = True
            yield stretch, slots

    def stage(self, rows: Tensor) -> Reading[bool]:
        """Bring `rows` in, which may repeat, and return whether all fit. It waits once for an accelerator."""
        self._clock += 1
        rows = rows.sort().values
        slots = self._slot_of.index_select(0, rows).long()
        is_first = rows.diff(prepend=rows[:1] - 1).bool()  # of a run of equal rows
        is_miss = is_first & (slots < 0)
        missing_or_not = Download(rows.where(is_miss, -1))
        distinct, misses = yield torch.stack([is_first.sum(), is_miss.sum()])
        self._finish_eviction()
        if distinct > self.capacity:
            return False
        hit_slots = slots[where_true(is_first & ~is_miss, distinct - misses)]
        self._used_at.index_fill_(0, hit_slots, self._clock)
        missing = rows[where_true(is_miss, misses)]
        self._count(rows[where_true(is_first, distinct)], missing)
        if not misses:
            return True

        victims = self._victims(distinct, misses)
        dirty_rows = self._row_in[victims].masked_fill(~self._dirty[victims], -1)
        self._leaving = Download(dirty_rows, *[mirror.resident.index_select(0, victims) for mirror in self._mirrors])
        wanted = missing_or_not.result()[0].numpy()
        wanted = wanted[wanted >= 0]
        for mirror in self._mirrors:
            mirror.start_load(wanted, victims)
        self._dirty.index_fill_(0, victims, False)
        self._replace(victims, missing)
        return True

    def _finish_eviction(self) -> None:
        if self._leaving is None:
            return
        rows, *values = self._leaving.result()
        for mirror, own in zip(self._mirrors, values, strict=True):
            mirror.save_downloaded(rows.numpy(), own)
        self._leaving = None

    def slots_of(self, rows: Tensor, *, write: bool) -> Tensor:
        """The slots of rows that `stage` has brought in, while `version` is unchanged. Other rows get -1."""
        slots = self._slot_of.index_select(0, rows).long()
        if write:
            self._dirty.index_fill_(0, slots, True)
        return slots

    @property
    def version(self) -> int:
        return self._clock

    def write_back(self, span: range | None = None) -> None:
        """Make the backing arrays current: in `span`, or everywhere."""
        if self.is_empty:
            return
        self._finish_eviction()
        if span is None or span == self._rows:
            self._save(where_true(self._dirty))
        else:
            self._save(self._slots_in(span))

    def clear(self, span: range | None = None) -> None:
        """Write back and evict the rows in `span`, or all, before the backing arrays are changed directly."""
        if self.is_empty:
            return
        if span is None:
            span = self._rows
        self._evict(self._slots_in(span))
        self.is_empty = span == self._rows

    def drop(self, rows: Tensor) -> None:
        """Write back and evict some distinct rows."""
        slots = self._slot_of[rows].long()
        self._evict(slots[slots >= 0])

    def _slots_in(self, span: range) -> Tensor:
        """The slots that hold a row of `span`, from whichever index is shorter to search."""
        if len(span) > self.capacity:
            return where_true((self._row_in >= span.start) & (self._row_in < span.stop))
        slots = self._slot_of[span.start : span.stop]
        return slots[slots >= 0].long()

    def _evict(self, slots: Tensor) -> None:
        self._finish_eviction()
        self._clock += 1
        self._save(slots)
        self._slot_of[self._row_in[slots]] = -1
        self._row_in[slots] = -1
        self._used_at[slots] = 0

    def _count(self, rows: Tensor, missing: Tensor) -> None:
        self._reads += torch.searchsorted(rows, self._edges)
        self._misses += torch.searchsorted(missing, self._edges)

    def _admit(self, rows: Tensor, count: bool) -> Tensor:
        self._finish_eviction()
        self._clock += 1
        slots = self._slot_of[rows].long()
        absent = slots < 0
        missing = rows[absent]
        self._used_at[slots[~absent]] = self._clock
        if count:
            self._count(rows, missing)
        if not len(missing):
            return slots
        victims = self._victims(len(rows), len(missing))
        self._save(victims)
        for mirror in self._mirrors:
            mirror.load(missing, victims)
        self._replace(victims, missing)
        slots[absent] = victims
        return slots

    def _victims(self, needed: int, missing: int) -> Tensor:
        # At most `needed - missing` slots of the window are in use by this call, so enough others remain.
        size = min(self.capacity, needed + 4 * missing)
        window = torch.arange(self._window_start, self._window_start + size, device=self.device) % self.capacity
        self._window_start = (self._window_start + size) % self.capacity
        least_recent = self._used_at[window].topk(missing, largest=False, sorted=False).indices
        return window[least_recent]

    def _replace(self, victims: Tensor, rows: Tensor) -> None:
        self.is_empty = False
        evicted = self._row_in[victims] % len(self._slot_of)  # -1 becomes the spare last entry
        self._slot_of.index_fill_(0, evicted, -1)
        self._slot_of.index_copy_(0, rows, victims.int())
        self._row_in.index_copy_(0, victims, rows)
        self._used_at.index_fill_(0, victims, self._clock)

    def _save(self, slots: Tensor) -> None:
        """Write back the dirty ones among these slots."""
        slots = slots[self._dirty[slots]]
        rows = self._row_in[slots]
        for mirror in self._mirrors:
            mirror.save(rows, slots)
        self._dirty[slots] = False
