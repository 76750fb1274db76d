"""Sums, norms and extremes. Each rank reduces its own rows, and a few numbers travel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from lightning_shard.weight import maps
from lightning_shard.weight.maps import Named, method
from lightning_shard.weight.reads import reduce_rows
from lightning_shard.weight.views import Call, Handler, View

Dims = tuple[int, ...]

# The arguments after the first, in their order.
_PARAMETERS = {
    **dict.fromkeys(("sum", "mean", "amax", "amin", "any", "all"), ("dim", "keepdim")),
    **dict.fromkeys(("var", "std"), ("dim", "unbiased", "keepdim")),
    **dict.fromkeys(("linalg_vector_norm", "linalg_norm"), ("ord", "dim", "keepdim")),
    **dict.fromkeys(("max", "min"), ()),
    "norm": ("p", "dim", "keepdim"),
    "count_nonzero": ("dim",),
}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # which torch takes too
_EXTREMES = {"max": "amax", "amax": "amax", "min": "amin", "amin": "amin"}


def _reduce(call: Call) -> object:
    view = call.first
    if call.name in ("max", "min") and len(call.args) == 2 and isinstance(call.args[1], View | Tensor):
        return maps.pointwise(call)
    if not isinstance(view, View) or view.is_here or view.is_few_rows or not view.shape:
        return NotImplemented
    options = _options(call)
    if options is None:
        return NotImplemented
    ndim = len(view.shape)
    dims = _dims(options.get("dim"), ndim)
    if dims is None:
        return NotImplemented
    if 0 not in dims:
        return maps.row_wise(call)

    shape = _reduced_shape(view.shape, dims, bool(options.get("keepdim")))
    if not view.is_row_first:
        if len(dims) < ndim or not view.is_cover:
            return NotImplemented
        view = view.derive(view.spanned)  # every element is reduced, so their order does not matter
        dims = tuple(range(len(view.shape)))
    if "dtype" in options:
        view = method("to", view, options["dtype"])
    result = _over_rows(call.name, view, dims, options, is_matrix=ndim == 2 and len(dims) == 2)
    return NotImplemented if result is None else result.view(shape)


def _options(call: Call) -> dict[str, Any] | None:
    """The arguments after the first, by name. None if there is one that is not understood here."""
    parameters = _PARAMETERS[call.name]
    positional = call.args[1:]
    options = dict(zip(parameters, positional, strict=False))
    for name, value in call.kwargs.items():
        if value is not None:
            options[_NUMPY_NAMES.get(name, name)] = value
    if len(positional) > len(parameters) or not options.keys() <= {*parameters, "dtype", "correction"}:
        return None
    if isinstance(options.get("dim"), bool):  # `var(False)`
        options["unbiased"] = options.pop("dim")
    return options


def _dims(dim: object, ndim: int) -> Dims | None:
    """The reduced dimensions, counted from 0. None if they are invalid or empty, which functions treat differently."""
    if dim is None:
        return tuple(range(ndim))
    given: Sequence[object] = dim if isinstance(dim, tuple | list) else [dim]
    dims = []
    for item in given:
        if not isinstance(item, Integral) or not -ndim <= int(item) < ndim:
            return None
        dims.append(int(item) % ndim)
    return tuple(dims) or None


def _reduced_shape(shape: tuple[int, ...], dims: Dims, keepdim: bool) -> list[int]:
    if keepdim:
        return [1 if dim in dims else size for dim, size in enumerate(shape)]
    return [size for dim, size in enumerate(shape) if dim not in dims]


def _over_rows(name: str, view: View, dims: Dims, options: dict[str, Any], is_matrix: bool) -> Tensor | None:
    """A reduction over dimensions that include 0, with `keepdim=True`. None if it needs a gather."""
    count = math.prod(view.shape[dim] for dim in dims)
    if name == "count_nonzero":
        return _count_nonzero(view, dims)
    if name == "any":
        return _count_nonzero(view, dims) > 0
    if name == "all":
        return _count_nonzero(view, dims) == count
    if not view.dtype.is_floating_point:
        if name != "sum":
            return None
        return _sum(view, dims).to(options.get("dtype", torch.int64))

    if name == "sum":
        result = _sum(view, dims)
    elif name == "mean":
        result = _sum(view, dims) / count
    elif name in _EXTREMES:
        result = _extreme(view, dims, _EXTREMES[name])
    elif name in ("var", "std"):
        correction = options.get("correction", int(options.get("unbiased", True)))
        result = _variance(view, dims, count, correction)
        if name == "std":
            result = _root(result, 2)
    else:
        order = options.get("p", options.get("ord"))
        if order in (None, "fro"):
            order = 2
        elif name == "linalg_norm" and is_matrix:  # a matrix norm, which is not a function of the elements alone
            return None
        if isinstance(order, str) or -math.inf < order < 1:
            return None
        result = _norm(view, dims, order)
    return result.to(view.dtype)


def _sum(view: View, dims: Dims) -> Tensor:
    """In float64."""
    return reduce_rows(view, "sum").unsqueeze(0).sum(dims, keepdim=True)


def _count_nonzero(view: View, dims: Dims) -> Tensor:
    return _sum(method("ne", view, 0), dims).long()


def _extreme(view: View, dims: Dims, operation: str) -> Tensor:
    by_column = reduce_rows(view.detach(), operation).unsqueeze(0)
    best = getattr(torch, operation)(by_column, dims, keepdim=True)
    if not view.needs_gradient_now:
        return best
    # The same value as a mean of the elements that equal it, so that ties share the gradient as in torch.
    is_best = method("eq", view, best.to(view.dtype))
    return _sum(method("where", view, is_best, 0.0), dims) / _sum(is_best, dims)


def _variance(view: View, dims: Dims, count: int, correction: float) -> Tensor:
    mean = (_sum(view.detach(), dims) / count).to(view.dtype)  # whose own gradient would cancel
    squares = _powers(method("sub", view, mean), 2)
    return _sum(squares, dims) / max(0, count - correction)


def _norm(view: View, dims: Dims, order: float) -> Tensor:
    if order == math.inf:
        return _extreme(method("abs", view), dims, "amax")
    if order == -math.inf:
        return _extreme(method("abs", view), dims, "amin")
    return _root(_sum(_powers(view, order), dims), order)


def _power(values: Tensor, order: float) -> Tensor:
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return values.square() if order == 2 else values.abs().pow(order)


def _powers(view: View, order: float) -> View:
    result = maps.apply(_power, (view, float(order)), {})
    assert result is not None
    return result


def _root(total: Tensor, order: float) -> Tensor:
    """Its gradient at 0 is 0, as a norm's is."""
    is_zero = total == 0
    return total.masked_fill(is_zero, 1).pow(1 / order).masked_fill(is_zero, 0)


# Functions of two tensors, as an element-wise function and then a reduction


def _has_equal_shapes(call: Call) -> bool:
    return len(call.args) >= 2 and call.args[0].shape == call.args[1].shape


def _given_options(call: Call) -> dict[str, object]:
    return {name: value for name, value in call.kwargs.items() if value is not None}


def _reduce_with(name: str, view: View | None, *args: object, **kwargs: object) -> object:
    if view is None:
        return NotImplemented
    return _reduce(Call(getattr(torch, name), name, (view, *args), kwargs))


def _compare(call: Call) -> object:
    """`equal` or `allclose`."""
    if not _has_equal_shapes(call):
        return NotImplemented
    comparison = Named("torch", "eq" if call.name == "equal" else "isclose")
    result = _reduce_with("all", maps.apply(comparison, call.args, _given_options(call)))
    return NotImplemented if result is NotImplemented else bool(result)


def _difference(call: Call) -> View | None:
    pair = call.args[:2]
    if not _has_equal_shapes(call) or not all(tensor.dtype.is_floating_point for tensor in pair):
        return None
    return maps.apply(Named("torch", "sub"), pair, {})


def _dist(call: Call) -> object:
    return _reduce_with("norm", _difference(call), *call.args[2:], **_given_options(call))


def _loss(call: Call) -> object:
    """`mse_loss` or `l1_loss`."""
    options = _given_options(call)
    reduction = options.pop("reduction", "mean")
    if len(call.args) > 2 or options or reduction not in ("mean", "sum"):
        return NotImplemented
    difference = _difference(call)
    if difference is None:
        return NotImplemented
    errors = method("square" if call.name == "mse_loss" else "abs", difference)
    return _reduce_with(str(reduction), errors)


def _dot(call: Call) -> object:
    if len(call.args) != 2 or call.kwargs or not _has_equal_shapes(call):
        return NotImplemented
    first, second = call.args
    if len(first.shape) != 1 or first.dtype != second.dtype:
        return NotImplemented
    return _reduce_with("sum", maps.apply(Named("torch", "mul"), call.args, {}))


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(_PARAMETERS, _reduce),
    **dict.fromkeys(("equal", "allclose"), _compare),
    **dict.fromkeys(("mse_loss", "l1_loss"), _loss),
    "dist": _dist,
    "dot": _dot,
}
