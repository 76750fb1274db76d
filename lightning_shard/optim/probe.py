"""Trying out an optimizer that no rule stands for: what state does it keep, and may its tensors be split?"""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from lightning_shard.optim.rules import Group


@dataclass(frozen=True)
class OptimizerTraits:
    arrays: tuple[str, ...] = ()  # the state that is shaped like the parameter
    obstacle: str | None = None  # why its tensors must not be split


def probe(optimizer: optim.Optimizer, group: Group, device: torch.device) -> OptimizerTraits:
    """Step a twin of the optimizer on a small matrix, whole and in pieces.

    A list of names would miss third-party optimizers, such as LAMB, that depend on a whole tensor's norm.
    """
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS):
        return OptimizerTraits(obstacle=f"{name} searches along all parameters at once")
    values = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu").to(
        device
    )
    try:
        with torch.random.fork_rng(devices=[]):
            (whole,), state = try_out(optimizer, group, [values])
            pieces, _ = try_out(optimizer, group, [values[:, :2, :3], values[:, 2:, :3], values[:, :, 3:]])
    except Exception as error:
        return OptimizerTraits(
            obstacle=f"{name} could not be tried out on a small tensor ({type(error).__name__}: {error})"
            + _substitute(optimizer)
        )
    arrays = tuple(key for key, value in state.items() if isinstance(value, Tensor) and value.shape == whole.shape)
    if torch.allclose(whole, torch.cat([torch.cat(pieces[:2]), pieces[2]], dim=1), rtol=1e-5, atol=1e-6):
        return OptimizerTraits(arrays)
    return OptimizerTraits(arrays, f"{name} gives another result when a tensor is split{_substitute(optimizer)}")


def _substitute(optimizer: optim.Optimizer) -> str:
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(optimizer).__mro__}
    if ("torchrec", "RowWiseAdagrad") not in kinds:
        return ""
    return " (this one is TorchRec's; `lightning_shard.RowWiseAdagrad` makes the same update and can be sharded)"


def try_out(optimizer: optim.Optimizer, group: Group, series: list[Tensor]) -> tuple[list[Tensor], dict[str, Any]]:
    """Each of `series` is a starting value followed by gradients."""
    parameters = [torch.nn.Parameter(values[0].contiguous().clone()) for values in series]
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    twin_group = settings | {"params": parameters} | ({"lr": 0.1} if settings.get("lr") is not None else {})
    try:
        accepted = inspect.signature(type(optimizer)).parameters
        twin = type(optimizer)([twin_group], **{k: v for k, v in optimizer.defaults.items() if k in accepted})
    except TypeError:  # its constructor needs more than its defaults
        twin = copy.copy(optimizer)
        shared = {key: value for key, value in vars(optimizer).items() if key != "step"}  # a scheduler's is bound
        vars(twin).update(shared, param_groups=[twin_group], state=defaultdict(dict))
    for step in range(1, len(series[0])):
        for parameter, values in zip(parameters, series, strict=True):
            parameter.grad = values[step].contiguous().clone()
        twin.step()
    return [parameter.detach() for parameter in parameters], twin.state[parameters[0]]
