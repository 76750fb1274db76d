"""How Lightning's checkpoint dict and the optimizers' state map to stored tensors and objects, in both directions.

Note [Checkpoints do not depend on the plan]
Tensors are stored whole-shaped under the plain module's parameter names, whichever ranks wrote which parts. The rest
of the dict is stored as it is, with a reference in each tensor's place. The plan is kept only as a hint for the next
run: no value depends on it.

A tensor's order in memory is restored too: a fused optimizer walks a parameter and its state side by side, and would
silently pair the wrong elements of a channels-last parameter.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_shard.checkpoint import mismatches
from lightning_shard.checkpoint.items import TensorPart
from lightning_shard.checkpoint.reader import Reader, StoredTensor, boxes
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.dense_shards import cut_state
from lightning_shard.optim.state_shapes import arrays_in
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.store.table import Table, table_of
from lightning_shard.weight.tensors import ShardedTensor

SKELETON = "checkpoint"  # the stored object that is Lightning's dict, with references in place of its tensors
IN_BACKWARD = "in_backward_optimizer_states"  # an entry of that dict: by table, a list of state dicts
LOADERS = "combined_loader"  # Lightning's key for the loaders' states, in the training loop's state

# The keys of a reference.
_REFERENCE = "lightning_shard.tensor"
_IS_DERIVED = "is_derived"

# Entries that are loaded shard by shard. The last two are state dicts of Lightning's weight averaging.
_IN_SHARDS = {"state_dict", "optimizer_states", "current_model_state", "average_model_state"}

KeyPath = tuple[Any, ...]  # the keys and indices that lead to a leaf of nested containers


class DerivedTensor(StoredTensor):
    """A stored tensor that was derived from a table, such as a wrapper's copy of the weights beside its state."""


# Saving


def optimizer_state(adapter: OptimizerAdapter | None) -> dict[str, Any]:
    """The optimizer's state dict, with a `TensorPart` for whatever `partition_optimizer` has split."""
    if adapter is None:
        raise RuntimeError(
            "The optimizer's state was left behind by `unshard()`, or by another Trainer that moved the tables. "
            "Save before that, or save the weights alone with `weights_only=True`."
        )
    saved = adapter.optimizer.state_dict()
    if not _has_entries(saved):
        return saved
    saved["state"] = {key: _copy_of(state) for key, state in saved["state"].items() if not _is_empty(state)}
    for index, parameter in _parameters(adapter, saved).items():
        if parts := split_state(adapter, parameter):
            saved["state"][index].update(parts)
    return saved


def _has_entries(saved: Mapping[str, Any]) -> bool:
    """Whether an optimizer's state dict has torch's form, with an entry for each parameter."""
    return isinstance(saved.get("state"), Mapping) and "param_groups" in saved


def _is_empty(state: object) -> bool:
    return isinstance(state, dict) and not state


def _copy_of(state: Any) -> Any:
    """A shallow copy of one entry of an optimizer's state. Some optimizers keep a plain number among the dicts."""
    return dict(state) if isinstance(state, dict) else state


def split_state(adapter: OptimizerAdapter, parameter: Tensor) -> dict[str, TensorPart]:
    """The entries of a dense parameter's state that are split over the ranks."""
    parts = {}
    state = adapter.optimizer.state.get(parameter, {})
    for name in adapter.partition.split_arrays(parameter, state):
        pieces = boxes(parameter.shape, adapter.partition.parts[parameter].start, state[name])
        parts[name] = TensorPart(parameter.shape, state[name].dtype, list(pieces), parameter.dim_order())
    return parts


def parameter_names(model: nn.Module, adapter: OptimizerAdapter) -> list[str]:
    """The names of the optimizer's parameters, in its order."""
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in adapter.optimizer.param_groups for parameter in group["params"]]
    return [name_of.get(parameter, f"#{index}") for index, parameter in enumerate(parameters)]


def reference_to(key: str, is_derived: bool) -> dict[str, object]:
    """What stands in the stored dict in place of the tensor `key`."""
    if is_derived:
        return {_REFERENCE: key, _IS_DERIVED: True}
    return {_REFERENCE: key}


def with_tensors(skeleton: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The stored dict, with the whole tensors in place of its references."""
    return rebuild(skeleton, lambda _, value: tensors[value[_REFERENCE]] if _is_reference(value) else value)


# Loading


def load(reader: Reader, weights_only: bool | None) -> dict[str, Any]:
    """The checkpoint dict, with a `StoredTensor` in each tensor's place, and without the loaders' states."""

    def resolve(path: KeyPath, value: Any) -> object:
        if not _is_reference(value):
            return value
        stored = reader.tensor(value[_REFERENCE])
        if not value.get(_IS_DERIVED):
            return stored
        # An entry is at the top of the dict, or at ("callbacks", the callback's key, the entry).
        entry_names = (path[0], *path[2:3])
        if _IN_SHARDS.isdisjoint(entry_names):
            return stored.load()
        return DerivedTensor(**vars(stored))

    return rebuild(reader.load_object(SKELETON, weights_only), resolve)


def saved_plan(reader: Reader) -> ShardingPlan | None:
    """None if another release wrote a plan that this one cannot read."""
    try:
        return ShardingPlan.from_dict(reader.manifest["plan"])
    except ValueError:
        return None


def load_tensors(value: Any, read: Callable[[StoredTensor], object] = StoredTensor.load) -> Any:
    """`value`, with every `StoredTensor` in it read."""
    return rebuild(value, lambda _, leaf: read(leaf) if isinstance(leaf, StoredTensor) else leaf)


def load_optimizer_state(adapter: OptimizerAdapter, saved: Mapping[str, Any], names: Sequence[str] = ()) -> None:
    """Load the state of an unsharded optimizer, from a directory or from an ordinary checkpoint.

    `names` are those of its parameters, for errors.
    """
    if not _has_entries(saved):
        adapter.optimizer.load_state_dict(load_tensors(saved))
        return
    states_by_index = {key: _copy_of(state) for key, state in saved["state"].items()}
    states = {parameter: states_by_index.get(index, {}) for index, parameter in _parameters(adapter, saved).items()}
    to_split = adapter.partition.whole_arrays(states)
    name_of = dict(zip(states, names, strict=False))

    table_arrays = {}
    for parameter, state in states.items():
        table = table_of(parameter)
        if table is not None:
            state.update(table.fit_state(state))
        mismatches.check_state(adapter, parameter, state, name_of.get(parameter))
        if table is not None and (arrays := _take_table_arrays(table, state)):
            table_arrays[table] = arrays
        if isinstance(parameter, DTensor):
            cut_state(adapter.optimizer, parameter, state)
        for name, value in state.items():
            if isinstance(value, DTensor):
                continue
            if name in to_split.get(parameter, ()):
                state[name] = _own_slice(adapter, parameter, value)
            elif isinstance(value, Tensor):
                state[name] = value.clone()  # so that training does not depend on a mapped file
            else:
                state[name] = load_tensors(value)

    # The arrays go to their shards first, so that the optimizer's own loading code gets them as whole tensors.
    adapter.state.load(table_arrays)
    for table, arrays in table_arrays.items():
        states[table.weight].update({name: adapter.state.of(table)[name] for name in arrays})
    adapter.optimizer.load_state_dict(load_tensors({**saved, "state": states_by_index}))


def _take_table_arrays(table: Table, state: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the entries of a table's optimizer state that must be loaded shard by shard."""
    arrays = {name: array for name, array in arrays_in(table, state).items() if not isinstance(array, ShardedTensor)}
    for name in arrays:
        del state[name]
    return arrays


def _own_slice(adapter: OptimizerAdapter, parameter: Tensor, whole: Tensor | StoredTensor) -> Tensor:
    """This rank's part of a dense parameter's state under `partition_optimizer`."""
    if isinstance(whole, StoredTensor):
        return whole.load_flat(adapter.partition.parts[parameter])
    return adapter.partition.cut(parameter, whole)


def in_order(saved: Mapping[str, Any], saved_names: Sequence[str], names: Sequence[str]) -> Mapping[str, Any]:
    """An optimizer's state dict, for the same parameters in another order. Torch pairs them by position alone."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    if sorted(saved_names) != sorted(names) or indices != list(range(len(names))):
        return saved
    position = {name: index for index, name in enumerate(names)}
    new_index = {old: position[name] for old, name in enumerate(saved_names)}
    state = {new_index.get(key, key): entry for key, entry in saved["state"].items()}
    return {**saved, "state": state}


# Both ways


def _parameters(adapter: OptimizerAdapter, saved: Mapping[str, Any]) -> dict[int, Tensor]:
    """The optimizer's parameters, by their indices in the state dict `saved`."""
    own_groups = [group["params"] for group in adapter.optimizer.param_groups]
    saved_groups = [group["params"] for group in saved["param_groups"]]
    own_sizes = [len(group) for group in own_groups]
    saved_sizes = [len(group) for group in saved_groups]
    if own_sizes != saved_sizes:
        raise ValueError(
            f"The saved optimizer has groups of {saved_sizes} parameters, and this one of {own_sizes}. "
            f"{mismatches.ADVICE}"
        )
    return dict(zip(chain(*saved_groups), chain(*own_groups), strict=True))


def fit_loop_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The training loop's own state. It is first replaced by a copy, so the caller may change it."""
    if "state_dict" not in checkpoint.get("loops", {}).get("fit_loop", {}):
        return {}
    for key in ("loops", "fit_loop", "state_dict"):
        checkpoint[key] = dict(checkpoint[key])
        checkpoint = checkpoint[key]
    return checkpoint


def _is_reference(value: object) -> bool:
    return isinstance(value, dict) and _REFERENCE in value


def rebuild(value: Any, change: Callable[[KeyPath, Any], object], path: KeyPath = ()) -> Any:
    """Nested containers with `change` applied to the leaves. Those in which nothing changes are not copied."""
    if type(value) is tuple:
        items = list(value)
        rebuilt = rebuild(items, change, path)
        return value if rebuilt is items else tuple(rebuilt)
    if not isinstance(value, dict | list) or _is_reference(value):
        return change(path, value)
    result = value
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        new_child = rebuild(child, change, (*path, key))
        if new_child is child:
            continue
        if result is value:
            result = copy.copy(value)  # which keeps a state dict's `_metadata`
        result[key] = new_child
    return result
