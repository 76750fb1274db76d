"""Grouping a round's lookups into routes, and choosing how each is answered.

Note [Rows are fetched or pooled]
*Fetch*: duplicate ids are removed, each distinct row travels once, and the requester sums its bags. *Pool*: all ids
travel, and each owner returns one sum for its part of each bag. Either way the result is a linear map of the rows
that arrive, and the gradients that travel back are that map's transpose.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.fetched_ids import FetchedIds, MaxPooledIds
from lightning_shard.lookup.pooled_ids import PooledIds
from lightning_shard.lookup.routed_ids import Piece, RoutedIds, RouteKind
from lightning_shard.plan.placement import pools_on_owner
from lightning_shard.store.base import RowStore
from lightning_shard.tensors.waits import Reading, read_together, values_of


class _IdsPastTheEnd(Exception):
    """A lookup had ids past its last offset, so the routes that counted them must be made again."""


def route_ids(lookups: Sequence[Lookup]) -> list[RoutedIds]:
    """Raises on a bad id or offset, before anything has been sent. It waits for an accelerator twice in all."""
    routes = _make_routes(lookups)
    # The last offset is mostly the count of ids. Routing starts on that guess, so that checking it takes no extra wait.
    with_end = [lookup for lookup in lookups if lookup.end is not None]
    checks = [_trim_to_last_offsets(with_end)] if with_end else []
    try:
        read_together([*checks, *[route.route() for route in routes]])
    except _IdsPastTheEnd:
        return route_ids(lookups)  # which are trimmed now
    return routes


def _trim_to_last_offsets(lookups: list[Lookup]) -> Reading[None]:
    last_offsets = torch.cat([lookup.end for lookup in lookups if lookup.end is not None])
    ends = yield from values_of(last_offsets.long())
    id_counts = [lookup.ids.numel() for lookup in lookups]
    for lookup, end in zip(lookups, ends, strict=True):
        lookup.trim(end)
    if id_counts != ends:
        raise _IdsPastTheEnd


def _make_routes(lookups: Sequence[Lookup]) -> list[RoutedIds]:
    """One for each store and kind."""
    pieces: dict[tuple[RowStore, tuple[bool, ...]], list[Piece]] = {}
    for lookup in lookups:
        lookup.check_inputs()
        table = lookup.table
        id_count = lookup.ids.numel()
        row_shards = len(table.bands[0].shards)
        maximum = lookup.mode == "max"
        may_pool = id_count > lookup.bags and not (maximum or table.replicated or lookup.is_by_key)
        pooled = may_pool and pools_on_owner(id_count, lookup.bags, table.rows, row_shards)
        weighted = lookup.per_sample_weights is not None
        ragged = lookup.offsets is not None
        split = pooled and row_shards > 1
        # The fields of a `RouteKind`. Making one for each lookup would slow the step.
        flags = (pooled, weighted, ragged, maximum, split, lookup.differentiable, lookup.is_by_key)
        for band in table.bands:
            pieces.setdefault((band.store, flags), []).append((lookup, band))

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
