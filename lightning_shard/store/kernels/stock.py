"""The torch kernel: any width, dtype and device."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.tensors.arrays import repeat_again, sum_bags
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.grouping import KeyOrder, SortedKeys
from lightning_shard.tensors.scratch import gather_rows

# On CPU, updating this many values at a time keeps the gathered rows in cache until they are written back.
_BLOCK_VALUES = 1024 * 64
# Made by NumPy, because torch would start its thread pool, which does not survive a fork.
_EDGES = torch.from_numpy(np.arange(_BLOCK_VALUES + 1))
_CPU_TILE, _DEVICE_TILE = 1 << 20, 1 << 25  # values that are summed at a time

Spans = tuple[tuple[int, ...], ...]  # for runs of ids: their counts, their tables' rows, and the keys of their id 0


def _records(rows: Tensor) -> np.ndarray:
    """A contiguous CPU tensor as one opaque value a row. NumPy moves those about twice as fast as torch moves rows."""
    values = (rows.view(torch.int16) if rows.dtype == torch.bfloat16 else rows).numpy()
    assert values.flags.c_contiguous  # or `reshape` would copy, and writes would be lost
    return values.reshape(-1).view(f"V{math.prod(values.shape[1:]) * values.itemsize}")


def write_rows(target: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`target[slots] = rows`."""
    if takes_cpu_path(target):
        _records(target)[slots.numpy()] = _records(rows)
    else:
        target.index_copy_(0, slots, rows)


def fill_rows(target: Tensor, slots: Tensor, value: float) -> None:
    """`target[slots] = value`."""
    if takes_cpu_path(target) and target.is_contiguous() and target.numel():
        _records(target)[slots.numpy()] = _records(target.new_full((1, *target.shape[1:]), value))
    else:
        target.index_fill_(0, slots, value)


def tiles_of(values: Tensor) -> Sequence[Tensor]:
    """Flat pieces that are small enough to copy."""
    return values.flatten().split(_CPU_TILE if values.is_cpu else _DEVICE_TILE)


def _blocks(arrays: Sequence[Tensor], slots: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    """Copies of the arrays' rows, a stretch of `slots` at a time. Each is written back when the next is asked for."""
    if not takes_cpu_path(slots):
        rows = [array.index_select(0, slots) for array in arrays]
        yield slice(None), rows
        for array, updated in zip(arrays, rows, strict=True):
            array.index_copy_(0, slots, updated)
        return
    height, indices = max(1, _BLOCK_VALUES // arrays[0].shape[1]), slots.numpy()
    records = [_records(array) for array in arrays]
    for start in range(0, len(indices), height):
        where = indices[start : start + height]
        rows = [_prefetched_rows(array, torch.from_numpy(where)) for array in arrays]
        yield slice(start, start + len(where)), rows
        for whole, block in zip(records, rows, strict=True):
            whole.put(where, _records(block), mode="clip")


def _prefetched_rows(array: Tensor, slots: Tensor) -> Tensor:
    """`array[slots]` on CPU. Unlike `index_select`, the kernel for bags prefetches, so these are bags of one."""
    if array.dtype != torch.float32 or array.ndim != 2:
        return array.index_select(0, slots)
    return torch.embedding_bag(array, slots, _EDGES[: slots.numel() + 1], include_last_offset=True)[0]


class TorchKernel:
    """Works on tensors that the caller owns. Indices are int64 and in range. A `purpose` names a scratch buffer."""

    sort, group = KeyOrder, SortedKeys
    sums_like_torch = True  # `sum_and_update` gives exactly what `sum` and then `update` would

    def read(
        self, weights: Tensor, slots: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """The rows at `slots`; with `offsets`, the sums of those bags of `rows * per_sample_weights`."""
        if offsets is None:
            return self.gather("answers", weights, slots)
        return self.pool("answers", weights, slots, offsets, per_sample_weights)

    def shift_ids(self, ids: Tensor, spans: Spans) -> Tensor | None:
        """On CPU, the keys of contiguous ids, or None if one of them is not in its table."""
        counts, limits, firsts = spans
        # As unsigned numbers, negative ids are too large.
        if (ids.numpy().view("u8") >= repeat_again(limits, counts, ids.device).numpy().view("u8")).any():
            return None
        return ids + repeat_again(firsts, counts, ids.device)

    def gather(self, purpose: str, rows: Tensor, indices: Tensor, sources: Tensor | None = None) -> Tensor:
        """`rows[sources[indices]]`."""
        return gather_rows(purpose, rows, indices if sources is None else sources.index_select(0, indices))

    def pool(self, purpose: str, rows: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        return sum_bags(rows, indices, offsets, weights)

    def sum(
        self, groups: SortedKeys, rows: Tensor, sources: Tensor | None, weights: Tensor | None, scale: float = 1
    ) -> Tensor:
        return groups.sum(rows, sources, weights, scale)

    def mark(self, marks: Tensor, gradients: RowGradients, value: int) -> None:
        """`marks[gradients.slots] = value`."""
        if takes_cpu_path(marks):
            marks.numpy()[gradients.slots.numpy()] = value  # twice as fast as torch
        else:
            marks.index_fill_(0, gradients.slots, value)

    def sum_squares(self, values: Tensor) -> float:
        """Summed in at least float32, which may overflow."""
        wide = (tile.to(torch.promote_types(tile.dtype, torch.float32)) for tile in tiles_of(values))
        return float(torch.stack([tile.dot(tile) for tile in wide]).sum(dtype=torch.float64))

    def sum_and_update(
        self, rule: UpdateRule, arrays: Sequence[Tensor], origin: int, gradients: RowGradients, scale: float
    ) -> None:
        """`update`, from a gradient that has not been summed. Row 0 of `arrays` is its slot `origin`."""
        order, terms = gradients.order or self.sort(gradients.slots, origin + len(arrays[0])), (*gradients[1:4], scale)
        if not takes_cpu_path(gradients.slots):  # see Note [Waiting for the device]
            self.update(rule, arrays, order.ordered - origin, order.sum_for_each(*terms))
        else:
            groups = self.group(order)
            self.update(rule, arrays, groups.keys - origin, self.sum(groups, *terms))

    def update(
        self,
        rule: UpdateRule,
        arrays: Sequence[Tensor],
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None = None,
    ) -> None:
        """Step `arrays`, which are the weights and then the rule's state. For `squares`, see `UpdateRule.apply`.

        Off the CPU's path a slot may be repeated, each time with its whole gradient.
        """
        gradients = -gradients if rule.maximize else gradients.contiguous()
        for part, (weight, *state) in _blocks(arrays, slots):
            rule.apply(weight, gradients[part], *state, squares=None if squares is None else squares[part])
