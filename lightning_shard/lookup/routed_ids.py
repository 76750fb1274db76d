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
from lightning_shard.lookup.strided_rows import as_one_matrix, interleaved, places_in_offsets
from lightning_shard.store.base import RowStore
from lightning_shard.store.table import ColumnBand, Table
from lightning_shard.tensors.arrays import bag_of_each, lengths_of, repeat_again, where_true
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.grouping import SortedKeys
from lightning_shard.tensors.waits import Reading, values_of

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


class BadValues(Exception):
    """A route has a bad id or offset, or ids past a last offset. `route_ids` finds out which."""


class Grouped(NamedTuple):
    """Sorted keys, and where some ascending edges fall among them."""

    groups: SortedKeys
    key_places: list[int]  # for each edge, the count of keys below it
    group_places: list[int]  # and that of distinct keys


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
    _faults: Tensor | None = None  # flat, and nonzero somewhere if a value is bad. None once that is ruled out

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
        """Raises `BadValues`. It waits once for an accelerator: see Note [Waiting for the device]."""
        lookups = self._lookups
        self._ids = _flatten([lookup.ids for lookup in lookups])
        is_wanted = self._wanted_ids()
        self._lengths = self._bag_lengths(has_skips=is_wanted is not None)
        keys = self._keys_of_ids()
        # On an accelerator the faults are read with the sizes, and nothing before that can go out of bounds.
        is_checked_first = self.kind.by_key or takes_cpu_path(keys)
        if is_checked_first and self._faults is not None:
            yield from self._read_checked(keys[:0])

        if self.kind.weighted:
            weights = [lookup.per_sample_weights for lookup in lookups if lookup.per_sample_weights is not None]
            self._sample_weights = torch.cat(weights)
        if is_wanted is not None and is_checked_first:
            keys = self._keep_only(keys, is_wanted, where_true(is_wanted))
        elif is_wanted is not None:  # their count is not known yet, so the others go last, past all edges
            keys = keys.where(is_wanted, self.store.layout.key_limit)
            keys = self._keep_only(keys, is_wanted, is_wanted.byte().argsort(stable=True, descending=True))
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
        """A last offset is taken for the start of one more bag, which should be empty."""
        offsets = torch.cat([lookup.offsets for lookup in self._lookups if lookup.offsets is not None]).long()
        counts = tuple([lookup.bags + lookup.has_end for lookup in self._lookups])
        *first_ids, _ = accumulate(self._id_counts, initial=0)
        starts = offsets + repeat_again(tuple(first_ids), counts, offsets.device)
        lengths = lengths_of(starts, self._id_total)
        places = places_in_offsets(self.bag_counts, counts, offsets.device)
        faults = [lengths.clamp(max=0), offsets.index_select(0, places.firsts)]
        if counts != self.bag_counts:
            faults.append(lengths.index_select(0, places.ends))
            lengths = lengths.index_select(0, places.bags)
        self._faults = torch.cat(faults)
        return lengths

    def _keys_of_ids(self) -> Tensor:
        store = self.store
        bands = [band for _, band in self.pieces]
        # A key is an id plus a number for its piece. Where tables are cut into rows, the layout then maps those sums.
        has_row_shards = not store.kind.replicated and max([len(band.shards) for band in bands]) > 1
        shifts = tuple([band.base if has_row_shards else band.first_keys[0] for band in bands])
        limits = tuple([lookup.table.rows for lookup in self._lookups])
        spans = (self._id_counts, limits, shifts)

        ids = self._ids
        if self.kind.by_key:  # a key goes to the owner of its bucket's first row
            assert store.index is not None
            ids = store.index.first_rows(ids, [lookup.table for lookup in self._lookups], self._per_id)

        if takes_cpu_path(ids):
            keys = store.kernel.shift_ids(ids, spans)
            if keys is None:
                raise BadValues
            return store.layout.keys(keys) if has_row_shards else keys

        keys, faults = store.kernel.make_keys(ids, spans, store.layout.shard_map if has_row_shards else None)
        if not self.kind.by_key:  # whose rows are always in range
            self._faults = faults if self._faults is None else torch.cat([self._faults, faults])
        return keys

    def _keep_only(self, keys: Tensor, is_wanted: Tensor, places: Tensor) -> Tensor:
        """Take the unwanted ids out of their bags, and the keys at `places` with all that belongs to them."""
        assert self._bag_of_key is not None
        self._lengths = keys.new_zeros(self.bags).index_add_(0, self._bag_of_key, is_wanted.long())
        self._bag_of_key = self._bag_of_key.index_select(0, places)
        if self._sample_weights is not None:
            self._sample_weights = self._sample_weights.index_select(0, places)
        if self.kind.by_key:
            self._ids = self._ids.index_select(0, places)
        return keys.index_select(0, places)

    def _read_checked(self, sizes: Tensor) -> Reading[list[int]]:
        """The values of `sizes`, in one wait with the faults."""
        if self._faults is None:
            return (yield from values_of(sizes))
        *values, has_fault = yield from values_of(torch.cat([sizes, self._faults.any()[None]]))
        if has_fault:
            raise BadValues
        self._faults = None
        return values

    def _group(self, keys: Tensor, limit: int, edges: Tensor) -> Reading[Grouped]:
        """Sort the keys, and drop those of padding ids, which are not below the last of the ascending `edges`."""
        kernel = self.store.kernel
        order = kernel.sort(keys, limit) if takes_cpu_path(keys) else None
        if order is not None and order.packed is not None:
            groups = kernel.group(order)
            key_places = order.packed.searchsorted(edges.numpy() << order.shift)
            return Grouped(groups, key_places.tolist(), groups.keys.numpy().searchsorted(edges.numpy()).tolist())

        routing = kernel.route(keys, edges, self._faults)
        *places, has_fault = yield from values_of(routing.summary)
        if has_fault:
            raise BadValues
        self._faults = None
        key_places = places[: len(edges)]
        group_places = places[len(edges) :]
        groups = routing.groups(group_places[-1])
        wanted = key_places[-1]
        if wanted < len(keys):
            groups.order = groups.order[:wanted]
            groups.inverse = groups.inverse[:wanted]
            self._keep_first(wanted)
        return Grouped(groups, key_places, group_places)

    def _keep_first(self, count: int) -> None:
        """The other keys are those of padding ids."""
        assert self._bag_of_key is not None
        self._bag_of_key = self._bag_of_key[:count]
        if self._sample_weights is not None:
            self._sample_weights = self._sample_weights[:count]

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

    def expand(self, rows: Tensor) -> Tensor:
        """[bags, width]: the pieces' results end to end, from the owners' answers, which it may overwrite."""
        results = self._pool(rows)
        if self._divisors is not None:
            results.div_(self._divisors)
        return results

    def bags_side_by_side(self, lookups: Sequence[Lookup]) -> Tensor | None:
        """The bags that make up the results of `lookups`, which have one shape, if those are joined along the columns.

        None if this route does not have them all.
        """
        *first_bags, _ = accumulate(self.bag_counts, initial=0)
        corners = [(lookup, band.cols.start) for lookup, band in self.pieces]
        first_bag_at = dict(zip(corners, first_bags, strict=True))
        first_cols = range(0, lookups[0].table.cols, self.store.kind.width)
        firsts = tuple(map(first_bag_at.get, product(lookups, first_cols)))
        if None in firsts:
            return None
        return interleaved(firsts, lookups[0].bags, self.store.device)

    def reduce(self, recorded: Mapping[Lookup, Tensor]) -> Tensor:
        """The gradients of the owners' answers, from those of the lookups."""
        gradients = []
        width = self.store.kind.width
        for lookup, band in self.pieces:
            gradient = recorded[lookup]  # [bags, cols]
            if lookup.table.cols != width:
                gradient = gradient[:, band.cols.start : band.cols.stop]
            gradients.append(gradient)
        if self._divisors is not None:
            return self._pool_backward(torch.cat(gradients).div_(self._divisors), None)
        matrix, place_of_bag = as_one_matrix(gradients, self.bag_counts)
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
    def row_of_bag(self) -> Tensor | None:
        """[bags], if each bag's result is a copy of one row of the answers: which row that is."""
        return None


def _flatten(ids: list[Tensor]) -> Tensor:
    """All the ids end to end, as int64."""
    if len({tensor.shape[1:] for tensor in ids}) == 1 and all([tensor.ndim for tensor in ids]):
        # As is usual, they can be joined as they are, and no tensor needs a view of its own.
        return torch.cat(ids).flatten().long()
    return torch.cat([tensor.flatten() for tensor in ids]).long()


def compose(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """`second[first]`, for index tensors where None stands for the identity."""
    if first is None:
        return second
    if second is None:
        return first
    return second.index_select(0, first)
