"""Making a precision plugin's clipping and loss scaling see all shards.

The plugin is patched rather than subclassed, because its class name is the key of its state in a checkpoint.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from lightning.pytorch.plugins import Precision
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard import internals
from lightning_shard.optim.clipping import clip_grad_norm_, clip_grad_value_
from lightning_shard.tables.channel import Channel


@contextmanager
def across_shards(plugin: Precision, channel: Channel) -> Iterator[None]:
    def by_norm(optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_norm_(plugin.main_params(optimizer), clip_val)

    def by_value(optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_value_(plugin.main_params(optimizer), clip_val)

    with ExitStack() as stack:
        for name, clip in (("clip_grad_by_norm", by_norm), ("clip_grad_by_value", by_value)):
            if getattr(type(plugin), name) is getattr(Precision, name):
                stack.enter_context(mock.patch.object(plugin, name, clip))
        scaler = getattr(plugin, "scaler", None)
        if scaler is not None:
            unscale = partial(_unscale_and_agree, getattr(scaler, internals.UNSCALE), channel)
            stack.enter_context(mock.patch.object(scaler, internals.UNSCALE, unscale))
        yield


def _unscale_and_agree(
    unscale: Any, channel: Channel, optimizer: Optimizer, inverse_scale: Tensor, overflow: Tensor, *args: Any
) -> dict[torch.device, Tensor]:
    if any(parameter.is_cpu for group in optimizer.param_groups for parameter in group["params"]):
        # For tables in host memory the scaler would copy these from the GPU and use them without waiting for the copy.
        inverse_scale, overflow = inverse_scale.cpu(), overflow.cpu()
    overflows = unscale(optimizer, inverse_scale, overflow, *args)
    if channel.size == 1:
        return overflows
    # An overflow in a shard shows only on its owner.
    anywhere = any(channel.vote("the overflow check", any(bool(flag) for flag in overflows.values())))
    return {device: flag.fill_(anywhere) for device, flag in overflows.items()}
