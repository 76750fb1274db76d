"""Handlers for functions that give views, copies or facts about a tensor, and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.tensors.arrays import constant
from lightning_shard.weight import indexing, maps, names
from lightning_shard.weight.maps import Named
from lightning_shard.weight.reads import read
from lightning_shard.weight.remote.nodes import TableLeaf
from lightning_shard.weight.views import Call, Handler, Redirect, View, views_in

_FILLED_LIKE = {"zeros_like", "ones_like", "full_like", "empty_like"}


def _stand_in(view: View) -> Tensor:
    return constant(0, view.shape, view.dtype, view.device)


def _about_shape(call: Call) -> object:
    return call.run_with(View.twin)


def _about_type(call: Call) -> object:
    if call.name != "result_type" and views_in(call.args[1:]):  # as in `new_tensor(weight)`, which needs its values
        return NotImplemented
    return call.run_with(_stand_in)


def _view(call: Call) -> object:
    """Torch works out the new strides, on a meta tensor."""
    view = call.first
    other_args = call.args[1:]
    takes_a_shape = call.name.endswith("_as")  # from a tensor, whose values it ignores
    if not isinstance(view, View):
        return call.run_with(_stand_in) if takes_a_shape else NotImplemented
    if not takes_a_shape and _has_tensor((other_args, call.kwargs)):
        return NotImplemented

    twin = view.twin()
    result = call.func(twin, *compat.tree_map_only(View, View.twin, other_args), **call.kwargs)
    if result is twin:
        return view
    pieces = result if isinstance(result, tuple) else (result,)
    if not all(compat.is_alias(piece, twin) and piece.dtype == view.dtype for piece in pieces):
        if call.name == "contiguous" and view.is_row_first:
            return _cloned_rows(view)
        return NotImplemented
    if not torch.is_grad_enabled():
        view = view.detach()
    if isinstance(result, tuple):
        return tuple(view.viewed_as(piece) for piece in result)
    return view.viewed_as(result)


def _has_tensor(value: object) -> bool:
    return any(isinstance(leaf, View | Tensor) for leaf in compat.tree_leaves(value))


def _cloned_rows(view: View) -> object:
    return maps.apply(Named("Tensor", "clone"), (view,), {}) or NotImplemented


def _item(call: Call) -> object:
    """`__getitem__` or `__setitem__`."""
    view = call.first
    if not isinstance(view, View):
        return NotImplemented
    index = _basic_index(call.args[1])
    if index is None:
        return NotImplemented if compat.in_function_transform() else indexing.by_index(call)
    part = view.viewed_as(view.twin()[index])
    if call.name == "__setitem__":
        return _assign(part, call.args[2])
    return part if torch.is_grad_enabled() else part.detach()


def _basic_index(index: object) -> tuple[Any, ...] | None:
    """The index, if it gives a view."""
    given: Sequence[object] = index if isinstance(index, tuple) else [index]
    parts = []
    for part in given:
        if isinstance(part, Tensor) and part.dim() == 0 and part.dtype in (torch.int64, torch.int32):
            if compat.in_function_transform():  # it may be batched
                return None
            part = int(part)
        is_basic = part is None or part is ... or isinstance(part, Integral | slice)
        if isinstance(part, bool) or not is_basic:
            return None
        parts.append(part)
    return tuple(parts)


def _assign(target: View, value: object) -> object:
    if isinstance(value, int | float):
        return Redirect.to_method("fill_", target, value, result=None)
    if isinstance(value, View) and _is_same_window(value, target):  # the end of `weight[a:b] *= 2`
        return None
    if isinstance(value, View | Tensor) and len(value.shape) <= len(target.shape):
        return Redirect.to_method("copy_", target, value, result=None)
    return NotImplemented


def _is_same_window(first: View, second: View) -> bool:
    if (first.shape, first.stride, first.offset) != (second.shape, second.stride, second.offset):
        return False
    if not (first.storage.is_alias and second.storage.is_alias and first.service is second.service):
        return first.storage is second.storage
    assert isinstance(first.storage.node, TableLeaf) and isinstance(second.storage.node, TableLeaf)
    return first.storage.node.key == second.storage.node.key


def convert(call: Call) -> object:
    """A change of dtype or device. Torch works out which, on an empty tensor."""
    view = call.args[0]
    if not isinstance(view, View):
        return call.run_with(_stand_in)
    sample = torch.empty(0, dtype=view.dtype, device=view.device)
    converted = call.run_with(lambda other: sample if other is view else _stand_in(other))
    if converted is sample:
        return view
    if not isinstance(converted, Tensor):  # `type()` gives a name
        return converted
    if converted.device != view.device:
        return read(view, converted.device).to(converted.dtype)
    return maps.apply(Named("Tensor", "to"), (view, converted.dtype), {"copy": True}) or NotImplemented


def _clone(call: Call) -> object:
    (view,) = views_in((call.args, call.kwargs))
    if view.is_reshaped and not view.is_here:
        return view.derive(view.base).in_shape(view.shape)
    return NotImplemented if call.kwargs else _cloned_rows(view)


def _detach(call: Call) -> object:
    return call.args[0].detach() if call.args else NotImplemented


def _itself(call: Call) -> object:
    if len(call.args) != 1 or call.kwargs:
        return NotImplemented
    return call.args[0]


def _like(call: Call) -> object:
    """`zeros_like` and its like. A result with one value throughout stays sharded."""
    view = call.first
    if not isinstance(view, View):
        return NotImplemented
    if call.name in _FILLED_LIKE and view.is_reshaped and not view.is_here:
        scalar = torch.zeros((), dtype=view.dtype, device=view.device)
        sample = call._replace(args=(scalar, *call.args[1:])).run_with(read)
        if sample.device == view.device and not sample.requires_grad:
            value = 0 if call.name == "empty_like" else sample.item()
            return view.derive(maps.constant(view.storage.node.shape, sample.dtype, value)).in_shape(view.shape)
    options = {"device": view.device} | call.kwargs
    return call.func(view.twin(), *call.args[1:], **options)


# These send nothing to other ranks, so they also work under `torch.vmap` and its like.
LOCAL_HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(names.ABOUT_SHAPE, _about_shape),
    **dict.fromkeys(names.ABOUT_TYPE, _about_type),
    **dict.fromkeys(names.VIEWS, _view),
    **dict.fromkeys(("__getitem__", "__setitem__"), _item),
    **dict.fromkeys(("detach", "data"), _detach),
    **dict.fromkeys(("to_dense", "resolve_conj", "resolve_neg", "conj", "real", "share_memory_"), _itself),
}
HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(names.CONVERSIONS, convert),
    **dict.fromkeys((*_FILLED_LIKE, "rand_like", "randn_like", "randint_like"), _like),
    "clone": _clone,
}
