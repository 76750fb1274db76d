"""Patches of torch that let the package's tensor classes pass where `__torch_function__` is not asked.

Each lasts only as long as its context. `tests/trainer/private_names.py` lists every patch, with its reason.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils import checkpoint

from lightning_shard import compat
from lightning_shard.lookup.pending import Pending
from lightning_shard.nn.patching import replacing
from lightning_shard.optim.checksums import checksum
from lightning_shard.scoring.tensor import LAZY_CLASSES, Scores, real
from lightning_shard.store.table import table_of
from lightning_shard.weight.lazy import view_of
from lightning_shard.weight.tensors import ShardedTensor


@contextmanager
def hiding_from_compiler() -> Iterator[None]:
    """`torch.compile` gets a pending result's values. It breaks its graph at a whole table, and calls that a tensor."""
    from torch._dynamo.source import AttrSource, NumpyTensorSource
    from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable
    from torch._dynamo.variables.builder import VariableBuilder

    builders = VariableBuilder._type_dispatch()
    handlers = TorchInGraphFunctionVariable._get_handlers()
    stock_is_tensor = handlers[torch.is_tensor]

    def build_pending(builder: VariableBuilder, pending: Pending) -> object:
        # Like a converted array, the view is a new object each time, so no guard may compare its address.
        source = NumpyTensorSource(AttrSource(builder.source, "ordinary_view"))
        return VariableBuilder(builder.tx, source)(pending.ordinary_view)

    def is_tensor(function: object, tracer: object, arg: object) -> object:
        if isinstance(getattr(arg, "value", None), LAZY_CLASSES):
            return ConstantVariable.create(True)
        return stock_is_tensor(function, tracer, arg)

    with _with_entry(builders, Pending, build_pending), _with_entry(handlers, torch.is_tensor, is_tensor):
        yield


@contextmanager
def _with_entry(table: dict[Any, Any], key: object, value: object) -> Iterator[None]:
    earlier = table.get(key)
    table[key] = value
    try:
        yield
    finally:
        if earlier is None:
            del table[key]
        else:
            table[key] = earlier


@contextmanager
def passing_whole_tables() -> Iterator[None]:
    """These ways into C++ bypass `__torch_function__`, and would get a tensor without memory."""
    with (
        replacing(torch.autograd.Function, "apply", _function_apply),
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


def _function_apply(method: MethodType) -> object:
    stock = inspect.getattr_static(method.__self__, method.__name__)
    with_real_arguments: Any = _classmethod_with_real_arguments(method)

    @wraps(method)
    def apply(cls: type, *args: Any, **kwargs: object) -> object:
        if cls is checkpoint.CheckpointFunction:
            args = _for_reentrant_region(*args)
        elif cls.__module__ == checkpoint.__name__:  # before torch 2.13, a function only keeps a region's inputs
            return stock.__get__(None, cls)(*args, **kwargs)
        elif cls.__name__ == "RegisterPostBackwardFunction":
            return _into_block(stock.__get__(None, cls), *args)
        result = with_real_arguments.__func__(cls, *args, **kwargs)
        for output in result if isinstance(result, tuple) else (result,):
            if isinstance(output, LAZY_CLASSES):
                _refuse_lost_gradient(cls, output)
        return result

    return classmethod(apply)


def _into_block(apply: Callable[..., tuple[Tensor, ...]], group: object, *inputs: Tensor) -> tuple[Tensor, ...]:
    """FSDP2 passes a block's inputs through a function that only tells it when to reduce. Lazy ones go past it."""
    passed = iter(apply(group, *(tensor for tensor in inputs if not isinstance(tensor, LAZY_CLASSES))))
    return tuple(tensor if isinstance(tensor, LAZY_CLASSES) else next(passed) for tensor in inputs)


def _for_reentrant_region(function: Callable[..., object], preserves_rng: bool, *args: Any) -> tuple[object, ...]:
    """A weight goes past `CheckpointFunction`, which would gather it. Its outputs need values to take a gradient."""
    weights = {place: arg for place, arg in enumerate(args) if isinstance(arg, ShardedTensor) and table_of(arg)}

    def run(*given: object) -> object:
        result = function(*(weights.get(place, arg) for place, arg in enumerate(given)))
        if type(result) is tuple:
            return tuple(map(_with_values, result))
        return _with_values(result)

    stand_ins = list(args)
    for place, weight in weights.items():
        stand_ins[place] = torch.empty(0, device=weight.device, requires_grad=weight.requires_grad)
    return run, preserves_rng, *stand_ins


def _with_values(output: object) -> object:
    if isinstance(output, ShardedTensor):
        return real(output).clone()  # other reads share the gathered values
    return output.resolve() if isinstance(output, Scores) else output


def _refuse_lost_gradient(function: type, output: ShardedTensor | Scores) -> None:
    with compat.plain_torch_functions():
        if output.grad_fn is None:
            return
        name = output.table_name if isinstance(output, Scores) else view_of(output).storage.table.name
    raise RuntimeError(
        f"`{function.__name__}.forward` returns a tensor that is still spread over the shards of table '{name}', and "
        "so could not pass its gradient on. Compute the loss inside it, or give it the weight as an argument."
    )


def _fingerprint(tensor: Tensor) -> tuple[int, object]:
    """It changes with any write. The version alone would miss a write through `.data`."""
    version = 0 if tensor.is_inference() else compat.version(tensor)
    return version, (None if tensor.is_sparse else checksum(tensor))
