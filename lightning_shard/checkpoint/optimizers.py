"""Saving and loading the optimizers that are not one adapter's: wrappers, and those that step tables in backward.

A wrapper's entry keeps the form of its own `state_dict`, so a consolidated checkpoint loads without the strategy, and
an ordinary one with it. See Note [Only leaves are adapted].
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_shard.checkpoint import contents
from lightning_shard.checkpoint.contents import IN_BACKWARD
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim import in_backward, wrappers
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.combined import CombinedOptimizer, has_stock_form
from lightning_shard.weight.copies import sharded_copy


def adapters_of(optimizer: Optimizer, adapters: Sequence[OptimizerAdapter]) -> list[OptimizerAdapter]:
    """Those of its leaves, or none if any has been dropped."""
    known, leaves = {adapter.optimizer: adapter for adapter in adapters}, wrappers.leaves_of(optimizer)
    return [known[leaf] for leaf in leaves] if all(leaf in known for leaf in leaves) else []


def state_of(optimizer: Optimizer, adapters: Sequence[OptimizerAdapter]) -> dict[str, Any]:
    """Any optimizer's state dict, with a `TensorPart` for whatever `partition_optimizer` has split."""
    own = adapters_of(optimizer, adapters)
    if not own or own[0].optimizer is optimizer:
        return contents.optimizer_state(own[0] if own else None)

    def leaf_state(adapter: OptimizerAdapter) -> dict[str, Any]:
        with wrappers.replacing_method(adapter.optimizer, "state_dict", methods[adapter]):
            return contents.optimizer_state(adapter)

    # A wrapper either asks its leaves for their state dicts, or reads their `state` itself.
    methods = {adapter: adapter.optimizer.state_dict for adapter in own}
    parts = {
        id(adapter.optimizer.state[parameter][name]): part
        for adapter in own
        for parameter in wrappers.parameters_of(adapter.optimizer)
        for name, part in contents.split_state(adapter, parameter).items()
    }
    with ExitStack() as stack:
        for adapter in own:
            stack.enter_context(
                wrappers.replacing_method(adapter.optimizer, "state_dict", partial(leaf_state, adapter))
            )
        saved = contents.rebuild(optimizer.state_dict(), lambda _, value: parts.get(id(value), value))
    if _parameters_by_key(optimizer, saved) is not None:  # an optimizer without state has no entries of its own making
        saved = {**saved, "state": {key: state for key, state in saved["state"].items() if state}}
    return saved


def in_saved_order(
    model: nn.Module,
    wrapper: Optimizer,
    adapters: Sequence[OptimizerAdapter],
    saved: Mapping[str, Any],
    names: Sequence[str],
) -> Mapping[str, Any]:
    """A CombinedOptimizer's state follows the parameters' saved `names`, as that of a single optimizer does."""
    if not isinstance(wrapper, CombinedOptimizer) or not has_stock_form(saved):
        return saved
    return contents.in_order(saved, names, [name for x in adapters for name in contents.parameter_names(model, x)])


def load_wrapper(wrapper: Optimizer, adapters: Sequence[OptimizerAdapter], saved: Mapping[str, Any]) -> None:
    """`adapters` are those of its leaves."""
    tables = {table.weight.shape: table for adapter in adapters for table in adapter.groups()}

    def read_derived(_: Any, value: Any) -> Any:
        """The wrapper's own loading code needs tensors."""
        if not isinstance(value, contents.DerivedTensor):
            return value
        table = tables.get(value.shape)
        return sharded_copy(table, value).to(value.dtype) if table else value.load()

    saved = contents.rebuild(saved, read_derived)
    if (parameters := _parameters_by_key(wrapper, saved)) is None:
        _load_through(wrapper, adapters, saved)
        for state in getattr(wrapper, "state", {}).values():  # what it has kept for itself
            if isinstance(state, dict):
                state.update(contents.load_tensors(state))
        return
    if unknown := [key for key in saved["state"] if key not in parameters]:
        raise ValueError(f"The saved optimizer has state for {unknown[0]!r}, which this one has no parameter for.")
    states = {parameters[key]: state for key, state in saved["state"].items()}
    for adapter in adapters:
        own = wrappers.parameters_of(adapter.optimizer)
        index = {parameter: position for position, parameter in enumerate(own)}
        groups = [group | {"params": [index[p] for p in group["params"]]} for group in adapter.optimizer.param_groups]
        _load_leaf(adapter, {"state": {index[p]: states.pop(p) for p in own if p in states}, "param_groups": groups})
    if not _is_keyed(wrapper):
        for group, settings in zip(wrapper.param_groups, saved["param_groups"], strict=True):
            group.update(settings | {"params": group["params"]})
        return
    # What is left is the wrappers' own, such as a warm-up's count, under a parameter that is in no group.
    for member in filter(_is_keyed, wrappers.family_of(wrapper)):
        held = set(member.params.values())  # type: ignore[attr-defined]
        member.state.update({p: contents.load_tensors(state) for p, state in states.items() if p in held})
    # A keyed optimizer copies into the state that it has. Give it that state, so that it loads only the rest.
    wrapper.load_state_dict({**saved, "state": wrapper.state_dict()["state"]})


def _is_keyed(optimizer: Optimizer) -> bool:
    """Whether it saves state by the parameters' names, as TorchRec's `KeyedOptimizer` does."""
    return isinstance(getattr(optimizer, "params", None), Mapping)


def _parameters_by_key(wrapper: Any, saved: Mapping[str, Any]) -> Mapping[Any, Tensor] | None:
    """What the keys of `saved["state"]` stand for. None for a wrapper that leaves the loading to its leaves."""
    if _is_keyed(wrapper) and "state" in saved:
        return wrapper.params
    if type(wrapper).load_state_dict is Optimizer.load_state_dict and "param_groups" in saved:
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        return dict(zip(indices, wrappers.parameters_of(wrapper), strict=True))
    return None


def _load_through(wrapper: Optimizer, adapters: Sequence[OptimizerAdapter], saved: Mapping[str, Any]) -> None:
    methods = {adapter: adapter.optimizer.load_state_dict for adapter in adapters}

    def load(adapter: OptimizerAdapter, state_dict: Mapping[str, Any]) -> None:
        with wrappers.replacing_method(adapter.optimizer, "load_state_dict", methods[adapter]):
            _load_leaf(adapter, state_dict)

    with ExitStack() as stack:
        for adapter in adapters:
            stack.enter_context(wrappers.replacing_method(adapter.optimizer, "load_state_dict", partial(load, adapter)))
        wrapper.load_state_dict(dict(saved))


def _load_leaf(adapter: OptimizerAdapter, saved: Mapping[str, Any]) -> None:
    with _keeping_containers(adapter.optimizer):
        contents.load_optimizer_state(adapter, saved)


@contextmanager
def _keeping_containers(optimizer: Optimizer) -> Iterator[None]:
    """`load_state_dict` replaces the state and the groups, which a wrapper and its scheduler still refer to."""
    state, groups = optimizer.state, optimizer.param_groups
    yield
    loaded = dict(optimizer.state)
    state.clear()
    state.update(loaded)
    for group, settings in zip(groups, optimizer.param_groups, strict=True):
        group.update(settings)
    optimizer.state, optimizer.param_groups = state, groups


def in_backward_states(sharded: ShardedModel, adapters: Sequence[OptimizerAdapter]) -> dict[str, Any]:
    """What to add to a checkpoint that has the Trainer's optimizers. Lightning does not know of these."""
    states: dict[str, list[dict[str, Any]]] = {}
    for table, optimizer in in_backward.tables_and_optimizers(sharded):
        for adapter in adapters_of(optimizer, adapters):
            states.setdefault(table.name, []).append(contents.optimizer_state(adapter))
    return {IN_BACKWARD: states} if states else {}


def load_in_backward(
    sharded: ShardedModel, adapters: Sequence[OptimizerAdapter], checkpoint: Mapping[str, Any]
) -> None:
    """An ordinary checkpoint has no such state, and leaves the optimizers as they are."""
    states = {name: iter(saved) for name, saved in checkpoint.get(IN_BACKWARD, {}).items()}
    for table, optimizer in in_backward.tables_and_optimizers(sharded):
        if saved := next(states.get(table.name, iter(())), None):
            contents.load_optimizer_state(adapters_of(optimizer, adapters)[0], saved)
