"""The Triton kernel, for float32 and bf16 rows on a GPU. What it cannot take goes to the torch kernel."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.half import HalfKernel
from lightning_shard.store.kernels.noise import StoreNoise
from lightning_shard.store.kernels.routing import DeviceOrder, Routing, ShardMap, Spans
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.kernels.stock import TorchKernel
from lightning_shard.tensors.grouping import SortedKeys

_RULES = ("sgd", "adagrad", "row_wise_adagrad", "adam")


def is_interpreted() -> bool:
    """Whether Triton runs its programs with NumPy on the host, which is only good for tests."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class TritonKernel(TorchKernel):
    """None of its own methods waits for the device."""

    sort = DeviceOrder
    _stored_dtype = torch.float32

    def __init__(self) -> None:
        from lightning_shard.store.kernels.triton import keys, sums, updates  # which import triton

        self._keys, self._sums, self._updates = keys, sums, updates
        self._is_interpreted = is_interpreted()

    def _takes(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> bool:
        return tensor.dtype == dtype and (tensor.is_cuda or self._is_interpreted) and tensor.numel() > 0

    def _steps(self, rule: UpdateRule, arrays: Sequence[Tensor], gradients: Tensor) -> bool:
        weights, *state = arrays
        return (
            rule.name in _RULES
            and self._takes(weights, self._stored_dtype)
            and all(map(self._takes, (gradients, *state)))
            and all(map(Tensor.is_contiguous, arrays))
        )

    def make_keys(self, ids: Tensor, spans: Spans, shards: ShardMap | None = None) -> tuple[Tensor, Tensor]:
        if not self._takes(ids, torch.int64):
            return super().make_keys(ids, spans, shards)
        return self._keys.make_keys(ids, spans, shards)

    def route(self, keys: Tensor, edges: Tensor, faults: Tensor | None = None) -> Routing:
        if not self._takes(keys, torch.int64):
            return super().route(keys, edges, faults)
        return self._keys.route(keys, edges, faults)

    def read(
        self, weights: Tensor, slots: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not self._takes(weights, self._stored_dtype):
            return super().read(weights, slots, offsets, per_sample_weights)
        if offsets is None:
            return self._sums.gather(weights, slots, None)
        return self._pool(weights, slots, offsets, per_sample_weights)

    def gather(self, purpose: str, rows: Tensor, indices: Tensor, sources: Tensor | None = None) -> Tensor:
        if not self._takes(rows):
            return super().gather(purpose, rows, indices, sources)
        return self._sums.gather(rows, indices, sources)

    def pool(self, purpose: str, rows: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        if not self._takes(rows):
            return super().pool(purpose, rows, indices, offsets, weights)
        return self._pool(rows, indices, offsets, weights)

    def _pool(self, rows: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        terms = self._sums.Terms.of(rows, None, indices, weights)
        has_long_bags = len(indices) > self._sums.TUNING.chunk * len(offsets)  # or a first pass is not worth its launch
        return self._sums.sum_runs(terms, len(indices), offsets, 1, splits=has_long_bags)

    def sum(
        self, groups: SortedKeys, rows: Tensor, sources: Tensor | None, weights: Tensor | None, scale: float = 1
    ) -> Tensor:
        if not self._takes(rows):
            return super().sum(groups, rows, sources, weights, scale)
        terms = self._sums.Terms.of(self._sums.aligned(rows), groups.order, sources, weights)
        return self._sums.sum_runs(terms, len(groups.order), groups.offsets, scale, splits=True)

    def sum_and_update(
        self, rule: UpdateRule, arrays: Sequence[Tensor], origin: int, gradients: RowGradients, scale: float
    ) -> None:
        if not self._steps(rule, arrays, gradients.rows):
            return super().sum_and_update(rule, arrays, origin, gradients, scale)
        order = gradients.order
        if order is None or order.packed is not None:
            order = self.sort(gradients.slots)
        rows = self._sums.aligned(gradients.rows)
        terms = self._sums.Terms.of(rows, order.order, gradients.sources, gradients.per_sample_weights)
        self._updates.step_rows(rule, arrays, origin, order.ordered, terms, scale, None, gradients.noise)

    def update(
        self,
        rule: UpdateRule,
        arrays: Sequence[Tensor],
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None = None,
    ) -> None:
        if not self._steps(rule, arrays, gradients):
            return super().update(rule, arrays, slots, gradients, squares)
        terms = self._sums.Terms.of(self._sums.aligned(gradients), None, None, None)
        self._updates.step_rows(rule, arrays, 0, slots, terms, 1, squares, None)


class HalfTritonKernel(TritonKernel, HalfKernel):
    _stored_dtype = torch.bfloat16

    def update_and_round(
        self,
        rule: UpdateRule,
        arrays: Sequence[Tensor],
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None,
        noise: StoreNoise,
    ) -> None:
        if not self._steps(rule, arrays, gradients):
            return super().update_and_round(rule, arrays, slots, gradients, squares, noise)
        terms = self._sums.Terms.of(self._sums.aligned(gradients), None, None, None)
        self._updates.step_rows(rule, arrays, 0, slots, terms, 1, squares, noise)
