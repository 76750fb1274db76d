"""Patches of torch that let the package's tensor classes pass where `__torch_function__` is not asked.

Each lasts only as long as its context. `tests/trainer/private_names.py` lists every patch, with its reason.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import MethodType

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor

from lightning_shard import compat
from lightning_shard.lookup.pending import Pending
from lightning_shard.nn.patching import replacing
from lightning_shard.optim.checksums import checksum
from lightning_shard.scoring.tensor import LAZY_CLASSES, real


@contextmanager
def hiding_from_compiler() -> Iterator[None]:
    """`torch.compile` must break its graph at a pending result or a whole table, and still call it a tensor."""
    from torch._dynamo import config
    from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable

    classes = (Pending, *LAZY_CLASSES)
    added = set(classes) - config.nontraceable_tensor_subclasses
    handlers = TorchInGraphFunctionVariable._get_handlers()
    stock_is_tensor = handlers[torch.is_tensor]

    def is_tensor(function: object, tracer: object, arg: object) -> object:
        if isinstance(getattr(arg, "value", None), classes):
            return ConstantVariable.create(True)
        return stock_is_tensor(function, tracer, arg)

    config.nontraceable_tensor_subclasses.update(added)
    handlers[torch.is_tensor] = is_tensor
    try:
        yield
    finally:
        config.nontraceable_tensor_subclasses.difference_update(added)
        handlers[torch.is_tensor] = stock_is_tensor


@contextmanager
def passing_whole_tables() -> Iterator[None]:
    """These ways into C++ bypass `__torch_function__`, and would get a tensor without memory."""
    with (
        replacing(torch.autograd.Function, "apply", _classmethod_with_real_arguments),
        replacing(NestedTensor, "__torch_function__", _classmethod_with_real_arguments),
        replacing(torch.jit.ScriptFunction, "__call__", _with_real_arguments),
        replacing(torch.ScriptMethod, "__call__", _with_real_arguments),
    ):
        yield


def _with_real_arguments(method: Callable[..., object]) -> Callable[..., object]:
    """The method gets ordinary tensors in the place of lazy ones, and what it writes to them is copied back."""

    @wraps(method)
    def call(owner: object, *args: object, **kwargs: object) -> object:
        lazy = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, LAZY_CLASSES)]
        if not lazy:
            return method(owner, *args, **kwargs)
        values = {tensor: real(tensor) for tensor in dict.fromkeys(lazy)}
        before = {tensor: _fingerprint(value) for tensor, value in values.items()}
        args, kwargs = compat.tree_map_only(LAZY_CLASSES, values.__getitem__, (args, kwargs))
        result = method(owner, *args, **kwargs)
        for tensor, value in values.items():
            if _fingerprint(value) != before[tensor]:
                tensor.detach().copy_(value.detach().clone())
        return result

    return call


def _classmethod_with_real_arguments(method: MethodType) -> object:
    # Not `method.__func__`, which a method in C++ lacks, as `apply` is in torch 2.16.
    unbound = inspect.getattr_static(method.__self__, method.__name__)

    @wraps(method)
    def call(cls: type, *args: object, **kwargs: object) -> object:
        return unbound.__get__(None, cls)(*args, **kwargs)

    return classmethod(_with_real_arguments(call))


def _fingerprint(tensor: Tensor) -> tuple[int, object]:
    """It changes with any write. The version alone would miss a write through `.data`."""
    version = 0 if tensor.is_inference() else compat.version(tensor)
    return version, (None if tensor.is_sparse else checksum(tensor))
