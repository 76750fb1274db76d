"""A `KeyIndex` whose searches run in the numba kernel's loops."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_shard.keyed.index import KeyIndex, Sightings
from lightning_shard.plan.placement import BUCKET
from lightning_shard.tensors.arrays import where_true


@cache
def _loops() -> Any:
    return import_module("lightning_shard.keyed.loops")


def _flat(values: Tensor | int) -> np.ndarray:
    return np.ascontiguousarray(values.numpy() if isinstance(values, Tensor) else [values], dtype=np.int64)


class CompiledIndex(KeyIndex):
    def _by_bucket(self, *names: str) -> list[np.ndarray]:
        return [self.arrays[name].numpy().reshape(-1, BUCKET) for name in names]

    def _find(self, name: str, stamps: str, firsts: Tensor, keys: Tensor) -> Tensor:
        slots, oldest = np.empty(len(keys), dtype=np.int64), self._oldest(firsts) if stamps == "last_used" else 1
        _loops().find(slots, _flat(firsts), _flat(keys), _flat(oldest), *self._by_bucket(name, stamps))
        return torch.from_numpy(slots)

    def write_initial_rows(self, out: Tensor, places: Tensor, firsts: Tensor, keys: Tensor) -> None:
        if out.dtype != self._pool.dtype or not out.is_contiguous():
            return super().write_initial_rows(out, places, firsts, keys)
        _loops().initial_rows(
            out.numpy(), _flat(places), _flat(keys), _flat(self._seeds_at(firsts)), self._pool.numpy()
        )

    def assign(self, seen: Sightings) -> Tensor:
        totals = seen.counts * (seen.slots < 0)
        if self.policy.min_count > 1:
            new = where_true(seen.slots < 0)
            own, _ = self._totals(seen.pick(new))
            totals.index_copy_(0, new, own * (own >= self.policy.min_count))
        targets, worth = _flat(seen.slots).copy(), np.empty(BUCKET, dtype=np.int64)
        arrays = *map(_flat, (seen.firsts, totals, self._oldest(seen.firsts))), *self._by_bucket("last_used", "uses")
        _loops().assign(targets, *arrays, self.policy.eviction == "lfu", worth)
        return torch.from_numpy(targets)
