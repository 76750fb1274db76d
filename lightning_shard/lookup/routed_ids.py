"""What every route does with its lookups: flatten and check their ids, and join their results and gradients.

`routing.py` chooses the routes, and has a subclass for each way to answer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_shard.lookup.arguments import Lookup
from lightning_shard.store.base import RowStore
from lightning_shard.store.table import ColumnBand, Table
from lightning_shard.tensors.arrays import (
    bag_of_each,
    cache_tensors,
    count_each,
    lengths_of,
    repeat,
    repeat_again,
    where_true,
)
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.waits import Reading, upload

Piece = tuple[Lookup, ColumnBand]


class RouteKind(NamedTuple):
    """Pieces that agree in all of this are handled by the same few operators."""

    pooled: bool
    weighted: bool
    ragged: bool
    maximum: bool
    split: bool  # pooled over several row bands
    differentiable: bool
    by_key: bool  # see `SlotIndex`

    @property
    def code(self) -> int:
        return _CODES[self]


KINDS = [RouteKind(*flags) for flags in product((False, True), repeat=len(RouteKind._fields))]
_CODES = {kind: code for code, kind in enumerate(KINDS)}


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
        self._given = torch.cat([lookup.ids for lookup in lookups]).long()
        skips = [lookup.skip for lookup in lookups]
        wanted = self._wanted(skips) if skips.count(None) < len(skips) else None
        self._lengths = self._bag_lengths(has_skips=wanted is not None)  # None if every bag is one unweighted id
        is_cut = not store.kind.replicated and max([len(band.shards) for _, band in pieces]) > 1
        firsts = tuple([band.base if is_cut else band.first_keys[0] for _, band in pieces])
        keys, kept = yield from self._shift(firsts, wanted)
        keys = store.layout.keys(keys) if is_cut else keys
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
        if self.kind.by_key:  # for which -1 is a key like any other
            wanted |= self._per_id([skip is None for skip in skips]).bool()
        return wanted

    def _shift(self, firsts: tuple[int, ...], wanted: Tensor | None) -> Reading[tuple[Tensor, int | None]]:
        """Each id plus its piece's number in `firsts`, and the count of wanted ids, if it had to be read.

        Raises on a bad id or offset.
        """
        ids, lookups, count = self._given, self._lookups, None
        limits = tuple([lookup.table.rows for lookup in lookups])
        faults: list[Any] = [self._bad_offsets] if self.kind.ragged else []
        if self.kind.by_key:  # a key goes to the owner of its bucket's first row
            assert self.store.index is not None
            ids = self.store.index.first_rows(ids, [lookup.table for lookup in lookups], self._per_id)
        if takes_cpu_path(ids):
            keys = self.store.kernel.shift_ids(ids, (self._id_counts, limits, firsts))
        else:
            keys = ids + self._per_id(firsts)
            faults += [] if self.kind.by_key else [((ids < 0) | (ids >= self._per_id(limits))).any()]
            count, *faults = yield torch.stack([ids.new_zeros(()) if wanted is None else wanted.sum(), *faults])
        for lookup in lookups if keys is None or any(faults) else ():
            if not self.kind.by_key:
                lookup.table.check_ids(lookup.ids)
            lookup.check_offsets()
        assert keys is not None
        return keys, count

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
        self._given = self._given.index_select(0, kept) if self.kind.by_key else self._given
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
