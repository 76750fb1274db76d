"""Loading the state that `optimizers.py` saved into the same optimizers, with their settings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_shard.checkpoint import contents, mismatches
from lightning_shard.checkpoint.contents import IN_BACKWARD
from lightning_shard.checkpoint.optimizers import adapters_of, named_parameters_of, parameters_by_key
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim import in_backward, wrappers
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.combined import CombinedOptimizer, has_stock_form
from lightning_shard.weight.copies import sharded_copy


def load_optimizer(
    model: nn.Module,
    optimizer: Optimizer,
    adapters: Sequence[OptimizerAdapter],
    saved: Mapping[str, Any],
    saved_names: Sequence[str],
) -> None:
    """Load one of the Trainer's optimizers. State follows its parameters' `saved_names`, if the checkpoint has them."""
    leaves = adapters_of(optimizer, adapters)
    names = [name for leaf in leaves for name in contents.parameter_names(model, leaf)]
    if leaves[0].optimizer is optimizer:
        mismatches.check_parameter_list(leaves[0], saved, saved_names, names, dict(model.named_parameters()))
        contents.load_optimizer_state(leaves[0], contents.in_order(saved, saved_names, names), names)
        return
    if isinstance(optimizer, CombinedOptimizer) and has_stock_form(saved):
        saved = contents.in_order(saved, saved_names, names)
    _load_wrapper(optimizer, leaves, saved)


def load_in_backward(
    sharded: ShardedModel, adapters: Sequence[OptimizerAdapter], checkpoint: Mapping[str, Any]
) -> None:
    """Load the optimizers that step tables in backward. An ordinary checkpoint has no state for them."""
    remaining = {name: list(states) for name, states in checkpoint.get(IN_BACKWARD, {}).items()}
    for table, optimizer in in_backward.tables_and_optimizers(sharded):
        if states := remaining.get(table.name):
            contents.load_optimizer_state(adapters_of(optimizer, adapters)[0], states.pop(0))


def _load_wrapper(wrapper: Optimizer, leaves: Sequence[OptimizerAdapter], saved: Mapping[str, Any]) -> None:
    tables_by_shape = {table.weight.shape: table for leaf in leaves for table in leaf.groups()}

    def read_derived(_: contents.KeyPath, value: object) -> object:
        """The wrapper's own loading code needs tensors. One of a table's shape is sharded as that table is."""
        if not isinstance(value, contents.DerivedTensor):
            return value
        if table := tables_by_shape.get(value.shape):
            return sharded_copy(table, value).to(value.dtype)
        return value.load()

    saved = contents.rebuild(saved, read_derived)
    parameters = parameters_by_key(wrapper, saved)
    if parameters is None:
        _load_through_leaves(wrapper, leaves, saved)
        return
    states = {}
    for key, state in saved["state"].items():
        if key not in parameters:
            raise ValueError(f"The saved optimizer has state for {key!r}, which this one has no parameter for.")
        states[parameters[key]] = state
    for leaf in leaves:
        _load_leaf(leaf, _take_state_dict(leaf.optimizer, states))

    if named_parameters_of(wrapper) is None:
        for group, settings in zip(wrapper.param_groups, saved["param_groups"], strict=True):
            group.update(settings | {"params": group["params"]})
    else:
        _load_wrappers_own_states(wrapper, states)
        # Such a wrapper copies into the state that it has. It is given that very state, so that it loads only the rest.
        wrapper.load_state_dict({**saved, "state": wrapper.state_dict()["state"]})


def _take_state_dict(leaf: Optimizer, states: dict[Tensor, object]) -> dict[str, object]:
    """A state dict in torch's form, with the leaf's present settings. Its parameters are removed from `states`."""
    index_of = {parameter: index for index, parameter in enumerate(wrappers.parameters_of(leaf))}
    state = {index: states.pop(parameter) for parameter, index in index_of.items() if parameter in states}
    groups = []
    for group in leaf.param_groups:
        groups.append(group | {"params": [index_of[parameter] for parameter in group["params"]]})
    return {"state": state, "param_groups": groups}


def _load_wrappers_own_states(wrapper: Optimizer, states: Mapping[Tensor, object]) -> None:
    """TorchRec's wrappers keep state of their own, such as a warm-up's count, under a parameter that is in no group."""
    for member in wrappers.family_of(wrapper):
        for parameter in (named_parameters_of(member) or {}).values():
            if parameter in states:
                member.state[parameter] = contents.load_tensors(states[parameter])


def _load_through_leaves(wrapper: Optimizer, leaves: Sequence[OptimizerAdapter], saved: Mapping[str, object]) -> None:
    """For a wrapper whose `load_state_dict` calls those of its leaves."""
    with ExitStack() as stack:
        for leaf in leaves:
            stack.enter_context(wrappers.replacing_method(leaf.optimizer, "load_state_dict", _LeafLoader(leaf)))
        wrapper.load_state_dict(dict(saved))
    for state in getattr(wrapper, "state", {}).values():  # what it has kept for itself may still be on disk
        if isinstance(state, dict):
            state.update(contents.load_tensors(state))


class _LeafLoader:
    """Stands in for a leaf's `load_state_dict` method while its wrapper is loaded."""

    def __init__(self, leaf: OptimizerAdapter) -> None:
        self._leaf = leaf
        self._own_method = leaf.optimizer.load_state_dict

    def __call__(self, state_dict: Mapping[str, object]) -> None:
        with wrappers.replacing_method(self._leaf.optimizer, "load_state_dict", self._own_method):
            _load_leaf(self._leaf, state_dict)


def _load_leaf(leaf: OptimizerAdapter, saved: Mapping[str, object]) -> None:
    with _keeping_containers(leaf.optimizer):
        contents.load_optimizer_state(leaf, saved)


@contextmanager
def _keeping_containers(optimizer: Optimizer) -> Iterator[None]:
    """`load_state_dict` replaces the state and the groups, which a wrapper and its scheduler still refer to."""
    state = optimizer.state
    groups = optimizer.param_groups
    yield
    loaded = dict(optimizer.state)
    state.clear()
    state.update(loaded)
    for group, settings in zip(groups, optimizer.param_groups, strict=True):
        group.update(settings)
    optimizer.state = state
    optimizer.param_groups = groups
