"""The saved state of any optimizer: an ordinary one, a wrapper around others, or one that steps a table in backward.

A wrapper's entry keeps the form of its own `state_dict`, so a consolidated checkpoint loads without the strategy, and
an ordinary one with it. See Note [Only leaves are adapted].
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.checkpoint import contents
from lightning_shard.checkpoint.contents import IN_BACKWARD
from lightning_shard.checkpoint.items import TensorPart
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim import in_backward, wrappers
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.combined import CombinedOptimizer

# A checkpoint's key for the names of the parameters in each group inside a wrapper, by the wrapper's index.
WRAPPED_GROUPS = "lightning_shard.wrapped_groups"


def adapters_of(optimizer: Optimizer, adapters: Sequence[OptimizerAdapter]) -> list[OptimizerAdapter]:
    """The adapters of the optimizer's leaves. The list is empty if any leaf has lost its adapter."""
    adapter_of = {adapter.optimizer: adapter for adapter in adapters}
    leaves = wrappers.leaves_of(optimizer)
    if any(leaf not in adapter_of for leaf in leaves):
        return []
    return [adapter_of[leaf] for leaf in leaves]


def state_of(optimizer: Optimizer, adapters: Sequence[OptimizerAdapter]) -> dict[str, Any]:
    """Any optimizer's state dict, with a `TensorPart` for whatever `partition_optimizer` has split."""
    leaves = adapters_of(optimizer, adapters)
    if not leaves:
        return contents.optimizer_state(None)  # which says where the state has gone
    if leaves[0].optimizer is optimizer:
        return contents.optimizer_state(leaves[0])

    # A wrapper either asks its leaves for their state dicts, or reads their `state` itself.
    with ExitStack() as stack:
        for leaf in leaves:
            stack.enter_context(wrappers.replacing_method(leaf.optimizer, "state_dict", _LeafStateDict(leaf)))
        saved = optimizer.state_dict()
    parts = _split_arrays_by_id(leaves)
    saved = contents.rebuild(saved, lambda _, value: parts.get(id(value), value))
    if parameters_by_key(optimizer, saved) is not None:  # without the strategy, empty entries would not be there
        saved = {**saved, "state": {key: state for key, state in saved["state"].items() if state}}
    return saved


class _LeafStateDict:
    """Stands in for a leaf's `state_dict` method while its wrapper is saved."""

    def __init__(self, leaf: OptimizerAdapter) -> None:
        self._leaf = leaf
        self._own_method = leaf.optimizer.state_dict

    def __call__(self) -> Mapping[str, object]:
        with wrappers.replacing_method(self._leaf.optimizer, "state_dict", self._own_method):
            return contents.optimizer_state(self._leaf)


def _split_arrays_by_id(leaves: Sequence[OptimizerAdapter]) -> dict[int, TensorPart]:
    parts = {}
    for leaf in leaves:
        for parameter in wrappers.parameters_of(leaf.optimizer):
            for name, part in contents.split_state(leaf, parameter).items():
                parts[id(leaf.optimizer.state[parameter][name])] = part
    return parts


def named_parameters_of(optimizer: Optimizer) -> Mapping[str, Tensor] | None:
    """None unless the optimizer saves state under its parameters' names, as TorchRec's `KeyedOptimizer` does."""
    parameters = getattr(optimizer, "params", None)
    return parameters if isinstance(parameters, Mapping) else None


def parameters_by_key(wrapper: Optimizer, saved: Mapping[str, Any]) -> Mapping[Any, Tensor] | None:
    """What the keys of `saved["state"]` stand for. None for a wrapper that leaves the loading to its leaves."""
    named = named_parameters_of(wrapper)
    if named is not None and "state" in saved:
        return named
    if type(wrapper).load_state_dict is Optimizer.load_state_dict and "param_groups" in saved:
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        return dict(zip(indices, wrappers.parameters_of(wrapper), strict=True))
    return None


def in_backward_states(sharded: ShardedModel, adapters: Sequence[OptimizerAdapter]) -> dict[str, object]:
    """Checkpoint entries for the optimizers that step tables in backward, of which Lightning does not know."""
    states: dict[str, list[object]] = {}
    for table, optimizer in in_backward.tables_and_optimizers(sharded):
        for adapter in adapters_of(optimizer, adapters):
            states.setdefault(table.name, []).append(contents.optimizer_state(adapter))
    return {IN_BACKWARD: states} if states else {}


def wrapped_groups(sharded: ShardedModel, optimizers: Sequence[Optimizer]) -> dict[str, object]:
    """Checkpoint entries that name the parameters inside wrappers. See Note [State without names]."""
    name_of = {parameter: name for name, parameter in sharded.model.named_parameters()}
    names: dict[int, list[list[str]]] = {}
    for index, optimizer in enumerate(optimizers):
        leaves = wrappers.leaves_of(optimizer)
        if leaves[0] is optimizer or isinstance(optimizer, CombinedOptimizer):  # the manifest has these ones' names
            continue
        groups = [group["params"] for leaf in leaves for group in leaf.param_groups]
        names[index] = [[name_of.get(parameter, "") for parameter in group] for group in groups]
    return {WRAPPED_GROUPS: names} if names else {}
