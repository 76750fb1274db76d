"""Queries times rows, a tile at a time, so that the scores never exist whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.plan.memory import SCORE_TILES
from lightning_shard.tensors.devices import takes_cpu_path

NO_ID = torch.iinfo(torch.int64).max
_MOST_STRETCH = 8  # with few queries, a tile has up to this many times the usual rows

_Index = tuple[Tensor | slice, Tensor]  # queries and rows of a tile


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Sums are in float32 at least."""
    return torch.promote_types(dtype, torch.float32)


class TileMasks(NamedTuple):
    """Scores that are replaced by constants, sorted by id so that each tile's are one slice."""

    columns: Tensor  # [masked columns]: ids, for all queries
    column_values: Tensor  # [masked columns]
    ids: Tensor  # [masked scores]. These single scores override the columns
    queries: Tensor  # [masked scores]
    values: Tensor  # [masked scores]
    cap: float | None = None  # every other score is `cap * tanh(product)`

    @staticmethod
    def joined(parts: Sequence[TileMasks], counts: Sequence[int]) -> TileMasks:
        """For lists of `counts` queries end to end, which all mask the same columns."""
        first_queries = accumulate(counts[:-1], initial=0)
        ids, order = torch.cat([part.ids for part in parts]).sort()
        queries = torch.cat([part.queries + first for part, first in zip(parts, first_queries, strict=True)])
        values = torch.cat([part.values for part in parts])
        return parts[0]._replace(ids=ids, queries=queries[order], values=values[order])

    def of_queries(self, queries: slice) -> TileMasks:
        kept = ((self.queries >= queries.start) & (self.queries < queries.stop)).nonzero().squeeze(1)
        return self._replace(ids=self.ids[kept], queries=self.queries[kept] - queries.start, values=self.values[kept])

    def write(self, scores: Tensor, first_id: int, columns: slice, singles: slice) -> list[_Index]:
        """Write these slices of the constants into a tile's scores, and return where they went."""
        written: list[_Index] = []
        if columns.start < columns.stop:
            written.append((slice(None), self.columns[columns] - first_id))
            scores[written[-1]] = self.column_values[columns].to(scores.dtype)
        if singles.start < singles.stop:
            written.append((self.queries[singles], self.ids[singles] - first_id))
            scores[written[-1]] = self.values[singles].to(scores.dtype)
        return written


class _Tile(NamedTuple):
    queries: slice
    rows: Tensor  # [tile's rows, width], in the product's dtype
    first_id: int
    scores: Tensor  # [tile's queries, tile's rows]
    masked: list[_Index]
    cap: float | None
    squashed: Tensor | None  # with a cap, the `tanh` of the products

    def backward(self, weights: Tensor) -> Tensor:
        """From a gradient of the scores to that of the products, in place. A masked score is a constant."""
        if self.squashed is not None and self.cap is not None:
            weights.addcmul_(weights, self.squashed.square_(), value=-1).mul_(self.cap)
        for index in self.masked:
            weights[index] = 0
        return weights.to(self.rows.dtype)


class TiledScores:
    """`queries` is [queries, width], in the dtype that the product is computed in."""

    def __init__(self, queries: Tensor, masks: TileMasks) -> None:
        self.queries = queries
        self.dtype = accumulation_dtype(queries.dtype)
        tile_queries, tile_rows = SCORE_TILES["cpu" if takes_cpu_path(queries) else "cuda"]
        stretch = tile_queries // max(len(queries), 1)
        self._tile_rows = tile_rows * max(1, min(_MOST_STRETCH, stretch))
        self._columns = masks.columns
        self._cap = masks.cap
        self._groups = [slice(start, start + tile_queries) for start in range(0, len(queries), tile_queries)]
        # The masks are split once, since selecting for each tile would wait for the device.
        self._group_masks = [masks.of_queries(group) for group in self._groups]

    def full(self, value: float, width: int) -> Tensor:
        """[queries, width]"""
        return torch.full((len(self.queries), width), value, dtype=self.dtype, device=self.queries.device)

    def tiles(self, rows: Tensor, first_id: int, is_padded: bool = False) -> Iterator[_Tile]:
        """`is_padded` gives every product the same shape, and so gives equal rows equal scores wherever they are."""
        height = self._tile_rows
        starts = range(first_id, first_id + len(rows), height)
        bounds = [*starts, starts.stop]
        column_slices = _slices_between(self._columns, bounds)
        single_slices = [_slices_between(masks.ids, bounds) for masks in self._group_masks]
        for index, start in enumerate(starts):
            offset = start - first_id
            block = rows[offset : offset + height].to(self.queries.dtype)
            padded = block
            if is_padded and len(block) < height:
                padded = F.pad(block, (0, 0, 0, height - len(block)))
            for group, masks, singles in zip(self._groups, self._group_masks, single_slices, strict=True):
                scores = (self.queries[group] @ padded.T)[:, : len(block)].to(self.dtype)
                squashed = None
                if self._cap is not None:
                    squashed = scores.tanh_()
                    scores = squashed * self._cap
                masked = masks.write(scores, start, column_slices[index], singles[index])
                yield _Tile(group, block, start, scores, masked, self._cap, squashed)

    def row_gradients(self, rows: Tensor, first_id: int, totals: Tensor, gradient: Tensor) -> Tensor:
        """Shaped like `rows`. `totals` is each query's logsumexp over all rows, and `gradient` the gradient of that."""
        result = torch.zeros(rows.shape, dtype=self.dtype, device=rows.device)
        totals = _finite(totals)[:, None]  # [queries, 1]
        gradient = gradient[:, None]
        # It is cheapest to multiply the queries by the gradient, once. But small probabilities are zero in float16,
        # unless they are the ones that are multiplied by the scaled loss's gradient.
        may_underflow = self.queries.dtype == torch.float16
        queries = self.queries
        if not may_underflow:
            queries = (queries * gradient).to(queries.dtype)
        for tile in self.tiles(rows, first_id):
            probabilities = tile.scores.sub_(totals[tile.queries]).exp_()
            if may_underflow:
                probabilities.mul_(gradient[tile.queries])
            offset = tile.first_id - first_id
            result[offset : offset + len(tile.rows)] += tile.backward(probabilities).T @ queries[tile.queries]
        return result.to(rows.dtype)


def _slices_between(sorted_ids: Tensor, bounds: list[int]) -> list[slice]:
    """For each pair of neighbouring bounds, the part of `sorted_ids` that lies between them."""
    if not len(sorted_ids):
        return [slice(0, 0)] * (len(bounds) - 1)
    edges = torch.searchsorted(sorted_ids, sorted_ids.new_tensor(bounds)).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _finite(largest: Tensor) -> Tensor:
    """What to subtract before `exp`. The largest score itself is infinite while every score so far is masked."""
    return largest.nan_to_num(nan=torch.nan, posinf=0.0, neginf=0.0)


class LogSumExp:
    """A running logsumexp for each query, as in an online softmax, and the sum that its gradient needs."""

    def __init__(self, scores: TiledScores, with_gradient: bool) -> None:
        self._scores = scores
        self._largest = scores.full(-torch.inf, 1)  # the largest score so far
        self._sums = scores.full(0, 1)  # of exp(score - largest)
        width = scores.queries.shape[1] if with_gradient else 0
        self._weighted_rows = scores.full(0, width)  # the sum of exp(score - largest) * row

    def add(self, rows: Tensor, first_id: int) -> None:
        for tile in self._scores.tiles(rows, first_id):
            earlier = self._largest[tile.queries]
            largest = torch.maximum(earlier, tile.scores.amax(1, keepdim=True))
            shift = _finite(largest)
            decay = (earlier - shift).exp_()  # rescales the sums so far to the new largest score
            weights = tile.scores.sub_(shift).exp_()
            earlier.copy_(largest)
            self._sums[tile.queries].mul_(decay).add_(weights.sum(1, keepdim=True))
            if self._weighted_rows.numel():
                self._weighted_rows[tile.queries].mul_(decay).add_(tile.backward(weights) @ tile.rows)

    def partial(self) -> list[Tensor]:
        return [self._largest, self._sums, self._weighted_rows]

    @staticmethod
    def merge(partials: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
        """The logsumexp, [queries], and its gradient for the query, [queries, width]: the softmax's mean row."""
        largest, sums, weighted_rows = map(torch.stack, zip(*partials, strict=True))  # each [partials, queries, any]
        shift = _finite(largest.amax(0))
        decay = (largest - shift).exp_()
        total = (sums * decay).sum(0)
        mean_rows = (weighted_rows * decay).sum(0) / total
        return (total.log() + shift).squeeze(1), mean_rows


class TopK:
    """The `k` highest scores for each query so far, and their ids. Rows must be added in ascending order."""

    def __init__(self, scores: TiledScores, k: int) -> None:
        self._scores = scores
        self._k = k
        self._values = scores.full(-torch.inf, k)
        self._ids = torch.full_like(self._values, NO_ID, dtype=torch.int64)

    def add(self, rows: Tensor, first_id: int) -> None:
        if not self._k:
            return
        for tile in self._scores.tiles(rows, first_id, is_padded=True):
            values = self._values[tile.queries]
            ids = self._ids[tile.queries]
            has_k = ids[:, -1] != NO_ID
            is_unbeaten = has_k & (tile.scores.amax(1) <= values[:, -1])
            beaten = (~is_unbeaten).nonzero().squeeze(1)  # the queries for which this tile may have a winner
            if len(beaten):
                found, places = _stable_topk(tile.scores[beaten], self._k)
                candidates = [(values[beaten], ids[beaten]), (found, places + tile.first_id)]
                values[beaten], ids[beaten] = self.merge(candidates)

    def partial(self) -> list[Tensor]:
        return [self._values, self._ids]

    @staticmethod
    def merge(partials: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
        """Scores and ids, each [queries, k], where `k` is that of the first partial result. Ties go to the lower id."""
        k = partials[0][0].shape[1]
        values = torch.cat([values for values, _ in partials], dim=1)
        ids, by_id = torch.cat([ids for _, ids in partials], dim=1).sort(dim=1)
        values, by_value = values.gather(1, by_id).sort(dim=1, descending=True, stable=True)
        return values[:, :k], ids.gather(1, by_value[:, :k])


def _stable_topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` picks any of equal scores, so queries with a tie at the cut are sorted instead."""
    values, places = scores.topk(min(k + 1, scores.shape[1]), dim=1)
    if values.shape[1] > k:
        has_clear_cut = values[:, k - 1] > values[:, k]  # false for NaN too
        tied = (~has_clear_cut).nonzero().squeeze(1)
        if len(tied):
            ordered = scores[tied].sort(dim=1, descending=True, stable=True)
            values[tied] = ordered.values[:, : k + 1]
            places[tied] = ordered.indices[:, : k + 1]
    return values[:, :k], places[:, :k]
