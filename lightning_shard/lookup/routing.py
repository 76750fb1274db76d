"""The requester's side of a round: from lookups to what each owner is asked, and from its answers back.

Note [Two ways to answer]
*Fetch*: duplicate ids are removed, each distinct row travels once, and the requester sums its bags. *Pool*: all ids
travel, and each owner returns one sum for its part of each bag. Either way the result is a linear map of the rows
that arrive, and the gradients that travel back are that map's transpose.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_shard.lookup.arguments import Lookup
from lightning_shard.plan.placement import pools_on_owner
from lightning_shard.store.base import RowStore
from lightning_shard.store.keyed.hashing import SortedPairs, first_slots
from lightning_shard.store.table import ColumnBand
from lightning_shard.tensors.arrays import (
    SortedKeys,
    bag_of_each,
    cache_tensors,
    counts_between,
    join,
    lengths_of,
    max_of_bags,
    offsets_of,
    repeat,
    repeat_again,
    sum_bags,
)
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.scratch import gather_rows

Piece = tuple[Lookup, ColumnBand]


class RouteKind(NamedTuple):
    """Pieces that agree in all of this are handled by the same few operators."""

    pooled: bool
    weighted: bool
    ragged: bool
    maximum: bool
    split: bool  # pooled over several row bands
    differentiable: bool
    keyed: bool

    @property
    def code(self) -> int:
        return sum(flag << bit for bit, flag in enumerate(self))

    @classmethod
    def from_code(cls, code: int) -> RouteKind:
        return cls(*(bool(code >> bit & 1) for bit in range(len(cls._fields))))


def route_ids(lookups: Sequence[Lookup]) -> list[RoutedIds]:
    """Raises on a bad id or offset, before anything has been sent."""
    _drop_ids_past_the_end([lookup for lookup in lookups if lookup.end is not None])
    pieces: dict[tuple[RowStore, RouteKind], list[Piece]] = {}
    for lookup in lookups:
        lookup.check_inputs()
        table, maximum = lookup.table, lookup.mode == "max"
        bands = len(table.bands[0].shards)
        may_pool = not (maximum or table.replicated or lookup.is_by_key)
        pooled = may_pool and pools_on_owner(lookup.ids.numel(), lookup.bags, table.rows, bands)
        weighted, ragged = lookup.per_sample_weights is not None, lookup.offsets is not None
        kind = RouteKind(
            pooled, weighted, ragged, maximum, pooled and bands > 1, lookup.differentiable, lookup.is_by_key
        )
        for band in table.bands:
            pieces.setdefault((band.store, kind), []).append((lookup, band))
    return [
        (PooledIds if kind.pooled else MaxPooledIds if kind.maximum else FetchedIds)(store, kind, group)
        for (store, kind), group in pieces.items()
    ]


def _drop_ids_past_the_end(lookups: list[Lookup]) -> None:
    ends = torch.cat([lookup.end for lookup in lookups if lookup.end is not None]).tolist() if lookups else []
    for lookup, end in zip(lookups, ends, strict=True):
        lookup.trim(end)


class RoutedIds:
    """Lookups of one kind in one store, flattened into one list of bags."""

    # What travels, grouped by owner:
    keys: Tensor
    key_counts: list[int]
    row_counts: list[int]  # rows that each owner returns, and gradients that it gets
    sent_lengths: Tensor | None = None
    sent_weights: Tensor | None = None
    sent_keys: Tensor | None = None  # [keys, 2]: each of a keyed table's own keys, and how often it was looked up

    def __init__(self, store: RowStore, kind: RouteKind, pieces: list[Piece]) -> None:
        pieces = sorted(pieces, key=self._place)
        self.store, self.kind, self.pieces = store, kind, pieces
        self.bag_counts = tuple(lookup.bags for lookup, _ in pieces)
        self.bags = sum(self.bag_counts)
        self._id_counts = tuple(lookup.ids.numel() for lookup, _ in pieces)
        lookups = [lookup for lookup, _ in pieces]

        ids = self._given = torch.cat([lookup.ids for lookup in lookups]).long()
        if kind.keyed:  # a key goes to the owner of its bucket's first row
            ids = first_slots(ids, self._bucket_counts([lookup.table for lookup in lookups]))
        elif _any_outside(ids, self._per_id([lookup.table.rows for lookup in lookups])):
            for lookup in lookups:
                lookup.table.check_ids(lookup.ids)
        if store.kind.replicated or all(len(band.shards) == 1 for _, band in pieces):
            keys = ids + self._per_id([band.first_keys[0] for _, band in pieces])
        else:
            keys = store.layout.keys(ids + self._per_id([band.base for _, band in pieces]))
        self._sample_weights = (
            torch.cat([x.per_sample_weights for x in lookups if x.per_sample_weights is not None])
            if kind.weighted
            else None
        )

        self._lengths = self._bag_lengths(lookups)  # None if every bag is one unweighted id
        self._key_count = sum(self._id_counts)
        if any(lookup.skip is not None for lookup in lookups):
            wanted = self._given != self._per_id([-1 if lookup.skip is None else lookup.skip for lookup in lookups])
            if kind.keyed:  # for which -1 is a key like any other
                wanted |= self._per_id([lookup.skip is None for lookup in lookups]).bool()
            keys = self._keep(keys, wanted)
        self._divisors = None
        if self._lengths is not None and any(lookup.mode == "mean" for lookup in lookups):
            is_mean = self._per_bag([lookup.mode == "mean" for lookup in lookups])
            self._divisors = (self._lengths * is_mean).clamp_(min=1)[:, None]
        self._route(keys)

    @staticmethod
    def _place(piece: Piece) -> int:
        """Pieces are in the order of this."""
        return piece[1].cols.start

    @cached_property
    def _bag_of(self) -> Tensor | None:
        """The bag of each key."""
        return None if self._lengths is None else bag_of_each(self._lengths, self._key_count)

    def _per_id(self, values: Sequence[int]) -> Tensor:
        return repeat_again(tuple(values), self._id_counts, self.store.device)

    def _bucket_counts(self, tables: list[Any]) -> list[Tensor]:
        each = [table.history.bucket_counts for table in tables]  # repeating a last count changes nothing
        return [self._per_id([own[min(i, len(own) - 1)] for own in each]) for i in range(max(map(len, each)))]

    def _per_bag(self, values: Sequence[int]) -> Tensor:
        return repeat_again(tuple(values), self.bag_counts, self.store.device)

    def _bag_lengths(self, lookups: list[Lookup]) -> Tensor | None:
        if not self.kind.ragged:
            is_plain = not (self.kind.weighted or self.kind.maximum) and all(lookup.skip is None for lookup in lookups)
            if is_plain and self._id_counts == self.bag_counts:
                return None
            return self._per_bag([lookup.ids.numel() // max(lookup.bags, 1) for lookup in lookups])
        offsets = torch.cat([lookup.offsets for lookup in lookups if lookup.offsets is not None]).long()
        firsts = [
            first for first, bags in zip(accumulate(self.bag_counts, initial=0), self.bag_counts, strict=False) if bags
        ]
        lengths = lengths_of(offsets + self._per_bag([0, *accumulate(self._id_counts[:-1])]), sum(self._id_counts))
        if (lengths < 0).any() | offsets[firsts].any():
            for lookup in lookups:
                lookup.check_offsets()
        return lengths if self.bags else offsets

    def _keep(self, keys: Tensor, wanted: Tensor) -> Tensor:
        assert self._bag_of is not None
        kept = wanted.nonzero().squeeze(1)
        self._bag_of = self._bag_of.index_select(0, kept)
        self._lengths = torch.bincount(self._bag_of, minlength=self.bags)
        self._sample_weights = None if self._sample_weights is None else self._sample_weights.index_select(0, kept)
        self._given = self._given.index_select(0, kept) if self.kind.keyed else self._given
        return keys.index_select(0, kept)

    def prepare(self) -> None:
        """Do early, while a message travels, what `expand` will need."""
        _ = self._row_of_bag

    def expand(self, rows: Tensor) -> Sequence[Tensor]:
        """Each piece's result, from the owners' answers."""
        sums = self._expand(rows)
        return (sums if self._divisors is None else sums.div_(self._divisors)).split_with_sizes(self.bag_counts)

    def reduce(self, recorded: Mapping[Lookup, Tensor]) -> Tensor:
        """The gradients of the owners' answers, from those of the lookups."""
        gradients = []
        for lookup, band in self.pieces:
            whole = len(band.cols) == lookup.table.cols
            gradients.append(recorded[lookup] if whole else recorded[lookup][:, band.cols.start : band.cols.stop])
        if self._divisors is not None:
            return self._reduce(torch.cat(gradients).div_(self._divisors), None)
        return self._reduce(*_as_one_matrix(gradients))

    def side_by_side(self, rows: Tensor, lookups: Sequence[Lookup | None]) -> Tensor | None:
        """See `LookupQueue.side_by_side`. The lookups have results of one shape."""
        if not self._is_gather or not rows.numel():
            return None
        some = next(lookup for lookup in lookups if lookup is not None)
        firsts: dict[Lookup, list[tuple[int, int]]] = {}  # of each column band: its first column and its first bag
        for (lookup, band), first in zip(self.pieces, accumulate(self.bag_counts, initial=0), strict=False):
            if lookup.pooling is None:
                firsts.setdefault(lookup, []).append((band.cols.start, first))
        wanted = [first for lookup in lookups for _, first in sorted(firsts.get(lookup or some, ()))]
        if len(wanted) * self.store.kind.width != len(lookups) * some.table.cols:  # some are in other routes
            return None
        bags = _interleaved(tuple(wanted), some.bags, rows.device)
        sources = _through(bags, self._row_of_bag)
        assert sources is not None
        return gather_rows("results", rows, sources).view(some.bags, len(lookups), some.table.cols)

    @property
    def _is_gather(self) -> bool:
        """Whether each result row is a copy of one row of the answers, namely `_row_of_bag`."""
        raise NotImplementedError

    @property
    def _row_of_bag(self) -> Tensor | None:
        return None

    def _route(self, keys: Tensor) -> None:
        raise NotImplementedError

    def _expand(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def _reduce(self, gradients: Tensor, row_of_bag: Tensor | None) -> Tensor:
        raise NotImplementedError


class FetchedIds(RoutedIds):
    @property
    def _is_gather(self) -> bool:
        return self._lengths is None

    @property
    def _row_of_bag(self) -> Tensor:
        return self._groups.inverse

    def _route(self, keys: Tensor) -> None:
        if self.kind.keyed:
            pairs = SortedPairs(keys, self._given, self.store.layout.key_limit)
            self.sent_keys = torch.stack([pairs.raw, lengths_of(pairs.offsets, len(keys))], dim=1)
        self._groups = pairs if self.kind.keyed else SortedKeys(keys, self.store.layout.key_limit)
        self.keys = self._groups.keys
        self.key_counts = self.row_counts = counts_between(self.keys, self.store.layout.rank_edges)

    def _expand(self, rows: Tensor) -> Tensor:
        if self._lengths is None:
            return gather_rows("results", rows, self._groups.inverse)
        return sum_bags(rows, self._groups.inverse, offsets_of(self._lengths), self._sample_weights)

    def _reduce(self, gradients: Tensor, row_of_bag: Tensor | None) -> Tensor:
        return self._groups.sum(gradients, _through(self._bag_of, row_of_bag), self._sample_weights)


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
    def _place(piece: Piece) -> int:
        return piece[1].shards[0].rank

    @property
    def _is_gather(self) -> bool:
        return self._bag_of_sum is None and self._divisors is None

    def _route(self, keys: Tensor) -> None:
        assert self._lengths is not None
        ranks = len(self.store.layout.sizes)
        self._bag_of_sum: Tensor | None = None
        if self.kind.split:
            # A bag becomes one sum for each owner of its ids.
            assert self._bag_of is not None
            groups = SortedKeys(keys // self.store.layout.stride * self.bags + self._bag_of, ranks * self.bags)
            self.keys, self.sent_lengths = keys.index_select(0, groups.order), lengths_of(groups.offsets, len(keys))
            self.sent_weights = (
                None if self._sample_weights is None else self._sample_weights.index_select(0, groups.order)
            )
            self._bag_of_sum = groups.keys % self.bags
            edges = torch.searchsorted(groups.keys, torch.arange(ranks + 1, device=keys.device) * self.bags)
        else:
            self.keys, self.sent_lengths, self.sent_weights = keys, self._lengths, self._sample_weights
            self.row_counts, self.key_counts = [0] * ranks, [0] * ranks
            for lookup, band in self.pieces:
                self.row_counts[band.shards[0].rank] += lookup.bags
                self.key_counts[band.shards[0].rank] += lookup.ids.numel()
            if keys.numel() == self._key_count:  # no id was left out, so the shapes have told all
                return
            edges = torch.tensor([0, *accumulate(self.row_counts)], device=keys.device)
        key_edges = torch.cat([edges[:1], self.sent_lengths.cumsum(0)])[edges]
        self.row_counts, self.key_counts = torch.stack([edges, key_edges]).diff().tolist()

    def _expand(self, rows: Tensor) -> Tensor:
        if self._bag_of_sum is None:
            return rows
        offsets = offsets_of(torch.bincount(self._bag_of_sum, minlength=self.bags))
        return sum_bags(rows, SortedKeys(self._bag_of_sum, self.bags).order, offsets)

    def _reduce(self, gradients: Tensor, row_of_bag: Tensor | None) -> Tensor:
        rows = _through(self._bag_of_sum, row_of_bag)
        return gradients if rows is None else gradients.index_select(0, rows)


def _any_outside(ids: Tensor, limits: Tensor) -> bool:
    if takes_cpu_path(ids):  # as unsigned numbers, negative ids are too large
        return bool(np.count_nonzero(ids.numpy().view(np.uint64) >= limits.numpy().view(np.uint64)))
    return bool(((ids < 0) | (ids >= limits)).any())


def _through(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Compose two index maps, where None is the identity."""
    if first is None or second is None:
        return second if first is None else first
    return second.index_select(0, first)


def _as_one_matrix(pieces: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """The pieces' rows in one matrix, and where each is in it (None: in order, in a new tensor).

    The gradients of results that went into one `cat` or `stack` are slices of one tensor, and are read in place.
    """
    first, width = pieces[0], pieces[0].shape[1]
    storage, origin = first.untyped_storage(), first.storage_offset() % width
    layout = []
    for piece in pieces:
        offset, (step, inner) = piece.storage_offset() - origin, piece.stride()
        if piece.untyped_storage() is not storage or inner != 1 or step % width or offset % width:
            return torch.cat(pieces), None
        layout.append((offset // width, step // width, piece.shape[0]))
    rows = (storage.nbytes() // first.element_size() - origin) // width
    return first.as_strided((rows, width), (width, 1), origin), _strided_rows(tuple(layout), first.device)


@cache_tensors
def _interleaved(firsts: tuple[int, ...], count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device)[:, None] + torch.tensor(firsts, device=device)).flatten()


@cache_tensors
def _strided_rows(layout: tuple[tuple[int, int, int], ...], device: torch.device) -> Tensor:
    offsets, steps, counts = zip(*layout, strict=True)
    edges = list(accumulate(counts, initial=0))
    bases = [offset - step * start for offset, step, (start, _) in zip(offsets, steps, pairwise(edges), strict=True)]
    return torch.arange(edges[-1], device=device) * repeat(steps, counts, device) + repeat(bases, counts, device)
