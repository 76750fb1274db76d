"""The torch kernel: any width, dtype and device."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_shard import internals
from lightning_shard.tables.arrays import sum_bags
from lightning_shard.tables.kernels.rule import Rule
from lightning_shard.tables.scratch import gather_rows

# On CPU, updating this many values at a time keeps the gathered rows in cache until they are written back.
_BLOCK_VALUES = 1024 * 64


def _records(rows: Tensor) -> np.ndarray:
    """A contiguous CPU tensor as one opaque value a row. NumPy moves those about twice as fast as torch moves rows."""
    row_bytes = math.prod(rows.shape[1:]) * rows.element_size()
    return rows.view(-1).view(torch.uint8).numpy().view(f"V{row_bytes}")


def write_rows(target: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`target[slots] = rows`."""
    if target.device.type == "cpu":
        _records(target)[slots.numpy()] = _records(rows)
    else:
        target.index_copy_(0, slots, rows)


def _blocks(arrays: Sequence[Tensor], slots: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    """Copies of the arrays' rows, a stretch of `slots` at a time. Each is written back when the next is asked for."""
    if slots.device.type != "cpu":
        rows = [array.index_select(0, slots) for array in arrays]
        yield slice(None), rows
        for array, updated in zip(arrays, rows, strict=True):
            write_rows(array, slots, updated)
        return
    height, indices = max(1, _BLOCK_VALUES // arrays[0].shape[1]), slots.numpy()
    rows = [array.new_empty(height, *array.shape[1:]) for array in arrays]
    records = [(_records(array), _records(block)) for array, block in zip(arrays, rows, strict=True)]
    for start in range(0, len(indices), height):
        where = indices[start : start + height]
        count = len(where)
        for whole, block in records:
            whole.take(where, out=block[:count], mode="clip")  # "raise" would copy through a buffer
        yield slice(start, start + count), rows if count == height else [block[:count] for block in rows]
        for whole, block in records:
            whole[where] = block[:count]


class TorchKernel:
    """Works on tensors that the caller owns. Slots are int64 and in range; those of an update are distinct."""

    def read(
        self, weights: Tensor, slots: Tensor, starts: Tensor | None = None, factors: Tensor | None = None
    ) -> Tensor:
        """The rows at `slots`; with `starts`, the sums of those bags of `rows * factors`."""
        return gather_rows("answers", weights, slots) if starts is None else sum_bags(weights, slots, starts, factors)

    def update(
        self, rule: Rule, arrays: Sequence[Tensor], slots: Tensor, gradients: Tensor, squares: Tensor | None = None
    ) -> None:
        """Step `arrays`, which are the weights and then the rule's state.

        `squares` is each row's mean squared gradient, when that spans more columns than `gradients` has.
        """
        on_cpu, one = slots.device.type == "cpu", torch.ones((), dtype=torch.float32, device="cpu")
        gradients = -gradients if rule.maximize else gradients.contiguous()
        for part, (weight, *state) in _blocks(arrays, slots):
            gradient = gradients[part]
            if rule.name == "sgd":
                weight.add_(gradient, alpha=-rule.lr)
            elif rule.name == "adagrad" and on_cpu:
                internals.fused_adagrad(weight, gradient, state[0], one, rule.lr, rule.eps)
            elif rule.name == "adagrad":
                state[0].addcmul_(gradient, gradient)
                weight.addcdiv_(gradient, state[0].sqrt().add_(rule.eps), value=-rule.lr)
            elif rule.name == "row_wise_adagrad":
                state[0].add_(gradient.square().mean(1) if squares is None else squares[part])
                weight.addcdiv_(gradient, state[0].sqrt().add_(rule.eps)[:, None], value=-rule.lr)
            else:
                _adam(rule, weight, gradient, *state)


def _adam(
    rule: Rule, weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, largest: Tensor | None = None
) -> None:
    first, second = rule.betas
    if rule.weight_decay and rule.decoupled:
        weight.mul_(1 - rule.lr * rule.weight_decay)
    elif rule.weight_decay:
        gradient = gradient.add(weight, alpha=rule.weight_decay)
    mean.lerp_(gradient, 1 - first)
    square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
    if largest is not None:
        square = torch.maximum(largest, square, out=largest)
    spread = square.sqrt().div_(math.sqrt(1 - second**rule.step)).add_(rule.eps)
    weight.addcdiv_(mean, spread, value=-rule.lr / (1 - first**rule.step))
