"""Gradient clipping that sees all shards, and sparse gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.comm import wire
from lightning_shard.store.gradients import gradient_values
from lightning_shard.store.table import local_of, table_of
from lightning_shard.weight.remote.nodes import is_gradient
from lightning_shard.weight.remote.service import engine_of, service_of


def prepare_to_change_gradients(parameters: Iterable[Tensor], point: str) -> None:
    """A collective, before a change that every rank makes to the gradients of its own shards."""
    if (table := next(filter(None, map(table_of, parameters)), None)) is not None:
        service_of(table).prepare_change(point, is_gradient)
        engine_of(table).unsummed.build()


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
    prepare_to_change_gradients(parameters, "the gradient norm")
    return _clip_norm(parameters, max_norm, norm_type, error_if_nonfinite)


def _clip_norm(parameters: list[Tensor], max_norm: float, norm_type: float, error_if_nonfinite: bool) -> Tensor:
    order, channel = float(norm_type), None
    shards: list[Tensor] = []
    copies: list[Tensor] = []
    for parameter in parameters:
        table = table_of(parameter)
        is_shard = table is not None and not table.replicated
        if table is not None and is_shard:
            channel = engine_of(table).channel
        if (local := local_of(parameter)).grad is not None and (values := gradient_values(local)).numel():
            (shards if is_shard else copies).append(values)

    device = channel.mesh.device if channel else parameters[0].device if parameters else torch.device("cpu")
    # One slot a rank, then one for what all ranks hold. Summing gathers them, which also serves the maximum.
    norms = torch.zeros((channel.mesh.size if channel else 0) + 1, dtype=torch.float64, device=device)
    if channel is not None:
        norms[channel.mesh.rank] = _norm(shards, order, device)
        channel.exchange_headers("the gradient norm")
        (norms,) = wire.all_sum(channel, "the gradient norm", [norms])
    norms[-1] = _norm(copies, order, device)
    total = torch.linalg.vector_norm(norms, order)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"The total norm of order {norm_type} of the gradients is {float(total)}.")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for where, dtype in {(values.device, values.dtype) for values in shards + copies}:
        alike = [values for values in shards + copies if (values.device, values.dtype) == (where, dtype)]
        # A float64 factor would cost float32 gradients the fused kernel on CUDA.
        compat.scale_each(alike, factor.to(where, torch.promote_types(dtype, torch.float32)))
    return total if parameters and parameters[0].dtype == torch.float64 else total.float()


def _norm(gradients: list[Tensor], order: float, device: torch.device) -> Tensor:
    return nn.utils.get_total_norm(gradients, order).to(device) if gradients else torch.zeros((), device=device)


@torch.no_grad()
@torch.compiler.disable
def clip_grad_value_(parameters: Iterable[Tensor], clip_value: float) -> None:
    parameters = list(parameters)
    prepare_to_change_gradients(parameters, "the gradients to be clipped")
    gradients = [gradient_values(local) for local in map(local_of, parameters) if local.grad is not None]
    for where in {values.device for values in gradients}:
        compat.clamp_each([values for values in gradients if values.device == where], clip_value)
