"""Optimizers that pass their work on to others, as `CombinedOptimizer` does, ours or TorchRec's.

Note [Only leaves are adapted]
A wrapper often skips `Optimizer.__init__`, and builds its `state` and `param_groups` from those of the optimizers
inside it. The innermost ones, the *leaves*, own the state and do the stepping, so each gets an `OptimizerAdapter`.
The wrapper runs as it is: it sees whole tables, as a hook does, and may call the closure as often as it likes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_OWN_DATA = {"state", "param_groups", "defaults", "params"}  # large, and free of optimizers
# Those of `torch.distributed.optim` that take a parameter to be the same on all ranks, and what to do instead.
_ACROSS_RANKS = {
    "ZeroRedundancyOptimizer": "pass `partition_optimizer=True` to the strategy, which splits the dense state as well",
    "PostLocalSGDOptimizer": "let DDP average the gradients",
}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def family_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, then all that are inside it at any depth, in an order that is the same on every rank."""
    family = [optimizer]
    for member in family:
        family.extend(inner for inner in _inside(member) if inner not in family)
    return family


def leaves_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that step its parameters: itself, unless it is a wrapper."""
    _, *members = family_of(optimizer)
    leaves = [member for member in members if member.param_groups and next(_inside(member), None) is None]
    if not leaves:
        return [optimizer]
    # One that keeps an optimizer for other tensors, such as master weights, steps the parameters itself.
    held = {parameter for leaf in leaves for parameter in parameters_of(leaf)}
    return leaves if held.issuperset(parameters_of(optimizer)) else [optimizer]


def _inside(optimizer: Optimizer) -> Iterator[Optimizer]:
    if type(optimizer).__module__.startswith("torch.optim."):  # a quick way out, since every step asks
        return iter(())
    return _optimizers_in(value for name, value in vars(optimizer).items() if name not in _OWN_DATA)


def _optimizers_in(values: Iterable[Any]) -> Iterator[Optimizer]:
    for value in values:
        if isinstance(value, dict):
            yield from _optimizers_in(value.values())
        elif isinstance(value, list | tuple):
            yield from _optimizers_in(value)
        elif hasattr(type(value), "step") and hasattr(value, "param_groups"):  # not all inherit from Optimizer
            yield value


def refuse_across_ranks(optimizers: Iterable[Optimizer]) -> None:
    """For a model that has tables."""
    package = sys.modules.get("torch.distributed.optim")  # slow to import, and in use only if it has been
    members = [member for optimizer in optimizers for member in family_of(optimizer)]
    for member in members:
        for name, advice in _ACROSS_RANKS.items():
            if isinstance(member, getattr(package, name, ())):
                raise ValueError(
                    f"{name} cannot train a model with sharded tables: it takes every parameter to be the same on all "
                    f"ranks, and would mix their shards. Return the plain optimizer instead, and {advice}."
                )


@contextmanager
def replacing_method(optimizer: Optimizer, name: str, replacement: Callable[..., object]) -> Iterator[None]:
    """On this object alone. Whatever has wrapped the replacement meanwhile, such as a scheduler, is left in place."""
    attributes = vars(optimizer)
    earlier = attributes.get(name)
    attributes[name] = replacement
    try:
        yield
    finally:
        if attributes.get(name) is replacement:
            if earlier is None:
                del attributes[name]
            else:
                attributes[name] = earlier
