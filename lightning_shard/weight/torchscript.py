"""An error in the place of a crash when a tensor without memory is put into a TorchScript module."""

from __future__ import annotations

from functools import cache

import torch

from lightning_shard import compat
from lightning_shard.weight.lazy import LazyTensor, view_of
from lightning_shard.weight.tracing import tracing_error


@cache
def guard_script_modules() -> None:
    """Call it before a user can get a `ShardedTensor`. The patch stays for good, since those outlive every run.

    `torch.jit.save` copies the storage of a module's tensors in C++, without asking their class. Every parameter,
    buffer and attribute enters a scripted or traced module through the one method that is patched here.
    """
    script_module = getattr(torch, "ScriptModule", None)  # TorchScript is deprecated, and may go
    if script_module is None:
        return
    stock = script_module.setattr

    def set_attribute(module: object, name: str, value: object) -> None:
        for leaf in compat.tree_leaves(value):
            if isinstance(leaf, LazyTensor):
                raise tracing_error(view_of(leaf).storage.table)
        stock(module, name, value)

    script_module.setattr = set_attribute
