"""The torch kernel: any width, dtype and device."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.routing import DeviceOrder, Routing, ShardMap, Spans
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


def _records(rows: Tensor) -> np.ndarray:
    """A contiguous CPU tensor as one opaque value a row. NumPy moves those about twice as fast as torch moves rows."""
    if rows.dtype == torch.bfloat16:  # which NumPy lacks
        rows = rows.view(torch.int16)
    values = rows.numpy()
    assert values.flags.c_contiguous  # or `reshape` would copy, and writes would be lost
    row_bytes = math.prod(values.shape[1:]) * values.itemsize
    return values.reshape(-1).view(f"V{row_bytes}")


def write_rows(target: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`target[slots] = rows`."""
    if takes_cpu_path(target):
        _records(target)[slots.numpy()] = _records(rows)
    else:
        target.index_copy_(0, slots, rows)


def fill_rows(target: Tensor, slots: Tensor, value: float) -> None:
    """`target[slots] = value`."""
    if takes_cpu_path(target) and target.is_contiguous() and target.numel():
        one_row = target.new_full((1, *target.shape[1:]), value)
        _records(target)[slots.numpy()] = _records(one_row)
    else:
        target.index_fill_(0, slots, value)


def tiles_of(values: Tensor) -> Sequence[Tensor]:
    """Flat pieces that are small enough to copy."""
    return values.flatten().split(_CPU_TILE if values.is_cpu else _DEVICE_TILE)


def updating_in_blocks(arrays: Sequence[Tensor], slots: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    """Copies of the arrays' rows, a stretch of `slots` at a time. Each is written back when the next is asked for."""
    if not takes_cpu_path(slots):
        rows = [array.index_select(0, slots) for array in arrays]
        yield slice(None), rows
        for array, updated in zip(arrays, rows, strict=True):
            array.index_copy_(0, slots, updated)
        return
    height = max(1, _BLOCK_VALUES // arrays[0].shape[1])
    indices = slots.numpy()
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

    sort = KeyOrder
    group = SortedKeys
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
        unsigned_limits = repeat_again(limits, counts, ids.device).numpy().view("u8")
        if (ids.numpy().view("u8") >= unsigned_limits).any():
            return None
        return ids + repeat_again(firsts, counts, ids.device)

    def make_keys(self, ids: Tensor, spans: Spans, shards: ShardMap | None = None) -> tuple[Tensor, Tensor]:
        """Without a wait: the ids' keys, and flags that are all 0 unless an id had to be clamped into its table."""
        counts, limits, firsts = spans
        limit_of_id = repeat_again(limits, counts, ids.device)
        is_bad = (ids < 0) | (ids >= limit_of_id)
        keys = ids.minimum(limit_of_id - 1).clamp_(min=0).add_(repeat_again(firsts, counts, ids.device))
        if shards is not None:
            edges, shifts = shards
            keys += shifts.index_select(0, torch.bucketize(keys, edges, right=True))
        return keys, is_bad.long()

    def route(self, keys: Tensor, edges: Tensor, faults: Tensor | None = None) -> Routing:
        """Without a wait: group equal keys, count those below each of the ascending `edges`, and join the `faults`."""
        order = DeviceOrder(keys)
        has_fault = edges.new_zeros(1) if faults is None else faults.any()[None]
        summary = torch.cat([*order.count_below(edges), has_fault])
        inverse = torch.empty_like(order.order).scatter_(0, order.order, order.numbers)
        offsets = order.offsets(len(keys))
        distinct = order.ordered.index_select(0, offsets.clamp(max=len(keys) - 1))
        return Routing(summary, order, inverse, distinct, offsets)

    def gather(self, purpose: str, rows: Tensor, indices: Tensor, sources: Tensor | None = None) -> Tensor:
        """`rows[sources[indices]]`."""
        if sources is not None:
            indices = sources.index_select(0, indices)
        return gather_rows(purpose, rows, indices)

    def pool(self, purpose: str, rows: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        """Each bag's sum of `rows[indices] * weights`."""
        return sum_bags(rows, indices, offsets, weights)

    def sum(
        self, groups: SortedKeys, rows: Tensor, sources: Tensor | None, weights: Tensor | None, scale: float = 1
    ) -> Tensor:
        """One sum for each group of equal keys. See `SortedKeys.sum`."""
        return groups.sum(rows, sources, weights, scale)

    def mark(self, marks: Tensor, gradients: RowGradients, value: int) -> None:
        """`marks[gradients.slots] = value`."""
        if takes_cpu_path(marks):
            marks.numpy()[gradients.slots.numpy()] = value  # faster than `index_fill_`
        else:
            marks.index_fill_(0, gradients.slots, value)

    def sum_squares(self, values: Tensor) -> float:
        """The sum of the values' squares. It is taken in at least float32, and may overflow."""
        wide = (tile.to(torch.promote_types(tile.dtype, torch.float32)) for tile in tiles_of(values))
        return float(torch.stack([tile.dot(tile) for tile in wide]).sum(dtype=torch.float64))

    def sum_and_update(
        self, rule: UpdateRule, arrays: Sequence[Tensor], origin: int, gradients: RowGradients, scale: float
    ) -> None:
        """Like `update`, from a gradient that has not been summed. Row 0 of `arrays` is its slot `origin`."""
        slots, sums, _ = self._sum_by_slot(gradients, origin + len(arrays[0]), scale)
        self.update(rule, arrays, slots - origin, sums)

    def _sum_by_slot(self, gradients: RowGradients, limit: int, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """Slots, the whole gradient of each, and a place that it has in `gradients`. Only on CPU are they distinct."""
        slots, rows, sources, weights, *_ = gradients
        order = gradients.order or self.sort(slots, limit)
        if not takes_cpu_path(slots):  # see Note [Waiting for the device]
            return order.ordered, order.sum_for_each(rows, sources, weights, scale), order.order
        groups = self.group(order)
        return groups.keys, self.sum(groups, rows, sources, weights, scale), groups.order[groups.offsets]

    def update(
        self,
        rule: UpdateRule,
        arrays: Sequence[Tensor],
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None = None,
    ) -> None:
        """Step `arrays`, which are the weights and then the rule's state. For `squares`, see `UpdateRule.apply`.

        Off the CPU's path a slot may be repeated in a run, each time with its whole gradient.
        """
        gradients = -gradients if rule.maximize else gradients.contiguous()
        for part, (weight, *state) in updating_in_blocks(arrays, slots):
            own_squares = None if squares is None else squares[part]
            rule.apply(weight, gradients[part], *state, squares=own_squares)
