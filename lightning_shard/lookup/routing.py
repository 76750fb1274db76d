"""The requester's side of a round: from lookups to what each owner is asked, and from its answers back.

Note [Two ways to answer]
*Fetch*: duplicate ids are removed, each distinct row travels once, and the requester sums its bags. *Pool*: all ids
travel, and each owner returns one sum for its part of each bag. Either way the result is a linear map of the rows
that arrive, and the gradients that travel back are that map's transpose.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_shard.lookup.arguments import Lookup
from lightning_shard.plan.placement import pools_on_owner
from lightning_shard.store.base import RowStore
from lightning_shard.store.keyed.hashing import SortedPairs, first_slots
from lightning_shard.store.table import ColumnBand, Table
from lightning_shard.tensors.arrays import (
    bag_of_each,
    cache_tensors,
    count_each,
    counts_between,
    join,
    lengths_of,
    max_of_bags,
    offsets_of,
    repeat,
    repeat_again,
    where_true,
)
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.grouping import SortedKeys, stable_order
from lightning_shard.tensors.scratch import gather_rows
from lightning_shard.tensors.waits import Reading, read_together, upload, values_of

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
        return _CODES[self]


KINDS = [RouteKind(*flags) for flags in product((False, True), repeat=len(RouteKind._fields))]
_CODES = {kind: code for code, kind in enumerate(KINDS)}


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


class RoutedIds:
    """Lookups of one kind in one store, flattened into one list of bags."""

    # What travels, grouped by owner:
    keys: Tensor
    key_counts: list[int]
    row_counts: list[int]  # rows that each owner returns, and gradients that it gets
    sent_lengths: Tensor | None = None
    sent_weights: Tensor | None = None
    trained: list[tuple[Table, slice]]  # in a replicated store: the parts of `keys` that get gradients
    sent_keys: Tensor | None = None  # [keys, 2]: each of a keyed table's own keys, and how often it was looked up

    def __init__(self, store: RowStore, kind: RouteKind, pieces: list[Piece]) -> None:
        pieces = self._arranged(pieces)
        self.store, self.kind, self.pieces = store, kind, pieces
        self._lookups = [lookup for lookup, _ in pieces]
        self.bag_counts = tuple([lookup.bags for lookup in self._lookups])
        self._id_counts = tuple([lookup.ids.numel() for lookup in self._lookups])
        self.bags, self._key_count = sum(self.bag_counts), sum(self._id_counts)

    def route(self) -> Reading[None]:
        store, kind, pieces, lookups = self.store, self.kind, self.pieces, self._lookups
        ids = self._given = torch.cat([lookup.ids for lookup in lookups]).long()
        skips = [lookup.skip for lookup in lookups]
        wanted = self._wanted(skips) if skips.count(None) < len(skips) else None
        self._lengths = self._bag_lengths(has_skips=wanted is not None)  # None if every bag is one unweighted id
        kept = yield from self._check(wanted)
        if kind.keyed:  # a key goes to the owner of its bucket's first row
            ids = first_slots(ids, self._bucket_counts([lookup.table for lookup in lookups]))
        if store.kind.replicated or max([len(band.shards) for _, band in pieces]) == 1:
            keys = ids + self._per_id([band.first_keys[0] for _, band in pieces])
        else:
            keys = store.layout.keys(ids + self._per_id([band.base for _, band in pieces]))
        self._sample_weights = (
            torch.cat([x.per_sample_weights for x in lookups if x.per_sample_weights is not None])
            if kind.weighted
            else None
        )
        if wanted is not None:
            keys = self._keep(keys, where_true(wanted, kept))
        self._divisors = None
        if self._lengths is not None and any(means := [lookup.mode == "mean" for lookup in lookups]):
            self._divisors = (self._lengths * self._per_bag(means)).clamp_(min=1)[:, None]
        yield from self._route(keys)

    def _wanted(self, skips: list[int | None]) -> Tensor:
        wanted = self._given != self._per_id([-1 if skip is None else skip for skip in skips])
        if self.kind.keyed:  # for which -1 is a key like any other
            wanted |= self._per_id([skip is None for skip in skips]).bool()
        return wanted

    def _check(self, wanted: Tensor | None) -> Reading[int | None]:
        """Raises on a bad id or offset. Returns the count of wanted ids, if it had to be read."""
        ids, lookups, count = self._given, self._lookups, None
        limits = None if self.kind.keyed else self._per_id([lookup.table.rows for lookup in lookups])
        faults = [*([self._bad_offsets] if self.kind.ragged else [])]
        if takes_cpu_path(ids):  # as unsigned numbers, negative ids are too large
            is_bad = any(faults) or (limits is not None and (ids.numpy().view("u8") >= limits.numpy().view("u8")).any())
        else:
            faults += [] if limits is None else [((ids < 0) | (ids >= limits)).any()]
            count, *flags = yield torch.stack([ids.new_zeros(()) if wanted is None else wanted.sum(), *faults])
            is_bad = any(flags)
        for lookup in lookups if is_bad else ():
            if not self.kind.keyed:
                lookup.table.check_ids(lookup.ids)
            lookup.check_offsets()
        return count

    @staticmethod
    def _arranged(pieces: list[Piece]) -> list[Piece]:
        is_split = len({band.cols for _, band in pieces}) > 1
        return sorted(pieces, key=lambda piece: piece[1].cols.start) if is_split else pieces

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

    def _bag_lengths(self, has_skips: bool) -> Tensor | None:
        lookups = self._lookups
        if not self.kind.ragged:
            if self._id_counts == self.bag_counts and not (self.kind.weighted or self.kind.maximum or has_skips):
                return None
            return self._per_bag(
                [ids // max(bags, 1) for ids, bags in zip(self._id_counts, self.bag_counts, strict=True)]
            )
        offsets = torch.cat([lookup.offsets for lookup in lookups if lookup.offsets is not None]).long()
        firsts = [
            first for first, bags in zip(accumulate(self.bag_counts, initial=0), self.bag_counts, strict=False) if bags
        ]
        lengths = lengths_of(offsets + self._per_bag([0, *accumulate(self._id_counts[:-1])]), sum(self._id_counts))
        starts = offsets.index_select(0, repeat_again(tuple(firsts), (1,) * len(firsts), offsets.device))
        self._bad_offsets = (lengths < 0).any() | starts.any()
        return lengths if self.bags else offsets

    def _keep(self, keys: Tensor, kept: Tensor) -> Tensor:
        assert self._bag_of is not None
        self._bag_of = self._bag_of.index_select(0, kept)
        self._lengths = count_each(self._bag_of, self.bags)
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
        width = self.store.kind.width
        gradients = [
            recorded[lookup] if lookup.table.cols == width else recorded[lookup][:, band.cols.start : band.cols.stop]
            for lookup, band in self.pieces
        ]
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
        joined = self.store.kernel.gather("results", rows, bags, self._row_of_bag)
        return joined.view(some.bags, len(lookups), some.table.cols)

    @property
    def _is_gather(self) -> bool:
        """Whether each result row is a copy of one row of the answers, namely `_row_of_bag`."""
        raise NotImplementedError

    @property
    def _row_of_bag(self) -> Tensor | None:
        return None

    def _route(self, keys: Tensor) -> Reading[None]:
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

    def _route(self, keys: Tensor) -> Reading[None]:
        layout, spans = self.store.layout, self._spans() if self.store.kind.replicated else None
        edges = layout.rank_edges if spans is None else repeat_again(spans[1], (1,) * len(spans[1]), keys.device)
        if self.kind.keyed:
            self._groups: SortedKeys = (pairs := SortedPairs(keys, self._given, layout.key_limit))
            self.sent_keys = torch.stack([pairs.raw, lengths_of(pairs.offsets, len(keys))], dim=1)
            places = torch.searchsorted(pairs.keys, edges).tolist()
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


def _as_one_matrix(pieces: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """The pieces' rows in one matrix, and where each is in it (None: in order, in a new tensor).

    The gradients of results that went into one `cat` or `stack` are slices of one tensor, and are read in place.
    """
    first, width = pieces[0], pieces[0].shape[1]
    storage, origin = first.untyped_storage(), first.storage_offset() % width
    if first.data_ptr() <= first.storage_offset() * first.itemsize:  # no memory, as for the zeros that `sgn` gives
        return torch.cat(pieces), None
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
    return (torch.arange(count, device=device)[:, None] + upload(firsts, device)).flatten()


@cache_tensors
def _strided_rows(layout: tuple[tuple[int, int, int], ...], device: torch.device) -> Tensor:
    offsets, steps, counts = zip(*layout, strict=True)
    edges = list(accumulate(counts, initial=0))
    bases = [offset - step * start for offset, step, (start, _) in zip(offsets, steps, pairwise(edges), strict=True)]
    return torch.arange(edges[-1], device=device) * repeat(steps, counts, device) + repeat(bases, counts, device)
