"""Setting some scores to a constant. Each function gives a new formula, or None if it needs real values."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor

from lightning_shard.lookup.pending import plain
from lightning_shard.scoring.calls import aligned, arguments
from lightning_shard.scoring.formula import Formula
from lightning_shard.scoring.views import full_index
from lightning_shard.weight.views import Call

_SCORES_PER_MASKED = 8  # a mask is kept as ids if it covers at most one score in this many
_SMALL_MASK = 1 << 20  # a boolean mask counts as having at least this many scores
_SMALL_ROW = 1 << 10  # and one query as having at least this many


def masked_fill(formula: Formula, call: Call) -> Formula | None:
    given = arguments(call, "mask", "value") or {}
    return _fill_where(formula, given.get("mask"), given.get("value"))


def where(formula: Formula, call: Call) -> Formula | None:
    """A choice between the scores and one constant."""
    if len(call.args) != 3 or call.kwargs:
        return None
    if call.args[0] is formula:  # `scores.where(condition, other)`
        if_true, condition, if_false = call.args
    else:
        condition, if_true, if_false = call.args
    if not isinstance(condition, Tensor) or condition.dtype != torch.bool:
        return None
    if if_true is formula:
        return _fill_where(formula, ~condition, if_false)
    return _fill_where(formula, condition, if_true)


def index_fill(formula: Formula, call: Call) -> Formula | None:
    fill = _fill_along_rows(formula, call)
    if fill is None:
        return None
    ids, value = fill
    return replace(formula, product=formula.product.mask_columns(ids, value))


def scatter(formula: Formula, call: Call) -> Formula | None:
    fill = _fill_along_rows(formula, call)
    if fill is None:
        return None
    ids, value = fill
    if ids.dim() != len(formula.shape) or ids.shape != formula.shape_with(ids.shape[formula.row_dim]):
        return None
    return replace(formula, product=formula.product.mask_per_query(ids.movedim(formula.row_dim, -1), value))


def set_item(formula: Formula, call: Call) -> Formula | None:
    """`scores[index] = value`."""
    parts = full_index(formula, call.args[1])
    value = _constant(call.args[2])
    if formula.is_log_softmax or not parts or value is None:
        return None
    *of_queries, of_rows = parts
    if isinstance(of_rows, Tensor) and of_rows.dtype == torch.bool and of_rows.shape == formula.shape:
        return with_boolean_mask(formula, of_rows, value)

    num_rows = formula.product.num_rows
    is_slice = isinstance(of_rows, slice)
    if is_slice:
        of_rows = torch.arange(num_rows, device="cpu")[of_rows]
    ids = _valid_ids(formula, of_rows, lowest=-num_rows)
    if ids is None:
        return None
    if all(isinstance(part, slice) and part == slice(None) for part in of_queries):
        return replace(formula, product=formula.product.mask_columns(ids, value))
    if is_slice and ids.numel() * _SCORES_PER_MASKED > max(num_rows, _SMALL_ROW):
        return None
    queries = formula.query_of_each_score()[tuple(parts)]
    ids = formula.id_of_each_score()[tuple(parts)]
    return _with_masked_pairs(formula, queries.reshape(-1), ids.reshape(-1), value)


def with_boolean_mask(formula: Formula, mask: Tensor, value: float) -> Formula | None:
    """`mask` is [..., rows], where any of the leading sizes may be 1. None if it covers too many scores."""
    num_rows = formula.product.num_rows
    if mask.numel() == num_rows:
        columns = mask.reshape(-1).nonzero().squeeze(1)
        return replace(formula, product=formula.product.mask_columns(columns, value))
    mask = mask.expand(*formula.query_shape, -1)
    if mask.count_nonzero() * _SCORES_PER_MASKED > max(mask.numel(), _SMALL_MASK):
        return None
    queries, ids = mask.reshape(-1, num_rows).nonzero().unbind(1)
    return _with_masked_pairs(formula, queries, ids, value)


def _fill_where(formula: Formula, condition: object, fill: object) -> Formula | None:
    mask = aligned(formula, condition)
    value = _constant(fill)
    if formula.is_log_softmax or mask is None or value is None:
        return None
    if mask.dtype != torch.bool or mask.shape[-1] != formula.product.num_rows:
        return None
    return with_boolean_mask(formula, mask, value)


def _fill_along_rows(formula: Formula, call: Call) -> tuple[Tensor, float] | None:
    """The ids and the constant of a call like `scatter(dim, index, value)`, if `dim` runs over the rows."""
    given = arguments(call, "dim", "index", "value") or {}
    index = given.get("index")
    value = _constant(given.get("value"))
    if formula.is_log_softmax or not formula.is_row_dim(given.get("dim")):
        return None
    if not isinstance(index, Tensor) or value is None:
        return None
    ids = _valid_ids(formula, index, lowest=0)
    return None if ids is None else (ids, value)


def _with_masked_pairs(formula: Formula, queries: Tensor, ids: Tensor, value: float) -> Formula:
    """`queries` and `ids` are [masked]: the query's number and the row of each masked score."""
    product = formula.product
    queries, order = queries.sort(stable=True)
    counts = torch.bincount(queries, minlength=product.query_shape.numel())  # [queries]
    longest = int(counts.max()) if len(counts) else 0
    starts = counts.cumsum(0) - counts
    places = torch.arange(len(ids), device=ids.device) - starts[queries]  # of each id among those of its query
    padded = ids.new_full((len(counts), longest), -1)
    padded[queries, places] = ids[order]
    return replace(formula, product=product.mask_per_query(padded.view(*product.query_shape, longest), value))


def _constant(value: object) -> float | None:
    """None unless it is a number, or a scalar tensor that needs no gradient."""
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Tensor) and not value.dim() and not value.requires_grad:
        return float(value)
    return None


def _valid_ids(formula: Formula, index: object, lowest: int) -> Tensor | None:
    """An index of the rows as ids from zero up. None for a bad index, so that torch raises its own error."""
    num_rows = formula.product.num_rows
    if isinstance(index, Tensor):
        index = plain(index)
    ids = torch.as_tensor(index, device=formula.product.queries.device)
    if ids.dtype == torch.bool and ids.shape == (num_rows,):
        return ids.nonzero().squeeze(1)
    is_integer = ids.dtype in (torch.int64, torch.int32) or not ids.numel()  # an empty list gives floats
    if not is_integer or ((ids < lowest) | (ids >= num_rows)).any():
        return None
    return ids.long() % num_rows
