"""Routes on which all ids travel, and the owners sum the bags. See Note [Rows are fetched or pooled]."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor

from lightning_shard.lookup.routed_ids import Piece, RoutedIds, compose
from lightning_shard.tensors.arrays import count_each, differences, lengths_of, offsets_of
from lightning_shard.tensors.grouping import stable_order
from lightning_shard.tensors.waits import Reading, upload


class PooledIds(RoutedIds):
    _bag_of_sum: Tensor | None = None  # [rows]: the bag that each owner's sum is part of. None if they are whole bags

    @staticmethod
    def _arranged(pieces: list[Piece]) -> list[Piece]:
        """By owner, so that bags which are not split need no sort."""
        return sorted(pieces, key=lambda piece: piece[1].shards[0].rank)

    def _group_by_owner(self, keys: Tensor) -> Reading[None]:
        ranks = len(self.store.layout.sizes)
        return self._split_bags(keys, ranks) if self.kind.split else self._count_whole_bags(keys, ranks)

    def _count_whole_bags(self, keys: Tensor, ranks: int) -> Reading[None]:
        """Each piece has one owner, and the pieces are in the owners' order already."""
        assert self._lengths is not None
        self.row_counts = [0] * ranks
        self.key_counts = [0] * ranks
        for (_, band), bags, ids in zip(self.pieces, self.bag_counts, self._id_counts, strict=True):
            owner = band.shards[0].rank
            self.row_counts[owner] += bags
            self.key_counts[owner] += ids
        if any(lookup.skip is not None for lookup in self._lookups):  # the lengths alone tell how many ids are left
            bag_edges = upload([0, *accumulate(self.row_counts)], keys.device)  # [ranks + 1]
            keys_before_bag = torch.cat([bag_edges[:1], self._lengths.cumsum(0)])  # [bags + 1]
            places = yield from self._read_checked(keys_before_bag[bag_edges])
            self.key_counts = differences(places)
            self._keep_first(places[-1])
            keys = keys[: places[-1]]
        elif self._faults is not None:
            yield from self._read_checked(keys[:0])
        self.keys = keys
        self.sent_lengths = self._lengths
        self.sent_weights = self._sample_weights

    def _split_bags(self, keys: Tensor, ranks: int) -> Reading[None]:
        """A bag becomes one sum for each owner of its ids."""
        assert self._bag_of_key is not None
        owner_of_key = keys // self.store.layout.stride
        # Sums are numbered by owner and then by bag, so sorting by that number groups the keys by both.
        sum_of_key = owner_of_key * self.bags + self._bag_of_key
        edges = torch.arange(ranks + 1, device=keys.device) * self.bags
        sums, key_places, sum_places = yield from self._group(sum_of_key, ranks * self.bags, edges)
        self.key_counts = differences(key_places)
        self.row_counts = differences(sum_places)

        self.keys = keys.index_select(0, sums.order)
        self.sent_lengths = lengths_of(sums.offsets, key_places[-1])
        if self._sample_weights is not None:
            self.sent_weights = self._sample_weights.index_select(0, sums.order)
        self._bag_of_sum = sums.keys % self.bags

    def _pool(self, rows: Tensor) -> Tensor:
        if self._bag_of_sum is None:
            return rows
        sums_by_bag = stable_order(self._bag_of_sum, self.bags)
        offsets = offsets_of(count_each(self._bag_of_sum, self.bags))
        return self.store.kernel.pool("results", rows, sums_by_bag, offsets, None)

    def _pool_backward(self, gradients: Tensor, place_of_bag: Tensor | None) -> Tensor:
        place_of_sum = compose(self._bag_of_sum, place_of_bag)
        if place_of_sum is None:
            return gradients
        return self.store.kernel.gather("sums", gradients, place_of_sum)
