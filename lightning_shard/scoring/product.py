"""The scores of some queries for every row, as a formula: `queries @ rows.T + bias`, then capped, then masked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.scoring.tiles import TileMasks, accumulation_dtype
from lightning_shard.weight.reads import read, read_rows
from lightning_shard.weight.remote.nodes import rows_of
from lightning_shard.weight.views import View

TensorFunction = Callable[[Tensor], Tensor]


class DenseParameter(NamedTuple):
    """Where a bias lies in one of the model's dense parameters."""

    name: str
    offset: int = 0


class Bias(NamedTuple):
    values: Tensor | View  # [rows]
    factors: Tensor  # [..., 1]. A temperature scales these, so that `values` stay equal to the parameter's
    parameter: DenseParameter | None = None  # set if it is learned and the table is sharded


class Mask(NamedTuple):
    """Scores that are replaced by constants."""

    ids: Tensor
    values: Tensor  # float64, shaped like `ids`

    @staticmethod
    def filled(ids: Tensor, value: float) -> Mask:
        return Mask(ids, torch.full_like(ids, value, dtype=torch.float64))

    def followed_by(self, other: Mask) -> Mask:
        return Mask(torch.cat([self.ids, other.ids], -1), torch.cat([self.values, other.values], -1))

    def without(self, is_dropped: Tensor) -> Mask:
        """For a query mask: some of its entries become padding."""
        return Mask(self.ids.masked_fill(is_dropped, -1), self.values)


@dataclass(frozen=True)
class Product:
    """Nothing in it is shared with a tensor that the caller could change."""

    name: str  # of the table
    queries: Tensor  # [..., width]
    rows: Tensor | View  # [rows, width]. A view covers all of its storage
    dtype: torch.dtype  # that the product is computed in
    bias: Bias | None = None
    column_mask: Mask | None = None  # for all queries: [masked], ascending
    query_mask: Mask | None = None  # for each query: [..., masked], padded with -1. It overrides the column mask
    cap: float | None = None  # the scores are `cap * tanh(...)`

    @property
    def num_rows(self) -> int:
        return self.rows.shape[0]

    @property
    def query_shape(self) -> torch.Size:
        return self.queries.shape[:-1]

    @property
    def sum_dtype(self) -> torch.dtype:
        return accumulation_dtype(self.dtype)

    @property
    def masks(self) -> list[Mask]:
        return [mask for mask in (self.column_mask, self.query_mask) if mask is not None]

    @property
    def requires_grad(self) -> bool:
        parts = [self.queries, self.rows]
        if self.bias is not None:
            parts += [self.bias.values, self.bias.factors]
        return any(part.tracks if isinstance(part, View) else part.requires_grad for part in parts)

    def query_numbers(self) -> Tensor:
        """[...]: each query's position in the `flat` product."""
        return torch.arange(self.query_shape.numel(), device=self.queries.device).view(self.query_shape)

    def detach(self) -> Product:
        bias = self.bias
        if bias is not None:
            bias = Bias(bias.values.detach(), bias.factors.detach())
        return replace(self, queries=self.queries.detach(), rows=self.rows.detach(), bias=bias)

    def map_queries(self, change: TensorFunction) -> Product:
        """Apply one change of the leading dimensions to the queries, their bias factors and their mask."""
        bias = self.bias
        if bias is not None:
            bias = bias._replace(factors=change(bias.factors))
        mask = self.query_mask
        if mask is not None:
            mask = Mask(change(mask.ids), change(mask.values))
        return replace(self, queries=change(self.queries), bias=bias, query_mask=mask)

    def map_masks(self, change: Callable[[Mask], Tensor]) -> Product:
        """Give each mask the constants that `change` returns for it."""
        product = self
        if self.column_mask is not None:
            product = replace(product, column_mask=Mask(self.column_mask.ids, change(self.column_mask)))
        if self.query_mask is not None:
            product = replace(product, query_mask=Mask(self.query_mask.ids, change(self.query_mask)))
        return product

    def flat(self) -> Product:
        """With queries of shape [queries, width]."""
        return self.map_queries(flatten_queries)

    def narrow(self, kept: range) -> Product:
        """Keep only these rows, numbered from zero."""
        if len(kept) == self.num_rows:
            return self
        bias = self.bias
        if bias is not None:
            parameter = bias.parameter
            if parameter is not None:
                parameter = DenseParameter(parameter.name, parameter.offset + kept.start)
            bias = Bias(_narrow(bias.values, kept), bias.factors, parameter)
        column_mask = self.column_mask
        if column_mask is not None:
            is_kept = _is_in(column_mask.ids, kept)
            column_mask = Mask(column_mask.ids[is_kept] - kept.start, column_mask.values[is_kept])
        query_mask = self.query_mask
        if query_mask is not None:
            shifted = Mask(query_mask.ids - kept.start, query_mask.values)
            query_mask = shifted.without(~_is_in(query_mask.ids, kept))
        return replace(self, rows=_narrow(self.rows, kept), bias=bias, column_mask=column_mask, query_mask=query_mask)

    def scaled(self, scale: TensorFunction) -> Product:
        """`scale` multiplies or divides by one number a query. With masks or a cap, it must be one constant."""
        product = self.map_masks(lambda mask: scale(mask.values))
        if self.cap is not None:
            return replace(product, cap=float(scale(torch.tensor(self.cap, dtype=torch.float64, device="cpu"))))
        bias = self.bias
        if bias is not None:
            bias = bias._replace(factors=scale(bias.factors))
        return replace(product, queries=scale(self.queries.to(self.sum_dtype)), bias=bias)

    def with_bias(self, values: Tensor | View, parameter: DenseParameter | None = None) -> Product | None:
        """None if it has a bias already, a cap, or a finite mask, to whose constants the bias would be added."""
        if self.bias is not None or self.cap is not None or not all(mask.values.isinf().all() for mask in self.masks):
            return None
        factors = self.queries.new_ones(*self.query_shape, 1, dtype=self.sum_dtype)
        return replace(self, bias=Bias(values, factors, parameter))

    def mask_columns(self, ids: Tensor, value: float) -> Product:
        """Set all queries' scores for `ids`, whatever earlier masks had set them to."""
        mask = Mask.filled(ids.unique(), value)
        query_mask = self.query_mask
        if query_mask is not None:
            query_mask = query_mask.without(torch.isin(query_mask.ids, mask.ids))
        if self.column_mask is not None:
            stays = ~torch.isin(self.column_mask.ids, mask.ids)
            both = Mask(self.column_mask.ids[stays], self.column_mask.values[stays]).followed_by(mask)
            sorted_ids, order = both.ids.sort()
            mask = Mask(sorted_ids, both.values[order])
        return replace(self, column_mask=mask, query_mask=query_mask)

    def mask_per_query(self, ids: Tensor, value: float) -> Product:
        """Set each query's scores for its own `ids`, which are [..., any] and padded with -1. The last write wins."""
        new = Mask.filled(ids.clone(), value)
        old = self.query_mask
        if old is None:
            return replace(self, query_mask=new)
        if ((old.values != value) & (old.ids >= 0)).any():
            offsets = self.query_numbers()[..., None] * self.num_rows  # plus an id, a score's position among all
            overwritten = (offsets + ids)[ids >= 0]
            old = old.without(torch.isin(offsets + old.ids, overwritten))
        return replace(self, query_mask=_compacted(old.followed_by(new)))

    # The remaining methods are for a `flat` product, and run without autocast.

    def without_targets(self, ids: Tensor) -> Product:
        """Set each query's score for its one id to minus infinity. `ids` is [queries]."""
        mask = Mask.filled(ids[:, None], -torch.inf)
        if self.query_mask is not None:
            mask = self.query_mask.without(self.query_mask.ids == mask.ids).followed_by(mask)
        return replace(self, query_mask=mask)

    def vectors(self) -> Tensor:
        """[queries, width]. With a bias, the factors are one more column, as the values are in `all_rows`."""
        if self.bias is None:
            return self.queries.to(self.dtype)
        return torch.cat([self.queries.to(self.sum_dtype), self.bias.factors], 1).to(self.dtype)

    def all_rows(self) -> Tensor:
        """[rows, width], and the bias as one more column. A sharded table is gathered for this."""
        rows = whole(self.rows)
        if self.bias is None:
            return rows
        return with_column(rows, whole(self.bias.values))

    def tile_masks(self) -> TileMasks:
        no_ids = self.queries.new_empty(0, dtype=torch.int64)
        no_values = self.queries.new_empty(0, dtype=torch.float64)
        columns, column_values = self.column_mask or Mask(no_ids, no_values)
        if self.query_mask is None:
            return TileMasks(columns, column_values, no_ids, no_ids, no_values, self.cap)
        queries, places = (self.query_mask.ids >= 0).nonzero().unbind(1)
        ids, order = self.query_mask.ids[queries, places].sort()
        values = self.query_mask.values[queries, places]
        return TileMasks(columns, column_values, ids, queries[order], values[order], self.cap)

    def dense(self) -> Tensor:
        """[queries, rows]: all the scores, as an ordinary tensor."""
        scores = capped(self.vectors() @ self.all_rows().to(self.dtype).T, self.cap)
        if self.masks:  # a large constant, written after a cast to float32, must not become infinite
            scores = scores.to(self.sum_dtype)
        masks = self.tile_masks()
        if len(masks.columns):
            scores[:, masks.columns] = masks.column_values.to(scores.dtype)
        if len(masks.ids):
            scores[masks.queries, masks.ids] = masks.values.to(scores.dtype)
        return scores

    def pick(self, ids: Tensor) -> Tensor:
        """Each query's scores for its own few ids. Both are [queries, some], and only those rows are read."""
        scores = self.pick_unmasked(ids)
        if self.column_mask is not None and len(self.column_mask.ids):
            masked_ids, values = self.column_mask
            at = _search(masked_ids, ids)
            scores = torch.where(masked_ids[at] == ids, values[at].to(self.sum_dtype), scores)
        if self.query_mask is not None and self.query_mask.ids.numel():
            masked_ids, order = self.query_mask.ids.sort(dim=1)
            at = _search(masked_ids, ids)
            values = self.query_mask.values.gather(1, order).gather(1, at)
            scores = torch.where(masked_ids.gather(1, at) == ids, values.to(self.sum_dtype), scores)
        return scores

    def pick_unmasked(self, ids: Tensor) -> Tensor:
        distinct, places = ids.unique(return_inverse=True)
        rows = _select(self.rows, distinct)  # [distinct, width]
        if self.bias is not None:
            rows = with_column(rows, _select(self.bias.values, distinct))
        # The operands and the result are rounded to the product's dtype, as in a matrix product.
        picked = F.embedding(places, rows.to(self.dtype).to(self.sum_dtype))  # [queries, some, width]
        scores = (picked * self.vectors().to(self.sum_dtype)[:, None]).sum(2)
        return capped(scores.to(self.dtype).to(self.sum_dtype), self.cap)


def flatten_queries(tensor: Tensor) -> Tensor:
    """From [..., any] to [queries, any]. `reshape(-1, any)` would be ambiguous for an empty tensor."""
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def capped(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else scores.tanh() * cap


def with_column(rows: Tensor, column: Tensor) -> Tensor:
    return torch.cat([rows, column[:, None].to(rows.dtype)], 1)


def whole(values: Tensor | View) -> Tensor:
    """An ordinary tensor. Sharded values are gathered."""
    return read(values) if isinstance(values, View) else values


def _narrow(rows: Tensor | View, kept: range) -> Tensor | View:
    if isinstance(rows, View) and rows.storage.real is None:
        return rows.derive(rows_of(rows.base, kept))
    return whole(rows)[kept.start : kept.stop]


def _select(rows: Tensor | View, ids: Tensor) -> Tensor:
    return read_rows(rows, ids) if isinstance(rows, View) else rows.index_select(0, ids)


def _is_in(ids: Tensor, span: range) -> Tensor:
    return (ids >= span.start) & (ids < span.stop)


def _search(sorted_ids: Tensor, ids: Tensor) -> Tensor:
    """A valid position in the last dimension of `sorted_ids` for each id: its own, if it is there."""
    return torch.searchsorted(sorted_ids, ids.contiguous()).clamp_(max=sorted_ids.shape[-1] - 1)


def _compacted(mask: Mask) -> Mask:
    """Drop needless padding, or a loop that masks one query at a time would pad each to the length of all together."""
    longest = 0
    if mask.ids.numel():
        longest = int((mask.ids >= 0).sum(-1).max())
    padding_last = (mask.ids < 0).argsort(dim=-1, stable=True)[..., :longest]
    return Mask(mask.ids.gather(-1, padding_last), mask.values.gather(-1, padding_last))
