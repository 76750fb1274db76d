"""Initialising a model of the transformers library that was built on the meta device.

Its layers have no `reset_parameters`. The model's `_init_weights` initialises them, one module at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_shard.deferred.tensor import Deferred


def initializers_of(model: nn.Module) -> dict[nn.Module, Callable[[], None]]:
    """For the modules of such models that have no values yet, also those that only hold others."""
    owners: dict[nn.Module, nn.Module] = {}  # the innermost library model round each module
    for module in model.modules():
        if hasattr(module, "_init_weights") and hasattr(module, "initialize_weights"):
            owners.update(dict.fromkeys(module.modules(), module))
    return {module: _Initializer(owner, module) for module, owner in owners.items() if _has_no_values(module)}


def _has_no_values(module: nn.Module) -> bool:
    tensors: list[torch.Tensor] = [*module.parameters()] or [*module.buffers()]
    return bool(tensors) and all(tensor.is_meta or _stands_for_meta(tensor) for tensor in tensors)


def _stands_for_meta(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Deferred) and tensor.unbuilt_storage.recipe.stands_for_meta


class _Initializer:
    def __init__(self, owner: nn.Module, module: nn.Module) -> None:
        self._owner = owner
        self._module = module

    @torch.no_grad()
    def __call__(self) -> None:
        with _drawing_apart(self._module):
            self._owner._init_weights(self._module)  # type: ignore[operator]


@contextmanager
def _drawing_apart(module: nn.Module) -> Iterator[None]:
    """A module may initialise a child that is already under FSDP2, whose shards must not all get the same values."""
    shard = next((parameter for parameter in module.parameters() if isinstance(parameter, DTensor)), None)
    if shard is None:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        seed = int(torch.randint(2**62, (), device="cpu"))
        torch.default_generator.manual_seed(seed + shard.device_mesh.get_local_rank())
        yield
