"""Routes on which each distinct row travels once, and the requester pools. See Note [Rows are fetched or pooled]."""

from __future__ import annotations

from operator import sub

import torch
from torch import Tensor

from lightning_shard.lookup.routed_ids import RoutedIds, compose
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import join, lengths_of, max_of_bags, offsets_of, upload_once
from lightning_shard.tensors.grouping import SortedKeys
from lightning_shard.tensors.scratch import gather_rows
from lightning_shard.tensors.waits import Reading, values_of


class FetchedIds(RoutedIds):
    _groups: SortedKeys  # the distinct keys. Sorting them also groups them by owner

    def _group_by_owner(self, keys: Tensor) -> Reading[None]:
        if self.store.kind.replicated:  # nothing travels, but the gradients are needed table by table
            tables, ends = self._trained_spans()
            places = yield from self._deduplicate(keys, upload_once(ends, keys.device))
            spans = zip(tables, places[0::2], places[1::2], strict=True)
            self.trained = [(table, slice(start, stop)) for table, start, stop in spans]
        else:
            places = yield from self._deduplicate(keys, self.store.layout.rank_edges)
        self.keys = self._groups.keys
        self.key_counts = self.row_counts = list(map(sub, places[1:], places))

    def _deduplicate(self, keys: Tensor, edges: Tensor) -> Reading[list[int]]:
        """Set `_groups`. Returns the count of distinct keys below each of the ascending `edges`."""
        store = self.store
        if self.kind.by_key:
            assert store.index is not None
            self._groups, distinct = store.index.group(keys, self._ids, store.layout.key_limit)
            uses = lengths_of(self._groups.offsets, len(keys))
            self.table_keys = torch.stack([distinct, uses], dim=1)
            return torch.searchsorted(self._groups.keys, edges).tolist()

        order = store.kernel.sort(keys, store.layout.key_limit)
        if order.packed is not None:  # on CPU
            self._groups = store.kernel.group(order)
            return self._groups.keys.numpy().searchsorted(edges.numpy()).tolist()
        _, distinct_below = order.count_below(edges)
        places = yield from values_of(distinct_below)
        self._groups = SortedKeys(order, count=places[-1])
        return places

    def _trained_spans(self) -> tuple[list[Table], list[int]]:
        """The ranges of slots that leave out padding rows: each one's table, and each one's start and stop in turn."""
        tables = []
        ends = []
        for table in sorted({lookup.table for lookup in self._lookups}, key=lambda table: table.start):
            padding = table.padding_idx
            spans = [(0, table.rows)] if padding is None else [(0, padding), (padding + 1, table.rows)]
            for start, stop in spans:
                tables.append(table)
                ends += [table.start + start, table.start + stop]
        return tables, ends

    def _pool(self, rows: Tensor) -> Tensor:
        kernel = self.store.kernel
        if self._lengths is None:
            return kernel.gather("results", rows, self._groups.inverse)
        return kernel.pool("results", rows, self._groups.inverse, offsets_of(self._lengths), self._sample_weights)

    def _pool_backward(self, gradients: Tensor, place_of_bag: Tensor | None) -> Tensor:
        place_of_key = compose(self._bag_of_key, place_of_bag)
        return self.store.kernel.sum(self._groups, gradients, place_of_key, self._sample_weights)

    @property
    def _is_gather(self) -> bool:
        return self._lengths is None

    @property
    def _row_of_bag(self) -> Tensor:
        return self._groups.inverse


class MaxPooledIds(FetchedIds):
    """Bags under `mode="max"`. The lookups keep their winners, since their gradients may go back in another route."""

    def _pool(self, rows: Tensor) -> Tensor:
        assert self._lengths is not None
        row_for_each_id = gather_rows("results", rows, self._groups.inverse)
        maxima, winners = max_of_bags(row_for_each_id, offsets_of(self._lengths))
        for (lookup, band), own in zip(self.pieces, winners.split_with_sizes(self.bag_counts), strict=True):
            lookup.winners[band.cols] = own
        return maxima

    def _pool_backward(self, gradients: Tensor, place_of_bag: Tensor | None) -> Tensor:
        assert self._lengths is not None
        sums = gradients.new_zeros(self.keys.numel(), gradients.shape[1])
        if not sums.numel():
            return sums
        if place_of_bag is not None:
            gradients = gradients.index_select(0, place_of_bag)
        is_empty = (self._lengths == 0)[:, None]  # [bags, 1]
        winners = join([lookup.winners[band.cols] for lookup, band in self.pieces])  # [bags, width]: places in the bag
        winning_ids = (winners + offsets_of(self._lengths)[:, None]).masked_fill_(is_empty, 0)
        winning_rows = self._groups.inverse.take(winning_ids)
        return sums.scatter_add_(0, winning_rows, gradients.masked_fill(is_empty, 0))
