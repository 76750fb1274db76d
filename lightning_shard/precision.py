"""Making a precision plugin's clipping and loss scaling see all shards.

The plugin is patched rather than subclassed, because its class name is the key of its state in a checkpoint.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
        if scaler is not None and channel.size > 1:
            unscale = getattr(scaler, internals.UNSCALE)

            def unscale_and_agree(*args: Any, **kwargs: Any) -> dict[torch.device, Tensor]:
                overflows = unscale(*args, **kwargs)  # an overflow in a shard shows only on its owner
                anywhere = any(channel.vote("the overflow check", any(bool(flag) for flag in overflows.values())))
                return {device: flag.fill_(anywhere) for device, flag in overflows.items()}

            stack.enter_context(mock.patch.object(scaler, internals.UNSCALE, unscale_and_agree))
        yield
