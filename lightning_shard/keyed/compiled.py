"""A `KeyIndex` whose searches run in the numba kernel's loops."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from lightning_shard.keyed.index import KeyIndex, SeenKeys
from lightning_shard.plan.placement import BUCKET
from lightning_shard.tensors.arrays import where_true


@cache
def _loops() -> ModuleType:
    return import_module("lightning_shard.keyed.loops")


def _flat(values: Tensor | int) -> np.ndarray:
    if isinstance(values, Tensor):
        return np.ascontiguousarray(values.numpy(), dtype=np.int64)
    return np.array([values], dtype=np.int64)


class CompiledIndex(KeyIndex):
    def _by_bucket(self, *names: str) -> list[np.ndarray]:
        return [self.arrays[name].numpy().reshape(-1, BUCKET) for name in names]

    def _find(self, name: str, stamps: str, bucket_starts: Tensor, keys: Tensor) -> Tensor:
        slots = np.empty(len(keys), dtype=np.int64)
        least = self._least_stamp(stamps, bucket_starts)
        _loops().find(slots, _flat(bucket_starts), _flat(keys), _flat(least), *self._by_bucket(name, stamps))
        return torch.from_numpy(slots)

    def write_initial_rows(self, out: Tensor, places: Tensor, bucket_starts: Tensor, keys: Tensor) -> None:
        if out.dtype != self._pool.dtype or not out.is_contiguous():
            return super().write_initial_rows(out, places, bucket_starts, keys)
        seeds = self._seeds_at(bucket_starts)
        _loops().initial_rows(out.numpy(), _flat(places), _flat(keys), _flat(seeds), self._pool.numpy())

    def assign(self, seen: SeenKeys) -> Tensor:
        totals = seen.counts * (seen.slots < 0)
        if self.policy.min_count > 1:
            new = where_true(seen.slots < 0)
            own, _ = self._totals(seen.pick(new))
            totals.index_copy_(0, new, own * (own >= self.policy.min_count))
        targets = _flat(seen.slots).copy()
        oldest = _flat(self._oldest(seen.bucket_starts))
        last_used, uses = self._by_bucket("last_used", "uses")
        is_lfu = self.policy.eviction == "lfu"
        scores = np.empty(BUCKET, dtype=np.int64)
        _loops().assign(targets, _flat(seen.bucket_starts), _flat(totals), oldest, last_used, uses, is_lfu, scores)
        return torch.from_numpy(targets)
