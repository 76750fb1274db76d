"""Tensors that are derived from a table and then kept: in a copy of the model, an optimizer's state or a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.nn.view.refs import Ref
from lightning_shard.nn.view.tensors import ShardedTensor, on_cpu, real, unwrap
from lightning_shard.remote.arrays import Array
from lightning_shard.remote.nodes import Stored, TableLeaf, bare_leaf
from lightning_shard.remote.service import Cell, Service, service_of
from lightning_shard.store.table import Source, Table, read_shard, table_of


@torch.no_grad()
def make_real(model: nn.Module) -> None:
    """Before a run takes the model over: copies of tables that an earlier run left in it become ordinary tensors."""
    made: dict[int, Tensor] = {}
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if isinstance(tensor, ShardedTensor) and id(tensor) not in made:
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
    (leaf,) = service.leaves(TableLeaf, [table])
    stored = service.allocate(leaf, table)
    array = service.arrays.of(stored)
    with torch.no_grad():
        read_shard(source, array.block, array.own)
    return ShardedTensor.of(Ref.of(Cell(service, table, stored)))


def localize_state(state: MutableMapping[Tensor, Any]) -> None:
    """Every rank calls it. An optimizer that was built in a hook has state for whole tables, and needs the shards'."""
    for parameter, entries in state.items():
        if (table := table_of(parameter)) is None:
            continue
        for name, value in entries.items():
            if isinstance(value, ShardedTensor) and value.ref.is_whole and value.ref.cell.real is None:
                stored = service_of(table).store(value.ref.cell.node, table)
                entries[name] = service_of(table).arrays.of(stored).block
            elif isinstance(value, Tensor) and value.shape in ((table.rows, table.cols), (table.rows,)):
                whole = real(value)
                entries[name] = table.give_block().new_empty(table.local_shape[: whole.dim()], dtype=whole.dtype)
                read_shard(whole, entries[name], table.shard)


@torch.no_grad()
def for_saving(service: Service, tensors: Mapping[Any, Tensor]) -> dict[Any, Array | Tensor]:
    """A collective. The shards of each matrix that is the same on all ranks; otherwise, this rank's values whole."""
    channel, point = service.channel, "a checkpoint, which all ranks must save"
    if not any(channel.all_gather_int(point, len(tensors))):
        return {}
    leaves: dict[Any, Any] = {}
    with compat.plain_torch_functions():
        for key, tensor in tensors.items():
            ref = unwrap(tensor)
            if isinstance(ref, Ref) and ref.is_whole and len(ref.shape) == 2 and not ref.is_here:
                leaves[key] = bare_leaf(ref.cell.node) or service.store(ref.cell.node, ref.cell.table)
    own = {key: leaf.key for key, leaf in leaves.items() if isinstance(leaf, Stored | TableLeaf)}
    by_rank = channel.all_gather_object(point, own)
    saved: dict[Any, Array | Tensor] = {}
    for key, tensor in tensors.items():
        if key in own and all(theirs.get(key) == own[key] for theirs in by_rank):
            with compat.plain_torch_functions():
                array = service.arrays.of(leaves[key])
            saved[key] = Array(array.shards, array.own, array.block.to_dense().to(leaves[key].dtype))
        else:
            saved[key] = on_cpu(tensor).clone()
    return saved
