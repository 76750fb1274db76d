"""The torch kernel: any width, dtype and device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_shard import internals
from lightning_shard.tables.arrays import sum_bags
from lightning_shard.tables.kernels.rule import Rule

# On CPU, updating this many values at a time keeps the gathered rows in cache until they are written back.
_BLOCK_VALUES = 512 * 64


def write_rows(target: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`target[slots] = rows`. On CPU NumPy copies a row at a time, where torch copies a value at a time."""
    if target.device.type != "cpu":
        target.index_copy_(0, slots, rows)
    elif target.dtype == torch.bfloat16:
        target.view(torch.int16).numpy()[slots.numpy()] = rows.view(torch.int16).numpy()
    else:
        target.numpy()[slots.numpy()] = rows.numpy()


class TorchKernel:
    """Works on tensors that the caller owns. Slots are int64 and in range; those of an update are distinct."""

    def read(
        self, weights: Tensor, slots: Tensor, starts: Tensor | None = None, factors: Tensor | None = None
    ) -> Tensor:
        """The rows at `slots`; with `starts`, the sums of those bags of `rows * factors`."""
        return weights.index_select(0, slots) if starts is None else sum_bags(weights, slots, starts, factors)

    def update(
        self, rule: Rule, arrays: Sequence[Tensor], slots: Tensor, gradients: Tensor, squares: Tensor | None = None
    ) -> None:
        """Step `arrays`, which are the weights and then the rule's state.

        `squares` is each row's mean squared gradient, when that spans more columns than `gradients` has.
        """
        on_cpu = slots.device.type == "cpu"
        block = max(1, _BLOCK_VALUES // gradients.shape[1] if on_cpu else len(slots))
        one = torch.ones((), dtype=torch.float32, device="cpu")
        for start in range(0, len(slots), block):
            where, gradient = slots[start : start + block], gradients[start : start + block]
            if rule.maximize:
                gradient = -gradient
            weight, *state = rows = [array.index_select(0, where) for array in arrays]
            if rule.name == "sgd":
                weight.add_(gradient, alpha=-rule.lr)
            elif rule.name == "adagrad" and on_cpu:
                internals.fused_adagrad(weight, gradient.contiguous(), state[0], one, rule.lr, rule.eps)
            elif rule.name == "adagrad":
                state[0].addcmul_(gradient, gradient)
                weight.addcdiv_(gradient, state[0].sqrt().add_(rule.eps), value=-rule.lr)
            elif rule.name == "row_wise_adagrad":
                state[0].add_(gradient.square().mean(1) if squares is None else squares[start : start + block])
                weight.addcdiv_(gradient, state[0].sqrt().add_(rule.eps)[:, None], value=-rule.lr)
            else:
                _adam(rule, weight, gradient, *state)
            for array, updated in zip(arrays, rows, strict=True):
                write_rows(array, where, updated)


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
