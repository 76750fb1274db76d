"""What people do with scores before they consume them. Each step gives a new state, or None if it needs real values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.nn.pending import plain
from lightning_shard.nn.scores.product import Product
from lightning_shard.nn.scores.state import State
from lightning_shard.nn.view.reads import read
from lightning_shard.nn.view.refs import Call, Ref
from lightning_shard.remote.service import Service

_FEW_MASKED = 8  # a mask of single scores is kept as ids if it covers at most one in this many


def _on(call: Call, first: Any) -> Any:
    return call.func(first, *call.args[1:], **call.kwargs)


def _rearranged(state: State, places: Tensor, axis: int) -> State:
    """`places` has, in the new leading shape, each query's number in the old one."""
    product = state.product.flat().each_query(lambda tensor: tensor[places.reshape(-1)].view(*places.shape, -1))
    return replace(state, product=product, axis=axis)


def _numbers(state: State) -> Tensor:
    return torch.arange(torch.Size(state.leading).numel(), device=state.product.queries.device).view(state.leading)


def view(state: State, call: Call) -> State | None:
    """A slice or a change of order, tried on two stand-ins: one that shows the rows, and one that shows the queries."""
    strides = [int(dim == state.axis) for dim in range(len(state.shape))]
    of_rows = _on(call, torch.empty(state.product.count, device="meta").as_strided(state.shape, strides))
    axes = [dim for dim, step in enumerate(of_rows.stride()) if step and of_rows.shape[dim] > 1]
    if len(axes) != 1 or of_rows.stride(axes[0]) != 1 or not of_rows.numel():
        return None
    kept = range(of_rows.storage_offset(), of_rows.storage_offset() + of_rows.shape[axes[0]])
    if state.is_log_softmax and len(kept) < state.product.count:
        return None
    places = _on(call, _numbers(state).unsqueeze(state.axis).expand(state.shape)).select(axes[0], 0)
    return _rearranged(replace(state, product=state.product.narrow(kept)), places, axes[0])


def reshape(state: State, call: Call) -> State | None:
    shaped = _on(call, torch.empty(state.shape, dtype=state.dtype, device="meta"))
    if not state.is_last or shaped.shape[-1:] != state.shape[-1:] or shaped.dtype != state.dtype:
        return None
    product = state.product.each_query(lambda tensor: tensor.reshape(*shaped.shape[:-1], tensor.shape[-1]))
    return replace(state, product=product, axis=shaped.dim() - 1)


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def is_basic(index: Any) -> bool:
    kinds = (Integral, slice, type(None), type(...))
    return all(isinstance(part, kinds) and not isinstance(part, bool) for part in _parts(index))


def _spelled_out(state: State, index: Any) -> list[Any] | None:
    """The index of the leading dimensions, then that of the rows."""
    parts = list(_parts(index))
    if not state.is_last or any(part is None or isinstance(part, Ref) for part in parts):
        return None
    taken = sum(x.dim() if isinstance(x, Tensor) and x.dtype == torch.bool else x is not ... for x in parts)
    gap = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    parts[gap : gap + 1] = [slice(None)] * (len(state.shape) - taken)
    return parts


def _is_all(part: Any) -> bool:
    return isinstance(part, slice) and part == slice(None)


def get_item(state: State, call: Call) -> State | None:
    if is_basic(call.args[1]):
        return view(state, call)
    parts = _spelled_out(state, call.args[1])
    if not parts or not _is_all(parts[-1]):
        return None
    places = _numbers(state)[tuple(parts[:-1])]
    product = state.product.flat().each_query(lambda tensor: tensor[places])
    return replace(state, product=product, axis=places.dim())


def convert(state: State, call: Call) -> State | None:
    sample = state.product.queries.new_empty(0, dtype=state.dtype)
    result = _on(call, sample)
    if not isinstance(result, Tensor) or result.device != sample.device or not result.is_floating_point():
        return None
    is_coarser = result.dtype.itemsize < state.product.dtype.itemsize
    product = replace(state.product, dtype=result.dtype) if is_coarser else state.product
    return state if result is sample else replace(state, product=product, dtype=result.dtype)


def log_softmax(state: State, call: Call) -> State | None:
    dim = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim")
    if not state.is_axis(dim):
        return None
    sample = state.product.queries.new_zeros([1] * len(state.shape), dtype=state.dtype)
    return replace(state, dtype=_on(call, sample).dtype, is_log_softmax=True)


def _aligned(state: State, other: Any) -> Any:
    """A tensor with as many dimensions as the scores, the rows' last. None if it would make them larger."""
    ndim = len(state.shape)
    if not isinstance(other, Tensor) or other.dim() > ndim:
        return None
    other = plain(other)[(None,) * (ndim - other.dim())]
    fits = all(size in (1, own) for size, own in zip(other.shape, state.shape, strict=True))
    return other.movedim(state.axis, -1) if fits else None


def _promoted(state: State, call: Call, other: Any) -> torch.dtype:
    like = torch.empty(other.shape, dtype=other.dtype, device="meta") if isinstance(other, Ref | Tensor) else other
    is_in_place = call.name.endswith("_") and not call.name.endswith("__")
    return state.dtype if is_in_place else torch.result_type(torch.empty(1, dtype=state.dtype, device="meta"), like)


def scale(state: State, call: Call) -> State | None:
    """By a temperature: one number, or one a query, learned or not."""
    is_division = "div" in call.name
    if state.is_log_softmax or call.kwargs or len(call.args) > 2 or (is_division and call.args[0] is not state):
        return None
    factor: Any
    factor = given = next((other for other in call.args if other is not state), -1 if "neg" in call.name else None)
    if not isinstance(factor, Real):
        if (factor := _aligned(state, factor)) is None or factor.shape[-1] != 1 or factor.is_complex():
            return None
        factor = (factor.reshape(()) if factor.numel() == 1 else factor).to(state.product.queries.device, copy=True)
    is_constant = isinstance(factor, Real) or not (factor.dim() or factor.requires_grad)
    product = state.product.scaled(lambda x: (x.div(factor) if is_division else x.mul(factor)).to(x.dtype), is_constant)
    return None if product is None else replace(state, product=product, dtype=_promoted(state, call, given))


def add(state: State, call: Call) -> State | None:
    """A bias for each row, or a mask of zeros and minus infinities."""
    others = [other for other in call.args if other is not state]
    if state.is_log_softmax or call.kwargs or len(call.args) != 2 or len(others) != 1:
        return None
    (other,), product = others, state.product
    if isinstance(other, Ref):
        is_row = state.is_last and len(other.shape) <= len(state.shape) and other.numel == other.shape[-1]
        changed = with_bias(product, other) if other.shape and is_row else None
    elif (aligned := _aligned(state, other)) is None or aligned.shape[-1] != product.count:
        changed = None
    elif aligned.numel() == product.count:
        changed = with_bias(product, other)
    elif not aligned.requires_grad and ((aligned == 0) | (aligned == -torch.inf)).all():
        changed = _masked(state, aligned != 0, -torch.inf)
    else:
        changed = None
    return None if changed is None else replace(state, product=changed, dtype=_promoted(state, call, other))


def with_bias(product: Product, bias: Tensor | Ref) -> Product | None:
    """`bias` has one element a row. A gradient can reach it if it is sharded too, or if it is a dense parameter."""
    if (bias.numel if isinstance(bias, Ref) else bias.numel()) != product.count:
        return None
    service = product.rows.service if isinstance(product.rows, Ref) and not product.rows.is_here else None
    if isinstance(bias, Ref):
        column = bias.viewed_as(bias.twin().view(-1))
        if column.is_row_first and column.cell.real is None and column.service is service:
            return product.with_bias(column.derive(column.as_node()))
        bias = read(column)
    is_learned, values = bias.requires_grad and torch.is_grad_enabled(), plain(bias).reshape(-1)
    if is_learned:
        name = _name_of(service, bias) if service else None
        return product.with_bias(values.clone(), name) if name or service is None else None
    is_masked, values = values == -torch.inf, values.detach()
    if is_masked.any():
        product, values = (
            product.with_columns(is_masked.nonzero().squeeze(1), -torch.inf),
            values.masked_fill(is_masked, 0),
        )
    return product.with_bias(values.clone()) if values.any() else product


def _name_of(service: Service, bias: Tensor) -> str | None:
    if not bias.is_leaf or compat.has_gradient_hooks(bias) or compat.in_backward_optimizers(bias):
        return None
    return next((name for name, parameter in service.arrays.dense_parameters().items() if parameter is bias), None)


def _number(value: Any) -> float | None:
    is_scalar = isinstance(value, Tensor) and not value.dim() and not value.requires_grad
    return float(value) if is_scalar or isinstance(value, Real) else None


def _masked(state: State, mask: Tensor, value: float) -> Product | None:
    """`mask` is `_aligned`."""
    product = state.product
    if mask.numel() == product.count:
        return product.with_columns(mask.reshape(-1).nonzero().squeeze(1), value)
    mask = mask.expand(*state.leading, -1)
    if not mask.numel() or mask.count_nonzero() * _FEW_MASKED > max(mask.numel(), 1 << 20):
        return None
    queries, ids = mask.reshape(-1, product.count).nonzero().unbind(1)
    return _with_pairs(state, queries, ids, value)


def _with_pairs(state: State, queries: Tensor, ids: Tensor, value: float) -> Product | None:
    queries, order = queries.sort(stable=True)
    counts = torch.bincount(queries, minlength=torch.Size(state.leading).numel())
    padded = ids.new_full((len(counts), int(counts.max()) if len(counts) else 0), -1)
    padded[queries, torch.arange(len(ids), device=ids.device) - (counts.cumsum(0) - counts)[queries]] = ids[order]
    return state.product.with_singles(padded.view(*state.leading, padded.shape[1]), value)


def masked_fill(state: State, call: Call) -> State | None:
    given = dict(zip(("mask", "value"), call.args[1:], strict=False)) | call.kwargs
    mask, value = _aligned(state, given.get("mask")), _number(given.get("value"))
    if state.is_log_softmax or mask is None or value is None or mask.shape[-1] != state.product.count:
        return None
    return state.having(_masked(state, mask, value)) if mask.dtype == torch.bool else None


def _checked(state: State, ids: Any, lowest: int) -> Tensor | None:
    """None for a bad id, so that torch raises its own error."""
    ids = torch.as_tensor(plain(ids) if isinstance(ids, Tensor) else ids, device=state.product.queries.device)
    if ids.dtype == torch.bool and ids.shape == (state.product.count,):
        return ids.nonzero().squeeze(1)
    is_valid = ids.dtype in (torch.int64, torch.int32) and not ((ids < lowest) | (ids >= state.product.count)).any()
    return ids.long() % state.product.count if is_valid else None


def fill_by_index(state: State, call: Call) -> State | None:
    """`scatter` or `index_fill` along the rows, with one value."""
    given = dict(zip(("dim", "index", "value"), call.args[1:], strict=False)) | call.kwargs
    value, index = _number(given.get("value")), given.get("index")
    if state.is_log_softmax or len(given) != 3 or value is None or not state.is_axis(given.get("dim")):
        return None
    if not isinstance(index, Tensor) or (ids := _checked(state, index, 0)) is None:
        return None
    if "index_fill" in call.name:
        return state.having(state.product.with_columns(ids, value))
    is_whole = ids.dim() == len(state.shape) and ids.shape == state.shape_with(ids.shape[state.axis])
    return state.having(state.product.with_singles(ids.movedim(state.axis, -1), value)) if is_whole else None


def set_item(state: State, call: Call) -> State | None:
    parts, value, count = _spelled_out(state, call.args[1]), _number(call.args[2]), state.product.count
    if state.is_log_softmax or not parts or value is None:
        return None
    *leading, last = parts
    if isinstance(last, Tensor) and last.dtype == torch.bool and last.shape == state.shape:
        return state.having(_masked(state, last, value))
    ids = _checked(state, torch.arange(count, device="cpu")[last] if isinstance(last, slice) else last, -count)
    if ids is None:
        return None
    if all(map(_is_all, leading)):
        return state.having(state.product.with_columns(ids, value))
    if ids.numel() * _FEW_MASKED > max(count, 1 << 10) and isinstance(last, slice):
        return None
    rows = torch.arange(count, device=ids.device).expand(state.shape)[tuple(parts)]
    queries = _numbers(state)[..., None].expand(state.shape)[tuple(parts)]
    return state.having(_with_pairs(state, queries.reshape(-1), rows.reshape(-1), value))


Step = Callable[[State, Call], State | None]
VIEWS: dict[str, Step] = {
    **dict.fromkeys(("t", "T", "mT", "transpose", "permute", "movedim", "swapaxes", "squeeze", "unsqueeze"), view),
    **dict.fromkeys(("select", "narrow"), view),
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten"), reshape),
    **dict.fromkeys(("contiguous", "clone"), lambda state, _: state),
    **dict.fromkeys(("detach", "data"), lambda state, _: state.having(state.product.detach())),
    "__getitem__": get_item,
}
CHANGES: dict[str, Step] = {
    **dict.fromkeys(("mul", "multiply", "__mul__", "__rmul__", "div", "divide", "true_divide", "__truediv__"), scale),
    **dict.fromkeys(("add", "__add__", "__radd__"), add),
    **dict.fromkeys(("to", "type", "type_as", "float", "double", "half", "bfloat16"), convert),
    **dict.fromkeys(("scatter", "index_fill"), fill_by_index),
    "neg": scale,
    "masked_fill": masked_fill,
    "log_softmax": log_softmax,
    "__setitem__": set_item,
}
