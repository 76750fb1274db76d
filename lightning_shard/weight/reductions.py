"""Sums, norms and extremes. Each rank reduces its own rows, and a few numbers travel."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from lightning_shard.weight import maps
from lightning_shard.weight.maps import Named, method
from lightning_shard.weight.reads import reduce_rows
from lightning_shard.weight.views import Call, View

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
_NUMPYS = {"axis": "dim", "keepdims": "keepdim"}  # names that torch takes too


def _reduce(call: Call) -> Any:
    names, (view, *rest) = _PARAMETERS[call.name], call.args or (None,)
    if call.name in ("max", "min") and len(rest) == 1 and isinstance(rest[0], View | Tensor):
        return maps.pointwise(call)
    given = dict(zip(names, rest, strict=False)) | {
        _NUMPYS.get(k, k): v for k, v in call.kwargs.items() if v is not None
    }
    if not isinstance(view, View) or view.is_here or view.is_few_rows or not view.shape:
        return NotImplemented
    if len(rest) > len(names) or not given.keys() <= {*names, "dtype", "correction"}:
        return NotImplemented
    if isinstance(given.get("dim"), bool):  # `var(False)`
        given["unbiased"] = given.pop("dim")
    dim, ndim = given.get("dim"), len(view.shape)
    dims: Any = range(ndim) if dim is None else dim if isinstance(dim, tuple | list) else (dim,)
    if not dims or not all(isinstance(dim, Integral) and -ndim <= int(dim) < ndim for dim in dims):
        return NotImplemented  # functions differ in what no dimensions mean
    dims = tuple(int(dim) % ndim for dim in dims)
    if 0 not in dims:
        return maps.row_wise(call)
    shape = [
        1 if dim in dims else size for dim, size in enumerate(view.shape) if given.get("keepdim") or dim not in dims
    ]
    if not view.is_row_first:
        if len(dims) < ndim or not view.is_cover:
            return NotImplemented
        view = view.derive(view.spanned)
        dims = tuple(range(len(view.shape)))
    if "dtype" in given:
        view = method("to", view, given["dtype"])
    result = _over_rows(call.name, view, dims, given, is_matrix=ndim == 2 and len(dims) == 2)
    return result if result is NotImplemented else result.view(shape)


def _over_rows(name: str, view: View, dims: Dims, given: dict[str, Any], is_matrix: bool) -> Any:
    """With `keepdim=True`."""
    count, is_float = math.prod(view.shape[dim] for dim in dims), view.dtype.is_floating_point
    if name in ("any", "all", "count_nonzero"):
        found = _sum(method("ne", view, 0), dims).long()
        return found if name == "count_nonzero" else found > 0 if name == "any" else found == count
    if name == "sum":
        return _sum(view, dims).to(view.dtype if is_float else given.get("dtype", torch.int64))
    if not is_float:
        return NotImplemented
    if name == "mean":
        result = _sum(view, dims) / count
    elif name in ("max", "min", "amax", "amin"):
        result = _extreme(view, dims, f"a{name[-3:]}")
    elif name in ("var", "std"):
        mean = (_sum(view.detach(), dims) / count).to(view.dtype)  # whose own gradient would cancel
        freedom = max(0, count - given.get("correction", int(given.get("unbiased", True))))
        result = _sum(_powers(method("sub", view, mean), 2), dims) / freedom
        result = result if name == "var" else _root(result, 2)
    else:
        order = given.get("p", given.get("ord"))
        if name == "linalg_norm" and is_matrix and order not in (None, "fro"):
            return NotImplemented
        order = 2 if order in (None, "fro") else order
        if isinstance(order, str) or -math.inf < order < 1:
            return NotImplemented
        if math.isinf(order):
            result = _extreme(method("abs", view), dims, "amax" if order > 0 else "amin")
        else:
            result = _root(_sum(_powers(view, order), dims), order)
    return result.to(view.dtype)


def _sum(view: View, dims: Dims) -> Tensor:
    return reduce_rows(view, "sum").unsqueeze(0).sum(dims, keepdim=True)


def _extreme(view: View, dims: Dims, operation: str) -> Tensor:
    best = getattr(torch, operation)(reduce_rows(view.detach(), operation).unsqueeze(0), dims, keepdim=True)
    if not (view.tracks and torch.is_grad_enabled()):
        return best
    is_best = method("eq", view, best.to(view.dtype))  # ties share the gradient, as in torch
    return _sum(method("where", view, is_best, 0.0), dims) / _sum(is_best, dims)


def _power(values: Tensor, order: float) -> Tensor:
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return values.square() if order == 2 else values.abs().pow(order)


def _powers(view: View, order: float) -> View:
    result = maps.apply(_power, (view, float(order)), {})
    assert result is not None
    return result


def _root(total: Tensor, order: float) -> Tensor:
    """Whose gradient at 0 is 0, as a norm's is."""
    is_zero = total == 0
    return total.masked_fill(is_zero, 1).pow(1 / order).masked_fill(is_zero, 0)


def _of_pairs(call: Call) -> Any:
    """A comparison or distance: an element-wise function of two tensors, then a reduction."""
    pair, rest, options = call.args[:2], call.args[2:], {k: v for k, v in call.kwargs.items() if v is not None}
    if len(pair) < 2 or pair[0].shape != pair[1].shape:
        return NotImplemented
    if call.name in ("equal", "allclose"):
        same = maps.apply(Named("torch", "eq" if call.name == "equal" else "isclose"), call.args, options)
        result = NotImplemented if same is None else _reduce(Call(torch.all, "all", (same,), {}))
        return result if result is NotImplemented else bool(result)
    if not all(x.dtype.is_floating_point for x in pair):
        return NotImplemented
    difference = maps.apply(Named("torch", "sub"), pair, {})
    if difference is not None and call.name == "dist":
        return _reduce(Call(torch.norm, "norm", (difference, *rest), options))
    reduction = options.pop("reduction", "mean")
    if difference is None or rest or options or reduction not in ("mean", "sum"):
        return NotImplemented
    errors = method("square" if call.name == "mse_loss" else "abs", difference)
    return _reduce(Call(getattr(torch, reduction), reduction, (errors,), {}))


def _dot(call: Call) -> Any:
    pair = call.args
    if len(pair) != 2 or call.kwargs or len(pair[0].shape) != 1:
        return NotImplemented
    if (tuple(pair[0].shape), pair[0].dtype) != (tuple(pair[1].shape), pair[1].dtype):
        return NotImplemented
    products = maps.apply(Named("torch", "mul"), pair, {})
    return NotImplemented if products is None else _reduce(Call(torch.sum, "sum", (products,), {}))


HANDLERS: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(_PARAMETERS, _reduce),
    **dict.fromkeys(("equal", "allclose", "dist", "mse_loss", "l1_loss"), _of_pairs),
    "dot": _dot,
}
