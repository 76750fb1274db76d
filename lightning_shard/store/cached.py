"""The store for one shard in host memory or on disk. The kernels work on a cache of its rows on the compute device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_shard.store.base import RowStore, StateBlock, StateLayout
from lightning_shard.store.cache import RowCache
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.half import Noise
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.tensors.arrays import join, sum_bags
from lightning_shard.tensors.grouping import SortedKeys
from lightning_shard.tensors.waits import Reading


class CachedStore(RowStore):
    def __init__(self, *args: Any, cache_rows: int) -> None:
        super().__init__(*args)
        self._cache = RowCache(len(self._weights), cache_rows, self.device)
        self._cache.resident(self._weights)
        self._staged: tuple[Sequence[Tensor], int] = (), 0  # slots that are in the cache while it has this version

    def stage(self, slots: Sequence[Tensor]) -> Reading[None]:
        if (yield from self._cache.stage(join(slots))):
            self._staged = slots, self._cache.version

    def takes_unsummed(self, slots: Sequence[Tensor]) -> bool:
        return not self.kind.is_half and self._is_staged(slots)

    def _is_staged(self, slots: Sequence[Tensor]) -> bool:
        staged, version = self._staged
        return version == self._cache.version and {*map(id, slots)} <= {*map(id, staged)}

    def _sum_and_update(
        self, rule: UpdateRule, arrays: list[Tensor], origin: int, gradients: RowGradients, scale: float, spared: Any
    ) -> None:
        arrays = [self._cache.resident(array) for array in arrays]
        gradients = gradients._replace(slots=self._cache.slots_of(gradients.slots, write=True), order=None)
        if spared is None:
            self.kernel.sum_and_update(rule, arrays, 0, gradients, scale)
            return
        place = self._cache.slots_of(spared, write=False)  # of the table's one padding row
        kept = [array[place] for array in arrays]
        self.kernel.sum_and_update(rule, arrays, 0, gradients, scale)
        for array, values in zip(arrays, kept, strict=True):
            array[place] = torch.where(place >= 0, values, array[place])

    def give_block(self, span: slice) -> Tensor:
        self._cache.write_back()
        return self._weights[span]

    def take_block(self, span: slice) -> Tensor:
        self._cache.clear()
        return self._weights[span]

    def take_rows(self, slots: Tensor) -> Tensor:
        self._cache.drop(slots)
        return self._weights

    def allocate_state(self, span: slice, layout: StateLayout) -> StateBlock:
        self._cache.keep_only(self._weights)  # the state that this replaces need not be mirrored any more
        return super().allocate_state(span, layout)

    def take_cache_counts(self) -> tuple[int, int]:
        hits, misses, self._cache.hits, self._cache.misses = self._cache.hits, self._cache.misses, 0, 0
        return hits, hits + misses

    def _read(self, slots: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Tensor:
        if self._is_staged([slots]):
            cached = self._cache.slots_of(slots, write=False)
            return self.kernel.read(self._cache.resident(self._weights), cached, offsets, per_sample_weights)
        distinct, resident = SortedKeys(slots, self.layout.stride), self._cache.resident(self._weights)
        visits = self._cache.visit(distinct.keys, write=False)
        rows = torch.cat([self.kernel.read(resident, cached) for _, cached in visits])
        if offsets is None:
            return rows[distinct.inverse]
        return sum_bags(rows, distinct.inverse, offsets, per_sample_weights)

    def _update(
        self,
        rule: UpdateRule,
        arrays: list[Tensor],
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None,
        noise: Noise | None,
    ) -> None:
        arrays = [self._cache.resident(array) for array in arrays]
        for part, cached in self._cache.visit(slots, write=True):
            own_squares = None if squares is None else squares[part]
            super()._update(rule, arrays, cached, gradients[part], own_squares, noise and noise.part(part))
