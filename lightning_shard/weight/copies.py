"""Tensors that are derived from a table and then kept: in a copy of the model, an optimizer's state or a checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.store.table import Source, Table, read_shard, table_of
from lightning_shard.weight.reads import GraphStorage, pin
from lightning_shard.weight.remote.arrays import Array
from lightning_shard.weight.remote.encoding import digest
from lightning_shard.weight.remote.nodes import Stored, TableLeaf, Weight, bare_leaf
from lightning_shard.weight.remote.service import LazyStorage, Service, service_of
from lightning_shard.weight.tensors import ShardedTensor, on_cpu, real, unwrap, view_of
from lightning_shard.weight.views import View


@torch.no_grad()
def make_real(model: nn.Module) -> None:
    """Before a run takes the model over: copies of tables that an earlier run left in it become ordinary tensors."""
    made: dict[int, Tensor] = {}
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if isinstance(tensor, ShardedTensor) and table_of(tensor) is None and id(tensor) not in made:
                    with torch.inference_mode(False), torch.no_grad():
                        values = real(tensor).clone()
                    is_parameter = isinstance(tensor, nn.Parameter)
                    made[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
                if id(tensor) in made:
                    tensors[name] = made[id(tensor)]  # type: ignore[assignment]


def sharded_copy(table: Table, source: Tensor | Source | None) -> Tensor:
    """Every rank calls it. A tensor in the table's layout, with the values of `source` or else the table's."""
    if source is None:
        return table.weight.detach().clone()
    service = service_of(table)
    stored = service.allocate(Weight.of(table), table)
    array = service.arrays.of(stored)
    with torch.no_grad():
        read_shard(source, array.block, array.own)
    return ShardedTensor.of(View.of(LazyStorage(service, table, stored)))


def keep_values(service: Service) -> None:
    """Gather the tensors that this rank holds, before their tables leave the service."""
    with compat.plain_torch_functions(), service.quietly():
        for storage in service.storages:
            is_view = storage.is_alias and isinstance(storage.node, Weight)
            if not (is_view or isinstance(storage, GraphStorage)):
                with suppress(MemoryError):  # using it later is then an error
                    pin(storage)


def move_views(service: Service) -> None:
    """Once tables have joined another model, the views of their weights follow them."""
    for storage in service.storages:
        if storage.is_alias and isinstance(storage.node, Weight):
            service.storages.discard(storage)
            storage.service, storage.node = service_of(storage.table), Weight.of(storage.table)
            storage.service.storages.add(storage)


def keep_views(service: Service) -> None:
    """Once the tables are plain again, the views of their weights are views of those."""
    for storage in service.storages:
        if storage.is_alias and isinstance(storage.node, Weight) and len(storage.table.weight):
            storage.real, storage.is_alias = storage.table.weight.detach(), False


def whole_on_cpu(state: dict[str, Any], wholes: Mapping[Table, Mapping[str, Tensor]]) -> dict[str, Any]:
    """A state dict with copies of its tensors. `wholes` has the tables' `arrays`, which have been gathered already."""
    gathered = {key: whole for x in wholes for name, whole in wholes[x].items() for key in x.keys_of(name)}
    for key, value in state.items():
        is_sharded = isinstance(value, ShardedTensor)
        is_tables_own = is_sharded and view_of(value).storage.is_alias and view_of(value).is_whole
        if key in gathered and (is_tables_own or any(table.shows_shard for table in wholes)):
            state[key] = gathered[key]
        elif isinstance(value, Tensor):
            state[key] = (on_cpu(value) if is_sharded else value).to("cpu", copy=True)
    return state


@torch.no_grad()
def for_saving(service: Service, tensors: Mapping[Any, Tensor], entries: Collection[Any]) -> dict[Any, Any]:
    """A collective. The `Array` of each tensor that is the same on all ranks; otherwise, this rank's values whole.

    A matrix stays in shards. So do tensors of other shapes under the keys `entries`, which every rank must have.
    """
    channel, point = service.channel, "a checkpoint, which all ranks must save"
    leaves: dict[Any, Any] = {}
    with compat.plain_torch_functions():
        for key, tensor in tensors.items():
            view = unwrap(tensor)
            if not (isinstance(view, View) and view.service is service and view.is_reshaped):
                continue
            leaf = bare_leaf(view.storage.node)
            if (view.is_whole and len(view.shape) == 2) or key in entries:
                is_held = isinstance(leaf, Stored | TableLeaf)
                leaves[key] = leaf if is_held else service.store(view.storage.node, view.storage.table)
    own = {key: leaf.key for key, leaf in leaves.items()}
    by_rank = [own]
    if len(set(channel.all_gather_int(point, digest(repr(own).encode())))) > 1:
        by_rank = channel.all_gather_object(point, own)
    saved: dict[Any, Any] = {}
    arrays: dict[Any, Array] = {}  # one object for the keys of a tied table
    for key, tensor in tensors.items():
        is_tables_own = key in entries and isinstance(leaves.get(key), TableLeaf)
        if is_tables_own or (key in own and all(theirs.get(key) == own[key] for theirs in by_rank)):
            if (own[key], tensor.shape) not in arrays:
                arrays[own[key], tensor.shape] = _held_array(service, leaves[key], tensor.shape)
            saved[key] = arrays[own[key], tensor.shape]
    return saved | {key: on_cpu(tensor).clone() for key, tensor in tensors.items() if key not in saved}


def _held_array(service: Service, leaf: Stored | TableLeaf, shape: torch.Size) -> Array:
    """A collective. Shards of whole rows, unless it is saved in its own shape."""
    service.engine.unsummed.build()
    array = service.arrays.of(leaf)
    if shape != leaf.shape and any(len(shard.cols) < leaf.width for shard in array.shards):
        return service.in_whole_rows(leaf)
    block = array.block.to_dense()
    # Rows in a smaller type are saved as they are stored, unless the model has been cast since.
    table = service.arrays.tables[leaf.table] if isinstance(leaf, Weight) else None
    is_encoded = table is not None and table.codec.rounds and leaf.dtype == table.held_dtype
    return Array(array.shards, array.own, block if is_encoded else block.to(leaf.dtype))
