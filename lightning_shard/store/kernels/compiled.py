"""The numba kernel, for float32 and float64 rows on CPU. What it cannot take goes to the torch kernel."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.kernels.stock import Spans, TorchKernel
from lightning_shard.tensors.grouping import KeyOrder, SortedKeys
from lightning_shard.tensors.scratch import scratch

_VALUES_A_THREAD = 1 << 17  # below which another thread costs more than it gains
_FEWEST_FOR_RADIX = 1024
_FEWEST_FOR_TORCH = 8192  # ids in long bags, from which torch's tighter loop repays its dearer call
_TILE = 1 << 18  # values whose squares are summed in their own dtype
_NO_INDICES = np.empty(0, dtype=np.int64)


@cache
def loops() -> Any:
    return import_module("lightning_shard.store.kernels.loops")


@cache
def numba_problem() -> str | None:
    """Why numba cannot be used and what to install, or None if it can."""
    try:
        loops()
    except (ImportError, OSError) as error:
        return f"numba does not import ({error}). Install it: pip install numba"
    if import_module("numba").config.DISABLE_JIT:
        return "numba's compiler is turned off. Unset NUMBA_DISABLE_JIT."
    return None


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork. Numba's own pools would not either."""
    return ThreadPoolExecutor(threads, "lightning_shard")


def run(loop: Callable[..., None], count: int, values: int, *arguments: Any) -> None:
    """Share `range(count)` among this rank's threads."""
    threads = min(torch.get_num_threads(), values // _VALUES_A_THREAD)
    if threads < 2:
        return loop(0, count, *arguments)
    own, *others = pairwise(count * part // threads for part in range(threads + 1))
    pool = _pool(os.getpid(), torch.get_num_threads() - 1)
    futures = [pool.submit(loop, *span, *arguments) for span in others]
    try:
        loop(*own, *arguments)
    finally:
        for future in futures:
            future.result()


def _indices(tensor: Tensor | None) -> np.ndarray:
    return _NO_INDICES if tensor is None else np.ascontiguousarray(tensor.numpy(), np.int64)


def _values(tensor: Tensor | None, dtype: np.dtype) -> np.ndarray:
    return np.empty(0, dtype) if tensor is None else np.ascontiguousarray(tensor.numpy(), dtype)


def _sum_bags(
    purpose: str,
    rows: Tensor,
    order: Tensor | None,
    sources: Tensor | None,
    offsets: Tensor,
    weights: Tensor | None,
    scale: float,
) -> Tensor:
    matrix, (bags,) = np.ascontiguousarray(rows.numpy()), offsets.shape
    out, kind = scratch(purpose, (bags, matrix.shape[1]), rows.dtype, rows.device), matrix.dtype
    arguments = _indices(order), _indices(sources), _indices(offsets), _values(weights, kind), kind.type(scale)
    values = (len(arguments[0]) or len(arguments[1])) * matrix.shape[1]
    run(loops().sum_bags, bags, values, out.numpy(), matrix, *arguments)
    return out


class _CompiledOrder(KeyOrder):
    def _pack(self, keys: np.ndarray, bits: int) -> np.ndarray:
        if len(keys) < _FEWEST_FOR_RADIX or bits > 33:
            return super()._pack(keys, bits)
        packed, spare = np.empty((2, len(keys)), dtype=np.int64)
        loops().sort(
            np.ascontiguousarray(keys), self.shift, bits, packed, spare, np.empty((3, 1 << 11), dtype=np.uint32)
        )
        return packed


class _CompiledKeys(SortedKeys):
    def _unpack(self, packed: np.ndarray, shift: int) -> None:
        order, offsets, keys, inverse = np.empty((4, len(packed) + 1), dtype=np.int64)
        count = loops().unpack(packed, shift, order, offsets, keys, inverse)
        arrays = order[:-1], offsets[:count], keys[:count], inverse[:-1]
        self.order, self.offsets, self.keys, self.inverse = map(torch.from_numpy, arrays)


class NumbaKernel(TorchKernel):
    sort, group = _CompiledOrder, _CompiledKeys

    def shift_ids(self, ids: Tensor, spans: Spans) -> Tensor | None:
        keys = np.empty(ids.shape, dtype=np.int64)
        is_valid = loops().shift_ids(ids.numpy(), np.array(spans, dtype=np.int64), keys)
        return torch.from_numpy(keys) if is_valid else None

    def gather(self, purpose: str, rows: Tensor, indices: Tensor, sources: Tensor | None = None) -> Tensor:
        matrix, places = np.ascontiguousarray(rows.numpy()), _indices(indices)
        out = scratch(purpose, (len(places), matrix.shape[1]), rows.dtype, rows.device)
        run(loops().gather, len(places), out.numel(), out.numpy(), matrix, places, _indices(sources))
        return out

    def pool(self, purpose: str, rows: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        if rows.dtype == torch.float32 and len(indices) >= max(_FEWEST_FOR_TORCH, 4 * len(offsets)):
            return super().pool(purpose, rows, indices, offsets, weights)
        return _sum_bags(purpose, rows, None, indices, offsets, weights, 1)

    def sum(
        self, groups: SortedKeys, rows: Tensor, sources: Tensor | None, weights: Tensor | None, scale: float = 1
    ) -> Tensor:
        return _sum_bags("sums", rows, groups.order, sources, groups.offsets, weights, scale)

    def mark(self, marks: Tensor, gradients: RowGradients, value: int) -> None:
        if gradients.order is None or gradients.order.packed is None:
            return super().mark(marks, gradients, value)
        loops().mark(marks.numpy(), gradients.order.packed, gradients.order.shift, value)

    def sum_squares(self, values: Tensor) -> float:
        count = values.numel() // _TILE
        if not count or values.itemsize < 4:
            return super().sum_squares(values)
        whole, rest = values.flatten().tensor_split([count * _TILE])
        run(loops().sum_squares, count, whole.numel(), sums := np.empty(count), whole.numpy().reshape(count, 4, -1))
        return float(sums.sum()) + super().sum_squares(rest)

    def update(
        self,
        rule: UpdateRule,
        arrays: Sequence[Tensor],
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None = None,
    ) -> None:
        if squares is None and self._takes(rule, arrays):
            self.sum_and_update(rule, arrays, 0, RowGradients(slots, gradients), 1)
        else:
            super().update(rule, arrays, slots, gradients, squares)

    def sum_and_update(
        self, rule: UpdateRule, arrays: Sequence[Tensor], origin: int, gradients: RowGradients, scale: float
    ) -> None:
        if not self._takes(rule, arrays):
            return super().sum_and_update(rule, arrays, origin, gradients, scale)
        order = gradients.order or self.sort(gradients.slots, origin + arrays[0].shape[0])
        assert order.packed is not None  # no table that fits in memory has too many rows for that
        table, *state = (x if x.ndim == 2 else x.reshape(-1, 1) for x in map(Tensor.numpy, arrays))
        kind, module, offsets = table.dtype, loops(), np.empty(len(order.packed) + 1, dtype=np.int64)

        def loop(*arguments: Any) -> None:
            module.sum_and_update(*arguments, np.empty((1, table.shape[1]), kind))

        run(
            loop,
            module.find_groups(order.packed, order.shift, offsets),
            len(order.packed) * table.shape[1],
            *(order.packed, order.shift, offsets, origin, _values(gradients.rows, kind), _indices(gradients.sources)),
            *(_values(gradients.per_sample_weights, kind), kind.type(-scale if rule.maximize else scale)),
            *(getattr(module, rule.name.upper()), np.array(rule.loop_settings, kind), table),
            *(*state, *[table[:0]] * (3 - len(state))),
        )

    @staticmethod
    def _takes(rule: UpdateRule, arrays: Sequence[Tensor]) -> bool:
        return hasattr(loops(), rule.name.upper()) and len({array.dtype for array in arrays}) == 1
