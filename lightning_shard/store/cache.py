"""A bounded write-back cache of one store's hot rows, on the compute device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_shard.store.memory import track
from lightning_shard.store.mirror import Mirror
from lightning_shard.tensors.arrays import where_true
from lightning_shard.tensors.waits import Reading, start_download


class RowCache:
    """Mirrors the same rows of several backing arrays (weights, optimizer state) in the same slots.

    Eviction takes the least recently used slots from a window that sweeps the cache, so that its cost follows the
    step and not the cache's size.
    """

    def __init__(self, rows: int, capacity: int, device: torch.device, starts: Sequence[int] = (0,)) -> None:
        """Hits are counted for each of the shards that begin at `starts`."""
        self.device, self._rows = device, range(rows)
        self._edges = torch.tensor([*starts, rows], device=device)
        self._reads, self._misses = torch.zeros_like(self._edges), torch.zeros_like(self._edges)  # before each edge
        # Its last entry takes the writes for slots that were empty.
        self._slot_of = track(torch.full((rows + 1,), -1, dtype=torch.int32, device=device))
        self._clock, self.is_empty = 0, True
        self.resize(capacity)

    def resize(self, capacity: int) -> None:
        """Begin again, empty and with no mirrors."""
        self.clear()
        self._mirrors: list[Mirror] = []
        self._row_in = track(torch.full((capacity,), -1, dtype=torch.int64, device=self.device))
        self._used_at = track(torch.zeros(capacity, dtype=torch.int64, device=self.device))
        self._dirty = track(torch.zeros(capacity, dtype=torch.bool, device=self.device))
        self.capacity, self._hand = capacity, 0

    def resident(self, backing: Tensor, start: int = 0) -> Tensor:
        """The slots that mirror `backing`, which has the rows from `start` on. They are filled on first use."""
        span = range(start, start + len(backing))
        for known in self._mirrors:
            if span in known.backings and known.backings[span].data_ptr() == backing.data_ptr():
                return known.resident
        mirror = next((mirror for mirror in self._mirrors if mirror.has_room_for(backing, span)), None)
        if mirror is None:
            self._mirrors.append(mirror := Mirror(backing, self.capacity, len(self._rows), self.device))
        slots = self._slots_in(span)
        mirror.add(backing, span, self._row_in[slots], slots)
        return mirror.resident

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
        """Bring `rows` in, which may repeat, if all fit. It waits twice for an accelerator."""
        self._clock += 1
        rows = rows.sort().values
        slots, is_first = self._slot_of.index_select(0, rows).long(), rows.diff(prepend=rows[:1] - 1).bool()
        absent = is_first & (slots < 0)
        distinct, count = yield torch.stack([is_first.sum(), absent.sum()])
        if distinct > self.capacity:
            return False
        self._used_at.index_fill_(0, slots[where_true(is_first & ~absent, distinct - count)], self._clock)
        missing = rows[where_true(absent, count)]
        self._count(rows[where_true(is_first, distinct)], missing)
        if not count:
            return True
        victims = self._victims(distinct, count)
        evicted = self._row_in[victims]
        ids = start_download(torch.stack([missing, evicted.masked_fill(~self._dirty[victims], -1)]))
        leaving = [start_download(mirror.resident.index_select(0, victims)) for mirror in self._mirrors]
        yield victims[:1]
        wanted, changed = ids.numpy()
        for mirror, values in zip(self._mirrors, leaving, strict=True):
            mirror.exchange(changed, values, wanted, victims)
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

    def write_back(self, span: range | None = None) -> None:
        """Make the backing arrays current: in `span`, or everywhere."""
        if not self.is_empty:
            self._save(where_true(self._dirty) if span is None or span == self._rows else self._slots_in(span))

    def clear(self, span: range | None = None) -> None:
        """Write back and evict the rows in `span`, or all, before the backing arrays are changed directly."""
        if not self.is_empty:
            self._evict(self._slots_in(self._rows if span is None else span))
            self.is_empty = span in (None, self._rows)

    def drop(self, rows: Tensor) -> None:
        """`clear`, for some distinct rows."""
        slots = self._slot_of[rows].long()
        self._evict(slots[slots >= 0])

    def _slots_in(self, span: range) -> Tensor:
        """Those that hold a row of `span`, from whichever index is shorter to search."""
        if len(span) > self.capacity:
            return where_true((self._row_in >= span.start) & (self._row_in < span.stop))
        slots = self._slot_of[span.start : span.stop]
        return slots[slots >= 0].long()

    def _evict(self, slots: Tensor) -> None:
        self._clock += 1
        self._save(slots)
        self._slot_of[self._row_in[slots]], self._row_in[slots], self._used_at[slots] = -1, -1, 0

    def _count(self, rows: Tensor, missing: Tensor) -> None:
        self._reads += torch.searchsorted(rows, self._edges)
        self._misses += torch.searchsorted(missing, self._edges)

    def _admit(self, rows: Tensor, count: bool) -> Tensor:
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
        window = torch.arange(self._hand, self._hand + size, device=self.device) % self.capacity
        self._hand = (self._hand + size) % self.capacity
        return window[self._used_at[window].topk(missing, largest=False, sorted=False).indices]

    def _replace(self, victims: Tensor, rows: Tensor) -> None:
        self.is_empty = False
        self._slot_of.index_fill_(0, self._row_in[victims] % len(self._slot_of), -1)
        self._slot_of.index_copy_(0, rows, victims.int())
        self._row_in.index_copy_(0, victims, rows)
        self._used_at.index_fill_(0, victims, self._clock)

    def _save(self, slots: Tensor) -> None:
        """Write back those that are dirty."""
        slots = slots[self._dirty[slots]]
        rows = self._row_in[slots]
        for mirror in self._mirrors:
            mirror.save(rows, slots)
        self._dirty[slots] = False
