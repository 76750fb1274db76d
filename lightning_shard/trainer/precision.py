"""Making a precision plugin's clipping and its scaler's unscaling see all shards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from lightning.pytorch.plugins import Precision
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.comm.channel import Channel
from lightning_shard.optim.clipping import clip_grad_norm_, clip_grad_value_, prepare_to_change_gradients, shard_of
from lightning_shard.trainer import patches
from lightning_shard.trainer.packages import is_stock

_Overflows = dict[torch.device, Tensor]  # GradScaler's flag for each device


@contextmanager
def across_shards(plugin: Precision, channel: Channel) -> Iterator[None]:
    """The plugin is patched, because a subclass would change its key in checkpoints."""

    def clip_by_norm(optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_norm_(plugin.main_params(optimizer), clip_val)

    def clip_by_value(optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_value_(plugin.main_params(optimizer), clip_val)

    with ExitStack() as stack:
        if is_stock(plugin, "plugins.Precision.clip_grad_by_norm"):
            stack.enter_context(patches.setting(plugin, "clip_grad_by_norm", clip_by_norm))
        if is_stock(plugin, "plugins.Precision.clip_grad_by_value"):
            stack.enter_context(patches.setting(plugin, "clip_grad_by_value", clip_by_value))
        scaler = getattr(plugin, "scaler", None)
        if scaler is not None:
            stack.enter_context(patches.around(scaler, "_unscale_grads_", partial(unscale_and_agree, channel)))
        yield


def unscale_and_agree(
    channel: Channel,
    unscale: Callable[..., _Overflows],
    optimizer: Optimizer,
    inverse_scale: Tensor,
    overflow: Tensor,
    *args: object,
) -> _Overflows:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    prepare_to_change_gradients(parameters, "the gradients to be unscaled")
    shards = [shard_of(parameter) for parameter in parameters]
    if any(tensor.is_cpu for tensor in shards):
        # For tables in host memory the scaler would copy these from the GPU, and not wait for the copy.
        inverse_scale = inverse_scale.cpu()
        overflow = overflow.cpu()
    optimizer_of_shards = SimpleNamespace(param_groups=[{"params": shards}])
    overflows = unscale(optimizer_of_shards, inverse_scale, overflow, *args)
    if channel.mesh.size == 1:
        return overflows
    # An overflow in a shard shows only on its owner.
    here = any(bool(flag) for flag in overflows.values())
    anywhere = any(channel.all_gather_int("the overflow check", here))
    return {device: flag.fill_(anywhere) for device, flag in overflows.items()}
