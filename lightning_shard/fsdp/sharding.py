"""Putting a model's blocks under FSDP2, one at a time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lightning_shard import compat
from lightning_shard.comm.channel import Channel
from lightning_shard.deferred.library_modules import initializers_of
from lightning_shard.fsdp.choice import ShardDense, choose_blocks
from lightning_shard.fsdp.internals import Block, blocks_of, leaving_out
from lightning_shard.tensors.dtensors import from_own_rows, read_own_rows

_SUCCESSOR = "_sharded_successor"  # an attribute of a parameter that a DTensor has replaced
_NAME = "_retired_name"  # and another
_FIRST_VALUES = "rank 0's values of a dense block"

Place = tuple[nn.Module, str]  # of a parameter: its module, and its name there


def device_mesh(device: torch.device) -> DeviceMesh:
    """All ranks, in one dimension that is named as under Lightning's ModelParallelStrategy."""
    if not dist.is_initialized():  # one rank has needed no group so far
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=("data_parallel",))


def leaving_out_tables(model: nn.Module | None, is_table: Callable[[nn.Module], bool]) -> AbstractContextManager[None]:
    """Around code that may call `fully_shard`, which would build each table whole and then take it."""

    def choose(taken: list[nn.Module]) -> tuple[Collection[nn.Module], set[Tensor]]:
        roots = taken if model is None else [*taken, model]
        tables = {module for root in roots for module in root.modules() if is_table(module)}
        return tables, {parameter for table in tables for parameter in table.parameters(recurse=False)}

    return leaving_out(choose)


class BlockSharder:
    """Shards each block as soon as it has values, so that a rank holds only one block of a meta model whole."""

    def __init__(self, model: nn.Module, option: ShardDense, tables: Collection[nn.Module], channel: Channel) -> None:
        """`tables` are the modules of the tables."""
        self._channel = channel
        self._tables = set(tables)
        self._weights = {table.weight for table in tables if isinstance(table.weight, Tensor)}
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._uses = _count_uses(model)
        self._paths = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        self._places = places_of_parameters(model)
        existing = blocks_of(model)
        taken = {part for block in existing for module in block.modules for part in module.modules()}
        self._chosen = set(choose_blocks(model, option, self._weights)) - taken
        if channel.mesh.size == 1:
            self._chosen.clear()
        self._unbuilt = {block.module: _show_whole_if_meta(block, self._places) for block in existing}
        # A module that initialises tensors of its own may write to its children's too, which must then be whole.
        parents = [module for module in model.modules() if _has_meta_tensors(module)]
        self._waiting = {part for parent in parents for child in parent.children() for part in child.modules()}
        self._postponed: list[nn.Module] = []
        self._layers_of = _layers_by_parent(model) if initializers_of(model) else {}
        self._layers = {layer for layers in self._layers_of.values() for layer in layers}

    def on_built(self, module: nn.Module) -> None:
        """A collective. Call it for every module, and for its children first."""
        if module in self._layers:
            return
        self._postponed += [*self._layers_of.get(module, ()), module]
        if module in self._waiting:
            return
        for built in self._postponed:
            for shard, whole in self._unbuilt.pop(built, {}).items():
                self._broadcast([whole])
                values = from_own_rows(shard, read_own_rows(shard, whole).clone())
                successor = nn.Parameter(values, shard.requires_grad)
                put(self._places[shard], successor)
                vars(shard)[_SUCCESSOR] = successor  # for an optimizer that has been built already
            if built in self._chosen:
                self._shard(built)
        self._postponed.clear()

    def _shard(self, module: nn.Module) -> None:
        parameters = self._shardable_parameters(module)
        if not parameters:
            return
        self._broadcast(parameters)
        mesh = device_mesh(self._channel.mesh.device)
        others = set(module.parameters()) - set(parameters)
        with leaving_out(lambda _: (self._tables, others)):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        for parameter in parameters:
            owner, name = self._places[parameter][0]
            _retire(parameter, owner.get_parameter(name), self._names[parameter])

    def _shardable_parameters(self, block: nn.Module) -> list[Tensor]:
        """The others stay with DDP: FSDP2 would refuse them, untie them, or drop their hooks."""
        uses_inside = _count_uses(block)
        found: list[Tensor] = []
        for parameter in block.parameters():
            if type(parameter) is not nn.Parameter or parameter in self._weights:
                continue
            owners = [owner for owner, _ in self._places[parameter]]
            is_shared = self._uses[parameter] > uses_inside[parameter] * self._paths[block]
            has_hooks = compat.with_gradient_hooks([parameter]) or compat.in_backward_optimizers(parameter)
            is_array = parameter.dim() and parameter.numel() and parameter.is_contiguous()
            # `sync_batchnorm` replaces these modules.
            is_batch_norm = any(hasattr(owner, "track_running_stats") for owner in owners)
            if is_array and parameter.is_floating_point() and not (is_shared or has_hooks or is_batch_norm):
                found.append(parameter)
        if not found:
            return []
        dtype = max(found, key=Tensor.numel).dtype  # FSDP2 reduces a block's gradients in one dtype
        return [parameter for parameter in found if parameter.dtype == dtype]

    @torch.no_grad()
    def _broadcast(self, parameters: list[Tensor]) -> None:
        """As DDP does at its start. Ranks that were not seeded alike would otherwise each contribute other values."""
        mesh = self._channel.mesh
        if mesh.size == 1:
            return
        self._channel.exchange_headers(_FIRST_VALUES)
        for parameter in parameters:
            parameter.data = parameter.data.to(mesh.device)
            with self._channel.waiting_for(_FIRST_VALUES):
                dist.broadcast(parameter.data, 0, group=mesh.data_group)


def places_of_parameters(model: nn.Module) -> dict[Tensor, list[Place]]:
    places: dict[Tensor, list[Place]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[parameter].append((module, name))
    return places


def put(places: Iterable[Place], parameter: nn.Parameter) -> None:
    for module, name in places:
        setattr(module, name, parameter)


def _count_uses(model: nn.Module) -> Counter[Tensor]:
    """The count of names that each parameter has."""
    return Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))


def _layers_by_parent(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """The meta layers that a library's initialiser may write to when it is called for their parent."""
    layers: dict[nn.Module, list[nn.Module]] = defaultdict(list)
    for name, module in model.named_modules():
        parent = model.get_submodule(name.rpartition(".")[0])
        is_layer = module is not model and not list(module.children()) and _has_meta_tensors(module)
        if is_layer and not isinstance(parent, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            layers[parent].append(module)
    return layers


def _has_meta_tensors(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)))


def _show_whole_if_meta(block: Block, places: Mapping[Tensor, list[Place]]) -> dict[DTensor, Tensor]:
    """Put whole parameters in the places of a block's meta DTensors, and return them by those.

    An initialiser that ran on the DTensors would draw the same values for every rank's shard.
    """
    wholes: dict[DTensor, Tensor] = {}
    for shard in block.parameters:
        if shard.is_meta and shard in places:
            whole = nn.Parameter(torch.empty(shard.shape, dtype=shard.dtype, device="meta"), shard.requires_grad)
            put(places[shard], whole)
            wholes[shard] = whole
    return wholes


class _Retired(nn.Parameter):
    """FSDP2 makes new parameters. Code that has kept an old one must not go on using it in silence."""

    def refuse(self, user: str) -> NoReturn:
        raise RuntimeError(
            f"{user} a reference to '{vars(self)[_NAME]}' from before `shard_dense` replaced that parameter. Pass "
            "optimizers to `fabric.setup`, and call `parameters()` where you need them. Or list the blocks in "
            "`shard_dense=[...]`, and leave this module out."
        )

    @property
    def grad(self) -> Any:  # type: ignore[override]
        self.refuse("An optimizer, or other code that reads gradients, has")


def _retire(parameter: Any, successor: Tensor, name: str) -> None:
    vars(successor).update(vars(parameter))  # such as a mark that it takes no weight decay
    vars(parameter).update({_SUCCESSOR: successor, _NAME: name})
    parameter.grad = None
    parameter.data = parameter.new_empty(0)
    parameter.__class__ = _Retired
    if parameter.requires_grad:
        parameter.register_hook(torch.utils.hooks.unserializable_hook(lambda _: parameter.refuse("The loss uses")))


def successor_of(parameter: Tensor) -> DTensor | None:
    """The DTensor that `shard_dense` has put in this parameter's place, if it has."""
    return vars(parameter).get(_SUCCESSOR)
