"""The store for shards in host memory or on disk. The kernels work on one cache of its rows on the compute device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_shard.store.base import RowStore, StateBlock, StateLayout
from lightning_shard.store.cache import RowCache
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.half import Noise
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.memory import release_after
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import join, sum_bags
from lightning_shard.tensors.grouping import SortedKeys
from lightning_shard.tensors.waits import Reading


class CachedStore(RowStore):
    def __init__(self, *args: Any, shares: Mapping[Table, tuple[int, int]]) -> None:
        """`shares` has, in slot order, each shard's first slot and the rows that it adds to the cache."""
        super().__init__(*args)
        starts, rows = zip(*shares.values(), strict=True)
        self._tables, self._shares = list(shares), dict(zip(shares, rows, strict=True))
        self._cache = RowCache(len(self._weights), sum(rows), self.device, starts)
        self._cache.resident(self._weights)
        self._staged: tuple[Sequence[Tensor], int] = (), 0  # slots that are in the cache while it has this version

    def stage(self, slots: Sequence[Tensor]) -> Reading[None]:
        self.check_usable()
        if (yield from self._cache.stage(join(slots))):
            self._staged = slots, self._cache.version

    def takes_unsummed(self, slots: Sequence[Tensor]) -> bool:
        return not self.kind.codec.rounds and self._is_staged(slots)

    def _is_staged(self, slots: Sequence[Tensor]) -> bool:
        staged, version = self._staged
        return version == self._cache.version and {*map(id, slots)} <= {*map(id, staged)}

    def _sum_and_update(
        self, rule: UpdateRule, arrays: list[Tensor], origin: int, gradients: RowGradients, scale: float, spared: Any
    ) -> None:
        arrays = self._resident(arrays[1:], origin)
        gradients = gradients._replace(slots=self._cache.slots_of(gradients.slots, write=True), order=None)
        if spared is None:
            self.kernel.sum_and_update(rule, arrays, 0, gradients, scale)
            return
        place = self._cache.slots_of(spared + origin, write=False)
        # Leaving out the rows that are not cached would wait for the device. They repeat one that is, or all are -1.
        place = torch.where(place >= 0, place, place.max())
        kept = [array[place] for array in arrays]
        self.kernel.sum_and_update(rule, arrays, 0, gradients, scale)
        for array, values in zip(arrays, kept, strict=True):
            array[place] = torch.where(place[0] >= 0, values, array[place])

    def rows_for_read(self, span: slice) -> Tensor:
        self.check_usable()
        self._cache.write_back(range(span.start, span.stop))
        return self._weights[span]

    def rows_for_write(self, span: slice) -> Tensor:
        self.check_usable()
        if not self._cache.is_empty:
            # If optimizers step every table whole, the others' turns follow, and one pass serves them all.
            is_dense = all(table.rule.needs_dense_gradient for table in self._shares)
            self._cache.clear(None if is_dense else range(span.start, span.stop))
        return self._weights[span]

    def slots_for_write(self, slots: Tensor) -> Tensor:
        self.check_usable()
        self._cache.drop(slots)
        return self._weights

    def allocate_state(self, span: slice, layout: StateLayout) -> StateBlock:
        self._cache.keep_only(self._weights, range(span.start, span.stop))  # the state that this replaces can go
        return super().allocate_state(span, layout)

    def take_cache_counts(self) -> dict[Any, tuple[int, int]]:
        return dict(zip(self._tables, self._cache.take_counts(), strict=True))

    def vacate(self, views: Mapping[Table, Tensor]) -> None:
        """Give back the memory and the share of the cache of tables that have moved out, and had these views."""
        self._shares = {table: rows for table, rows in self._shares.items() if table not in views}
        with torch.inference_mode(False):
            self._cache.resize(sum(self._shares.values()))
        self._cache.resident(self._weights)
        for view in views.values():
            release_after(view, self._weights, self.kind.storage)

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

    def update_rows(
        self,
        rule: UpdateRule,
        state: StateBlock,
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None,
        noise: Noise | None = None,
    ) -> None:
        arrays = self._resident([state.arrays[name] for name in rule.state_layout], state.span.start)
        for part, cached in self._cache.visit(slots + state.span.start, write=True):
            own_squares = None if squares is None else squares[part]
            self._update(rule, arrays, cached, gradients[part], own_squares, noise and noise.part(part))

    def _resident(self, state: Sequence[Tensor], start: int) -> list[Tensor]:
        """The cache's arrays for the weights, and for state that begins at slot `start`."""
        return [self._cache.resident(self._weights), *(self._cache.resident(array, start) for array in state)]
