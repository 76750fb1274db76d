"""Torch's functions that take scores and give a few numbers a query. Each returns None if it needs real values."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.lookup.pending import plain
from lightning_shard.scoring import losses, reductions
from lightning_shard.scoring.calls import arguments, call_on
from lightning_shard.scoring.formula import Formula
from lightning_shard.scoring.logsumexp import logsumexp_of
from lightning_shard.weight.views import Call, View

_LOSS_PARAMETERS = ("target", "weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")
_SMALL_TABLE = 1 << 12  # a table counts as having at least this many rows


def loss(formula: Formula, call: Call) -> Tensor | None:
    """`cross_entropy` or `nll_loss`, with ids as targets."""
    given = arguments(call, *_LOSS_PARAMETERS) or {}
    targets = given.get("target")
    if not isinstance(targets, Tensor) or targets.dtype != torch.int64 or targets.shape != formula.query_shape:
        return None
    class_dim = min(1, len(formula.query_shape))
    if formula.row_dim != class_dim or formula.after_log_softmax or "size_average" in given or "reduce" in given:
        return None
    reduction = given.get("reduction", "mean")
    smoothing = given.get("label_smoothing", 0.0)
    if reduction not in losses.REDUCTIONS or not 0 <= smoothing <= 1:
        return None
    if smoothing and formula.product.cap is not None:  # see `mean_score`
        return None
    weights = given.get("weight")
    if weights is not None and (not isinstance(weights, Tensor) or weights.shape != (formula.product.num_rows,)):
        return None

    dtype = call.func(formula.sample(1, 1), targets.new_zeros(1)).dtype  # which depends on autocast
    with compat.without_autocast():
        result = losses.cross_entropy(
            formula.product.flat(),
            plain(targets).reshape(-1),
            ignore_index=given.get("ignore_index", -100),
            label_smoothing=smoothing,
            reduction=reduction,
            class_weights=weights,
            has_softmax=call.name == "cross_entropy" or formula.is_log_softmax,
        )
    if reduction == "none":
        result = result.view(formula.query_shape)
    return result.to(dtype)


def sum_or_mean(formula: Formula, call: Call) -> Tensor | None:
    """Along the rows, as in label smoothing that is written out."""
    given = arguments(call, "dim", "keepdim", "dtype") or {}
    if not formula.is_row_dim(given.get("dim")) or torch.exp in formula.after_log_softmax:
        return None
    dtype = call.func(formula.sample(1, 1), 1, dtype=given.get("dtype")).dtype
    if not dtype.is_floating_point or formula.product.cap is not None:
        return None
    with compat.without_autocast():
        means = reductions.mean_score(formula.product.flat())[:, None]  # [queries, 1]
        result = _normalized(formula, means)
        if call.name == "sum":
            result = result * formula.product.num_rows
        result = replace(formula, dtype=dtype).finish(result)
    return result.view(formula.reduced_shape(given.get("keepdim", False)))


def logsumexp(formula: Formula, call: Call) -> Tensor | None:
    given = arguments(call, "dim", "keepdim") or {}
    dim = given.get("dim")
    if isinstance(dim, tuple | list) and len(dim) == 1:
        (dim,) = dim
    if formula.is_log_softmax or not formula.is_row_dim(dim):
        return None
    dtype = formula.sample(1, 1).logsumexp(1).dtype
    with compat.without_autocast():
        totals = logsumexp_of(formula.product.flat()).to(dtype)
    return totals.view(formula.reduced_shape(given.get("keepdim", False)))


def topk(formula: Formula, call: Call) -> tuple[Tensor, ...] | None:
    given = arguments(call, "k", "dim", "largest", "sorted") or {}
    if "k" not in given or not formula.is_row_dim(given.get("dim", -1)):
        return None
    return torch.return_types.topk(_top(formula, int(given["k"]), bool(given.get("largest", True))))


def max_or_min(formula: Formula, call: Call) -> tuple[Tensor, ...] | None:
    given = arguments(call, "dim", "keepdim") or {}
    if not formula.is_row_dim(given.get("dim")):
        return None
    values, ids = _top(formula, 1, largest=call.name == "max")
    shape = formula.reduced_shape(given.get("keepdim", False))
    result_type = getattr(torch.return_types, call.name)
    return result_type((values.view(shape), ids.view(shape)))


def argmax_or_argmin(formula: Formula, call: Call) -> Tensor | None:
    given = arguments(call, "dim", "keepdim")
    if given is None:
        return None
    if not formula.query_shape:  # the scores of a single query need no `dim`
        given.setdefault("dim", 0)
    if not formula.is_row_dim(given.get("dim")):
        return None
    # Leaving out the softmax keeps the order, and saves a pass over the rows.
    unnormalized = replace(formula.detach().with_new_values(), is_log_softmax=False)
    _, ids = _top(unnormalized, 1, largest=call.name == "argmax")
    return ids.view(formula.reduced_shape(given.get("keepdim", False)))


def _top(formula: Formula, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The values and the ids, each shaped like the scores with `k` in place of the rows."""
    is_negated = formula.after_log_softmax.count(torch.neg) % 2 == 1
    wants_highest_scores = largest != is_negated
    with compat.without_autocast():
        product = formula.product.flat()
        if wants_highest_scores:
            scores, ids = reductions.top_scores(product, k)
        else:
            negated, ids = reductions.top_scores(product.scaled(torch.neg), k)
            scores = -negated
        return _as_result(formula, ids, _normalized(formula, scores)), formula.unflatten(ids).contiguous()


def gather(formula: Formula, call: Call) -> Tensor | None:
    given = arguments(call, "dim", "index") or {}
    ids = given.get("index")
    if not formula.is_row_dim(given.get("dim")) or not isinstance(ids, Tensor) or ids.dim() != len(formula.shape):
        return None
    has_ids_for_each_query = ids.shape == formula.shape_with(ids.shape[formula.row_dim]) and ids.dtype == torch.int64
    if not has_ids_for_each_query or not _is_few(formula, ids.numel()):
        return pick(formula, call)
    if ((ids < 0) | (ids >= formula.product.num_rows)).any():
        return pick(formula, call)  # which raises torch's error
    with compat.without_autocast():
        ids = formula.flatten(plain(ids))  # [queries, some]
        product = formula.product.flat()
        scores = product.pick(ids)
        if formula.is_log_softmax and ids.shape[1] == 1:  # computed as a loss, to keep its gradient in low precision
            costs, _ = losses.negative_log_probabilities(product, ids[:, 0], scores[:, 0])
            return _as_result(formula, ids, -costs[:, None])
        return _as_result(formula, ids, _normalized(formula, scores))


def pick(formula: Formula, call: Call) -> Tensor | None:
    """Any function that copies out a few scores. The same call on stand-ins shows which, or raises torch's error."""
    given = compat.tree_leaves((call.args[1:], call.kwargs))
    if "out" in call.kwargs or any(isinstance(value, View) for value in given):
        return None
    if not all(_is_few(formula, _count_indexed(value)) for value in given if isinstance(value, Tensor)):
        return None
    queries = call_on(call, formula.query_of_each_score())
    ids = call_on(call, formula.id_of_each_score())
    if not _is_few(formula, ids.numel()):
        return None
    shape = ids.shape
    with compat.without_autocast():
        queries = queries.reshape(-1)  # [picked]
        ids = ids.reshape(-1, 1)  # [picked, 1]
        chosen = formula.select_queries(queries, row_dim=1)  # with a query for each picked score
        scores = chosen.product.pick(ids)
        if formula.is_log_softmax:
            scores = scores - logsumexp_of(formula.product.flat())[queries, None]
        return formula.remember(chosen.first_keys + ids, formula.finish(scores).view(shape))


def _count_indexed(index: Tensor) -> int:
    return int(index.count_nonzero()) if index.dtype == torch.bool else index.numel()


def _is_few(formula: Formula, count: int) -> bool:
    """Whether the rows for this many scores take less memory than all the scores would."""
    product = formula.product
    all_scores = max(product.num_rows, _SMALL_TABLE) * product.query_shape.numel()
    return count * product.queries.shape[-1] <= all_scores


def _normalized(formula: Formula, scores: Tensor) -> Tensor:
    """Apply the formula's log-softmax, if it has one, to scores of shape [queries, some]."""
    if not formula.is_log_softmax:
        return scores
    return scores - logsumexp_of(formula.product.flat())[:, None]


def _as_result(formula: Formula, ids: Tensor, normalized: Tensor) -> Tensor:
    """What the tensor holds for these ids, in its order of dimensions. Both arguments are [queries, some]."""
    keys = formula.first_keys.reshape(-1, 1) + ids
    values = formula.remember(keys, formula.finish(normalized))
    return formula.unflatten(values).contiguous()
