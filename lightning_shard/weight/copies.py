"""Tensors that are derived from a table and then kept: in a copy of the model, an optimizer's state or a checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.store.source import Source, read_shard
from lightning_shard.store.table import Table, table_of
from lightning_shard.weight.lazy import on_cpu, real, unwrap, view_of
from lightning_shard.weight.reads import GraphStorage, pin
from lightning_shard.weight.remote.arrays import Array
from lightning_shard.weight.remote.encoding import digest
from lightning_shard.weight.remote.nodes import Stored, TableLeaf, Weight, bare_leaf
from lightning_shard.weight.remote.service import LazyStorage, Service, service_of
from lightning_shard.weight.tensors import ShardedTensor
from lightning_shard.weight.views import View

Key = TypeVar("Key")


@torch.no_grad()
def make_real(model: nn.Module) -> None:
    """Before a run takes the model over: copies of tables that an earlier run left in it become ordinary tensors."""
    made: dict[int, Tensor] = {}  # by the copy's id, so that tied ones stay tied
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if not isinstance(tensor, ShardedTensor) or table_of(tensor) is not None:
                    continue
                if id(tensor) not in made:
                    made[id(tensor)] = _ordinary_copy(tensor)
                tensors[name] = made[id(tensor)]  # type: ignore[assignment]


def _ordinary_copy(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.no_grad():
        values = real(tensor).clone()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(values, tensor.requires_grad)
    return values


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


def _is_view_of_weight(storage: LazyStorage) -> bool:
    return storage.is_alias and isinstance(storage.node, Weight)


def keep_values(service: Service) -> None:
    """Gather the tensors that this rank holds, before their tables leave the service."""
    with compat.plain_torch_functions(), service.quietly():
        for storage in service.storages:
            if not (_is_view_of_weight(storage) or isinstance(storage, GraphStorage)):
                with suppress(MemoryError):  # using it later is then an error
                    pin(storage)


def move_views(service: Service) -> None:
    """Once tables have joined another model, the views of their weights follow them."""
    for storage in filter(_is_view_of_weight, service.storages):
        service.storages.discard(storage)
        storage.service = service_of(storage.table)
        storage.node = Weight.of(storage.table)
        storage.service.storages.add(storage)


def keep_views(service: Service) -> None:
    """Once the tables are plain again, the views of their weights are views of those."""
    for storage in filter(_is_view_of_weight, service.storages):
        if len(storage.table.weight):
            storage.real = storage.table.weight.detach()
            storage.is_alias = False


def whole_on_cpu(state: dict[str, Any], wholes: Mapping[Table, Mapping[str, Tensor]]) -> dict[str, Any]:
    """A state dict with copies of its tensors. `wholes` has the tables' `arrays`, which have been gathered already."""
    gathered = {}
    for table, arrays in wholes.items():
        for name, whole in arrays.items():
            gathered.update(dict.fromkeys(table.keys_of(name), whole))
    shows_shards = any(table.shows_shard for table in wholes)

    for key, value in state.items():
        if key in gathered and (shows_shards or _is_array_of_table(value)):  # or else a hook has replaced the entry
            state[key] = gathered[key]
        elif isinstance(value, ShardedTensor):
            state[key] = on_cpu(value).to("cpu", copy=True)
        elif isinstance(value, Tensor):
            state[key] = value.to("cpu", copy=True)
    return state


def _is_array_of_table(value: object) -> bool:
    if not isinstance(value, ShardedTensor):
        return False
    view = view_of(value)
    return view.storage.is_alias and view.is_whole


@torch.no_grad()
def for_saving(service: Service, tensors: Mapping[Key, Tensor], entries: Collection[Key]) -> dict[Key, Array | Tensor]:
    """A collective. The `Array` of each tensor that is the same on all ranks; otherwise, this rank's values whole.

    A matrix stays in shards. So do tensors of other shapes under the keys `entries`, which every rank must have.
    """
    leaves: dict[Key, Stored | TableLeaf] = {}
    with compat.plain_torch_functions():
        for key, tensor in tensors.items():
            leaf = _leaf_in_shards(service, tensor, may_have_any_shape=key in entries)
            if leaf is not None:
                leaves[key] = leaf
    common = _same_on_all_ranks(service, leaves)

    saved: dict[Key, Array | Tensor] = {}
    arrays: dict[Hashable, Array] = {}  # one object for the keys of a tied table
    for key, leaf in leaves.items():
        if key in common or (key in entries and isinstance(leaf, TableLeaf)):
            shape = tensors[key].shape
            if (leaf.key, shape) not in arrays:
                arrays[leaf.key, shape] = _held_array(service, leaf, shape)
            saved[key] = arrays[leaf.key, shape]
    for key, tensor in tensors.items():
        if key not in saved:
            saved[key] = on_cpu(tensor).clone()
    return saved


def _leaf_in_shards(service: Service, tensor: Tensor, may_have_any_shape: bool) -> Stored | TableLeaf | None:
    """The leaf that holds the tensor's values, which are stored now if need be. None if it has to be saved whole."""
    view = unwrap(tensor)
    if not (isinstance(view, View) and view.service is service and view.is_reshaped):
        return None
    if not (may_have_any_shape or (view.is_whole and len(view.shape) == 2)):
        return None
    leaf = bare_leaf(view.storage.node)
    if isinstance(leaf, Stored | TableLeaf):
        return leaf
    return service.store(view.storage.node, view.storage.table)


def _same_on_all_ranks(service: Service, leaves: Mapping[Key, Stored | TableLeaf]) -> set[Key]:
    """A collective. The keys under which every rank has the same leaf."""
    point = "a checkpoint, which all ranks must save"
    own = {key: leaf.key for key, leaf in leaves.items()}
    if len(set(service.channel.all_gather_int(point, digest(repr(own).encode())))) == 1:
        return set(own)
    by_rank = service.channel.all_gather_object(point, own)
    return {key for key in own if all(theirs.get(key) == own[key] for theirs in by_rank)}


def _held_array(service: Service, leaf: Stored | TableLeaf, shape: torch.Size) -> Array:
    """A collective. Shards of whole rows, unless it is saved in its own shape."""
    service.engine.unsummed.build()
    array = service.arrays.of(leaf)
    if shape != leaf.shape and any(len(shard.cols) < leaf.width for shard in array.shards):
        return service.in_whole_rows(leaf)
    block = array.block.to_dense()
    if not _is_saved_encoded(service, leaf):
        block = block.to(leaf.dtype)
    return Array(array.shards, array.own, block)


def _is_saved_encoded(service: Service, leaf: Stored | TableLeaf) -> bool:
    """Rows in a smaller type are saved as they are stored, unless the model has been cast since."""
    if not isinstance(leaf, Weight):
        return False
    table = service.arrays.tables[leaf.table]
    return table.codec.rounds and leaf.dtype == table.held_dtype
