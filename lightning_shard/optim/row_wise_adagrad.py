"""Adagrad with one accumulator a row."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from lightning_shard.store.gradients import touched_rows


class RowWiseAdagrad(Optimizer):
    """Adagrad that accumulates each row's mean squared gradient, so its state is one value a row.

    It can train a whole model, with or without the strategy: a parameter's rows are along its first dimension, and
    vectors and scalars get plain Adagrad. Gradients may be sparse.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate.
        eps: Added to the root of the accumulator.
        initial_accumulator_value: What each accumulator starts at.
    """

    def __init__(
        self, params: ParamsT, lr: float = 0.01, eps: float = 1e-10, initial_accumulator_value: float = 0.0
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "initial_accumulator_value": initial_accumulator_value}
        for name, value in defaults.items():
            if not value >= 0:
                raise ValueError(f"RowWiseAdagrad needs {name} >= 0, not {value}.")
        super().__init__(params, defaults | {"weight_decay": 0.0})  # which `LearningRateMonitor` reads from every group

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if decay := param_group["weight_decay"]:
            warnings.warn(f"RowWiseAdagrad has no weight decay, and ignores weight_decay={decay}.", stacklevel=2)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # those that 0.1.0 saved
            group.setdefault("weight_decay", 0.0)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.shape[1:].numel():
                    self._step(parameter, parameter.grad, group)
        return loss

    def _step(self, parameter: Tensor, gradient: Tensor, group: dict[str, float]) -> None:
        state = self.state[parameter]
        if not state:
            state["sum"] = parameter.new_full(parameter.shape[:1], group["initial_accumulator_value"])
        rows: Tensor | EllipsisType = ...
        if gradient.is_sparse:
            rows, gradient = touched_rows(gradient)
        squares = gradient.square()
        if gradient.dim() > 1:
            squares = squares.flatten(1).mean(1)
        state["sum"][rows] += squares
        root = state["sum"][rows].sqrt().add_(group["eps"])
        root = root.view(root.shape + (1,) * (gradient.dim() - 1))  # [rows, 1, ...]
        parameter[rows] -= group["lr"] * gradient / root
