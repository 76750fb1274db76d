"""The requester's side of a round: from lookups to what each owner is asked, and from its answers back.

Note [Two ways to answer]
*Fetch*: duplicate ids are removed, each distinct row travels once, and the requester sums its bags. *Pool*: all ids
travel, and each owner returns one sum for its part of each bag. Either way the result is a linear map of the rows
that arrive, and the gradients that travel back are that map's transpose.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.routed_ids import Piece, RoutedIds, RouteKind
from lightning_shard.plan.placement import pools_on_owner
from lightning_shard.store.base import RowStore
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import (
    count_each,
    counts_between,
    join,
    lengths_of,
    max_of_bags,
    offsets_of,
    repeat_again,
)
from lightning_shard.tensors.grouping import SortedKeys, stable_order
from lightning_shard.tensors.scratch import gather_rows
from lightning_shard.tensors.waits import Reading, read_together, upload, values_of


class _IdsPastTheEnd(Exception):
    pass


def route_ids(lookups: Sequence[Lookup]) -> list[RoutedIds]:
    """Raises on a bad id or offset, before anything has been sent. It waits for an accelerator twice in all."""
    ended = [lookup for lookup in lookups if lookup.end is not None]
    try:
        return _route(lookups, [_trim(ended)] if ended else [])
    except _IdsPastTheEnd:
        return _route(lookups, [])


def _trim(lookups: list[Lookup]) -> Reading[None]:
    """The last offset is mostly the count of ids, so routing starts on that guess."""
    ends = yield from values_of(torch.cat([lookup.end for lookup in lookups if lookup.end is not None]).long())
    is_shorter = [lookup.ids.numel() for lookup in lookups] != ends
    for lookup, end in zip(lookups, ends, strict=True):
        lookup.trim(end)
    if is_shorter:
        raise _IdsPastTheEnd


def _route(lookups: Sequence[Lookup], first: list[Reading[None]]) -> list[RoutedIds]:
    pieces: dict[tuple[RowStore, tuple[bool, ...]], list[Piece]] = {}
    for lookup in lookups:
        lookup.check_inputs()
        table, maximum = lookup.table, lookup.mode == "max"
        count, bands = lookup.ids.numel(), len(table.bands[0].shards)
        may_pool = count > lookup.bags and not (maximum or table.replicated or lookup.is_by_key)
        pooled = may_pool and pools_on_owner(count, lookup.bags, table.rows, bands)
        weighted, ragged = lookup.per_sample_weights is not None, lookup.offsets is not None
        kind = (pooled, weighted, ragged, maximum, pooled and bands > 1, lookup.differentiable, lookup.is_by_key)
        for band in table.bands:
            pieces.setdefault((band.store, kind), []).append((lookup, band))
    kinds = {key: RouteKind(*key[1]) for key in pieces}
    routes: list[RoutedIds] = [
        (PooledIds if kind.pooled else MaxPooledIds if kind.maximum else FetchedIds)(key[0], kind, pieces[key])
        for key, kind in kinds.items()
    ]
    read_together([*first, *(route.route() for route in routes)])
    return routes


class FetchedIds(RoutedIds):
    @property
    def _is_gather(self) -> bool:
        return self._lengths is None

    @property
    def _row_of_bag(self) -> Tensor:
        return self._groups.inverse

    def _route(self, keys: Tensor) -> Reading[None]:
        layout, spans = self.store.layout, self._spans() if self.store.kind.replicated else None
        edges = layout.rank_edges if spans is None else repeat_again(spans[1], (1,) * len(spans[1]), keys.device)
        if self.kind.by_key:
            assert self.store.index is not None
            self._groups, distinct = self.store.index.group(keys, self._given, layout.key_limit)
            self.sent_keys = torch.stack([distinct, lengths_of(self._groups.offsets, len(keys))], dim=1)
            places = torch.searchsorted(self._groups.keys, edges).tolist()
        elif (order := self.store.kernel.sort(keys, layout.key_limit)).packed is not None:
            self._groups = self.store.kernel.group(order)
            places = self._groups.keys.numpy().searchsorted(edges.numpy()).tolist()
        else:
            places = yield from values_of(order.count_below(edges)[1])
            self._groups = SortedKeys(order, count=places[-1])
        self.keys = self._groups.keys
        self.key_counts = self.row_counts = [stop - start for start, stop in pairwise(places)]
        if spans is not None:
            self.trained = list(zip(spans[0], map(slice, places[0::2], places[1::2]), strict=True))

    def _spans(self) -> tuple[list[Table], tuple[int, ...]]:
        """In a replicated store: ranges of slots that leave out padding rows, as their tables and their ends."""
        tables, ends = [], []
        for table in sorted({lookup.table for lookup in self._lookups}, key=lambda table: table.start):
            gap = [] if table.padding_idx is None else [table.padding_idx, table.padding_idx + 1]
            ends += [table.start + row for row in (0, *gap, table.rows)]
            tables += [table] * (1 + bool(gap))
        return tables, tuple(ends)

    def _expand(self, rows: Tensor) -> Tensor:
        kernel, inverse = self.store.kernel, self._groups.inverse
        if self._lengths is None:
            return kernel.gather("results", rows, inverse)
        return kernel.pool("results", rows, inverse, offsets_of(self._lengths), self._sample_weights)

    def _reduce(self, gradients: Tensor, row_of_bag: Tensor | None) -> Tensor:
        return self.store.kernel.sum(self._groups, gradients, _through(self._bag_of, row_of_bag), self._sample_weights)


class MaxPooledIds(FetchedIds):
    """Bags under `mode="max"`. The lookups keep their winners, since their gradients may go back in another route."""

    def _expand(self, rows: Tensor) -> Tensor:
        assert self._lengths is not None
        each = gather_rows("results", rows, self._groups.inverse)
        maxima, winners = max_of_bags(each, offsets_of(self._lengths))
        for (lookup, band), own in zip(self.pieces, winners.split_with_sizes(self.bag_counts), strict=True):
            lookup.winners[band.cols] = own
        return maxima

    def _reduce(self, gradients: Tensor, row_of_bag: Tensor | None) -> Tensor:
        assert self._lengths is not None
        sums = gradients.new_zeros(self.keys.numel(), gradients.shape[1])
        if not sums.numel():
            return sums
        is_empty = (self._lengths == 0)[:, None]
        winners = join([lookup.winners[band.cols] for lookup, band in self.pieces])
        rows = self._groups.inverse.take((winners + offsets_of(self._lengths)[:, None]).masked_fill_(is_empty, 0))
        gradients = gradients if row_of_bag is None else gradients.index_select(0, row_of_bag)
        return sums.scatter_add_(0, rows, gradients.masked_fill(is_empty, 0))


class PooledIds(RoutedIds):
    @staticmethod
    def _arranged(pieces: list[Piece]) -> list[Piece]:
        return sorted(pieces, key=lambda piece: piece[1].shards[0].rank)

    @property
    def _is_gather(self) -> bool:
        return self._bag_of_sum is None and self._divisors is None

    def _route(self, keys: Tensor) -> Reading[None]:
        assert self._lengths is not None
        ranks = len(self.store.layout.sizes)
        self._bag_of_sum: Tensor | None = None
        if self.kind.split:
            yield from self._split_bags(keys, ranks)
            return
        self.keys, self.sent_lengths, self.sent_weights = keys, self._lengths, self._sample_weights
        self.row_counts, self.key_counts = [0] * ranks, [0] * ranks
        for (_, band), bags, ids in zip(self.pieces, self.bag_counts, self._id_counts, strict=True):
            self.row_counts[band.shards[0].rank] += bags
            self.key_counts[band.shards[0].rank] += ids
        if keys.numel() < self._key_count:  # ids were left out, so the shapes do not tell all
            edges = upload([0, *accumulate(self.row_counts)], keys.device)
            self.key_counts = yield from values_of(torch.cat([edges[:1], self._lengths.cumsum(0)])[edges].diff())

    def _split_bags(self, keys: Tensor, ranks: int) -> Reading[None]:
        """A bag becomes one sum for each owner of its ids."""
        assert self._bag_of is not None
        order = self.store.kernel.sort(keys // self.store.layout.stride * self.bags + self._bag_of, ranks * self.bags)
        edges = torch.arange(ranks + 1, device=keys.device) * self.bags
        if order.packed is None:
            counts = yield from values_of(torch.stack(order.count_below(edges)).diff().flatten())
            self.key_counts, self.row_counts = counts[:ranks], counts[ranks:]
            groups = SortedKeys(order, count=sum(self.row_counts))
        else:
            groups = self.store.kernel.group(order)
            self.key_counts = np.diff(order.packed.searchsorted(edges.numpy() << order.shift)).tolist()
            self.row_counts = counts_between(groups.keys, edges)
        self.keys, self.sent_lengths = keys.index_select(0, groups.order), lengths_of(groups.offsets, len(keys))
        self.sent_weights = None if self._sample_weights is None else self._sample_weights.index_select(0, groups.order)
        self._bag_of_sum = groups.keys % self.bags

    def _expand(self, rows: Tensor) -> Tensor:
        if self._bag_of_sum is None:
            return rows
        offsets = offsets_of(count_each(self._bag_of_sum, self.bags))
        return self.store.kernel.pool("results", rows, stable_order(self._bag_of_sum, self.bags), offsets, None)

    def _reduce(self, gradients: Tensor, row_of_bag: Tensor | None) -> Tensor:
        rows = _through(self._bag_of_sum, row_of_bag)
        return gradients if rows is None else self.store.kernel.gather("sums", gradients, rows)


def _through(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Compose two index maps, where None is the identity."""
    if first is None or second is None:
        return second if first is None else first
    return second.index_select(0, first)
