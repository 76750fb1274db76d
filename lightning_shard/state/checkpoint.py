"""Between a Lightning checkpoint dict and a checkpoint directory.

Note [State belongs to the model]
Tensors are stored whole-shaped under the plain module's parameter names, whichever ranks wrote which parts. The rest
of the dict is stored as it is, with a reference in each tensor's place. Nothing but the summary mentions the plan.
"""

from __future__ import annotations

import copy
import pickle
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_shard.optim.driver import Driver
from lightning_shard.optim.table_state import arrays_in
from lightning_shard.state.reader import CheckpointError, Reader, StoredTensor
from lightning_shard.state.writer import TensorPart, write_directory
from lightning_shard.tables.channel import Channel
from lightning_shard.tables.table import Table, table_of

_REST = "checkpoint"
_REFERENCE = "lightning_shard.tensor"
_LOADERS = "combined_loader"

Trail = tuple[Any, ...]


def table_part(table: Table, local: Tensor) -> TensorPart:
    """A table's weight or state array, as this rank saves it. Of several copies, the first shard's is written."""
    shard, dimensions = table.shard, local.dim()
    is_copy = shard is not None and (shard.rank > 0 if table.replicated else dimensions == 1 and shard.cols.start > 0)
    if shard is None or is_copy:
        return TensorPart((table.rows, table.cols)[:dimensions], local, None)
    return TensorPart((table.rows, table.cols)[:dimensions], local, (shard.rows.start, shard.cols.start)[:dimensions])


def optimizer_state(driver: Driver) -> dict[str, Any]:
    """The optimizer's state dict, with a `TensorPart` for whatever is split over the ranks."""
    saved = driver.optimizer.state_dict()
    saved["state"] = {index: dict(state) for index, state in saved["state"].items() if state}
    for index, parameter in _parameters(driver, saved).items():
        state = saved["state"].get(index, {})
        if table := table_of(parameter):
            state.update({name: table_part(table, array) for name, array in driver.state.arrays(table).items()})
        for name in driver.partition.arrays.get(parameter, ()):
            if state.get(name) is not None:
                offset = (driver.partition.parts[parameter].start,)
                state[name] = TensorPart(tuple(parameter.shape), state[name], offset, flattened=True)
    return saved


def load_optimizer_state(driver: Driver, saved: Mapping[str, Any]) -> None:
    """Load the state of an unsharded optimizer, from a directory or from an ordinary checkpoint."""
    ordinary, tables = {index: dict(state) for index, state in saved["state"].items()}, {}
    for index, parameter in _parameters(driver, saved).items():
        if index not in ordinary:
            continue
        state = ordinary[index]
        if table := table_of(parameter):
            tables[table] = arrays_in(state, (table.rows, table.cols))
            state = {name: value for name, value in state.items() if name not in tables[table]}
            for wrong in (value for value in state.values() if len(getattr(value, "shape", ())) == 2):
                raise ValueError(
                    f"The saved optimizer has state of shape {tuple(wrong.shape)} in the place of table "
                    f"'{table.name}'. Give the optimizer its parameters in the order that it was saved with."
                )
        loaded = ((name, load_tensors(value)) for name, value in state.items())
        ordinary[index] = (
            driver.partition.cut(parameter, loaded) if parameter in driver.partition.parts else dict(loaded)
        )
    driver.optimizer.load_state_dict({**saved, "state": ordinary})
    driver.state.load(tables)


def _parameters(driver: Driver, saved: Mapping[str, Any]) -> dict[int, Tensor]:
    ours = [group["params"] for group in driver.optimizer.param_groups]
    theirs = [group["params"] for group in saved["param_groups"]]
    if list(map(len, ours)) != list(map(len, theirs)):
        raise ValueError(
            f"The saved optimizer has groups of {list(map(len, theirs))} parameters, "
            f"and this one of {list(map(len, ours))}."
        )
    return {
        i: parameter
        for indices, group in zip(theirs, ours, strict=True)
        for i, parameter in zip(indices, group, strict=True)
    }


def save(
    checkpoint: dict[str, Any], path: Path, channel: Channel, names: Sequence[Sequence[str]], summary: dict[str, Any]
) -> None:
    """A collective. `names` has, for each optimizer, its parameters' names in order."""
    tensors: dict[str, TensorPart] = {}
    keys: dict[TensorPart, str] = {}

    def store(trail: Trail, value: Any) -> Any:
        is_state = trail[0] == "optimizer_states" and len(trail) == 5 and trail[2] == "state"
        if (is_state or trail[0] == "state_dict") and _is_plain_tensor(value):
            value = TensorPart(tuple(value.shape), value, (0,) * value.dim() if channel.rank == 0 else None)
        if not isinstance(value, TensorPart):
            return value
        if is_state and trail[1] < len(names) and trail[3] in range(len(names[trail[1]])):
            trail = (*trail[:3], names[trail[1]][trail[3]], trail[4])
        key = keys.setdefault(value, ".".join(map(str, trail)))
        tensors[key] = value
        return {_REFERENCE: key, "shape": list(value.shape)}

    rest = _rebuild(checkpoint, store)
    objects = {_REST: rest} if channel.rank == 0 else {}
    loaders = rest.get("loops", {}).get("fit_loop", {}).get(_LOADERS)
    if loaders:
        objects[f"loaders.{channel.rank}"] = loaders
    progress = {key: checkpoint.get(key) for key in ("epoch", "global_step")}
    write_directory(path, channel, tensors, objects, summary | progress | {"world_size": channel.size})


def load(reader: Reader, weights_only: bool) -> dict[str, Any]:
    """The checkpoint dict, with a `StoredTensor` in each tensor's place."""

    def refer(_: Trail, value: Any) -> Any:
        return StoredTensor(reader, value[_REFERENCE], torch.Size(value["shape"])) if _is_reference(value) else value

    return _rebuild(reader.load_object(_REST, weights_only), refer)


def load_ordinary(file: Path, weights_only: bool) -> dict[str, Any]:
    """A one-file checkpoint, mapped rather than read, so that each rank touches only its shards."""
    try:
        return torch.load(file, map_location="cpu", weights_only=weights_only, mmap=zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError) as error:
        raise CheckpointError(f"Cannot load {file}: {error}") from error


def load_own_loaders(checkpoint: dict[str, Any], reader: Reader, channel: Channel, weights_only: bool) -> None:
    """Put this rank's loader states in the place of rank 0's."""
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
    if not fit_loop.pop(_LOADERS, None):
        return
    if reader.manifest["world_size"] == channel.size:
        fit_loop[_LOADERS] = reader.load_object(f"loaders.{channel.rank}", weights_only)
    elif channel.rank == 0:
        warnings.warn(
            f"The loaders' positions were saved for {reader.manifest['world_size']} ranks and cannot be shared among "
            f"{channel.size}. The loaders start afresh, so part of this epoch's data may be seen twice.",
            stacklevel=2,
        )


def load_tensors(value: Any) -> Any:
    """`value`, with every `StoredTensor` in it read."""
    return _rebuild(value, lambda _, leaf: leaf.load() if isinstance(leaf, StoredTensor) else leaf)


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_quantized and value.numel() > 0


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and _REFERENCE in value


def _rebuild(value: Any, change: Callable[[Trail, Any], Any], trail: Trail = ()) -> Any:
    """A copy of nested dicts and lists with `change` applied to the leaves. Copying keeps a state dict's metadata."""
    if isinstance(value, dict | list) and not _is_reference(value):
        value = copy.copy(value)
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            value[key] = _rebuild(item, change, (*trail, key))
        return value
    return change(trail, value)
