"""Between a Lightning checkpoint dict and a checkpoint directory.

Note [State belongs to the model]
Tensors are stored whole-shaped under the plain module's parameter names, whichever ranks wrote which parts. The rest
of the dict is stored as it is, with a reference in each tensor's place. The plan is kept only as a hint for the next
run: no value depends on it.

A tensor's order in memory is restored too: a fused optimizer walks a parameter and its state side by side, and would
silently pair the wrong elements of a channels-last parameter.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_shard.checkpoint import mismatches
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.generators import GENERATORS
from lightning_shard.checkpoint.items import TensorPart
from lightning_shard.checkpoint.reader import Reader, StoredTensor, boxes
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.combined import CombinedOptimizer
from lightning_shard.optim.state_shapes import arrays_in
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.store.table import Table, table_of
from lightning_shard.weight import copies
from lightning_shard.weight.remote.arrays import Array
from lightning_shard.weight.tensors import ShardedTensor, view_of

_REST = "checkpoint"
_REFERENCE = "lightning_shard.tensor"
_IS_DERIVED = "is_derived"  # in a reference. See `_DerivedPart`
# Entries that are loaded shard by shard. The last two are state dicts of Lightning's weight averaging.
_IN_SHARDS = {"state_dict", "optimizer_states", "current_model_state", "average_model_state"}
IN_BACKWARD = "in_backward_optimizer_states"  # by table, a list of state dicts
_OPTIMIZERS = ("optimizer_states", IN_BACKWARD)
_IS_ENTRY = "_is_checkpoint_entry"  # on a tensor. See `noting_entries`
LOADERS = "combined_loader"

KeyPath = tuple[Any, ...]


class _DerivedPart(TensorPart):
    """Of what a hook took for an ordinary tensor, and so expects to get back as one."""


class DerivedTensor(StoredTensor):
    """A `_DerivedPart` that is not yet read, such as the weights that a wrapper keeps beside its optimizer's state."""


# Saving


def _part_of(array: Array, shape: torch.Size, kind: type[TensorPart]) -> TensorPart:
    """The array in that shape, as this rank saves it. Of several copies, the first is written."""
    own, block = array.own, array.block
    if own is None or own != next(x for x in array.shards if (x.rows, x.cols) == (own.rows, own.cols)):
        return kind(shape, block.dtype, [])
    if tuple(shape) == (max(x.rows.stop for x in array.shards), max(x.cols.stop for x in array.shards)):
        return kind(shape, block.dtype, [((own.rows.start, own.cols.start), block)])
    return kind(shape, block.dtype, list(boxes(shape, own.rows.start * len(own.cols), block.reshape(-1))))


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
    """Whether an optimizer's state dict has torch's form, as far as its parameters' state goes."""
    return isinstance(saved.get("state"), Mapping) and "param_groups" in saved


def _is_empty(state: Any) -> bool:
    return isinstance(state, dict) and not state


def _copy_of(state: Any) -> Any:
    """Some optimizers keep a number of their own among their parameters' dicts."""
    return dict(state) if isinstance(state, dict) else state


def split_state(adapter: OptimizerAdapter, parameter: Tensor) -> dict[str, TensorPart]:
    """The entries of a dense parameter's state that are split over the ranks."""
    parts, state = {}, adapter.optimizer.state.get(parameter, {})
    for name in adapter.partition.split_arrays(parameter, state):
        pieces = boxes(parameter.shape, adapter.partition.parts[parameter].start, state[name])
        parts[name] = TensorPart(parameter.shape, state[name].dtype, list(pieces), parameter.dim_order())
    return parts


def noting_entries(state: dict[str, Any]) -> dict[str, Any]:
    """For the model's and the optimizers' state dicts. Wherever a hook moves their tables, they stay in shards."""

    def note(_: KeyPath, value: Any) -> Any:
        if isinstance(value, ShardedTensor) and view_of(value).storage.is_alias:
            setattr(value, _IS_ENTRY, True)
        return value

    return rebuild(state, note)


def with_sharded_tensors(checkpoint: dict[str, Any], sharded: ShardedModel) -> dict[str, Any]:
    """A collective. The tables, their optimizer state and whatever a hook has derived from them, as `TensorPart`s."""
    found: dict[KeyPath, Tensor] = {}
    rebuild(checkpoint, lambda path, x: found.setdefault(path, x) if isinstance(x, ShardedTensor) else x)
    parts: dict[KeyPath, Any] = {}
    made: dict[Any, TensorPart] = {}  # the keys of a tied table share one
    entries = {path for path, tensor in found.items() if path[0] in _OPTIMIZERS or hasattr(tensor, _IS_ENTRY)}
    for path, held in copies.for_saving(sharded.service, found, entries).items():
        if isinstance(held, Tensor):
            parts[path] = held
            continue
        kind = TensorPart if hasattr(found[path], _IS_ENTRY) or path[0] in ("state_dict", IN_BACKWARD) else _DerivedPart
        if (id(held), kind) not in made:
            block = held.block.to(found[path].dtype) if kind is _DerivedPart else held.block  # half-size rows
            made[id(held), kind] = _part_of(replace(held, block=block), found[path].shape, kind)
        parts[path] = made[id(held), kind]
    return rebuild(checkpoint, lambda path, value: parts.get(path, value)) if parts else checkpoint


def parameter_names(model: nn.Module, adapter: OptimizerAdapter) -> list[str]:
    """The names of the optimizer's parameters, in its order."""
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in adapter.optimizer.param_groups for parameter in group["params"]]
    return [name_of.get(parameter, f"#{index}") for index, parameter in enumerate(parameters)]


def save(
    checkpoint: dict[str, Any],
    write: Callable[..., None],
    sharded: ShardedModel,
    adapters: Sequence[OptimizerAdapter],
    optimizers: Sequence[Optimizer],
) -> None:
    """A collective. `optimizers` are the Trainer's, of which a wrapper has no adapter of its own.

    `write` is `write_directory` with its place given, or something that takes the same arguments.
    """
    assert sharded.plan is not None
    channel, named = sharded.channel, {x.optimizer: parameter_names(sharded.model, x) for x in adapters}
    for combined in (optimizer for optimizer in optimizers if isinstance(optimizer, CombinedOptimizer)):
        if all(inner in named for inner in combined.optimizers):
            named[combined] = [name for inner in combined.optimizers for name in named[inner]]
    names = [named.get(optimizer, []) for optimizer in optimizers] if adapters else []
    shards = _shards_by_address(sharded.tables.values(), adapters)
    tensors: dict[str, TensorPart] = {}
    keys: dict[TensorPart, str] = {}

    def extract(path: KeyPath, value: Any) -> Any:
        if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and value.data_ptr() in shards:
            raise CheckpointError(
                f"The checkpoint's entry {list(path)} is one rank's shard of table '{shards[value.data_ptr()].name}', "
                "and the other shards would be lost. Take it outside `local_shards()`, where it is whole."
            )
        is_state = path[0] == "optimizer_states" and len(path) == 5 and path[2] == "state"
        if (is_state or path[0] == "state_dict") and _is_plain_tensor(value):
            pieces = [((0,) * value.dim(), value)] if channel.mesh.rank == 0 else []
            value = TensorPart(value.shape, value.dtype, pieces, value.dim_order())
        if not isinstance(value, TensorPart):
            return value
        if is_state and path[1] < len(names) and path[3] in range(len(names[path[1]])):
            path = (*path[:3], names[path[1]][path[3]], path[4])
        key = keys.get(value) or ".".join(map(str, path))
        while tensors.setdefault(key, value) is not value:  # "a.b", and "b" inside "a"
            key += "_"
        keys[value] = key
        return {_REFERENCE: key, _IS_DERIVED: True} if isinstance(value, _DerivedPart) else {_REFERENCE: key}

    with channel.raising_on_all("a checkpoint, which all ranks must save"):
        rest = dict(rebuild(checkpoint, extract))
    objects = {_REST: rest} if channel.mesh.rank == 0 else {}
    if loaders := fit_loop_state(rest).pop(LOADERS, None):
        objects[f"loaders.{channel.mesh.rank}"] = loaders
    if generators := rest.pop(GENERATORS, None):
        objects[f"generators.{channel.mesh.rank}"] = generators
    parts = [value for value in checkpoint.get("state_dict", {}).values() if isinstance(value, TensorPart)]
    summary = {
        "epoch": checkpoint.get("epoch"),
        "global_step": checkpoint.get("global_step"),
        "world_size": channel.mesh.size,
        "tables": [keys[part] for part in parts if len(part.shape) > 1],
        "parameters": names,
        "plan": sharded.plan.to_dict(),
        "fingerprint": sharded.fingerprint,
    }
    if bookkeeping := [keys[part] for part in parts if len(part.shape) == 1]:
        summary["bookkeeping"] = bookkeeping
    write(channel, tensors, objects, summary)


def with_tensors(objects: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The checkpoint dict that `save` took apart, from rank 0's objects and the whole tensors."""
    return rebuild(objects[_REST], lambda _, value: tensors[value[_REFERENCE]] if _is_reference(value) else value)


def _shards_by_address(tables: Iterable[Table], adapters: Sequence[OptimizerAdapter]) -> dict[int, Table]:
    return {
        array.data_ptr(): table
        for table in tables
        for array in (table.local, *(array for adapter in adapters for array in adapter.state.arrays(table).values()))
        if array.numel() and not table.replicated
    }


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_quantized and value.numel() > 0


# Loading


def load(reader: Reader, weights_only: bool | None) -> dict[str, Any]:
    """The checkpoint dict, with a `StoredTensor` in each tensor's place, and without the loaders' states."""

    def resolve(path: KeyPath, value: Any) -> Any:
        if not _is_reference(value):
            return value
        stored = reader.tensor(value[_REFERENCE])
        if not value.get(_IS_DERIVED):
            return stored
        return stored.load() if _IN_SHARDS.isdisjoint((path[0], *path[2:3])) else DerivedTensor(**vars(stored))

    return rebuild(reader.load_object(_REST, weights_only), resolve)


def saved_plan(reader: Reader) -> ShardingPlan | None:
    """None if another release wrote a plan that this one cannot read."""
    try:
        return ShardingPlan.from_dict(reader.manifest["plan"])
    except ValueError:
        return None


def add_loaders(checkpoint: dict[str, Any], reader: Reader, rank: int, size: int, weights_only: bool | None) -> bool:
    """Add this rank's loader states. Returns False if there are some, but for another count of ranks."""
    objects = reader.manifest["objects"]
    if reader.manifest["world_size"] != size:
        return not any(key.startswith("loaders.") for key in objects)
    if f"loaders.{rank}" in objects:
        fit_loop_state(checkpoint)[LOADERS] = reader.load_object(f"loaders.{rank}", weights_only)
    return True


def load_tensors(value: Any, read: Callable[[StoredTensor], Any] = StoredTensor.load) -> Any:
    """`value`, with every `StoredTensor` in it read."""
    return rebuild(value, lambda _, leaf: read(leaf) if isinstance(leaf, StoredTensor) else leaf)


def load_optimizer_state(adapter: OptimizerAdapter, saved: Mapping[str, Any], names: Sequence[str] = ()) -> None:
    """Load the state of an unsharded optimizer, from a directory or from an ordinary checkpoint.

    `names` are those of its parameters, for errors.
    """
    if not _has_entries(saved):
        adapter.optimizer.load_state_dict(load_tensors(saved))
        return
    ordinary, tables, partition = {key: _copy_of(x) for key, x in saved["state"].items()}, {}, adapter.partition
    states = {parameter: ordinary.get(index, {}) for index, parameter in _parameters(adapter, saved).items()}
    split = partition.whole_arrays(states)
    name_of = dict(zip(states, names, strict=False))
    for parameter, state in states.items():
        if table := table_of(parameter):
            state.update(table.fit_state(state))
        mismatches.check_state(adapter, parameter, state, name_of.get(parameter))
        if table is not None:
            tables[table] = {n: x for n, x in arrays_in(table, state).items() if not isinstance(x, ShardedTensor)}
            for name in tables[table]:
                del state[name]
        for name, value in state.items():
            if name not in split.get(parameter, ()):  # a copy, so that training does not lean on a mapped file
                state[name] = value.clone() if isinstance(value, Tensor) else load_tensors(value)
            elif isinstance(value, StoredTensor):
                state[name] = value.load_flat(partition.parts[parameter])
            else:
                state[name] = partition.cut(parameter, value)
    # The arrays go to their shards first, so that the optimizer's own loading code gets them as whole tensors.
    tables = {table: arrays for table, arrays in tables.items() if arrays}
    adapter.state.load(tables)
    for table, arrays in tables.items():
        states[table.weight].update({name: adapter.state.of(table)[name] for name in arrays})
    adapter.optimizer.load_state_dict(load_tensors({**saved, "state": ordinary}))


def in_order(saved: Mapping[str, Any], saved_names: Sequence[str], names: Sequence[str]) -> Mapping[str, Any]:
    """An optimizer's state dict, for the same parameters in another order. Torch pairs them by position alone."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    if sorted(saved_names) != sorted(names) or indices != list(range(len(names))):
        return saved
    position = {name: index for index, name in enumerate(names)}
    state = {position[saved_names[index]] if index in indices else index: own for index, own in saved["state"].items()}
    return {**saved, "state": state}


# Both ways


def _parameters(adapter: OptimizerAdapter, saved: Mapping[str, Any]) -> dict[int, Tensor]:
    ours = [group["params"] for group in adapter.optimizer.param_groups]
    theirs = [group["params"] for group in saved["param_groups"]]
    if list(map(len, ours)) != list(map(len, theirs)):
        raise ValueError(
            f"The saved optimizer has groups of {list(map(len, theirs))} parameters, "
            f"and this one of {list(map(len, ours))}. {mismatches.ADVICE}"
        )
    return {
        i: parameter
        for indices, group in zip(theirs, ours, strict=True)
        for i, parameter in zip(indices, group, strict=True)
    }


def fit_loop_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The training loop's own state, as a copy that has taken its place and is free to change."""
    if "state_dict" not in checkpoint.get("loops", {}).get("fit_loop", {}):
        return {}
    for key in ("loops", "fit_loop", "state_dict"):
        checkpoint[key] = dict(checkpoint[key])
        checkpoint = checkpoint[key]
    return checkpoint


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and _REFERENCE in value


def rebuild(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Nested containers with `change` applied to the leaves. Those in which nothing changes are not copied."""
    if type(value) is tuple:
        items = list(value)
        rebuilt = rebuild(items, change, path)
        return value if rebuilt is items else tuple(rebuilt)
    if not isinstance(value, dict | list) or _is_reference(value):
        return change(path, value)
    result = value
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if (new := rebuild(item, change, (*path, key))) is not item:
            result = copy.copy(value) if result is value else result  # copying keeps a state dict's `_metadata`
            result[key] = new
    return result
