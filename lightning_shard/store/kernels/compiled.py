"""The numba kernel, for float32 and float64 rows on CPU. What it cannot take goes to the torch kernel."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from itertools import pairwise
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.routing import Spans
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.kernels.stock import TorchKernel
from lightning_shard.tensors.grouping import KeyOrder, SortedKeys
from lightning_shard.tensors.scratch import scratch

_VALUES_A_THREAD = 1 << 17  # below which another thread costs more than it gains
_FEWEST_FOR_RADIX = 1024  # keys
_DIGITS, _DIGIT_BITS = 3, 11  # the most that the radix sort takes
_FEWEST_FOR_TORCH = 8192  # ids in long bags, from which torch's tighter loop repays its dearer call
_TILE = 1 << 18  # values whose squares are summed in their own dtype
_NO_INDICES = np.empty(0, dtype=np.int64)


@cache
def loops() -> ModuleType:
    """Imported on first use, since numba is optional and slow to import."""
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


def run(loop: Callable[..., None], count: int, values: int, *arguments: object) -> None:
    """Share `range(count)` among this rank's threads, each of which calls `loop(first, stop, *arguments)`.

    `values` is the count of numbers that the whole loop touches.
    """
    threads = min(torch.get_num_threads(), values // _VALUES_A_THREAD)
    if threads < 2:
        loop(0, count, *arguments)
        return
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


def _matrix(array: Tensor) -> np.ndarray:
    """A view of weights or state, which has one column if there is one value a row."""
    return array.numpy().reshape(-1, 1) if array.ndim == 1 else array.numpy()


def _sum_bags(
    purpose: str,
    rows: Tensor,
    order: Tensor | None,
    sources: Tensor | None,
    offsets: Tensor,
    weights: Tensor | None,
    scale: float,
) -> Tensor:
    matrix = np.ascontiguousarray(rows.numpy())
    bags = offsets.shape[0]
    width = matrix.shape[1]
    out = scratch(purpose, (bags, width), rows.dtype, rows.device)
    order_array = _indices(order)
    source_array = _indices(sources)
    terms = len(order_array) or len(source_array)
    run(
        loops().sum_bags,
        bags,
        terms * width,
        out.numpy(),
        matrix,
        order_array,
        source_array,
        _indices(offsets),
        _values(weights, matrix.dtype),
        matrix.dtype.type(scale),
    )
    return out


class _CompiledOrder(KeyOrder):
    def _pack(self, keys: np.ndarray, bits: int) -> np.ndarray:
        if len(keys) < _FEWEST_FOR_RADIX or bits > _DIGITS * _DIGIT_BITS:
            return super()._pack(keys, bits)
        packed, spare = np.empty((2, len(keys)), dtype=np.int64)
        counts = np.empty((_DIGITS, 1 << _DIGIT_BITS), dtype=np.uint32)
        loops().sort(np.ascontiguousarray(keys), self.shift, bits, packed, spare, counts)
        return packed


class _CompiledKeys(SortedKeys):
    def _unpack(self, packed: np.ndarray, shift: int) -> None:
        order, offsets, keys, inverse = np.empty((4, len(packed) + 1), dtype=np.int64)
        count = loops().unpack(packed, shift, order, offsets, keys, inverse)
        self.order = torch.from_numpy(order[:-1])
        self.offsets = torch.from_numpy(offsets[:count])
        self.keys = torch.from_numpy(keys[:count])
        self.inverse = torch.from_numpy(inverse[:-1])


class NumbaKernel(TorchKernel):
    sort = _CompiledOrder
    group = _CompiledKeys

    def shift_ids(self, ids: Tensor, spans: Spans) -> Tensor | None:
        keys = np.empty(ids.shape, dtype=np.int64)
        is_valid = loops().shift_ids(ids.numpy(), np.array(spans, dtype=np.int64), keys)
        return torch.from_numpy(keys) if is_valid else None

    def gather(self, purpose: str, rows: Tensor, indices: Tensor, sources: Tensor | None = None) -> Tensor:
        matrix = np.ascontiguousarray(rows.numpy())
        places = _indices(indices)
        out = scratch(purpose, (len(places), matrix.shape[1]), rows.dtype, rows.device)
        run(loops().gather, len(places), out.numel(), out.numpy(), matrix, places, _indices(sources))
        return out

    def pool(self, purpose: str, rows: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        has_long_bags = len(indices) >= max(_FEWEST_FOR_TORCH, 4 * len(offsets))
        if has_long_bags and rows.dtype == torch.float32:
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
        sums = np.empty(count)
        run(loops().sum_squares, count, whole.numel(), sums, whole.numpy().reshape(count, 4, -1))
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
        weights, *state = map(_matrix, arrays)
        state += [weights[:0]] * (3 - len(state))  # the loop takes three arrays of state
        dtype = weights.dtype
        offsets = np.empty(len(order.packed) + 1, dtype=np.int64)
        groups = loops().find_groups(order.packed, order.shift, offsets)
        if rule.maximize:
            scale = -scale

        def loop(*arguments: object) -> None:
            own_row = np.empty((1, weights.shape[1]), dtype)  # each thread sums into a row of its own
            loops().sum_and_update(*arguments, own_row)

        run(
            loop,
            groups,
            len(order.packed) * weights.shape[1],
            order.packed,
            order.shift,
            offsets,
            origin,
            _values(gradients.rows, dtype),
            _indices(gradients.sources),
            _values(gradients.per_sample_weights, dtype),
            dtype.type(scale),
            loops().RULES[rule.name],
            np.array(rule.loop_settings, dtype),
            weights,
            *state,
        )

    @staticmethod
    def _takes(rule: UpdateRule, arrays: Sequence[Tensor]) -> bool:
        return rule.name in loops().RULES and len({array.dtype for array in arrays}) == 1
