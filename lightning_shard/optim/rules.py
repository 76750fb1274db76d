"""Reading an optimizer: may a kernel stand in for it, what state does it keep, and may its tensors be split?"""

from __future__ import annotations

import copy
import inspect
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from lightning_shard.optim.row_wise_adagrad import RowWiseAdagrad
from lightning_shard.tables.kernels import Rule
from lightning_shard.tables.table import Table

Group = dict[str, Any]


def rule_name(optimizer: optim.Optimizer, group: Group, table: Table) -> str:
    """The touched-rows rule that trains `table`, or "dense" if the optimizer must step the whole shard itself.

    Types are compared exactly, because a subclass may step differently.
    """
    kind, wish = type(optimizer), table.options.sparse_updates
    if kind is RowWiseAdagrad:
        return "row_wise_adagrad"
    if kind is optim.SparseAdam:
        return "adam"
    if kind is optim.SGD and not group["momentum"] and not group["weight_decay"]:
        return "sgd"
    if kind is optim.Adagrad and not group["weight_decay"]:
        return "adagrad"
    if kind in (optim.Adam, optim.AdamW):
        sparse = all(module.sparse for module in table.modules.values()) if wish is None else wish
        return "adam" if sparse else "dense"
    if wish:
        raise ValueError(
            f"Table '{table.name}' has sparse_updates=True, but {kind.__name__} with these settings moves unused rows "
            "too. Use Adam, AdamW, SparseAdam, RowWiseAdagrad, or SGD or Adagrad without momentum and weight decay."
        )
    return "dense"


def state_dimensions(name: str, group: Group) -> dict[str, int]:
    """A rule's state arrays, in the kernels' order: 2 if shaped like the table, 1 if one value a row."""
    if name == "adam":
        return dict.fromkeys(["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group.get("amsgrad") else 2], 2)
    return {"sgd": {}, "adagrad": {"sum": 2}, "row_wise_adagrad": {"sum": 1}}[name]


def first_step_count(optimizer: optim.Optimizer, group: Group, device: torch.device) -> Tensor | int:
    """A step counter of the kind that the optimizer itself would make."""
    if type(optimizer) is optim.SparseAdam:
        return 0
    return torch.zeros(
        (), dtype=torch.float32, device=device if group.get("fused") or group.get("capturable") else "cpu"
    )


def make_rule(optimizer: optim.Optimizer, group: Group, name: str, step: int) -> Rule:
    lr, eps, maximize = float(group["lr"]), group.get("eps", 0.0), group.get("maximize", False)
    if name != "adam":
        return Rule(name=name, lr=lr / (1 + (step - 1) * group.get("lr_decay", 0)), eps=eps, maximize=maximize)
    first, second = map(float, group["betas"])
    if type(optimizer) is optim.SparseAdam:  # it adds `eps` before the bias correction
        eps /= math.sqrt(1 - second**step)
    return Rule(
        name=name,
        lr=lr,
        eps=eps,
        maximize=maximize,
        betas=(first, second),
        weight_decay=group.get("weight_decay", 0.0),
        decoupled=group.get("decoupled_weight_decay", False),
        step=step,
    )


@dataclass(frozen=True)
class Behaviour:
    arrays: tuple[str, ...] = ()  # the state that is shaped like the parameter
    obstacle: str | None = None  # why its tensors must not be split


def observe(optimizer: optim.Optimizer, group: Group, device: torch.device) -> Behaviour:
    """Step a twin of the optimizer on a small matrix, whole and in pieces.

    A list of names would miss third-party optimizers, such as LAMB, that depend on a whole tensor's norm.
    """
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS):
        return Behaviour(obstacle=f"{name} searches along all parameters at once")
    values = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu").to(
        device
    )
    try:
        with torch.random.fork_rng(devices=[]):
            (whole,), state = _try_out(optimizer, group, [values])
            pieces, _ = _try_out(optimizer, group, [values[:, :2, :3], values[:, 2:, :3], values[:, :, 3:]])
    except Exception as error:
        return Behaviour(obstacle=f"{name} could not be tried out on a small tensor ({type(error).__name__}: {error})")
    arrays = tuple(key for key, value in state.items() if isinstance(value, Tensor) and value.shape == whole.shape)
    if torch.allclose(whole, torch.cat([torch.cat(pieces[:2]), pieces[2]], dim=1), rtol=1e-5, atol=1e-6):
        return Behaviour(arrays)
    return Behaviour(arrays, f"{name} gives another result when a tensor is split")


def _try_out(optimizer: optim.Optimizer, group: Group, series: list[Tensor]) -> tuple[list[Tensor], dict[str, Any]]:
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
