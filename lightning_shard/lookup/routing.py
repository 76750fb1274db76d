"""Grouping a round's lookups into routes, and choosing how each is answered.

Note [Rows are fetched or pooled]
*Fetch*: duplicate ids are removed, each distinct row travels once, and the requester sums its bags. *Pool*: all ids
travel, and each owner returns one sum for its part of each bag. Either way the result is a linear map of the rows
that arrive, and the gradients that travel back are that map's transpose.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import torch

from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.fetched_ids import FetchedIds, MaxPooledIds
from lightning_shard.lookup.pooled_ids import PooledIds
from lightning_shard.lookup.routed_ids import BadValues, Piece, RoutedIds, RouteKind
from lightning_shard.plan.placement import pools_on_owner
from lightning_shard.store.base import RowStore
from lightning_shard.tensors.waits import read_together


def route_ids(lookups: Sequence[Lookup]) -> list[RoutedIds]:
    """Raises on a bad id or offset, before anything has been sent. It waits for an accelerator once in all."""
    routes = _make_routes(lookups)
    with suppress(BadValues):
        read_together([route.route() for route in routes])
        return routes
    # A last offset is mostly the count of ids, and the routes were made on that guess.
    if any(lookup.has_end for lookup in lookups):
        trim_to_last_offsets(lookups)
        return route_ids(lookups)
    for lookup in lookups:
        lookup.check_values()
    raise RuntimeError("The ids or offsets of a lookup were changed while it ran. Pass copies of them.")


def trim_to_last_offsets(lookups: Sequence[Lookup]) -> None:
    """For the lookups that have one, with one wait for the device."""
    ends = {lookup: lookup.offsets[-1:] for lookup in lookups if lookup.has_end and lookup.offsets is not None}
    if ends:
        for lookup, end in zip(ends, torch.cat(list(ends.values())).tolist(), strict=True):
            lookup.trim(end)


def _make_routes(lookups: Sequence[Lookup]) -> list[RoutedIds]:
    """One for each store and kind."""
    pieces: dict[tuple[RowStore, tuple[bool, ...]], list[Piece]] = defaultdict(list)
    for lookup in lookups:
        lookup.check_inputs()
        table = lookup.table
        id_count = lookup.ids.numel()
        maximum = lookup.mode == "max"
        pooled = split = False
        if id_count > lookup.bags and not (maximum or table.replicated or lookup.is_by_key):
            row_shards = len(table.bands[0].shards)
            pooled = pools_on_owner(id_count, lookup.bags, table.rows, row_shards)
            split = pooled and row_shards > 1
        weighted = lookup.per_sample_weights is not None
        ragged = lookup.offsets is not None
        # The fields of a `RouteKind`. Making one for each lookup would slow the step.
        flags = (pooled, weighted, ragged, maximum, split, lookup.differentiable, lookup.is_by_key)
        for band in table.bands:
            pieces[band.store, flags].append((lookup, band))

    routes: list[RoutedIds] = []
    for (store, fields), own in pieces.items():
        kind = RouteKind(*fields)
        if kind.pooled:
            routes.append(PooledIds(store, kind, own))
        elif kind.maximum:
            routes.append(MaxPooledIds(store, kind, own))
        else:
            routes.append(FetchedIds(store, kind, own))
    return routes
