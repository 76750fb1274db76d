"""Averaging the gradients of data-parallel tables, here rather than in DDP.

That lets a table move to and from replication without rebuilding DDP, and lets its gradient be sparse on NCCL.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.routed_ids import RoutedIds
from lightning_shard.lookup.routing import route_ids
from lightning_shard.store.base import RowStore
from lightning_shard.store.gradients import add_block, places_end_to_end, take_direct_gradient, touched_rows
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.table import Table, by_store
from lightning_shard.store.unsummed import UnsummedGradients
from lightning_shard.tensors.arrays import join

_WHAT = "the gradients of data-parallel tables"
# A table's size in the header is its count of rows with a gradient, or one of these.
_UNUSED = -1
_DENSE = -2  # below all others, so that the least of the ranks' sizes shows it


class ReplicaGradients:
    """Spans one backward pass, and adds the mean of the ranks' new gradients to the earlier ones.

    New ones are recorded by lookups, or put on the parameter by autograd where the weight was used in some other way.
    """

    def __init__(self, tables: Sequence[Table], routes: Sequence[RoutedIds], unsummed: UnsummedGradients) -> None:
        """`routes` are those of the latest lookups, which the gradients can mostly follow."""
        self._routes = routes
        self._unsummed = unsummed
        self.tables = tables
        self.recorded: dict[Lookup, Tensor] = {}
        self._rows: dict[Table, list[tuple[Tensor, Tensor]]] = {}  # slots, and their gradients
        self._dense: dict[Table, Tensor] = {}

    def sum_recorded(self) -> None:
        """Turn the gradients of the lookups' results into those of the tables' rows."""
        routes = self._routes
        if self.recorded.keys() != {lookup for route in routes for lookup, _ in route.pieces}:
            routes = route_ids(list(self.recorded))
        for route in routes:
            values = route.reduce(self.recorded)
            for table, part in route.trained:
                self._rows.setdefault(table, []).append((route.keys[part], values[part]))
        self.recorded = {}

    def sizes(self) -> list[int]:
        """What this rank has for each table. Call it once, after the backward pass."""
        for table in self.tables:
            direct = take_direct_gradient(table)
            if direct is not None and direct.is_sparse:
                rows, values = touched_rows(direct)
                self._rows.setdefault(table, []).append((rows + table.start, values))
            elif direct is not None:
                self._dense[table] = direct
        return [self._size_of(table) for table in self.tables]

    def _size_of(self, table: Table) -> int:
        if table in self._dense:
            return _DENSE
        if table in self._rows:
            return sum(len(slots) for slots, _ in self._rows[table])
        return _UNUSED

    def reduce(self, channel: Channel, sizes: np.ndarray) -> list[Table]:
        """A collective. `sizes` is [ranks, tables]. Returns the tables that any rank had a gradient for."""
        counts = np.maximum(sizes, 0)
        smallest = sizes.min(0).tolist()
        largest = sizes.max(0).tolist()
        totals = counts.sum(0).tolist()
        dense: list[Table] = []
        sparse: dict[Table, int] = {}  # with each one's place in `sizes`
        for place, table in enumerate(self.tables):
            if smallest[place] == largest[place] == _UNUSED:
                continue
            is_dense = smallest[place] == _DENSE
            table.gradient.is_dense_in_torch |= is_dense
            is_cheaper_whole = totals[place] > 2 * table.rows  # an all-reduce sends each row twice
            if is_dense or (is_cheaper_whole and not table.rule.moves_rows_without_gradient):
                dense.append(table)
            else:
                sparse[table] = place
        if dense:
            self._reduce_dense(channel, by_store(dense))
        if sparse:
            self._reduce_sparse(channel, sparse, counts)
        return [*sparse, *dense]

    def _own_rows(self, store: RowStore, tables: Iterable[Table]) -> tuple[Tensor, Tensor]:
        """This rank's slots with a gradient, and those gradients."""
        pieces = [piece for table in tables for piece in self._rows.get(table, ())]
        if not pieces:
            nothing = store.no_gradients()
            return nothing.slots, nothing.rows
        return join([slots for slots, _ in pieces]), join([values for _, values in pieces])

    def _reduce_dense(self, channel: Channel, stores: dict[RowStore, list[Table]]) -> None:
        blocks = {store: self._own_block(store, tables) for store, tables in stores.items()}
        for dtype in dict.fromkeys(store.kind.dtype for store in stores):
            alike = [store for store in stores if store.kind.dtype == dtype]
            totals = wire.all_sum(channel, _WHAT, [blocks[store] for store in alike])
            for store, total in zip(alike, totals, strict=True):
                add_block(stores[store], total.div_(channel.mesh.size))

    def _own_block(self, store: RowStore, tables: list[Table]) -> Tensor:
        """This rank's dense gradients for the tables, end to end."""
        heights = [table.rows for table in tables]
        block = store.zeros(sum(heights))
        slots, values = self._own_rows(store, tables)
        block.index_add_(0, places_end_to_end(tables, slots), values)
        for table, part in zip(tables, block.split_with_sizes(heights), strict=True):
            if table in self._dense:
                part.add_(self._dense[table])
        return block

    def _reduce_sparse(self, channel: Channel, places: dict[Table, int], counts: np.ndarray) -> None:
        """Every rank sends its rows to every other. `counts` is [ranks, tables], in which tables have these places."""
        stores = by_store(places)
        message: list[Tensor] = []  # for each store, slots and then gradients
        message_counts: list[list[int]] = []
        for store, tables in stores.items():
            message += self._own_rows(store, tables)
            rows_by_rank = counts.take([places[table] for table in tables], axis=1).sum(1).tolist()
            message_counts += rows_by_rank, rows_by_rank
        arrived = wire.all_gather_split(channel, _WHAT, message, message_counts)
        for (store, tables), slots, rows in zip(stores.items(), arrived[0::2], arrived[1::2], strict=True):
            self._unsummed.add(store, tables, [RowGradients(slots, rows)], 1 / channel.mesh.size, has_padding=False)
