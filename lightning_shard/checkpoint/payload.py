"""Taking Lightning's checkpoint dict apart into what one rank writes.

See Note [Checkpoints do not depend on the plan].
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.optim import Optimizer

from lightning_shard.checkpoint import contents
from lightning_shard.checkpoint.contents import IN_BACKWARD, KeyPath, rebuild
from lightning_shard.checkpoint.format import CheckpointError, Piece
from lightning_shard.checkpoint.generators import GENERATORS
from lightning_shard.checkpoint.items import TensorPart
from lightning_shard.checkpoint.reader import boxes
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.combined import CombinedOptimizer
from lightning_shard.tensors.dtensors import local_values, own_span
from lightning_shard.weight import copies
from lightning_shard.weight.lazy import view_of
from lightning_shard.weight.remote.arrays import Array
from lightning_shard.weight.tensors import ShardedTensor

ALL_RANKS_SAVE = "a checkpoint, which all ranks must save"  # what a rank that waits in vain says it is waiting for
_IS_ENTRY = "_is_checkpoint_entry"  # an attribute of a tensor, which `noting_entries` sets


@dataclass(frozen=True)
class Payload:
    """What one rank contributes to a checkpoint."""

    tensors: Mapping[str, TensorPart]  # every rank has every key, and its own pieces
    objects: Mapping[str, Any]  # this rank's own, to be pickled
    summary: Mapping[str, Any]  # the manifest's general entries. Rank 0's count


class _DerivedPart(TensorPart):
    """Part of a tensor that a hook has derived from a table. On loading, the hook gets an ordinary tensor back."""


def noting_entries(state: dict[str, Any]) -> dict[str, Any]:
    """Mark the tables in the model's or an optimizer's state dict, so that they stay sharded if a hook moves them."""

    def note(_: KeyPath, value: object) -> object:
        if isinstance(value, ShardedTensor) and view_of(value).storage.is_alias:
            setattr(value, _IS_ENTRY, True)
        return value

    return rebuild(state, note)


def build_payload(
    checkpoint: dict[str, Any],
    sharded: ShardedModel,
    adapters: Sequence[OptimizerAdapter],
    optimizers: Sequence[Optimizer],
) -> Payload:
    """A collective. `optimizers` are the Trainer's. One that wraps others has no adapter of its own."""
    assert sharded.plan is not None
    mesh = sharded.channel.mesh
    checkpoint = _with_tensor_parts(checkpoint, sharded)
    parameter_names = _parameter_names(sharded.model, adapters, optimizers)
    extractor = _TensorExtractor(mesh.rank, parameter_names, _table_names_by_address(sharded, adapters))
    with sharded.channel.raising_on_all(ALL_RANKS_SAVE):
        skeleton = dict(rebuild(checkpoint, extractor.extract))

    objects = {contents.SKELETON: skeleton} if mesh.rank == 0 else {}
    if loaders := contents.fit_loop_state(skeleton).pop(contents.LOADERS, None):
        objects[f"loaders.{mesh.rank}"] = loaders
    if generators := skeleton.pop(GENERATORS, None):
        objects[f"generators.{mesh.rank}"] = generators

    table_parts = [value for value in checkpoint.get("state_dict", {}).values() if isinstance(value, TensorPart)]
    summary = {
        "epoch": checkpoint.get("epoch"),
        "global_step": checkpoint.get("global_step"),
        "world_size": mesh.size,
        "tables": [extractor.keys[part] for part in table_parts if len(part.shape) > 1],
        "parameters": parameter_names,
        "plan": sharded.plan.to_dict(),
        "fingerprint": sharded.fingerprint,
    }
    if bookkeeping := [extractor.keys[part] for part in table_parts if len(part.shape) == 1]:
        summary["bookkeeping"] = bookkeeping
    return Payload(extractor.tensors, objects, summary)


def _with_tensor_parts(checkpoint: dict[str, Any], sharded: ShardedModel) -> dict[str, Any]:
    """A collective. The tables, their optimizer state and whatever a hook has derived from them, as `TensorPart`s."""
    found: dict[KeyPath, Tensor] = {}

    def note(path: KeyPath, value: object) -> object:
        if isinstance(value, ShardedTensor):
            found[path] = value
        return value

    rebuild(checkpoint, note)
    marked = {path for path, tensor in found.items() if hasattr(tensor, _IS_ENTRY)}
    in_optimizers = {path for path in found if path[0] in ("optimizer_states", IN_BACKWARD)}

    replacements: dict[KeyPath, Tensor | TensorPart] = {}
    parts: dict[tuple[int, bool], TensorPart] = {}  # so that the keys of a tied table share one
    for path, held in copies.for_saving(sharded.service, found, marked | in_optimizers).items():
        if isinstance(held, Tensor):  # this rank's values, whole
            replacements[path] = held
            continue
        is_derived = path not in marked and path[0] not in ("state_dict", IN_BACKWARD)
        identity = (id(held), is_derived)
        if identity not in parts:
            parts[identity] = _part_of(held, found[path], is_derived)
        replacements[path] = parts[identity]
    return rebuild(checkpoint, lambda path, value: replacements.get(path, value))


def _part_of(array: Array, whole: Tensor, is_derived: bool) -> TensorPart:
    """What this rank writes of the sharded tensor `whole`, whose values are in `array`."""
    if not is_derived:
        return TensorPart(whole.shape, array.block.dtype, _pieces_of(array, whole.shape))
    widened = replace(array, block=array.block.to(whole.dtype))  # a half-size table's rows are stored in bf16
    return _DerivedPart(whole.shape, whole.dtype, _pieces_of(widened, whole.shape))


def _pieces_of(array: Array, shape: torch.Size) -> list[Piece]:
    """This rank's shard of `array`, as boxes of a tensor of `shape`. Of several replicas, only the first is written."""
    own = array.own
    if own is None:
        return []
    first_replica = next(shard for shard in array.shards if (shard.rows, shard.cols) == (own.rows, own.cols))
    if own != first_replica:
        return []
    rows = max(shard.rows.stop for shard in array.shards)
    cols = max(shard.cols.stop for shard in array.shards)
    if tuple(shape) == (rows, cols):
        return [((own.rows.start, own.cols.start), array.block)]
    # The tensor is a reshaped array, such as one value a row, so the shard is a stretch of its flattened values.
    start = own.rows.start * len(own.cols)
    return list(boxes(shape, start, array.block.reshape(-1)))


def _part_of_dtensor(tensor: DTensor, is_derived: bool) -> TensorPart:
    """What this rank writes of a parameter under FSDP2, of its optimizer state, or of what was derived from them."""
    (placement,) = tensor.placements
    offset = [0] * tensor.dim()
    if isinstance(placement, Shard):
        offset[placement.dim] = own_span(tensor, placement.dim).start
        is_writer = True
    elif placement.is_replicate():
        is_writer = tensor.device_mesh.get_local_rank() == 0
    else:
        raise CheckpointError(f"A DTensor that is {placement!r} cannot be saved. Save its `full_tensor()`.")
    values = local_values(tensor).detach()
    pieces = [(tuple(offset), values)] if is_writer and values.numel() else []
    kind = _DerivedPart if is_derived else TensorPart
    return kind(tensor.shape, tensor.dtype, pieces)


class _TensorExtractor:
    """Takes the weights and the optimizer state out of a checkpoint dict, and leaves references in their places."""

    def __init__(self, rank: int, parameter_names: Sequence[Sequence[str]], shard_addresses: Mapping[int, str]) -> None:
        self._rank = rank
        self._parameter_names = parameter_names
        self._shard_addresses = shard_addresses
        self.tensors: dict[str, TensorPart] = {}
        self.keys: dict[TensorPart, str] = {}  # the inverse of `tensors`

    def extract(self, path: KeyPath, value: object) -> object:
        self._refuse_local_shard(path, value)
        is_weight_or_state = path[0] == "state_dict" or _is_optimizer_state(path)
        if is_weight_or_state and type(value) is Tensor and _has_plain_values(value):
            value = self._from_rank_zero(value)
        elif isinstance(value, DTensor):
            value = _part_of_dtensor(value, is_derived=not is_weight_or_state)
        if not isinstance(value, TensorPart):
            return value
        if value not in self.keys:
            key = self._new_key(path)
            self.keys[value] = key
            self.tensors[key] = value
        return contents.reference_to(self.keys[value], is_derived=isinstance(value, _DerivedPart))

    def _refuse_local_shard(self, path: KeyPath, value: object) -> None:
        if type(value) not in (Tensor, nn.Parameter):
            return
        assert isinstance(value, Tensor)
        if value.layout == torch.strided and value.data_ptr() in self._shard_addresses:
            table = self._shard_addresses[value.data_ptr()]
            raise CheckpointError(
                f"The checkpoint's entry {list(path)} is one rank's shard of table '{table}', "
                "and the other shards would be lost. Take it outside `local_shards()`, where it is whole."
            )

    def _from_rank_zero(self, tensor: Tensor) -> TensorPart:
        """A dense tensor, of which every rank has a copy."""
        pieces = [((0,) * tensor.dim(), tensor)] if self._rank == 0 else []
        return TensorPart(tensor.shape, tensor.dtype, pieces, tensor.dim_order())

    def _new_key(self, path: KeyPath) -> str:
        """The path with dots, in which a parameter's name stands for its index in an optimizer."""
        words = list(path)
        if _is_optimizer_state(path) and path[1] < len(self._parameter_names):
            names = self._parameter_names[path[1]]
            if path[3] in range(len(names)):
                words[3] = names[path[3]]
        key = ".".join(map(str, words))
        while key in self.tensors:  # the entry "a.b" and the entry "b" inside "a" would have one key
            key += "_"
        return key


def _is_optimizer_state(path: KeyPath) -> bool:
    """Whether it is ("optimizer_states", the optimizer's index, "state", the parameter's index, an array's name)."""
    return len(path) == 5 and path[0] == "optimizer_states" and path[2] == "state"


def _has_plain_values(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and tensor.numel() > 0


def _parameter_names(
    model: nn.Module, adapters: Sequence[OptimizerAdapter], optimizers: Sequence[Optimizer]
) -> list[list[str]]:
    """For each optimizer, the names of its parameters in order. A wrapper whose order is unknown has none."""
    if not adapters:
        return []
    names = {adapter.optimizer: contents.parameter_names(model, adapter) for adapter in adapters}
    for optimizer in optimizers:
        if isinstance(optimizer, CombinedOptimizer) and all(inner in names for inner in optimizer.optimizers):
            names[optimizer] = [name for inner in optimizer.optimizers for name in names[inner]]
    return [names.get(optimizer, []) for optimizer in optimizers]


def _table_names_by_address(sharded: ShardedModel, adapters: Sequence[OptimizerAdapter]) -> dict[int, str]:
    """By the memory address of each shard, and of each array of a shard's optimizer state."""
    names: dict[int, str] = {}
    for table in sharded.tables.values():
        if table.replicated:
            continue
        arrays: list[Tensor] = [table.local]
        for adapter in adapters:
            arrays += adapter.state.arrays(table).values()
        names |= {array.data_ptr(): table.name for array in arrays if array.numel()}
    return names
