"""What every route does with its lookups: flatten and check their ids, and join their results and gradients.

There is a subclass for each way to answer. See Note [Rows are fetched or pooled].
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, product
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.strided_rows import as_one_matrix, interleaved
from lightning_shard.store.base import RowStore
from lightning_shard.store.table import ColumnBand, Table
from lightning_shard.tensors.arrays import bag_of_each, count_each, lengths_of, repeat_again, upload_once, where_true
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.waits import Reading

Piece = tuple[Lookup, ColumnBand]  # a lookup has one piece for each band of columns that its table is cut into


class RouteKind(NamedTuple):
    """Pieces that agree in all of this are handled by the same few operators."""

    pooled: bool  # the owners sum the bags
    weighted: bool  # the ids have sample weights
    ragged: bool  # the bags are given by offsets
    maximum: bool  # `mode="max"`
    split: bool  # it is pooled, and a bag's rows may have several owners
    differentiable: bool
    by_key: bool  # see `SlotIndex`

    @property
    def code(self) -> int:
        """Its place in `KINDS`."""
        return _CODES[self]


KINDS = [RouteKind(*flags) for flags in product((False, True), repeat=len(RouteKind._fields))]
_CODES = {kind: code for code, kind in enumerate(KINDS)}


class RoutedIds:
    """A route: lookups of one kind in one store, flattened into one list of bags.

    `route` works out what each owner is asked, `expand` turns the owners' answers into the lookups' results, and
    `reduce` turns the results' gradients into those of the answers.
    """

    # What `route` leaves to be sent, grouped by owner:
    keys: Tensor  # [keys]
    key_counts: list[int]  # the keys that each owner gets
    row_counts: list[int]  # the rows that each owner returns, and so the gradients that it gets
    sent_lengths: Tensor | None = None  # [rows]: of the bags that the owners sum
    sent_weights: Tensor | None = None  # [keys]: the sample weights in those bags
    table_keys: Tensor | None = None  # [keys, 2]: each of a keyed table's own keys, and how often it was looked up

    trained: list[tuple[Table, slice]]  # in a replicated store: the parts of `keys` that get gradients

    _ids: Tensor  # [ids]: as the lookups gave them
    _lengths: Tensor | None  # [bags]; None if every bag is one id without a weight
    _sample_weights: Tensor | None = None  # [ids]
    _divisors: Tensor | None = None  # [bags, 1]; None if no lookup takes means
    _has_bad_offsets: Tensor | None = None  # a scalar on the device; None if there are no offsets

    def __init__(self, store: RowStore, kind: RouteKind, pieces: list[Piece]) -> None:
        self.store = store
        self.kind = kind
        self.pieces = self._arranged(pieces)
        self._lookups = [lookup for lookup, _ in self.pieces]
        self.bag_counts = tuple([lookup.bags for lookup in self._lookups])
        self._id_counts = tuple([lookup.ids.numel() for lookup in self._lookups])
        self.bags = sum(self.bag_counts)
        self._id_total = sum(self._id_counts)

    @staticmethod
    def _arranged(pieces: list[Piece]) -> list[Piece]:
        """In the order in which they are flattened. Here, those of one band of columns are neighbours."""
        if len({band.cols for _, band in pieces}) == 1:
            return pieces
        return sorted(pieces, key=lambda piece: piece[1].cols.start)

    # From ids to keys

    def route(self) -> Reading[None]:
        """Raises on a bad id or offset."""
        lookups = self._lookups
        self._ids = torch.cat([lookup.ids for lookup in lookups]).long()
        is_wanted = self._wanted_ids()
        self._lengths = self._bag_lengths(has_skips=is_wanted is not None)
        keys, wanted_count = yield from self._keys_of_ids(is_wanted)
        if self.kind.weighted:
            weights = [lookup.per_sample_weights for lookup in lookups if lookup.per_sample_weights is not None]
            self._sample_weights = torch.cat(weights)
        if is_wanted is not None:
            keys = self._keep_only(keys, where_true(is_wanted, wanted_count))
        takes_mean = [lookup.mode == "mean" for lookup in lookups]
        if self._lengths is not None and any(takes_mean):
            self._divisors = (self._lengths * self._per_bag(takes_mean)).clamp_(min=1)[:, None]
        yield from self._group_by_owner(keys)

    def _wanted_ids(self) -> Tensor | None:
        """[ids]: false for the padding ids that bags leave out. None if no lookup has such an id."""
        skips = [lookup.skip for lookup in self._lookups]
        if skips.count(None) == len(skips):
            return None
        is_wanted = self._ids != self._per_id([-1 if skip is None else skip for skip in skips])
        if self.kind.by_key:  # for which -1 is a key like any other
            is_wanted |= self._per_id([skip is None for skip in skips]).bool()
        return is_wanted

    def _bag_lengths(self, has_skips: bool) -> Tensor | None:
        if self.kind.ragged:
            return self._lengths_from_offsets()
        needs_bags = self.kind.weighted or self.kind.maximum or has_skips
        if self._id_counts == self.bag_counts and not needs_bags:
            return None
        lengths = [ids // max(bags, 1) for ids, bags in zip(self._id_counts, self.bag_counts, strict=True)]
        return self._per_bag(lengths)

    def _lengths_from_offsets(self) -> Tensor:
        offsets = torch.cat([lookup.offsets for lookup in self._lookups if lookup.offsets is not None]).long()
        *first_ids, _ = accumulate(self._id_counts, initial=0)
        lengths = lengths_of(offsets + self._per_bag(first_ids), self._id_total)

        *first_bags, _ = accumulate(self.bag_counts, initial=0)
        places = [first for first, bags in zip(first_bags, self.bag_counts, strict=True) if bags]
        first_offsets = offsets.index_select(0, upload_once(places, offsets.device))
        self._has_bad_offsets = (lengths < 0).any() | first_offsets.any()
        return lengths if self.bags else offsets

    def _keys_of_ids(self, is_wanted: Tensor | None) -> Reading[tuple[Tensor, int | None]]:
        """Check the ids and offsets. Returns each id's key and, on an accelerator, the count of wanted ids."""
        store = self.store
        # A key is an id plus a number for its piece. Where tables are cut into rows, the layout then maps those sums.
        has_row_shards = not store.kind.replicated and max([len(band.shards) for _, band in self.pieces]) > 1
        shifts = tuple([band.base if has_row_shards else band.first_keys[0] for _, band in self.pieces])
        limits = tuple([lookup.table.rows for lookup in self._lookups])

        ids = self._ids
        if self.kind.by_key:  # a key goes to the owner of its bucket's first row
            assert store.index is not None
            ids = store.index.first_rows(ids, [lookup.table for lookup in self._lookups], self._per_id)

        wanted_count = None
        if takes_cpu_path(ids):
            keys = store.kernel.shift_ids(ids, (self._id_counts, limits, shifts))  # None if an id is out of range
            is_bad = keys is None or bool(self._has_bad_offsets)
        else:
            keys = ids + self._per_id(shifts)
            wanted_count, *faults = yield self._count_and_faults(ids, limits, is_wanted)
            is_bad = any(faults)
        if is_bad:
            self._raise_for_bad_lookup()
        assert keys is not None
        if has_row_shards:
            keys = store.layout.keys(keys)
        return keys, wanted_count

    def _count_and_faults(self, ids: Tensor, limits: tuple[int, ...], is_wanted: Tensor | None) -> Tensor:
        """The count of wanted ids and a flag for each kind of fault, in one tensor that takes one wait to read."""
        values = [ids.new_zeros(()) if is_wanted is None else is_wanted.sum()]
        if self._has_bad_offsets is not None:
            values.append(self._has_bad_offsets)
        if not self.kind.by_key:
            is_out_of_range = (ids < 0) | (ids >= self._per_id(limits))
            values.append(is_out_of_range.any())
        return torch.stack(values)

    def _raise_for_bad_lookup(self) -> None:
        for lookup in self._lookups:
            if not self.kind.by_key:
                lookup.table.check_ids(lookup.ids)
            lookup.check_offsets()

    def _keep_only(self, keys: Tensor, places: Tensor) -> Tensor:
        """Drop the keys that are not at `places`, and all that belongs to them."""
        assert self._bag_of_key is not None
        self._bag_of_key = self._bag_of_key.index_select(0, places)
        self._lengths = count_each(self._bag_of_key, self.bags)
        if self._sample_weights is not None:
            self._sample_weights = self._sample_weights.index_select(0, places)
        if self.kind.by_key:
            self._ids = self._ids.index_select(0, places)
        return keys.index_select(0, places)

    @cached_property
    def _bag_of_key(self) -> Tensor | None:
        """[ids]; None if each is a bag of its own."""
        return None if self._lengths is None else bag_of_each(self._lengths, self._id_total)

    def _per_id(self, values: Sequence[int]) -> Tensor:
        """[ids], from a value for each piece."""
        return repeat_again(tuple(values), self._id_counts, self.store.device)

    def _per_bag(self, values: Sequence[int]) -> Tensor:
        """[bags], from a value for each piece."""
        return repeat_again(tuple(values), self.bag_counts, self.store.device)

    # From the owners' answers to results, and back

    def expand(self, rows: Tensor) -> Sequence[Tensor]:
        """Each piece's result, from the owners' answers."""
        results = self._pool(rows)  # [bags, width]
        if self._divisors is not None:
            results.div_(self._divisors)
        return results.split_with_sizes(self.bag_counts)

    def side_by_side(self, rows: Tensor, lookups: Sequence[Lookup | None]) -> Tensor | None:
        """See `LookupQueue.side_by_side`. The lookups have results of one shape."""
        if not self._is_gather or not rows.numel():
            return None
        bands_of: dict[Lookup, list[tuple[int, int]]] = {}  # for each column band, its first column and its first bag
        first_bag = 0
        for lookup, band in self.pieces:
            if lookup.pooling is None:
                bands_of.setdefault(lookup, []).append((band.cols.start, first_bag))
            first_bag += lookup.bags

        filler = next(lookup for lookup in lookups if lookup is not None)  # is read in the places of the Nones
        first_bags = [first for wanted in lookups for _, first in sorted(bands_of.get(wanted or filler, ()))]
        if len(first_bags) * self.store.kind.width != len(lookups) * filler.table.cols:  # some are in other routes
            return None
        bags = interleaved(tuple(first_bags), filler.bags, rows.device)
        joined = self.store.kernel.gather("results", rows, bags, self._row_of_bag)
        return joined.view(filler.bags, len(lookups), filler.table.cols)

    def reduce(self, recorded: Mapping[Lookup, Tensor]) -> Tensor:
        """The gradients of the owners' answers, from those of the lookups."""
        gradients = []
        for lookup, band in self.pieces:
            gradient = recorded[lookup]  # [bags, cols]
            if lookup.table.cols != self.store.kind.width:
                gradient = gradient[:, band.cols.start : band.cols.stop]
            gradients.append(gradient)
        if self._divisors is not None:
            return self._pool_backward(torch.cat(gradients).div_(self._divisors), None)
        matrix, place_of_bag = as_one_matrix(gradients)
        return self._pool_backward(matrix, place_of_bag)

    # What each way to answer defines

    def _group_by_owner(self, keys: Tensor) -> Reading[None]:
        """Set what is to be sent, from the key of each id."""
        raise NotImplementedError

    def _pool(self, rows: Tensor) -> Tensor:
        """[bags, width]: each bag's sum or maximum, from the owners' answers."""
        raise NotImplementedError

    def _pool_backward(self, gradients: Tensor, place_of_bag: Tensor | None) -> Tensor:
        """The gradient of `_pool`'s rows. Bag `i` has `gradients[place_of_bag[i]]`, where None stands for `i`."""
        raise NotImplementedError

    @property
    def _is_gather(self) -> bool:
        """Whether each bag's result is a copy of one row of the answers."""
        raise NotImplementedError

    @property
    def _row_of_bag(self) -> Tensor | None:
        """[bags]: which row that is. None if it is the bag's own number."""
        return None


def compose(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """`second[first]`, for index tensors where None stands for the identity."""
    if first is None:
        return second
    if second is None:
        return first
    return second.index_select(0, first)
