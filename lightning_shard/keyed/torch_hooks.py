"""The process-wide hooks that keyed modules need when they are not sharded.

A module cannot know its optimizer, so one hook on all optimizers looks for keyed weights among their parameters. The
hooks are registered when the first keyed module is built.
"""

from __future__ import annotations

import threading
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.optim.swa_utils import AveragedModel

from lightning_shard.keyed.optimizers import check_steps_rows_apart
from lightning_shard.keyed.training import PlainModule
from lightning_shard.nn.kind import ParameterGroup
from lightning_shard.store.table import table_of

_modules: WeakSet[PlainModule] = WeakSet()
_lock = threading.Lock()  # a serving thread may build or copy a module while another thread steps

_StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


def watch(module: PlainModule) -> None:
    """From now on, the step of any optimizer that has the module's weight admits its keys."""
    with _lock:
        _modules.add(module)
        _register_hooks()


def is_keyed_weight(tensor: torch.Tensor) -> bool:
    with _lock:
        return any(module._parameters.get("weight") is tensor for module in _modules)


@cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_any_step)
    register_module_module_registration_hook(_refuse_averaging)


def _refuse_averaging(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """An `AveragedModel` would average the rows of all the keys that have had one slot."""
    if not isinstance(parent, AveragedModel) or child is None:
        return
    with _lock:
        keyed = {id(module) for module in _modules}
    for path, module in child.named_modules():
        if id(module) in keyed:
            label = f"Keyed table '{path}'" if path else "A keyed table"
            raise ValueError(f"{label} cannot be averaged over time: its rows change their keys.")


def _trained_by(optimizer: Optimizer) -> dict[PlainModule, ParameterGroup]:
    """The keyed modules that are not sharded and whose weight it has, each with its parameter group."""
    with _lock:
        modules = list(_modules)
    if not modules:
        return {}
    group_of = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    trained: dict[PlainModule, ParameterGroup] = {}
    keys_of_weight: dict[int, int] = {}  # by their ids. Shallow copies of a module share both
    for module in modules:
        weight = module._parameters.get("weight")
        if weight is None or id(weight) not in group_of or table_of(weight) is not None:
            continue
        if keys_of_weight.setdefault(id(weight), id(module.slot_keys)) != id(module.slot_keys):
            raise RuntimeError(
                "Two keyed modules share a weight, so each would put its own keys in the same slots. Use one module "
                "in both places. A `KeyedEmbeddingBag` gives single rows for `keys[:, None]`."
            )
        if weight.requires_grad:
            check_steps_rows_apart("A keyed table", group_of[id(weight)])
        trained[module] = group_of[id(weight)]
    return trained


@torch.compiler.disable
def _before_any_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _StepArguments | None:
    """`args` begins with the optimizer."""
    groups = _trained_by(optimizer)
    if not groups:
        return None
    clocks = {module: module.history.clock for module in groups}

    def admit() -> None:
        if getattr(optimizer, "found_inf", 0):  # a GradScaler leaves the skipping to a fused optimizer
            return
        for module, group in groups.items():
            module._training.before_step(optimizer, group, clocks[module])

    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        admit()
        return None

    def closure_then_admit() -> object:  # the closure runs forward and backward, inside the step
        loss = closure()
        admit()
        return loss

    if len(args) > 1:
        return (args[0], closure_then_admit, *args[2:]), kwargs
    return args, kwargs | {"closure": closure_then_admit}
