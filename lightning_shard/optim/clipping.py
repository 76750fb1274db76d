"""Gradient clipping that sees all shards, and sparse gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.fsdp.blocks import DenseBlocks
from lightning_shard.store.gradients import gradient_values
from lightning_shard.store.table import local_of, table_of
from lightning_shard.tensors.dtensors import local_parameter
from lightning_shard.weight.remote.nodes import is_gradient
from lightning_shard.weight.remote.service import engine_of, service_of

_NORM = "the gradient norm"


def shard_of(parameter: Tensor) -> Tensor:
    """An ordinary tensor with this rank's values and gradient for any parameter."""
    return local_parameter(local_of(parameter))


def prepare_to_change_gradients(parameters: Iterable[Tensor], point: str) -> None:
    """A collective, before a change that every rank makes to the gradients of its own shards."""
    for parameter in parameters:
        table = table_of(parameter)
        if table is not None:  # all tables of a model have one service and one engine
            service_of(table).prepare_change(point, is_gradient)
            engine_of(table).unsummed.build()
            return


@torch.no_grad()
@torch.compiler.disable
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with fewer collectives for many tables. Every rank must call it.

    Returns:
        The norm of the whole model's gradient before clipping, the same on every rank.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if float(norm_type) <= 0:
        raise ValueError(f"norm_type must be positive or inf, not {norm_type}.")
    prepare_to_change_gradients(parameters, _NORM)

    channel = None
    sharded: list[Tensor] = []  # the gradients of which each rank has a part
    replicated: list[Tensor] = []  # those that are the same on all ranks
    norm_dtype = torch.float32
    for parameter in parameters:
        table = table_of(parameter)
        gradients = replicated
        if table is not None and not table.replicated:
            channel = engine_of(table).channel
            gradients = sharded
        elif isinstance(parameter, DTensor):
            channel = channel or DenseBlocks.of(parameter).channel
            gradients = sharded
        local = shard_of(parameter)
        if local.dtype == torch.float64:
            norm_dtype = torch.float64
        if local.grad is not None:
            values = gradient_values(local)
            if values.numel():
                gradients.append(values)

    if channel is not None:
        total = _norm_over_ranks(sharded, replicated, float(norm_type), channel)
    else:
        total = _norm(replicated, float(norm_type), parameters[0].device if parameters else torch.device("cpu"))
    total = total.to(norm_dtype)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"The total norm of order {norm_type} of the gradients is {float(total)}.")
    nn.utils.clip_grads_with_norm_(_holders_of(sharded + replicated), max_norm, total)
    return total


@torch.no_grad()
@torch.compiler.disable
def clip_grad_value_(parameters: Iterable[Tensor], clip_value: float) -> None:
    """`torch.nn.utils.clip_grad_value_`, on this rank's shards. Every rank must call it."""
    parameters = list(parameters)
    prepare_to_change_gradients(parameters, "the gradients to be clipped")
    gradients = [gradient_values(local) for local in map(shard_of, parameters) if local.grad is not None]
    if gradients:
        nn.utils.clip_grad_value_(_holders_of(gradients), clip_value)


def _norm_over_ranks(sharded: list[Tensor], replicated: list[Tensor], order: float, channel: Channel) -> Tensor:
    """A collective. The norm of the norms of each rank's shards, and of what all ranks hold."""
    mesh = channel.mesh
    # Each rank fills only its own place, so the sum gathers them. That also serves the maximum norm.
    norms = torch.zeros(mesh.size + 1, dtype=torch.float64, device=mesh.device)
    norms[mesh.rank] = _norm(sharded, order, mesh.device)
    channel.exchange_headers(_NORM)
    (norms,) = wire.all_sum(channel, _NORM, [norms])
    norms[-1] = _norm(replicated, order, mesh.device)
    return torch.linalg.vector_norm(norms, order)


def _norm(gradients: list[Tensor], order: float, device: torch.device) -> Tensor:
    return nn.utils.get_total_norm(gradients, order).to(device) if gradients else torch.zeros((), device=device)


def _holders_of(gradients: list[Tensor]) -> list[Tensor]:
    """Tensors with these as their `.grad`. Torch's clipping takes parameters, and refuses sparse gradients."""
    holders = []
    for gradient in gradients:
        holder = gradient.detach()
        holder.grad = gradient
        holders.append(holder)
    return holders
