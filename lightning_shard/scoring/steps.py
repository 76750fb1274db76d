"""What people do with scores before they consume them. Each step gives a new state, or None if it needs real values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.lookup.pending import plain
from lightning_shard.scoring.product import Mask, Product
from lightning_shard.scoring.state import State
from lightning_shard.weight.reads import read
from lightning_shard.weight.remote.service import Service
from lightning_shard.weight.views import Call, View

_FEW_MASKED = 8  # a mask of single scores is kept as ids if it covers at most one in this many


def _on(call: Call, first: Any) -> Any:
    return call.func(first, *call.args[1:], **call.kwargs)


def _rearranged(state: State, places: Tensor, axis: int) -> State:
    """`places` has, in the new leading shape, each query's number in the old one."""
    return state.flat().each_query(lambda tensor: tensor[places], axis)


def _numbers(state: State) -> Tensor:
    return torch.arange(torch.Size(state.leading).numel(), device=state.product.queries.device).view(state.leading)


def stand_ins(state: State) -> tuple[Tensor, Tensor]:
    """Shaped like the scores, and without their memory: the number of each one's query, and its id."""
    ids = torch.arange(state.product.count, device=state.product.queries.device)
    ids = ids.expand(*state.leading, -1).movedim(-1, state.axis)
    return _numbers(state).unsqueeze(state.axis).expand(state.shape), ids


def view(state: State, call: Call) -> State | None:
    """A slice or a change of order, tried on two stand-ins: one that shows the rows, and one that shows the queries."""
    strides = [int(dim == state.axis) for dim in range(len(state.shape))]
    of_rows = _on(call, torch.empty(state.product.count, device="meta").as_strided(state.shape, strides))
    axes = [dim for dim, step in enumerate(of_rows.stride()) if step and of_rows.shape[dim] > 1]
    if len(axes) != 1 or of_rows.stride(axes[0]) != 1:
        return None
    kept = range(of_rows.storage_offset(), of_rows.storage_offset() + of_rows.shape[axes[0]])
    if state.is_log_softmax and len(kept) < state.product.count:
        return None
    places = _on(call, _numbers(state).unsqueeze(state.axis).expand(state.shape)).select(axes[0], 0)
    return _rearranged(state.narrow(kept), places, axes[0])


def reshaped(state: State, shape: tuple[int, ...]) -> State | None:
    """If the rows still have a dimension of their own."""

    def around(sizes: tuple[int, ...], dim: int) -> tuple[int, int, int]:
        return math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])

    axes = [dim for dim in range(len(shape)) if around(shape, dim) == around(state.shape, state.axis)]
    if not axes:
        return None
    leading = (*shape[: axes[-1]], *shape[axes[-1] + 1 :])
    return state.each_query(lambda tensor: tensor.reshape(*leading, tensor.shape[-1]), axes[-1])


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def is_basic(index: Any) -> bool:
    kinds = (Integral, slice, type(None), type(...))
    return all(isinstance(part, kinds) and not isinstance(part, bool) for part in _parts(index))


def _spelled_out(state: State, index: Any) -> list[Any] | None:
    """The index of the leading dimensions, then that of the rows."""
    parts = list(_parts(index))
    if not state.is_last or any(part is None or isinstance(part, View) for part in parts):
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
    if not parts or not isinstance(parts[-1], slice):
        return None
    kept = range(state.product.count)[parts[-1]]
    if kept.step != 1 or len(kept) < (state.product.count if state.is_log_softmax else 1):
        return None
    places = _numbers(state)[tuple(parts[:-1])]
    return _rearranged(state.narrow(kept), places, places.dim())


def convert(state: State, call: Call) -> State | None:
    sample = state.product.queries.new_empty(0, dtype=state.dtype)
    result = _on(call, sample)
    if not isinstance(result, Tensor) or result.device != sample.device or not result.is_floating_point():
        return None
    if result.dtype.itemsize < state.product.dtype.itemsize:
        return state.with_new_values(product=replace(state.product, dtype=result.dtype), dtype=result.dtype)
    return state if result is sample else replace(state, dtype=result.dtype)


def softmax(state: State, call: Call) -> State | None:
    """Or `log_softmax`."""
    dim = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim")
    if state.after or not state.is_axis(dim):
        return None
    sample = state.product.queries.new_zeros([1] * len(state.shape), dtype=state.dtype)
    after = (torch.exp,) if call.name == "softmax" else ()
    return state.with_new_values(dtype=_on(call, sample).dtype, is_log_softmax=True, after=after)


def exp_or_neg(state: State, call: Call) -> State | None:
    if not state.is_log_softmax or call.kwargs:
        return scale(state, call) if "neg" in call.name else None
    if "neg" in call.name:
        return state.with_new_values(after=(*state.after, torch.neg))
    dtype = call.func(state.product.queries.new_zeros(1, dtype=state.dtype)).dtype
    return state.with_new_values(after=(*state.after, torch.exp), dtype=dtype)


def _aligned(state: State, other: Any) -> Any:
    """A tensor with as many dimensions as the scores, the rows' last. None if it would make them larger."""
    ndim = len(state.shape)
    if not isinstance(other, Tensor) or other.dim() > ndim:
        return None
    other = plain(other)[(None,) * (ndim - other.dim())]
    fits = all(size in (1, own) for size, own in zip(other.shape, state.shape, strict=True))
    return other.movedim(state.axis, -1) if fits else None


def _promoted(state: State, call: Call, other: Any) -> torch.dtype:
    like = torch.empty(other.shape, dtype=other.dtype, device="meta") if isinstance(other, View | Tensor) else other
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
    return None if product is None else state.with_new_values(product=product, dtype=_promoted(state, call, given))


def add(state: State, call: Call) -> State | None:
    """A bias for each row, or a mask of zeros and minus infinities."""
    others = [other for other in call.args if other is not state]
    if state.is_log_softmax or call.kwargs or len(call.args) != 2 or len(others) != 1:
        return None
    (other,), product = others, state.product
    if isinstance(other, View):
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
    if changed is None:
        return None
    result = replace(state, product=changed, dtype=_promoted(state, call, other))
    return result if changed.bias is product.bias else result.with_new_values()


def subtract(state: State, call: Call) -> State | None:
    """A constant bias, such as the logarithm of each item's popularity."""
    other = call.args[-1]
    if len(call.args) != 2 or not isinstance(other, Tensor) or not other.is_floating_point():
        return None
    return add(state, call._replace(args=(state, -plain(other))))


def with_bias(product: Product, bias: Tensor | View) -> Product | None:
    """`bias` has one element a row. A gradient can reach it if it is sharded too, or if it is a dense parameter."""
    if (bias.numel if isinstance(bias, View) else bias.numel()) != product.count:
        return None
    service = product.rows.service if isinstance(product.rows, View) and not product.rows.is_here else None
    if isinstance(bias, View):
        column = bias.viewed_as(bias.twin().view(-1))
        if column.is_row_first and column.storage.real is None and column.service is service:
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
    if not bias.is_leaf or compat.with_gradient_hooks([bias]) or compat.in_backward_optimizers(bias):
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
    if mask.count_nonzero() * _FEW_MASKED > max(mask.numel(), 1 << 20):
        return None
    queries, ids = mask.reshape(-1, product.count).nonzero().unbind(1)
    return _with_pairs(state, queries, ids, value)


def _with_pairs(state: State, queries: Tensor, ids: Tensor, value: float) -> Product:
    queries, order = queries.sort(stable=True)
    counts = torch.bincount(queries, minlength=torch.Size(state.leading).numel())
    padded = ids.new_full((len(counts), int(counts.max()) if len(counts) else 0), -1)
    padded[queries, torch.arange(len(ids), device=ids.device) - (counts.cumsum(0) - counts)[queries]] = ids[order]
    return _with_singles(state, padded.view(*state.leading, padded.shape[1]), value)


def _with_singles(state: State, ids: Tensor, value: float) -> Product:
    """`ids` is [..., any], with -1 for none. The last write to a score wins."""
    new, old = Mask(ids.clone(), torch.full_like(ids, value, dtype=torch.float64)), state.product.singles
    if old is None:
        return replace(state.product, singles=new)
    if ((old.values != value) & (old.ids >= 0)).any():
        first = _numbers(state)[..., None] * state.product.count
        old = old._replace(ids=old.ids.masked_fill(torch.isin(first + old.ids, (first + ids)[ids >= 0]), -1))
    ids, values = (torch.cat(parts, -1) for parts in zip(old, new, strict=True))
    # Drop the padding, or a loop that masks one query at a time would pad each to the length of all together.
    longest = int((ids >= 0).sum(-1).max()) if ids.numel() else 0
    order = (ids < 0).argsort(dim=-1, stable=True)[..., :longest]
    return replace(state.product, singles=Mask(ids.gather(-1, order), values.gather(-1, order)))


def masked_fill(state: State, call: Call) -> State | None:
    given = dict(zip(("mask", "value"), call.args[1:], strict=False)) | call.kwargs
    mask, value = _aligned(state, given.get("mask")), _number(given.get("value"))
    if state.is_log_softmax or mask is None or value is None or mask.shape[-1] != state.product.count:
        return None
    return state.having(_masked(state, mask, value)) if mask.dtype == torch.bool else None


def where(state: State, call: Call) -> State | None:
    """Between the scores and one value."""
    if len(call.args) != 3 or call.kwargs:
        return None
    mask, kept, other = (call.args[1], state, call.args[2]) if call.args[0] is state else call.args
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        return None
    return masked_fill(state, call._replace(args=(state, ~mask, other) if kept is state else (state, mask, kept)))


def _checked(state: State, ids: Any, lowest: int) -> Tensor | None:
    """None for a bad id, so that torch raises its own error."""
    ids = torch.as_tensor(plain(ids) if isinstance(ids, Tensor) else ids, device=state.product.queries.device)
    if ids.dtype == torch.bool and ids.shape == (state.product.count,):
        return ids.nonzero().squeeze(1)
    is_integer = ids.dtype in (torch.int64, torch.int32) or not ids.numel()  # an empty list gives floats
    is_valid = is_integer and not ((ids < lowest) | (ids >= state.product.count)).any()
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
    return state.having(_with_singles(state, ids.movedim(state.axis, -1), value)) if is_whole else None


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
    queries, rows = (stand_in[tuple(parts)] for stand_in in stand_ins(state))
    return state.having(_with_pairs(state, queries.reshape(-1), rows.reshape(-1), value))


Step = Callable[[State, Call], State | None]
VIEWS: dict[str, Step] = {
    **dict.fromkeys(("t", "T", "mT", "transpose", "permute", "movedim", "swapaxes", "squeeze", "unsqueeze"), view),
    **dict.fromkeys(("select", "narrow"), view),
    **dict.fromkeys(("contiguous", "clone"), lambda state, _: state),
    **dict.fromkeys(("detach", "data"), lambda state, _: state.detach()),
    "__getitem__": get_item,
}
CHANGES: dict[str, Step] = {
    **dict.fromkeys(("mul", "multiply", "__mul__", "__rmul__", "div", "divide", "true_divide", "__truediv__"), scale),
    **dict.fromkeys(("add", "__add__", "__radd__"), add),
    **dict.fromkeys(("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu"), convert),
    **dict.fromkeys(("scatter", "index_fill"), fill_by_index),
    **dict.fromkeys(("sub", "subtract", "__sub__"), subtract),
    **dict.fromkeys(("softmax", "log_softmax"), softmax),
    **dict.fromkeys(("exp", "neg"), exp_or_neg),
    "where": where,
    "masked_fill": masked_fill,
    "__setitem__": set_item,
}
