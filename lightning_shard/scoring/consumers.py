"""Torch's functions that consume scores. Each returns `NotImplemented` if it needs real values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.lookup.pending import plain
from lightning_shard.scoring import reductions
from lightning_shard.scoring.product import Mask, Product
from lightning_shard.scoring.state import State
from lightning_shard.scoring.steps import stand_ins
from lightning_shard.weight.dispatch import dispatch
from lightning_shard.weight.views import Call, View

_LOSS = ("target", "weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")
REDUCTIONS = ("none", "mean", "sum")


def _arguments(call: Call, *names: str) -> dict[str, Any] | None:
    given = dict(zip(names, call.args[1:], strict=False)) | {k: v for k, v in call.kwargs.items() if v is not None}
    return given if len(call.args) <= len(names) + 1 and given.keys() <= set(names) else None


def _dtype_of(state: State, function: Callable[[Tensor], Tensor]) -> torch.dtype:
    """Of a function's result, which depends on autocast."""
    return function(state.product.queries.new_zeros(1, 1, dtype=state.dtype)).dtype


def loss(state: State, call: Call) -> Any:
    given = _arguments(call, *_LOSS) or {}
    targets, weights, smoothing = given.get("target"), given.get("weight"), given.get("label_smoothing", 0.0)
    reduction, is_normalized = given.get("reduction", "mean"), call.name == "cross_entropy" or state.is_log_softmax
    has_ids = isinstance(targets, Tensor) and targets.dtype == torch.int64 and targets.shape == state.leading
    if not has_ids or state.axis != min(1, len(state.leading)) or {"size_average", "reduce"} & given.keys():
        return NotImplemented
    if reduction not in REDUCTIONS or not 0 <= smoothing <= 1 or state.after:
        return NotImplemented
    if weights is not None and (not isinstance(weights, Tensor) or weights.shape != (state.product.count,)):
        return NotImplemented
    assert targets is not None
    dtype = _dtype_of(state, lambda scores: call.func(scores, targets.new_zeros(1)))
    with compat.without_autocast():
        inputs = (state.product.flat(), plain(targets).reshape(-1), given.get("ignore_index", -100), smoothing)
        if weights is not None and smoothing:
            losses = _weighted_smooth_loss(*inputs, reduction, plain(weights))
        else:
            losses = reductions.cross_entropy(*inputs, reduction, weights, is_normalized)
    return (losses.view(state.leading) if reduction == "none" else losses).to(dtype)


def _weighted_smooth_loss(
    product: Product, targets: Tensor, ignore_index: int, smoothing: float, reduction: str, weights: Tensor
) -> Tensor:
    """Each row's share of the smoothing has that row's class weight."""
    weights, counted = weights.to(product.wide), (targets != ignore_index).nonzero().squeeze(1)
    product, ids = product.each_query(lambda tensor: tensor[counted]), targets[counted]
    negated = reductions.cross_entropy(product, ids, ignore_index, 0.0, "none", is_normalized=False)
    totals = reductions.logsumexp(product)
    spread = totals * weights.mean() - reductions.mean_score(_times_each_row(product, weights))
    losses = (1 - smoothing) * weights[ids] * (totals + negated) + smoothing * spread
    if reduction == "none":
        return losses.new_zeros(len(targets)).index_copy(0, counted, losses)
    if reduction == "mean" and not len(losses):  # NaN with a zero gradient, as in torch
        return losses.sum() + torch.nan
    return losses.sum() / weights[ids].sum() if reduction == "mean" else losses.sum()


def _times_each_row(product: Product, factors: Tensor) -> Product:
    def times(rows: Tensor | View) -> Tensor | View:
        return dispatch(Call(Tensor.mul, "mul", (rows, factors.view(-1, *[1] * (len(rows.shape) - 1))), {}))

    bias = product.bias and product.bias._replace(values=times(product.bias.values), parameter=None)
    masks = (product.columns, product.singles)
    columns, singles = (mask and Mask(mask.ids, mask.values * factors[mask.ids]) for mask in masks)
    return replace(product, rows=times(product.rows), bias=bias, columns=columns, singles=singles)


def total(state: State, call: Call) -> Any:
    """`sum` or `mean` along the rows, as in label smoothing that is written out."""
    given = _arguments(call, "dim", "keepdim", "dtype") or {}
    if not state.is_axis(given.get("dim")) or torch.exp in state.after:
        return NotImplemented
    dtype = _dtype_of(state, lambda scores: call.func(scores, 1, dtype=given.get("dtype")))
    if not dtype.is_floating_point:
        return NotImplemented
    with compat.without_autocast():
        means = _normalized(state, reductions.mean_score(state.product.flat())[:, None])
        result = replace(state, dtype=dtype).finish(means * state.product.count if call.name == "sum" else means)
    return result.view(state.shape_with(1) if given.get("keepdim") else state.leading)


def logsumexp(state: State, call: Call) -> Any:
    given = _arguments(call, "dim", "keepdim") or {}
    dim = given.get("dim")
    if state.is_log_softmax or not state.is_axis(dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim):
        return NotImplemented
    dtype = _dtype_of(state, lambda scores: scores.logsumexp(1))
    with compat.without_autocast():
        totals = reductions.logsumexp(state.product.flat()).to(dtype)
    return totals.view(state.shape_with(1) if given.get("keepdim") else state.leading)


def _normalized(state: State, scores: Tensor, queries: Tensor | None = None) -> Tensor:
    """`scores` is [queries, some], or has a row for each number in `queries`."""
    if not state.is_log_softmax:
        return scores
    totals = reductions.logsumexp(state.product.flat())[:, None]
    return scores - (totals if queries is None else totals[queries])


def _handed_out(state: State, ids: Tensor, scores: Tensor, is_normalized: bool = False) -> Tensor:
    """Some scores of each query, as the tensor has them."""
    scores = scores if is_normalized else _normalized(state, scores)
    values = state.hand_out(state.first_keys.reshape(-1, 1) + ids, state.finish(scores))
    return state.unflatten(values).contiguous()


def topk(state: State, call: Call) -> Any:
    given = _arguments(call, "k", "dim", "largest", "sorted")
    if not given or "k" not in given or not state.is_axis(given.get("dim", -1)):
        return NotImplemented
    return torch.return_types.topk(_best(state, int(given["k"]), 1 if given.get("largest", True) else -1))


def _best(state: State, k: int, sign: int) -> tuple[Tensor, Tensor]:
    sign *= (-1) ** state.after.count(torch.neg)
    with compat.without_autocast():
        product = state.product.flat()
        values, ids = reductions.best(product if sign > 0 else product.scaled(torch.neg, True) or product, k)
        return _handed_out(state, ids, values * sign), state.unflatten(ids).contiguous()


def extreme(state: State, call: Call) -> Any:
    """`argmax`, `max` along a dimension, and their opposites."""
    given = _arguments(call, "dim", "keepdim")
    if given is None or not state.is_axis(
        given.get("dim", 0 if call.name[:3] == "arg" and not state.leading else None)
    ):
        return NotImplemented
    if call.name.startswith("arg"):
        state = state.detach().with_new_values(is_log_softmax=False)  # which keeps the order, and saves a pass
    shape = state.shape_with(1) if given.get("keepdim") else state.leading
    values, ids = (tensor.view(shape) for tensor in _best(state, 1, 1 if "max" in call.name else -1))
    return ids if call.name.startswith("arg") else getattr(torch.return_types, call.name)((values, ids))


def _is_few(state: State, count: int) -> bool:
    """Whether the rows for this many scores take less memory than all the scores would."""
    limit = max(state.product.count, 1 << 12) * state.first_keys.numel()
    return count * state.product.queries.shape[-1] <= limit


def gather(state: State, call: Call) -> Any:
    given = _arguments(call, "dim", "index") or {}
    ids = given.get("index")
    if not state.is_axis(given.get("dim")) or not isinstance(ids, Tensor) or ids.dim() != len(state.shape):
        return NotImplemented
    is_plain = ids.shape == state.shape_with(ids.shape[state.axis]) and ids.dtype == torch.int64
    if not is_plain or not _is_few(state, ids.numel()) or ((ids < 0) | (ids >= state.product.count)).any():
        return pick(state, call)
    with compat.without_autocast():
        ids = state.flatten(plain(ids))
        product = state.product.flat()
        scores = product.pick(ids)
        if state.is_log_softmax and ids.shape[1] == 1:  # as a loss, which keeps its gradient in low precision
            losses, _ = reductions.normalized_losses(product, ids[:, 0], scores[:, 0])
            return _handed_out(state, ids, -losses[:, None], is_normalized=True)
        return _handed_out(state, ids, scores)


def pick(state: State, call: Call) -> Any:
    """Any function that copies out a few scores. The same call on stand-ins shows which, or raises torch's error."""
    given = compat.tree_leaves((call.args[1:], call.kwargs))
    sizes = [int(x.count_nonzero()) if x.dtype == torch.bool else x.numel() for x in given if isinstance(x, Tensor)]
    if "out" in call.kwargs or any(isinstance(x, View) for x in given) or not _is_few(state, max(sizes, default=0)):
        return NotImplemented
    queries, ids = (call.func(stand_in, *call.args[1:], **call.kwargs) for stand_in in stand_ins(state))
    if not _is_few(state, ids.numel()):
        return NotImplemented
    with compat.without_autocast():
        shape, queries, ids = ids.shape, queries.reshape(-1), ids.reshape(-1, 1)
        chosen = state.flat().each_query(lambda tensor: tensor[queries], 1)
        values = state.finish(_normalized(state, chosen.product.pick(ids), queries))
        return state.hand_out(chosen.first_keys + ids, values.view(shape))


CONSUMERS: dict[str, Callable[[State, Call], Any]] = {
    **dict.fromkeys(("cross_entropy", "nll_loss"), loss),
    **dict.fromkeys(("argmax", "argmin", "max", "min"), extreme),
    **dict.fromkeys(("sum", "mean"), total),
    **dict.fromkeys(("take_along_dim", "index_select"), pick),
    "logsumexp": logsumexp,
    "topk": topk,
    "gather": gather,
}
