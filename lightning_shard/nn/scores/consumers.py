"""Torch's functions that consume scores. Each returns `NotImplemented` if it needs real values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.nn.pending import plain
from lightning_shard.nn.scores import reductions
from lightning_shard.nn.scores.state import State
from lightning_shard.nn.view.refs import Call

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
    if reduction not in REDUCTIONS or not 0 <= smoothing <= 1:
        return NotImplemented
    if weights is not None and (
        smoothing or not isinstance(weights, Tensor) or weights.shape != (state.product.count,)
    ):
        return NotImplemented
    assert targets is not None
    dtype = _dtype_of(state, lambda scores: call.func(scores, targets.new_zeros(1)))
    with compat.without_autocast():
        options = (given.get("ignore_index", -100), smoothing, reduction, weights, is_normalized)
        losses = reductions.cross_entropy(state.product.flat(), plain(targets).reshape(-1), *options)
    return (losses.view(state.leading) if reduction == "none" else losses).to(dtype)


def logsumexp(state: State, call: Call) -> Any:
    given = _arguments(call, "dim", "keepdim") or {}
    dim = given.get("dim")
    if state.is_log_softmax or not state.is_axis(dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim):
        return NotImplemented
    dtype = _dtype_of(state, lambda scores: scores.logsumexp(1))
    with compat.without_autocast():
        totals = reductions.logsumexp(state.product.flat()).to(dtype)
    return totals.view(state.shape_with(1) if given.get("keepdim") else state.leading)


def _normalized(state: State, scores: Tensor) -> Tensor:
    """Some scores of each query, as the tensor has them."""
    if state.is_log_softmax:
        scores = scores - reductions.logsumexp(state.product.flat())[:, None]
    return state.unflatten(scores.to(state.dtype)).contiguous()


def topk(state: State, call: Call) -> Any:
    given = _arguments(call, "k", "dim", "largest", "sorted")
    if not given or "k" not in given or not state.is_axis(given.get("dim", -1)):
        return NotImplemented
    return torch.return_types.topk(_best(state, int(given["k"]), 1 if given.get("largest", True) else -1))


def _best(state: State, k: int, sign: int) -> tuple[Tensor, Tensor]:
    with compat.without_autocast():
        product = state.product.flat()
        values, ids = reductions.best(product if sign > 0 else product.scaled(torch.neg, True) or product, k)
        return _normalized(state, values * sign), state.unflatten(ids).contiguous()


def extreme(state: State, call: Call) -> Any:
    """`argmax`, `max` along a dimension, and their opposites."""
    given = _arguments(call, "dim", "keepdim")
    if given is None or not state.is_axis(
        given.get("dim", 0 if call.name[:3] == "arg" and not state.leading else None)
    ):
        return NotImplemented
    if call.name.startswith("arg"):
        state = State(state.product.detach(), state.axis, state.dtype)
    shape = state.shape_with(1) if given.get("keepdim") else state.leading
    values, ids = (tensor.view(shape) for tensor in _best(state, 1, 1 if "max" in call.name else -1))
    return ids if call.name.startswith("arg") else getattr(torch.return_types, call.name)((values, ids))


def gather(state: State, call: Call) -> Any:
    given = _arguments(call, "dim", "index") or {}
    ids = given.get("index")
    if not state.is_axis(given.get("dim")) or not isinstance(ids, Tensor) or ids.dim() != len(state.shape):
        return NotImplemented
    count, width = ids.shape[state.axis], state.product.queries.shape[-1]
    if (
        ids.shape != state.shape_with(count)
        or ids.dtype != torch.int64
        or count * width > max(state.product.count, 1 << 12)
    ):
        return NotImplemented
    if ((ids < 0) | (ids >= state.product.count)).any():
        return NotImplemented
    with compat.without_autocast():
        return _normalized(state, state.product.flat().pick(state.flatten(plain(ids))))


CONSUMERS: dict[str, Callable[[State, Call], Any]] = {
    **dict.fromkeys(("cross_entropy", "nll_loss"), loss),
    **dict.fromkeys(("argmax", "argmin", "max", "min"), extreme),
    "logsumexp": logsumexp,
    "topk": topk,
    "gather": gather,
}
