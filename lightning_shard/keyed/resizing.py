"""Reading a keyed table's state dict into a table that may have another capacity or policy."""

from __future__ import annotations

import warnings
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.keyed.entries import CANDIDATES, Entries, last_used_to_load, read_history
from lightning_shard.keyed.hashing import POINTS, bucket_at, first_slots
from lightning_shard.keyed.policy import History, Policy
from lightning_shard.plan.placement import BUCKET
from lightning_shard.store.source import SavedArray, read_rows
from lightning_shard.tensors.arrays import constant, offsets_of, where_true

_STRETCH = 1 << 16  # slots that are rearranged at a time
_MOST_BYTES = 16 << 20  # of saved rows that are read at a time


class Moves(NamedTuple):
    """Where the keys of some whole buckets of the new table come from."""

    saved_slots: Tensor
    new_slots: Tensor
    dropped: int  # the keys that find no room


class Restored:
    """A saved table as the new one will hold it: its `history`, and `arrays` by name, with a row for each new slot."""

    def __init__(self, name: str, entries: Entries, policy: Policy, capacity: int) -> None:
        self._policy = policy
        self._saved = {**entries, "last_used": last_used_to_load(entries, policy.max_idle_steps)}
        self._saved_history = read_history(entries)
        self.saved_capacity = self._saved_history.capacity
        bucket_counts = _resized(self._saved_history.bucket_counts, capacity // BUCKET)
        self.history = History(bucket_counts, self._saved_history.clock)
        self.arrays = {"weight": self.fit(entries["weight"])}
        for key, dtype in policy.layout.items():
            if key in entries:
                self.arrays[key] = self.fit(self._saved[key], is_candidates=key in CANDIDATES)
            else:  # a table that was saved with `min_count=1` has no candidates
                self.arrays[key] = constant(0, (capacity,), dtype)
        if capacity < self.saved_capacity:
            self._warn_of_dropped_keys(name)

    def fit(self, saved: SavedArray, is_candidates: bool = False) -> SavedArray:
        """Rearrange an array with a row for each saved slot, such as optimizer state, for the new table."""
        if self.saved_capacity == self.history.capacity:
            return saved
        shape = torch.Size((self.history.capacity, *saved.shape[1:]))
        return Rearranged(self, saved, is_candidates, shape, saved.dtype)

    def release_state_dict(self) -> None:
        """Keep only copies of the saved bookkeeping, which is all that `fit` needs."""
        self.arrays.clear()
        del self._saved["weight"]
        for name, array in self._saved.items():
            if isinstance(array, Tensor):
                self._saved[name] = array.clone()

    def moves(self, slots: range, is_candidates: bool) -> Iterator[Moves]:
        """The moves into some slots of the new table, a stretch of whole buckets at a time."""
        # When a table shrinks, a stretch of it draws on a longer one of the saved table.
        stretch = _STRETCH * self.history.capacity // max(self.saved_capacity, self.history.capacity)
        stretch = max(1, stretch // BUCKET) * BUCKET
        for start in slots[::stretch]:
            yield self._moves_into(range(start, min(start + stretch, slots.stop)), is_candidates)

    def _moves_into(self, slots: range, is_candidates: bool) -> Moves:
        saved_slots = self._saved_slots_for(slots)
        keys, scores = self._read_keys(saved_slots, is_candidates)
        bucket_starts = first_slots(keys, self.history.bucket_counts)
        # The keys that belong in `slots`, by their new bucket and then by falling score.
        moving = where_true((scores > 0) & (bucket_starts >= slots.start) & (bucket_starts < slots.stop))
        moving = moving[scores[moving].argsort(descending=True, stable=True)]
        moving = moving[bucket_starts[moving].argsort(stable=True)]
        _, sizes = bucket_starts[moving].unique_consecutive(return_counts=True)
        ranks = torch.arange(len(moving), device="cpu") - offsets_of(sizes).repeat_interleave(sizes)
        has_room = ranks < BUCKET
        kept = moving[has_room]
        return Moves(kept + saved_slots.start, bucket_starts[kept] + ranks[has_room], len(moving) - len(kept))

    def _saved_slots_for(self, slots: range) -> range:
        """The saved buckets whose keys can hash to these new ones."""
        first = bucket_at(self._first_point(slots.start), self._saved_history.bucket_counts)
        last = bucket_at(self._first_point(slots.stop) - 1, self._saved_history.bucket_counts)
        return range(first * BUCKET, (last + 1) * BUCKET)

    def _first_point(self, slot: int) -> int:
        """The least hash that falls in this slot's bucket of the new table, or past it."""
        bucket_counts = self.history.bucket_counts
        return bisect_left(range(POINTS), slot // BUCKET, key=lambda point: bucket_at(point, bucket_counts))

    def _read_keys(self, slots: range, is_candidates: bool) -> tuple[Tensor, Tensor]:
        """The keys in some saved slots, and their scores. A slot that holds no key has a score of 0."""
        if is_candidates:
            counts = read_rows(self._saved["candidate_counts"], slots)
            return read_rows(self._saved["candidate_keys"], slots).long(), counts.long()
        last_used = read_rows(self._saved["last_used"], slots)
        scores = self._policy.score(last_used, read_rows(self._saved["uses"], slots))
        is_held = last_used >= self._policy.oldest(self.history.clock)
        return read_rows(self._saved["slot_keys"], slots), scores * is_held

    def _warn_of_dropped_keys(self, name: str) -> None:
        kept = 0
        dropped = 0
        for moves in self.moves(range(self.history.capacity), is_candidates=False):
            kept += len(moves.new_slots)
            dropped += moves.dropped
        order = "least often" if self._policy.eviction == "lfu" else "least recently"
        warnings.warn(
            f"{name} has a capacity of {self.history.capacity:,} and was saved with {self.saved_capacity:,}. It keeps "
            f"{kept:,} keys and drops {dropped:,}, the {order} used of each bucket.",
            stacklevel=2,
        )


def _resized(bucket_counts: tuple[int, ...], buckets: int) -> tuple[int, ...]:
    """A table's counts of buckets once it has this many. See Note [Buckets]."""
    if buckets == bucket_counts[-1]:
        return bucket_counts
    if buckets < bucket_counts[-1]:
        return (buckets,)
    if len(bucket_counts) == 1 and buckets % bucket_counts[0] == 0:  # a whole multiple splits every bucket by itself
        return (buckets,)
    return (*bucket_counts, buckets)


@dataclass(frozen=True)
class Rearranged:
    """A `ShapedSource` with the rows of `saved` in their new slots. Slots that get no key are zero."""

    restored: Restored
    saved: SavedArray
    is_candidates: bool
    shape: torch.Size
    dtype: torch.dtype

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        height = max(1, _MOST_BYTES // (self.shape[1:].numel() * self.dtype.itemsize))
        target.zero_()
        for saved_slots, new_slots, _ in self.restored.moves(rows, self.is_candidates):
            if not len(saved_slots):
                continue
            needed = range(int(saved_slots.min()), int(saved_slots.max()) + 1)
            for start in needed[::height]:
                block = range(start, min(start + height, needed.stop))
                inside = where_true((saved_slots >= block.start) & (saved_slots < block.stop))
                values = read_rows(self.saved, block)[saved_slots[inside] - start]
                places = (new_slots[inside] - rows.start).to(target.device)
                target[places] = values.to(target)
                del values  # before the next are read
