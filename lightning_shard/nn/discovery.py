"""Finding a model's tables, and the reason why any of them cannot be sharded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from lightning_shard.deferred import Deferred
from lightning_shard.deferred.meta_writes import writes_since_reset
from lightning_shard.deferred.storage import extent
from lightning_shard.fsdp.internals import blocks_of
from lightning_shard.nn.kind import TableKind, kind_of
from lightning_shard.nn.modules import Sharded
from lightning_shard.plan.placement import overlap
from lightning_shard.store.table import TableModule, table_of
from lightning_shard.tensors.wrappers import PackedWeight


class Found(NamedTuple):
    """A table that can be sharded."""

    kind: TableKind
    modules: dict[str, Any]  # by name: the table's modules, which share one weight
    tied: list[str]  # the weight's names in other modules


class _Memory(NamedTuple):
    """Where a tensor's values are."""

    space: int  # identifies a device's addresses, an unbuilt storage, or a tensor that shares nothing
    span: range


class _User(NamedTuple):
    """A parameter or a buffer, and the span of memory that it uses."""

    key: str
    span: range
    parameter: Tensor | None  # None for a buffer


def find_tables(model: nn.Module, kinds: Sequence[TableKind]) -> tuple[list[Found], dict[str, str]]:
    """The tables that can be sharded; and for every other, the reason why not."""
    users = _users_by_space(model)
    shardable = []
    unsharded: dict[str, str] = {}
    for modules in _group_by_weight(model, kinds):
        tied: list[str] = []
        reason = next(filter(None, map(_obstacle, modules.values())), None)
        if reason is None:
            tied, reason = _other_users(modules, users)
        own_kinds = _kinds_among(modules, kinds)
        for kind in own_kinds:
            kind.check_shardable(modules, reason)
        if reason is None:
            shardable.append(Found(own_kinds[0], modules, tied))
        else:
            _check_can_stay_whole(modules, reason)
            unsharded.update(dict.fromkeys(modules, reason))
    return shardable, unsharded


def _users_by_space(model: nn.Module) -> dict[int, list[_User]]:
    users: dict[int, list[_User]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        for key, buffer in module.named_buffers(name, recurse=False, remove_duplicate=False):
            memory = _memory(buffer)
            users[memory.space].append(_User(key, memory.span, None))
        for key, parameter in module.named_parameters(name, recurse=False, remove_duplicate=False):
            if isinstance(parameter, PackedWeight):
                raise ValueError(f"Table '{name}' is quantized, which is for one process. Use another strategy.")
            memory = _memory(parameter)
            users[memory.space].append(_User(key, memory.span, parameter))
    return users


def _group_by_weight(model: nn.Module, kinds: Sequence[TableKind]) -> list[dict[str, Any]]:
    """The tables' modules, by name. One whose weight is no parameter is in a group of its own."""
    groups: dict[int, dict[str, nn.Module]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        if kind_of(type(module), kinds) is not None:
            parameters = dict(module.named_parameters(recurse=False))
            groups[id(parameters.get("weight", module))][name] = module
    return list(groups.values())


def _kinds_among(modules: Mapping[str, nn.Module], kinds: Sequence[TableKind]) -> list[TableKind]:
    return [kind for kind in kinds if any(isinstance(module, kind.module_classes) for module in modules.values())]


def _other_users(modules: Mapping[str, TableModule], users: Mapping[int, list[_User]]) -> tuple[list[str], str | None]:
    """The weight's names in other modules, and an obstacle if another tensor uses its memory."""
    weight = next(iter(modules.values())).weight
    own_keys = {f"{name}.weight" for name in modules}
    memory = _memory(weight)
    tied = []
    for user in users[memory.space]:
        if user.key in own_keys or not overlap(user.span, memory.span):
            continue
        if user.parameter is not weight:
            return [], f"{user.key} shares its memory but is not the same parameter"
        tied.append(user.key)
    return tied, None


def _check_can_stay_whole(modules: Mapping[str, nn.Module], reason: str) -> None:
    """For a table that is left to DDP."""
    name = next(iter(modules))
    if any(isinstance(module, Sharded) for module in modules.values()):
        raise RuntimeError(
            f"Table '{name}' is sharded but no longer can be: {reason}. Call `strategy.unshard()` before you change it."
        )
    weight = dict(modules[name].named_parameters(recurse=False)).get("weight")
    if weight is None or not weight.is_meta or not weight.numel():
        return
    # It will start from its `reset_parameters`. See Note [Writes to meta tables are counted].
    if not any(writes_since_reset(module) == 0 for module in modules.values()):
        raise ValueError(
            f"Table '{name}' was initialised on the meta device, which keeps no values. It is not sharded ({reason}), "
            "so build it on a real device."
        )


def check_dtensors(model: nn.Module, kinds: Sequence[TableKind], ranks: int) -> None:
    """Clipping and checkpoints know two layouts of a dense tensor: whole, and cut into rows by FSDP2."""
    blocks = blocks_of(model)
    for block in blocks:
        block.module.reshard()  # after a forward pass, a block may show gathered parameters
    for name, module in model.named_modules():
        is_table = kind_of(type(module), kinds) is not None
        if is_table and any(isinstance(own, DTensor) for own in module.parameters(recurse=False)):
            raise ValueError(
                f"Table '{name}' is a DTensor, and the strategy shards tables itself. Call `fully_shard` in "
                "`configure_model`, or pass it `ignored_params=set(lightning_shard.table_parameters(model))`."
            )
    in_blocks = {module for block in blocks for outer in block.modules for module in outer.modules()}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not isinstance(tensor, DTensor):
            continue
        is_in_block = model.get_submodule(name.rpartition(".")[0]) in in_blocks and isinstance(tensor, nn.Parameter)
        if not is_in_block or tensor.placements != (Shard(0),) or tensor.device_mesh.size() != ranks:
            raise ValueError(
                f"'{name}' is a DTensor with placements {tensor.placements} over {tensor.device_mesh.size()} ranks. "
                "ShardedEmbeddingStrategy supports only those of `fully_shard(module, mesh=self.device_mesh)`, and no "
                "tensor parallelism, hybrid sharding or `shard_placement_fn`."
            )


def _memory(tensor: Tensor) -> _Memory:
    if isinstance(tensor, Deferred):
        if tensor.unbuilt_storage.values is None:
            return _Memory(id(tensor.unbuilt_storage), extent(tensor))
        tensor.make_ordinary()
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not table_of(tensor)
    if not is_ordinary or tensor.is_meta or not tensor.numel():
        return _Memory(id(tensor), range(1))
    # By address, since tensors from NumPy or DLPack share memory without sharing a storage.
    start = tensor.data_ptr()
    return _Memory(hash(tensor.device), range(start, start + len(extent(tensor)) * tensor.element_size()))


def _obstacle(module: TableModule) -> str | None:
    if "weight" not in dict(module.named_parameters(recurse=False)):
        return "its weight is computed, not a parameter"
    if getattr(module, "scale_grad_by_freq", False):
        return "scale_grad_by_freq depends on each rank's batch"
    if not table_of(module.weight) and not (module.weight.numel() and module.weight.is_floating_point()):
        return "it is empty or does not hold floating-point values"
    if module.weight.dim() != 2:
        return "its weight is not a matrix"
    return None
