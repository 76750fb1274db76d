"""Module hooks that let a model's unchanged code work with its blocks."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_shard import compat
from lightning_shard.comm.channel import JointWrite
from lightning_shard.fsdp.internals import Block
from lightning_shard.lookup.engine import LookupEngine
from lightning_shard.lookup.pending import Pending
from lightning_shard.tensors.dtensors import StoredValues, local_values, read_own_rows

OUTSIDE_ITS_BLOCK = (
    "Under FSDP2, a parameter is whole only while its block is being called, and a DTensor elsewhere. To compute with "
    "one outside its block, list the blocks in `shard_dense=[...]` and leave its module out. To clip gradients, use "
    "`self.clip_gradients` or `lightning_shard.clip_grad_norm_`. To save or copy the weights, use "
    "`strategy.full_state_dict()`. An optimizer that fails on DTensors, such as Adafactor, cannot train a block."
)


def register(blocks: Sequence[Block], engine: LookupEngine, stack: ExitStack) -> None:
    """`stack` removes the hooks."""
    dtypes: dict[nn.Module, torch.dtype | None] = {}  # as the innermost block round each module computes
    for block in blocks:
        for module in block.modules:
            stack.enter_context(module.register_forward_hook(_copy_views, prepend=True))
            dtypes.update(dict.fromkeys(module.modules(), block.compute_dtype))
        for owner in block.owners:  # each for itself, since a wrapper between it and the block may rename its keys
            stack.enter_context(owner.register_load_state_dict_pre_hook(partial(_load_own_rows, engine, block)))

    weights = set(engine.weights)
    for module, dtype in dtypes.items():
        weight = next((own for own in module.parameters(recurse=False) if own in weights), None)
        if dtype is not None and weight is not None:
            stack.enter_context(module.register_forward_pre_hook(partial(_cast_inputs, weight)))
            stack.enter_context(module.register_forward_hook(partial(_cast_output, dtype), prepend=True))


@torch.compiler.disable
def _copy_views(module: nn.Module, args: object, output: object) -> object:
    """FSDP2 gathers a block for backward from a hook on its output, which an in-place change to a view would drop."""
    if not torch.is_grad_enabled() or not any(map(_is_view_in_graph, compat.tree_leaves(output))):
        return None
    return compat.tree_map_only(_is_view_in_graph, Tensor.clone, output)


def _is_view_in_graph(value: Any) -> bool:
    return type(value) in (Tensor, Pending) and value.requires_grad and value._base is not None


def _cast_inputs(weight: Tensor, module: nn.Module, args: tuple[object, ...]) -> tuple[object, ...]:
    """A table keeps its dtype in a block that computes in another, so a layer that is tied to it needs that dtype."""
    return tuple(_cast(argument, weight.dtype) for argument in args)


def _cast_output(dtype: torch.dtype, module: nn.Module, args: object, output: object) -> object:
    return _cast(output, dtype)


def _cast(value: object, dtype: torch.dtype) -> object:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to(dtype)
    return value


@torch.no_grad()
def _load_own_rows(
    engine: LookupEngine, block: Block, owner: Any, state: dict[str, Any], prefix: str, *_: object
) -> None:
    """A collective. Lets `load_state_dict` take whole tensors, and those that are still in a file."""
    block.module.reshard()
    wholes: dict[str, DTensor] = {}  # the parameters that get such values, by key
    for key, parameter in owner.named_parameters(prefix.removesuffix("."), recurse=False, remove_duplicate=False):
        value = state.get(key)
        is_whole = isinstance(value, Tensor | StoredValues) and not isinstance(value, DTensor)
        if not isinstance(parameter, DTensor) or not is_whole:
            continue
        if state[key].shape == parameter.shape:
            wholes[key] = parameter
        else:
            state[key] = torch.empty(state[key].shape, device="meta")  # for torch to report
    if not wholes:
        return

    channel = engine.channel
    what = f"`load_state_dict` of module '{prefix.removesuffix('.')}'"
    with channel.session(JointWrite(len(wholes), what)):
        channel.exchange_headers(what)  # a slower rank may still be gathering the earlier values
        for key, parameter in wholes.items():
            local_values(parameter).copy_(read_own_rows(parameter, state[key]))
            state[key] = parameter  # which torch then copies onto itself
