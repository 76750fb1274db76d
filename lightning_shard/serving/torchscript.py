"""An error in the place of a crash when TorchScript is asked to save a quantized table."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps

import torch
from torch import nn

from lightning_shard.tensors.wrappers import PackedWeight


@cache
def guard_saving() -> None:
    """Call it before a user can get a `PackedWeight`.

    TorchScript's C++ code copies each parameter's storage without asking the tensor's class, and such a weight has no
    memory. No hook comes before that, so the two methods behind `torch.jit.save` are patched for good.
    """
    for class_name in ("ScriptModule", "RecursiveScriptModule"):  # each has its own copy of the methods
        owner = getattr(torch.jit, class_name, None)  # TorchScript is deprecated, and may go
        for name in ("save", "save_to_buffer"):
            if hasattr(owner, name):
                setattr(owner, name, _refusing_packed_weights(getattr(owner, name)))


def _refusing_packed_weights(stock: Callable[..., object]) -> Callable[..., object]:
    @wraps(stock)
    def save(module: nn.Module, *args: object, **kwargs: object) -> object:
        for name, parameter in module.named_parameters():
            if isinstance(parameter, PackedWeight):
                raise RuntimeError(
                    f"Table '{name.removesuffix('.weight')}' is quantized, and `torch.jit.save` cannot store it. Use "
                    "`torch.export.export` and `torch.export.save`."
                )
        return stock(module, *args, **kwargs)

    return save
