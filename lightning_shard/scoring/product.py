"""The scores of some queries for every row, as a formula: `queries @ rows.T + bias_factors * bias`, with masks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.scoring.tiles import Masked
from lightning_shard.weight.reads import read, read_rows
from lightning_shard.weight.remote.nodes import rows_of
from lightning_shard.weight.views import View


class Bias(NamedTuple):
    values: Tensor | View  # [rows]
    factors: Tensor  # [..., 1], for each query. A temperature goes here, so that `values` stay a parameter's own
    parameter: tuple[str, int] | None = None  # the dense parameter that `values` are, and from which element on


class Mask(NamedTuple):
    ids: Tensor  # of columns: [masked], ascending. For each query: [..., masked], with -1 for none
    values: Tensor  # float64, shaped like `ids`


@dataclass(frozen=True)
class Product:
    """Nothing in it is shared with a tensor that the caller could change."""

    name: str  # of the table
    queries: Tensor  # [..., width]
    rows: Tensor | View  # [rows, width]; a view `is_whole`
    dtype: torch.dtype  # that the product is computed in
    bias: Bias | None = None
    columns: Mask | None = None
    singles: Mask | None = None  # which are replaced after the columns

    @property
    def count(self) -> int:
        return self.rows.shape[0]

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def requires_grad(self) -> bool:
        parts = [self.queries, self.rows, *(self.bias[:2] if self.bias else ())]
        return any(part.tracks if isinstance(part, View) else part.requires_grad for part in parts)

    def detach(self) -> Product:
        bias = self.bias and Bias(self.bias.values.detach(), self.bias.factors.detach())
        return replace(self, queries=self.queries.detach(), rows=self.rows.detach(), bias=bias)

    def each_query(self, change: Callable[[Tensor], Tensor]) -> Product:
        """With the same change to the leading dimensions of all that belongs to the queries."""
        bias = self.bias and self.bias._replace(factors=change(self.bias.factors))
        singles = self.singles and Mask(*map(change, self.singles))
        return replace(self, queries=change(self.queries), bias=bias, singles=singles)

    def flat(self) -> Product:
        count = self.queries.shape[:-1].numel()
        return self.each_query(lambda tensor: tensor.reshape(count, tensor.shape[-1]))

    def narrow(self, kept: range) -> Product:
        """Only these rows."""
        if len(kept) == self.count:
            return self
        bias, columns, singles = self.bias, self.columns, self.singles
        if bias:
            parameter = bias.parameter and (bias.parameter[0], bias.parameter[1] + kept.start)
            bias = Bias(_narrow(bias.values, kept), bias.factors, parameter)
        if columns:
            is_kept = (columns.ids >= kept.start) & (columns.ids < kept.stop)
            columns = Mask(columns.ids[is_kept] - kept.start, columns.values[is_kept])
        if singles:
            is_kept = (singles.ids >= kept.start) & (singles.ids < kept.stop)
            singles = Mask(torch.where(is_kept, singles.ids - kept.start, -1), singles.values)
        return replace(self, rows=_narrow(self.rows, kept), bias=bias, columns=columns, singles=singles)

    def scaled(self, scale: Callable[[Tensor], Tensor], is_constant: bool) -> Product | None:
        """`scale` multiplies or divides by one number a query; by one for all, without a gradient, if `is_constant`."""
        if (self.columns or self.singles) and not is_constant:
            return None
        bias = self.bias and self.bias._replace(factors=scale(self.bias.factors))
        columns, singles = (mask and Mask(mask.ids, scale(mask.values)) for mask in (self.columns, self.singles))
        return replace(self, queries=scale(self.queries.to(self.wide)), bias=bias, columns=columns, singles=singles)

    def with_bias(self, values: Tensor | View, parameter: str | None = None) -> Product | None:
        masks = [mask.values for mask in (self.columns, self.singles) if mask]
        if self.bias or not all(mask.isinf().all() for mask in masks):  # a finite constant would have to change too
            return None
        factors = self.queries.new_ones(*self.queries.shape[:-1], 1, dtype=self.wide)
        return replace(self, bias=Bias(values, factors, None if parameter is None else (parameter, 0)))

    def with_columns(self, ids: Tensor, value: float) -> Product:
        ids, singles = ids.unique(), self.singles
        values = torch.full_like(ids, value, dtype=torch.float64)
        if singles:
            singles = Mask(singles.ids.masked_fill(torch.isin(singles.ids, ids), -1), singles.values)
        if self.columns:
            stays = ~torch.isin(self.columns.ids, ids)
            ids, order = torch.cat([self.columns.ids[stays], ids]).sort()
            values = torch.cat([self.columns.values[stays], values])[order]
        return replace(self, columns=Mask(ids, values), singles=singles)

    def with_singles(self, ids: Tensor, value: float) -> Product | None:
        """`ids` is [..., any], with -1 for none."""
        values = torch.full_like(ids, value, dtype=torch.float64)
        if self.singles:
            if not (self.singles.values == value).all():  # which of two writes to one score wins would be left open
                return None
            ids, values = torch.cat([self.singles.ids, ids], -1), torch.cat([self.singles.values, values], -1)
        return replace(self, singles=Mask(ids.clone(), values))

    # The rest is for a `flat` product, and runs without autocast.

    def without(self, ids: Tensor) -> Product:
        """With minus infinity as each query's score for its one id, whatever was there."""
        singles = Mask(ids[:, None], torch.full_like(ids[:, None], -torch.inf, dtype=torch.float64))
        if self.singles:
            earlier = self.singles.ids.masked_fill(self.singles.ids == singles.ids, -1)
            singles = Mask(torch.cat([earlier, singles.ids], 1), torch.cat([self.singles.values, singles.values], 1))
        return replace(self, singles=singles)

    def vectors(self) -> Tensor:
        """The queries, with one more column that picks up the bias."""
        queries = torch.cat([self.queries.to(self.wide), self.bias.factors], 1) if self.bias else self.queries
        return queries.to(self.dtype)

    def masked(self) -> Masked:
        nothing = Mask(*(self.queries.new_empty(0, dtype=dtype) for dtype in (torch.int64, torch.float64)))
        if not self.singles:
            return Masked(*self.columns or nothing, nothing.ids, *nothing)
        queries, places = (self.singles.ids >= 0).nonzero().unbind(1)
        ids, order = self.singles.ids[queries, places].sort()
        return Masked(*self.columns or nothing, ids, queries[order], self.singles.values[queries, places][order])

    def all_rows(self) -> Tensor:
        """With the bias as their last column. A sharded table is gathered for this."""
        rows = _real(self.rows)
        return with_column(rows, _real(self.bias.values)) if self.bias else rows

    def dense(self) -> Tensor:
        scores, masked = self.vectors() @ self.all_rows().to(self.dtype).T, self.masked()
        if self.columns or self.singles:  # masked after a cast to float32, a large constant must not become infinite
            scores = scores.to(self.wide)
        if len(masked.columns):
            scores[:, masked.columns] = masked.column_values.to(scores.dtype)
        if len(masked.ids):
            scores[masked.queries, masked.ids] = masked.values.to(scores.dtype)
        return scores

    def pick(self, ids: Tensor, is_masked: bool = True) -> Tensor:
        """[queries, some]: each query's scores for its own few ids, from those rows alone."""
        distinct, places = ids.unique(return_inverse=True)
        rows = _some(self.rows, distinct)
        rows = with_column(rows, _some(self.bias.values, distinct)) if self.bias else rows
        terms = F.embedding(places, rows.to(self.dtype).to(self.wide)) * self.vectors().to(self.wide)[:, None]
        scores = terms.sum(2).to(self.dtype).to(self.wide)
        if is_masked and self.columns and len(self.columns.ids):
            at = torch.searchsorted(self.columns.ids, ids.contiguous()).clamp_(max=len(self.columns.ids) - 1)
            scores = torch.where(self.columns.ids[at] == ids, self.columns.values[at].to(self.wide), scores)
        if is_masked and self.singles and self.singles.ids.numel():
            known, order = self.singles.ids.sort(dim=1)
            at = torch.searchsorted(known, ids.contiguous()).clamp_(max=known.shape[1] - 1)
            values = self.singles.values.gather(1, order).gather(1, at).to(self.wide)
            scores = torch.where(known.gather(1, at) == ids, values, scores)
        return scores


def with_column(rows: Tensor, column: Tensor) -> Tensor:
    return torch.cat([rows, column[:, None].to(rows.dtype)], 1)


def _narrow(rows: Tensor | View, kept: range) -> Tensor | View:
    if isinstance(rows, View) and rows.storage.real is None:
        return rows.derive(rows_of(rows.base, kept))
    return _real(rows)[kept.start : kept.stop]


def _real(rows: Tensor | View) -> Tensor:
    return read(rows) if isinstance(rows, View) else rows


def _some(rows: Tensor | View, ids: Tensor) -> Tensor:
    return read_rows(rows, ids) if isinstance(rows, View) else rows.index_select(0, ids)
