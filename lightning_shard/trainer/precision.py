"""What replaces a precision plugin's clipping and its scaler's unscaling, so that they see all shards."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.comm.channel import Channel
from lightning_shard.optim.clipping import clip_grad_norm_, clip_grad_value_, prepare_to_change_gradients
from lightning_shard.store.table import local_of


def _by_norm(plugin: Any, optimizer: Optimizer, clip_val: float) -> None:
    clip_grad_norm_(plugin.main_params(optimizer), clip_val)


def _by_value(plugin: Any, optimizer: Optimizer, clip_val: float) -> None:
    clip_grad_value_(plugin.main_params(optimizer), clip_val)


CLIPS = {"clip_grad_by_norm": _by_norm, "clip_grad_by_value": _by_value}


def unscale_and_agree(
    channel: Channel, unscale: Any, optimizer: Optimizer, inverse_scale: Tensor, overflow: Tensor, *args: Any
) -> dict[torch.device, Tensor]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    prepare_to_change_gradients(parameters, "the gradients to be unscaled")
    held = list(map(local_of, parameters))
    if any(tensor.is_cpu for tensor in held):
        # For tables in host memory the scaler would copy these from the GPU, and not wait for the copy.
        inverse_scale, overflow = inverse_scale.cpu(), overflow.cpu()
    overflows = unscale(SimpleNamespace(param_groups=[{"params": held}]), inverse_scale, overflow, *args)
    if channel.mesh.size == 1:
        return overflows
    # An overflow in a shard shows only on its owner.
    anywhere = any(channel.all_gather_int("the overflow check", any(bool(flag) for flag in overflows.values())))
    return {device: flag.fill_(anywhere) for device, flag in overflows.items()}
