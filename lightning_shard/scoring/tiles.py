"""Queries times rows, a tile at a time, so that the scores never exist whole. Sums are in float32 at least."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.plan.memory import SCORE_TILES
from lightning_shard.tensors.devices import takes_cpu_path

_NO_ID = torch.iinfo(torch.int64).max


class Masked(NamedTuple):
    """Scores that are replaced by constants: whole columns, and after those, single scores."""

    columns: Tensor  # ascending ids
    column_values: Tensor
    ids: Tensor  # ascending
    queries: Tensor  # of each of `ids`
    values: Tensor

    @staticmethod
    def joined(parts: Sequence[Masked], counts: Sequence[int]) -> Masked:
        """For several lists of queries end to end, with the same columns masked."""
        firsts = [sum(counts[:index]) for index in range(len(counts))]
        ids, order = torch.cat([part.ids for part in parts]).sort()
        queries = torch.cat([part.queries + first for part, first in zip(parts, firsts, strict=True)])
        return parts[0]._replace(ids=ids, queries=queries[order], values=torch.cat([x.values for x in parts])[order])

    def of_queries(self, start: int, stop: int) -> Masked:
        kept = ((self.queries >= start) & (self.queries < stop)).nonzero().squeeze(1)
        return self._replace(ids=self.ids[kept], queries=self.queries[kept] - start, values=self.values[kept])


class _Tile(NamedTuple):
    queries: slice
    rows: Tensor  # in the product's dtype
    first: int  # the id of its first row
    scores: Tensor  # [queries, rows]
    constants: list[tuple[Tensor | slice, Tensor]]  # where scores were replaced

    def without_constants(self, weights: Tensor) -> Tensor:
        for place in self.constants:
            weights[place] = 0
        return weights.to(self.rows.dtype)


class TiledScores:
    """`queries` have the dtype that the product is computed in."""

    def __init__(self, queries: Tensor, masked: Masked) -> None:
        self.queries, self._masked = queries, masked
        self.dtype = torch.promote_types(queries.dtype, torch.float32)
        self._tile = SCORE_TILES["cpu" if takes_cpu_path(queries) else "cuda"]
        count = self._tile[0]  # the masks are split once, since selecting for each tile would wait for the device
        self._groups = [masked.of_queries(top, top + count) for top in range(0, len(queries), count)]

    def full(self, value: float, *width: int) -> Tensor:
        return torch.full((len(self.queries), *width), value, dtype=self.dtype, device=self.queries.device)

    def tiles(self, rows: Tensor, first: int, is_padded: bool = False) -> Iterator[_Tile]:
        """`is_padded` gives every product the same shape, and so equal rows equal scores wherever they are."""
        count, height = self._tile
        height *= max(1, min(8, count // max(len(self.queries), 1)))
        starts = range(first, first + len(rows), height)
        limits = [*starts, starts.stop]
        column_edges, edges = _edges(self._masked.columns, limits), [_edges(x.ids, limits) for x in self._groups]
        for index, start in enumerate(starts):
            some = rows[start - first : start - first + height].to(self.queries.dtype)
            padded = F.pad(some, (0, 0, 0, height - len(some))) if is_padded and len(some) < height else some
            columns = slice(*column_edges[index : index + 2])
            for number, masked in enumerate(self._groups):
                queries, singles = slice(number * count, (number + 1) * count), slice(*edges[number][index : index + 2])
                scores = (self.queries[queries] @ padded.T)[:, : len(some)].to(self.dtype)
                yield _Tile(queries, some, start, scores, _mask(scores, masked, start, columns, singles))

    def row_gradients(self, rows: Tensor, first: int, totals: Tensor, gradient: Tensor) -> Tensor:
        """Of the rows, given each query's logsumexp over all rows, and its gradient."""
        result = torch.zeros(rows.shape, dtype=self.dtype, device=rows.device)
        totals, gradient = _finite(totals)[:, None], gradient[:, None]
        # Small probabilities are zero in float16, unless they are first multiplied by the scaled loss's gradient.
        may_underflow = self.queries.dtype == torch.float16
        weighted = self.queries if may_underflow else (self.queries * gradient).to(self.queries.dtype)
        for tile in self.tiles(rows, first):
            chances = tile.scores.sub_(totals[tile.queries]).exp_()
            chances = tile.without_constants(chances.mul_(gradient[tile.queries]) if may_underflow else chances)
            result[tile.first - first :][: len(tile.rows)] += chances.T @ weighted[tile.queries]
        return result.to(rows.dtype)


def _mask(scores: Tensor, masked: Masked, first: int, columns: slice, singles: slice) -> list:
    """Writes these of the constants into a tile whose first row is `first`, and returns their places."""
    places: list[tuple[Tensor | slice, Tensor]] = []
    if columns.start < columns.stop:
        places.append((slice(None), masked.columns[columns] - first))
        scores[places[-1]] = masked.column_values[columns].to(scores.dtype)
    if singles.start < singles.stop:
        places.append((masked.queries[singles], masked.ids[singles] - first))
        scores[places[-1]] = masked.values[singles].to(scores.dtype)
    return places


def _edges(ids: Tensor, starts: list[int]) -> list[int]:
    return torch.searchsorted(ids, ids.new_tensor(starts)).tolist() if len(ids) else [0] * len(starts)


def _finite(largest: Tensor) -> Tensor:
    """What to subtract before `exp`. It is infinite while every score so far is masked."""
    return largest.nan_to_num(nan=torch.nan, posinf=0.0, neginf=0.0)


class LogSumExp:
    """A running logsumexp for each query and, if wanted, its gradient: the rows' mean under the softmax."""

    def __init__(self, scores: TiledScores, with_gradient: bool) -> None:
        self._scores = scores
        self._largest, self._sums = scores.full(-torch.inf, 1), scores.full(0, 1)
        self._weighted = scores.full(0, scores.queries.shape[1] * with_gradient)

    def add(self, rows: Tensor, first: int) -> None:
        for tile in self._scores.tiles(rows, first):
            earlier = self._largest[tile.queries]
            largest = torch.maximum(earlier, tile.scores.amax(1, keepdim=True))
            shift = _finite(largest)
            decay, weights = (earlier - shift).exp_(), tile.scores.sub_(shift).exp_()
            earlier.copy_(largest)
            self._sums[tile.queries].mul_(decay).add_(weights.sum(1, keepdim=True))
            if self._weighted.numel():
                self._weighted[tile.queries].mul_(decay).add_(tile.without_constants(weights) @ tile.rows)

    def partial(self) -> list[Tensor]:
        return [self._largest, self._sums, self._weighted]

    @staticmethod
    def merge(partials: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
        largest, sums, weighted = (torch.stack(column) for column in zip(*partials, strict=True))
        shift = _finite(largest.amax(0))
        decay = (largest - shift).exp_()
        total = (sums * decay).sum(0)
        return (total.log() + shift).squeeze(1), (weighted * decay).sum(0) / total


class Best:
    """The `k` highest scores for each query so far, and their ids. Rows must be added in ascending order."""

    def __init__(self, scores: TiledScores, k: int) -> None:
        self._scores, self._k = scores, k
        self._values = scores.full(-torch.inf, k)
        self._ids = torch.full_like(self._values, _NO_ID, dtype=torch.int64)

    def add(self, rows: Tensor, first: int) -> None:
        for tile in self._scores.tiles(rows, first, is_padded=True) if self._k else ():
            values, ids = self._values[tile.queries], self._ids[tile.queries]
            is_settled = (tile.scores.amax(1) <= values[:, -1]) & (ids[:, -1] != _NO_ID)
            if len(open_ := (~is_settled).nonzero().squeeze(1)):
                found, places = _highest(tile.scores[open_], self._k)
                values[open_], ids[open_] = self.merge([(values[open_], ids[open_]), (found, places + tile.first)])

    def partial(self) -> list[Tensor]:
        return [self._values, self._ids]

    @staticmethod
    def merge(partials: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
        """As many as the first has. Ties go to the lower id."""
        values, ids = (torch.cat(column, dim=1) for column in zip(*partials, strict=True))
        ids, by_id = ids.sort(dim=1)
        values, order = values.gather(1, by_id).sort(dim=1, descending=True, stable=True)
        k = partials[0][0].shape[1]
        return values[:, :k], ids.gather(1, order[:, :k])


def _highest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` picks any of equal scores, so queries with a tie at the cut are sorted instead."""
    values, places = scores.topk(min(k + 1, scores.shape[1]), dim=1)
    if values.shape[1] > k and len(tied := (~(values[:, k - 1] > values[:, k])).nonzero().squeeze(1)):
        ordered = scores[tied].sort(dim=1, descending=True, stable=True)
        values[tied], places[tied] = ordered.values[:, : k + 1], ordered.indices[:, : k + 1]
    return values[:, :k], places[:, :k]
