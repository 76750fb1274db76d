"""The store for shards in host memory or on disk. The kernels work on one cache of its rows on the compute device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lightning_shard.store.base import RowStore, StateBlock, StateLayout, StoreKind
from lightning_shard.store.cache import RowCache
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.noise import StoreNoise
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.layout import KeyLayout, StoredTable
from lightning_shard.store.memory import release_after
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import join, sum_bags
from lightning_shard.tensors.grouping import SortedKeys
from lightning_shard.tensors.waits import Reading


class CachedStore(RowStore):
    def __init__(
        self,
        kind: StoreKind,
        layout: KeyLayout,
        rank: int,
        device: torch.device,
        directory: Path,
        shares: Mapping[Table, int],
    ) -> None:
        """`shares` has, in slot order, the count of rows that each table's shard adds to the cache."""
        super().__init__(kind, layout, rank, device, directory)
        self._tables = list(shares)  # also those that move out later
        self._shares = dict(shares)
        starts = [layout.starts[table, rank] for table in shares]
        self._cache = RowCache(len(self._weights), sum(shares.values()), device, starts)
        self._cache.resident(self._weights)
        # The slots of the last `stage`. They are all in the cache for as long as it has that version.
        self._staged: Sequence[Tensor] = ()
        self._staged_version = 0

    def stage(self, slots: Sequence[Tensor]) -> Reading[None]:
        self.check_usable()
        all_fit = yield from self._cache.stage(join(slots))
        if all_fit:
            self._staged = slots
            self._staged_version = self._cache.version

    def takes_unsummed(self, slots: Sequence[Tensor]) -> bool:
        return self._is_staged(slots)

    def _is_staged(self, slots: Sequence[Tensor]) -> bool:
        """Compares the tensors by identity, since comparing values would wait for the device."""
        if self._staged_version != self._cache.version:
            return False
        return set(map(id, slots)) <= set(map(id, self._staged))

    def _sum_and_update(
        self,
        rule: UpdateRule,
        arrays: list[Tensor],
        origin: int,
        gradients: RowGradients,
        scale: float,
        spared_rows: Tensor | None,
    ) -> None:
        arrays = self._resident(arrays[1:], origin)
        gradients = gradients._replace(slots=self._cache.slots_of(gradients.slots, write=True), order=None)
        if spared_rows is None:
            self.kernel.sum_and_update(rule, arrays, 0, gradients, scale)
            return
        spared = self._cache.slots_of(spared_rows + origin, write=False)
        # Leaving out the rows that are not cached would wait for the device. They repeat one that is, or all are -1.
        spared = torch.where(spared >= 0, spared, spared.max())
        kept = [array[spared] for array in arrays]
        self.kernel.sum_and_update(rule, arrays, 0, gradients, scale)
        any_is_cached = spared[0] >= 0
        for array, values in zip(arrays, kept, strict=True):
            array[spared] = torch.where(any_is_cached, values, array[spared])

    def rows_for_read(self, span: slice) -> Tensor:
        self.check_usable()
        self._cache.write_back(range(span.start, span.stop))
        return self._weights[span]

    def rows_for_write(self, span: slice) -> Tensor:
        self.check_usable()
        if self._cache.is_empty:
            return self._weights[span]
        if all(table.rule.needs_dense_gradient for table in self._shares):
            # Optimizers step every table here whole, one after another, so one pass over the cache serves them all.
            self._cache.clear()
        else:
            self._cache.clear(range(span.start, span.stop))
        return self._weights[span]

    def slots_for_write(self, slots: Tensor) -> Tensor:
        self.check_usable()
        self._cache.drop(slots)
        return self._weights

    def allocate_state(self, span: slice, layout: StateLayout) -> StateBlock:
        self._cache.keep_only(self._weights, range(span.start, span.stop))  # the state that this replaces can go
        return super().allocate_state(span, layout)

    def take_cache_counts(self) -> dict[StoredTable, tuple[int, int]]:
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
        distinct = SortedKeys(slots, self.layout.stride)
        resident = self._cache.resident(self._weights)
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
        noise: StoreNoise | None = None,
    ) -> None:
        arrays = self._resident([state.arrays[name] for name in rule.state_layout], state.span.start)
        for part, cached in self._cache.visit(slots + state.span.start, write=True):
            own_squares = None if squares is None else squares[part]
            own_noise = None if noise is None else noise.part(part)
            self.kind.codec.update(self.kernel, rule, arrays, cached, gradients[part], own_squares, own_noise)

    def _resident(self, state: Sequence[Tensor], start: int) -> list[Tensor]:
        """The cache's arrays for the weights, and for state that begins at slot `start`."""
        return [self._cache.resident(self._weights), *(self._cache.resident(array, start) for array in state)]
