"""Reading a keyed table's state dict into a table that may have another capacity or `min_count`."""

from __future__ import annotations

import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_shard.keyed.hashing import POINTS, bucket_at, first_slots
from lightning_shard.keyed.policy import History, Policy
from lightning_shard.plan.placement import BUCKET, Shard
from lightning_shard.store.table import read_shard
from lightning_shard.tensors.arrays import constant, offsets_of, where_true

# The entries of a keyed table's state dict.
HISTORY = ("clock", "bucket_counts")
SETTINGS = "settings"  # see `Settings`. Release 0.2.0 did not write it
SCALARS = (*HISTORY, SETTINGS)  # those that have no value for each slot
REQUIRED = ("weight", "slot_keys", "last_used", "uses", *HISTORY)
CANDIDATES = ("candidate_keys", "candidate_counts")
_STRETCH = 1 << 16  # slots that are rearranged at a time
_MOST_BYTES = 16 << 20  # of saved rows that are read at a time


def history_entries(history: History) -> dict[str, Tensor]:
    return {name: torch.tensor(getattr(history, name), device="cpu") for name in HISTORY}


def read_rows(source: Any, rows: range) -> Tensor:
    """Some rows of a tensor or of a `Source`, on CPU."""
    target = torch.empty(len(rows), *source.shape[1:], dtype=source.dtype, device="cpu")
    read_shard(source, target, Shard(0, rows, range(source.shape[1] if len(source.shape) > 1 else 1)))
    return target


class Restored:
    """`history`, and `arrays` by name: tensors or `Source`s with a row for each slot of the new table."""

    def __init__(self, name: str, entries: Mapping[str, Any], policy: Policy, capacity: int) -> None:
        counts, clock = tuple(entries["bucket_counts"].tolist()), int(entries["clock"])
        self._saved, self._policy, self._old = entries, policy, History(counts, clock)
        buckets = capacity // BUCKET
        if buckets < counts[-1] or (len(counts) == 1 and buckets % counts[0] == 0):
            counts = (buckets,)
        elif buckets > counts[-1]:
            counts = (*counts, buckets)
        self.history, self.saved_capacity = History(counts, clock), self._old.capacity
        self.arrays = {
            key: self.fit(entries[key], key in CANDIDATES) if key in entries else constant(0, (capacity,), dtype)
            for key, dtype in {"weight": entries["weight"].dtype, **policy.layout}.items()
        }
        if capacity < self.saved_capacity:
            self._report(name)

    def fit(self, saved: Any, is_candidates: bool = False) -> Any:
        """An array with a row for each saved slot, such as optimizer state, as one for the new table."""
        if self.saved_capacity == self.history.capacity:
            return saved
        return Rearranged(
            self, saved, is_candidates, torch.Size((self.history.capacity, *saved.shape[1:])), saved.dtype
        )

    def moves(self, slots: range, is_candidates: bool) -> Iterator[tuple[Tensor, Tensor, int]]:
        """For stretches of whole buckets: saved slots, their new slots, and how many keys find no room."""
        step = max(1, _STRETCH * self.history.capacity // max(self.saved_capacity, self.history.capacity) // BUCKET)
        for start in slots[:: step * BUCKET]:
            yield self._moves(range(start, min(start + step * BUCKET, slots.stop)), is_candidates)

    def _moves(self, slots: range, is_candidates: bool) -> tuple[Tensor, Tensor, int]:
        def saved_bucket(first: int, before: int) -> int:
            point = bisect_left(range(POINTS), first // BUCKET, key=lambda x: bucket_at(x, self.history.bucket_counts))
            return bucket_at(point - before, self._old.bucket_counts)

        saved = range(saved_bucket(slots.start, 0) * BUCKET, (saved_bucket(slots.stop, 1) + 1) * BUCKET)
        if is_candidates:
            keys, worth = (read_rows(self._saved[name], saved).long() for name in CANDIDATES)
        else:
            keys, last_used, uses = (read_rows(self._saved[name], saved) for name in ("slot_keys", "last_used", "uses"))
            worth = self._policy.worth(last_used, uses) * (last_used >= self._policy.oldest(self._old.clock))
        firsts = first_slots(keys, self.history.bucket_counts)
        live = where_true((worth > 0) & (firsts >= slots.start) & (firsts < slots.stop))
        live = live[worth[live].argsort(descending=True, stable=True)]
        live = live[firsts[live].argsort(stable=True)]
        sizes = firsts[live].unique_consecutive(return_counts=True)[1]
        ranks = torch.arange(len(live), device="cpu") - offsets_of(sizes).repeat_interleave(sizes)
        kept = ranks < BUCKET
        return live[kept] + saved.start, firsts[live[kept]] + ranks[kept], int((~kept).sum())

    def _report(self, name: str) -> None:
        counts = [(len(kept), lost) for kept, _, lost in self.moves(range(self.history.capacity), False)]
        kept, lost = map(sum, zip(*counts, strict=True))
        order = "least often" if self._policy.eviction == "lfu" else "least recently"
        warnings.warn(
            f"{name} has a capacity of {self.history.capacity:,} and was saved with {self.saved_capacity:,}. It keeps "
            f"{kept:,} keys and drops {lost:,}, the {order} used of each bucket.",
            stacklevel=2,
        )


@dataclass(frozen=True)
class Rearranged:
    """A `Source`. Slots that get no key are zero."""

    restored: Restored
    saved: Any
    is_candidates: bool
    shape: torch.Size
    dtype: torch.dtype

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        height = max(1, _MOST_BYTES // (self.shape[1:].numel() * self.dtype.itemsize))
        target.zero_()
        for sources, slots, _ in self.restored.moves(rows, self.is_candidates):
            needed = range(int(sources.min()), int(sources.max()) + 1) if len(sources) else range(0)
            for start in needed[::height]:
                some = where_true((sources >= start) & (sources < start + height))
                values = read_rows(self.saved, range(start, min(start + height, needed.stop)))[sources[some] - start]
                target[(slots[some] - rows.start).to(target.device)] = values.to(target)
                del values  # before the next are read
