"""What each torch function does with views. A handler that returns `NotImplemented` leaves the call to `fallback`.

Note [The fallback is the meaning]
Every function is exact through `fallback`, which gathers. The handlers only spare that, so a new one must be tested
against plain torch, and may always decline.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.store.gradients import sparse_rows
from lightning_shard.tensors.arrays import constant
from lightning_shard.weight import indexing, maps, reductions, writes
from lightning_shard.weight.fallback import fallback, views_in, written_by
from lightning_shard.weight.maps import Named
from lightning_shard.weight.reads import read, read_sparse
from lightning_shard.weight.remote.nodes import TableLeaf
from lightning_shard.weight.remote.service import LazyStorage
from lightning_shard.weight.views import Call, Instead, View

_ABOUT_SHAPE = {
    *("shape", "size", "numel", "nelement", "__len__", "ndim", "dim", "ndimension", "stride", "is_contiguous"),
    *("storage_offset", "nbytes", "dim_order", "is_same_size"),
}
_ABOUT_KIND = {
    *("dtype", "device", "layout", "element_size", "itemsize", "is_floating_point", "is_complex", "is_signed"),
    *("get_device", "is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_xla", "is_sparse", "is_sparse_csr"),
    *("is_nested", "is_quantized", "is_mkldnn", "is_conj", "is_neg", "is_pinned", "is_shared", "is_inference", "names"),
    *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "result_type", "has_names"),
}
_VIEWS = {
    *(
        "t",
        "T",
        "mT",
        "transpose",
        "permute",
        "movedim",
        "swapaxes",
        "view",
        "reshape",
        "flatten",
        "unflatten",
        "ravel",
    ),
    *("squeeze", "unsqueeze", "narrow", "select", "expand", "diagonal", "split", "chunk", "contiguous"),
    *("view_as", "reshape_as", "expand_as"),
}
_CONVERSIONS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool", "cpu", "cuda"}
_ADDITIONS = {"add_", "sub_", "__iadd__", "__isub__"}
_FILLED_LIKE = {"zeros_like", "ones_like", "full_like", "empty_like"}
_LEADING_PARAMETERS = {
    **dict.fromkeys(("copy_", "view_as", "reshape_as", "expand_as", "equal", "allclose", "dist"), ("input", "other")),
    "where": ("condition", "input", "other"),
}


def dispatch(call: Call) -> Any:
    """Returns views where the result stands for sharded values, and the first argument itself if it was changed."""
    call = _by_position(call) if call.kwargs else call
    first = call.args[0] if call.args else None
    result = NotImplemented
    if any(view.is_sparse for view in (first, *call.args[1:3]) if isinstance(view, View)):
        result = _on_sparse_gradient(call)
    if result is NotImplemented and isinstance(call.kwargs.get("out"), View):
        result = _into(call)
    if result is NotImplemented and (handler := _handler(call)):
        result = handler(call)
    if isinstance(result, Instead):
        dispatch(result.call)
        return result.result
    return fallback(call) if result is NotImplemented else result


def _into(call: Call) -> Any:
    """An element-wise function with `out=`."""
    out, options = call.kwargs["out"], {name: value for name, value in call.kwargs.items() if name != "out"}
    if call.name not in maps.POINTWISE or torch.is_grad_enabled() or out.is_few_rows:
        return NotImplemented
    values = dispatch(call._replace(kwargs=options)) if views_in((call.args, options)) else None
    if values is None or (tuple(values.shape), values.dtype) != (out.shape, out.dtype):
        return NotImplemented
    return Instead(Call(Tensor.copy_, "copy_", (out, values), {}), out)


def _by_position(call: Call) -> Call:
    """The same call, with the tensors that handlers look for among `args` even if they were given by keyword."""
    args, kwargs = list(call.args), dict(call.kwargs)
    if call.name in _STRUCTURAL or call.name in HANDLERS or call.name in _LEADING_PARAMETERS:
        for name in _LEADING_PARAMETERS.get(call.name, ("input",))[len(args) :]:
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
    return Call(call.func, call.name, tuple(args), kwargs)


def _handler(call: Call) -> Callable[[Call], Any] | None:
    name = call.name
    if name in _STRUCTURAL:
        return _STRUCTURAL[name]
    if compat.in_function_transform():  # other arguments are batched, and cannot travel
        return None
    if name in _ADDITIONS and len(call.args) == 2 and type(call.args[1]) is Tensor and call.args[1].is_sparse:
        return indexing.add_sparse
    if name in maps.IN_PLACE_OPERATORS or (name[-1] == "_" and name[:-1] in maps.POINTWISE):
        return writes.in_place if call.args else None
    if name == "renorm_" and maps.renorms_rows(call):
        return writes.in_place
    return HANDLERS.get(name)


def _stand_in(view: View) -> Tensor:
    return constant(0, view.shape, view.dtype, view.device)


def _with(replacement: Callable[[View], Any], call: Call) -> Any:
    args, kwargs = compat.tree_map_only(View, replacement, (call.args, call.kwargs))
    return call.func(*args, **kwargs)


def _about_kind(call: Call) -> Any:
    return NotImplemented if views_in(call.args[1:]) and call.name != "result_type" else _with(_stand_in, call)


def _view(call: Call) -> Any:
    lazy_view, *rest = call.args or (None,)
    if call.name.endswith("_as") and not isinstance(lazy_view, View):
        return _with(_stand_in, call)
    if not isinstance(lazy_view, View) or (not call.name.endswith("_as") and _has_tensor((rest, call.kwargs))):
        return NotImplemented
    twin = lazy_view.twin()
    result = call.func(twin, *compat.tree_map_only(View, View.twin, rest), **call.kwargs)
    views = result if isinstance(result, tuple) else (result,)
    if result is twin:
        return lazy_view
    if not all(compat.is_alias(view, twin) and view.dtype == lazy_view.dtype for view in views):
        is_copy = call.name == "contiguous" and lazy_view.is_row_first
        return (is_copy and maps.apply(Named("Tensor", "clone"), (lazy_view,), {})) or NotImplemented
    lazy_view = lazy_view if torch.is_grad_enabled() else lazy_view.detach()
    return tuple(map(lazy_view.viewed_as, views)) if isinstance(result, tuple) else lazy_view.viewed_as(result)


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, View | Tensor) for leaf in compat.tree_leaves(value))


def _basic_index(index: Any) -> tuple[Any, ...] | None:
    """The index, if it gives a view."""
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, Tensor) and part.dim() == 0 and part.dtype in (torch.int64, torch.int32):
            part = None if compat.in_function_transform() else int(part)
            if part is None:
                return None
        if isinstance(part, bool) or not (part is None or part is ... or isinstance(part, Integral | slice)):
            return None
        parts.append(part)
    return tuple(parts)


def _item(call: Call) -> Any:
    lazy_view, index = call.args[0], _basic_index(call.args[1])
    if not isinstance(lazy_view, View):
        return NotImplemented
    if index is None:
        return NotImplemented if compat.in_function_transform() else indexing.by_index(call)
    view = lazy_view.viewed_as(lazy_view.twin()[index])
    if call.name == "__getitem__":
        return view if torch.is_grad_enabled() else view.detach()
    value = call.args[2]
    if not isinstance(value, View | Tensor):
        return Instead(Call(Tensor.fill_, "fill_", (view, value), {}), None) if _is_number(value) else NotImplemented
    if isinstance(value, View) and _is_same_window(value, view):  # the end of `weight[a:b] *= 2`
        return None
    is_plain = len(value.shape) <= len(view.shape)
    return Instead(Call(Tensor.copy_, "copy_", (view, value), {}), None) if is_plain else NotImplemented


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _is_same_window(first: View, second: View) -> bool:
    is_same_storage = first.storage is second.storage
    if first.storage.is_alias and second.storage.is_alias and first.service is second.service:
        first_leaf, second_leaf = first.storage.node, second.storage.node
        assert isinstance(first_leaf, TableLeaf) and isinstance(second_leaf, TableLeaf)
        is_same_storage = first_leaf.key == second_leaf.key
    return is_same_storage and (first.shape, first.stride, first.offset) == (second.shape, second.stride, second.offset)


def _convert(call: Call) -> Any:
    view = call.args[0]
    if not isinstance(view, View):
        return _with(_stand_in, call)
    sample = torch.empty(0, dtype=view.dtype, device=view.device)
    converted = _with(lambda x: sample if x is view else _stand_in(x), call)
    if converted is sample or not isinstance(converted, Tensor):
        return view if converted is sample else converted
    if converted.device != view.device:
        return read(view, converted.device).to(converted.dtype)
    return maps.apply(Named("Tensor", "to"), (view, converted.dtype), {"copy": True}) or NotImplemented


def _clone(call: Call) -> Any:
    (view,) = views_in((call.args, call.kwargs))
    if view.is_reshaped and not view.is_here:
        return view.derive(view.base).in_shape(view.shape)
    return (not call.kwargs and maps.apply(Named("Tensor", "clone"), (view,), {})) or NotImplemented


def _as_autocast_would(handler: Callable[[Call], Any], call: Call) -> Any:
    """Autocast runs some functions in float32, but it may be off by the time their nodes are evaluated."""
    halves = [x for x in call.args if isinstance(x, View) and x.dtype in (torch.float16, torch.bfloat16)]
    if not halves or not torch.is_autocast_enabled(halves[0].device.type) or call.kwargs.get("out") is not None:
        return handler(call)

    def sample(x: View | Tensor) -> Tensor:
        return torch.ones([min(size, 2) for size in x.shape], dtype=x.dtype, device=x.device)

    args, kwargs = compat.tree_map_only((View, Tensor), sample, (call.args, call.kwargs))
    if getattr(call.func(*args, **kwargs), "dtype", None) != torch.float32:
        return handler(call)
    floats = {id(x): maps.apply(Named("Tensor", "float"), (x,), {}) for x in halves}
    if None in floats.values():
        return NotImplemented
    return handler(call._replace(args=tuple(floats.get(id(x), x) for x in call.args)))


def _detach(call: Call) -> Any:
    return call.args[0].detach() if call.args else NotImplemented


def _itself(call: Call) -> Any:
    return call.args[0] if len(call.args) == 1 and not call.kwargs else NotImplemented


def _like(call: Call) -> Any:
    view = call.args[0] if call.args else None
    if not isinstance(view, View):
        return NotImplemented
    rest = Call(
        call.func, call.name, (torch.zeros((), dtype=view.dtype, device=view.device), *call.args[1:]), call.kwargs
    )
    is_sharded = call.name in _FILLED_LIKE and view.is_reshaped and not view.is_here
    if is_sharded and (sample := _with(read, rest)).device == view.device and not sample.requires_grad:
        value = 0 if call.name == "empty_like" else sample.item()
        return view.derive(maps.constant(view.storage.node.shape, sample.dtype, value)).in_shape(view.shape)
    return call.func(view.twin(), *call.args[1:], **{"device": view.device} | call.kwargs)


def _on_sparse_gradient(call: Call) -> Any:
    """A sparse gradient is small, so it is brought here, unless it is changed or reduced."""
    name, view = call.name, call.args[0]
    if name in ("coalesce", "to_sparse"):
        return view
    if name in ("detach", "data", *reductions.HANDLERS, *_ABOUT_SHAPE) or written_by(call):
        return NotImplemented
    if name == "to_dense" and not view.is_here:
        return view.derive(view.base)
    if name in ("values", "_values"):
        ids, values = read_sparse(view)
        storage = LazyStorage(
            view.service, view.storage.table, maps.constant(tuple(values.shape), values.dtype), real=values
        )
        storage.on_write = partial(_write_values, view, ids, values, values.clone())
        return View.of(storage)

    def real(view: View) -> Any:
        if not view.is_sparse:
            return read(view)
        if name in (*_ABOUT_KIND, "is_coalesced", "sparse_dim", "dense_dim"):
            rows = torch.empty(0, view.shape[1], dtype=view.dtype, device=view.device)
            return sparse_rows(rows.new_empty(0, dtype=torch.int64), rows, view.shape)  # type: ignore[arg-type]
        return sparse_rows(*read_sparse(view), view.shape)  # type: ignore[arg-type]

    is_noop = name in _CONVERSIONS and _convert(call) is view
    return view if is_noop else _with(real, call)


def _write_values(gradient: View, ids: Tensor, values: Tensor, sent: Tensor) -> None:
    writes.write_rows(gradient.storage, ids, sent, values)
    sent.copy_(values)


def _constant_init(call: Call) -> Any:
    view = call.kwargs["tensor"]
    return Instead(Call(Tensor.fill_, "fill_", (view.detach(), call.kwargs["val"]), {}), view)


_STRUCTURAL: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(_ABOUT_SHAPE, partial(_with, View.twin)),
    **dict.fromkeys(_ABOUT_KIND, _about_kind),
    **dict.fromkeys(_VIEWS, _view),
    **dict.fromkeys(("__getitem__", "__setitem__"), _item),
    **dict.fromkeys(("detach", "data"), _detach),
    **dict.fromkeys(("to_dense", "resolve_conj", "resolve_neg", "conj", "real", "share_memory_"), _itself),
}
HANDLERS: dict[str, Callable[[Call], Any]] = {
    **{name: partial(_as_autocast_would, handler) for name, handler in (maps.HANDLERS | reductions.HANDLERS).items()},
    **indexing.HANDLERS,
    **dict.fromkeys(_CONVERSIONS, _convert),
    **dict.fromkeys((*_FILLED_LIKE, "rand_like", "randn_like", "randint_like"), _like),
    **dict.fromkeys(writes.RANDOM_FILLS, writes.random_fill),
    "clone": _clone,
    "constant_": _constant_init,
}
