"""Finding a model's tables, and the reason why any of them cannot be sharded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_shard.deferred import Deferred
from lightning_shard.deferred.storage import extent
from lightning_shard.nn.kind import TableKind, kind_of
from lightning_shard.nn.modules import Sharded
from lightning_shard.plan.placement import overlap
from lightning_shard.store.table import TableModule, table_of
from lightning_shard.tensors.wrappers import PackedWeight


class Found(NamedTuple):
    kind: TableKind
    modules: dict[str, Any]  # that share one weight, by name
    tied: list[str]  # the weight's names in other modules


class _User(NamedTuple):
    """A parameter or a buffer, and the part of a storage that it uses."""

    key: str
    span: range
    parameter: Tensor | None  # None for a buffer


def find_tables(model: nn.Module, kinds: Sequence[TableKind]) -> tuple[list[Found], dict[str, str]]:
    """The tables that can be sharded; and for every other, the reason why not."""
    _refuse_dtensors(model)
    users: dict[int, list[_User]] = defaultdict(list)  # by storage
    sharers: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        for key, buffer in module.named_buffers(name, recurse=False, remove_duplicate=False):
            storage, span = _memory(buffer)
            users[storage].append(_User(key, span, None))
        for key, parameter in module.named_parameters(name, recurse=False, remove_duplicate=False):
            storage, span = _memory(parameter)
            users[storage].append(_User(key, span, parameter))
            if isinstance(parameter, PackedWeight):
                raise ValueError(f"Table '{name}' is quantized, which is for one process. Use another strategy.")
        if kind_of(type(module), kinds) is not None:
            sharers[id(dict(module.named_parameters(recurse=False)).get("weight", module))][name] = module

    shardable, unsharded = [], {}
    for modules in sharers.values():
        reason, others = next(filter(None, map(_obstacle, modules.values())), None), {}
        if reason is None:
            weight, own = next(iter(modules.values())).weight, {f"{name}.weight" for name in modules}
            storage, span = _memory(weight)
            others = {x.key: x.parameter for x in users[storage] if x.key not in own and overlap(x.span, span)}
            if strangers := [key for key, user in others.items() if user is not weight]:
                reason = f"{strangers[0]} shares its memory but is not the same parameter"
        own_kinds = [kind for kind in kinds if any(isinstance(x, kind.module_classes) for x in modules.values())]
        for kind in own_kinds:
            kind.check_shardable(modules, reason)
        if reason is None:
            shardable.append(Found(own_kinds[0], modules, list(others)))
        elif any(isinstance(module, Sharded) for module in modules.values()):
            raise RuntimeError(
                f"Table '{next(iter(modules))}' is sharded but no longer can be: {reason}. "
                "Call `strategy.unshard()` before you change it."
            )
        else:
            unsharded.update(dict.fromkeys(modules, reason))
    return shardable, unsharded


def _refuse_dtensors(model: nn.Module) -> None:
    """Everything but the tables is taken to be whole on each rank, by DDP, by clipping and by checkpoints."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    found = [f"'{name}' is a DTensor" for name, tensor in tensors if isinstance(tensor, DTensor)]
    # After a forward pass, FSDP2 may show a module's parameters as ordinary tensors.
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule):
            found.append(f"'{name or type(module).__name__}' is under `fully_shard`, whose parameters are DTensors")
    if found:
        raise ValueError(
            f"{found[0]}, which ShardedEmbeddingStrategy does not support: a checkpoint would hold only rank 0's part. "
            "Remove `fully_shard` or tensor parallelism from the model. To save memory on the dense part, "
            "`partition_optimizer=True` splits its optimizer state."
        )


def _memory(tensor: Tensor) -> tuple[int, range]:
    """A number for its storage, and the span of that storage that it uses."""
    if isinstance(tensor, Deferred):
        if tensor.unbuilt_storage.values is None:
            return id(tensor.unbuilt_storage), extent(tensor)
        tensor.make_ordinary()
    has_memory = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not table_of(tensor)
    if not has_memory or tensor.is_meta or not tensor.numel():
        return id(tensor), range(1)
    # By address, since tensors from NumPy or DLPack share memory without sharing a storage.
    start = tensor.data_ptr()
    return hash(tensor.device), range(start, start + len(extent(tensor)) * tensor.element_size())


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
