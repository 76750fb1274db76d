"""Slicing, transposing and reshaping scores. Each function gives a new formula, or None if it needs real values."""

from __future__ import annotations

import math
from numbers import Integral
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from lightning_shard.scoring.calls import call_on, index_parts
from lightning_shard.scoring.formula import Formula
from lightning_shard.weight.views import Call, View


def unchanged(formula: Formula, call: Call) -> Formula:
    return formula


def detach(formula: Formula, call: Call) -> Formula:
    return formula.detach()


def view(formula: Formula, call: Call) -> Formula | None:
    """A slice or a change of order. Trying it on two stand-ins shows which rows and which queries it keeps."""
    # Only the rows' dimension has a stride, so the result's strides show where that went, and its offset the first row.
    strides = [int(dim == formula.row_dim) for dim in range(len(formula.shape))]
    rows = torch.empty(formula.product.num_rows, device="meta").as_strided(formula.shape, strides)
    rows = call_on(call, rows)
    row_dims = [dim for dim, stride in enumerate(rows.stride()) if stride and rows.shape[dim] > 1]
    if len(row_dims) != 1 or rows.stride(row_dims[0]) != 1:
        return None
    (row_dim,) = row_dims
    first = int(rows.storage_offset())
    kept = range(first, first + rows.shape[row_dim])
    if not _can_keep(formula, kept):
        return None
    queries = call_on(call, formula.query_of_each_score()).select(row_dim, 0)
    return formula.narrow(kept).select_queries(queries, row_dim)


def _can_keep(formula: Formula, kept: range) -> bool:
    """A softmax needs all of its rows."""
    fewest = formula.product.num_rows if formula.is_log_softmax else 1
    return kept.step == 1 and len(kept) >= fewest


def reshaped(formula: Formula, shape: tuple[int, ...]) -> Formula | None:
    """None unless the rows still have a dimension of their own."""
    around_rows = _sizes_around(formula.shape, formula.row_dim)
    candidates = [dim for dim in range(len(shape)) if _sizes_around(shape, dim) == around_rows]
    if not candidates:
        return None
    row_dim = candidates[-1]
    query_shape = (*shape[:row_dim], *shape[row_dim + 1 :])
    return formula.map_queries(lambda tensor: tensor.reshape(*query_shape, tensor.shape[-1]), row_dim)


def _sizes_around(shape: tuple[int, ...], dim: int) -> tuple[int, int, int]:
    """The shape, flattened to the dimensions before `dim`, `dim` itself, and those after it."""
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


def is_basic_index(index: object) -> bool:
    """Whether indexing with it gives a view, and not a copy."""
    kinds = (Integral, slice, NoneType, EllipsisType)
    return all(isinstance(part, kinds) and not isinstance(part, bool) for part in index_parts(index))


def full_index(formula: Formula, index: object) -> list[Any] | None:
    """The index with its omitted dimensions written out, so that its last part indexes the rows. None if it cannot."""
    parts = list(index_parts(index))
    if not formula.has_rows_last or any(part is None or isinstance(part, View) for part in parts):
        return None
    omitted = len(formula.shape) - sum(map(_dims_indexed, parts))
    ellipsis = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    parts[ellipsis : ellipsis + 1] = [slice(None)] * omitted
    return parts


def _dims_indexed(part: object) -> int:
    if part is ...:
        return 0
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.dim()
    return 1


def index_queries(formula: Formula, call: Call) -> Formula | None:
    """Indexing with tensors or lists, if they choose only among the queries."""
    parts = full_index(formula, call.args[1])
    if not parts or not isinstance(parts[-1], slice):
        return None
    kept = range(formula.product.num_rows)[parts[-1]]
    if not _can_keep(formula, kept):
        return None
    queries = formula.product.query_numbers()[tuple(parts[:-1])]
    return formula.narrow(kept).select_queries(queries, queries.dim())
