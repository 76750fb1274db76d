"""Averaging the gradients of data-parallel tables, here rather than in DDP.

That lets a table move to and from replication without rebuilding DDP, and lets its gradient be sparse on NCCL.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.gradients import (
    RowGradients,
    add_block,
    add_rows,
    collect,
    count_by_table,
    places_end_to_end,
    sum_rows,
    without_padding,
)
from lightning_shard.lookup.routing import route_ids
from lightning_shard.store.base import RowStore
from lightning_shard.store.table import Table, by_store
from lightning_shard.tensors.arrays import join

_WHAT = "the gradients of data-parallel tables"
_UNUSED, _DENSE = -1, -2


class ReplicaGradients:
    """Spans one backward pass: sets earlier gradients aside, then adds the mean of the ranks' new ones to them.

    New ones are recorded by lookups, or put in `.grad` by autograd where the weight was used in some other way.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self._earlier = {table: table.weight.grad for table in tables}
        self.recorded: dict[Lookup, Tensor] = {}
        self._rows: dict[Table, tuple[Tensor, Tensor]] = {}  # distinct slots, and their gradients
        self._dense: dict[Table, Tensor] = {}
        for table in tables:
            table.weight.grad = None

    def sizes(self) -> list[int]:
        """What this rank has for each table. Call it once, after the backward pass."""
        recorded: dict[RowStore, list[RowGradients]] = {}
        for route in route_ids(list(self.recorded)):
            recorded.setdefault(route.store, []).append(RowGradients(route.keys, route.reduce(self.recorded)))
        looked_up, self.recorded = {lookup.table for lookup in self.recorded}, {}
        used = [table for table in self._earlier if table in looked_up or table.weight.grad is not None]
        for store, tables in by_store(used).items():
            self._take(store, tables, recorded.get(store, []))
        for table, earlier in self._earlier.items():
            table.weight.grad = earlier
        return [
            _DENSE if table in self._dense else self._rows[table][0].numel() if table in self._rows else _UNUSED
            for table in self._earlier
        ]

    def _take(self, store: RowStore, tables: list[Table], recorded: list[RowGradients]) -> None:
        slots, values = without_padding(tables, *sum_rows(store, recorded))
        direct = {table: table.weight.grad for table in tables if table.weight.grad is not None}
        self._dense.update((table, gradient) for table, gradient in direct.items() if not gradient.is_sparse)
        if sparse := [table for table in direct if table not in self._dense]:
            slots, values = sum_rows(store, [collect(sparse, 0, store.device), RowGradients(slots, values)])
        counts = count_by_table(store, tables, slots)
        pieces = zip(slots.split_with_sizes(counts), values.split_with_sizes(counts), strict=True)
        self._rows.update(zip(tables, pieces, strict=True))

    def reduce(self, channel: Channel, sizes_by_rank: Sequence[Sequence[int]]) -> list[Table]:
        """Returns the tables that any rank had a gradient for."""
        dense: list[Table] = []
        sparse: dict[Table, list[int]] = {}
        for table, sizes in zip(self._earlier, zip(*sizes_by_rank, strict=True), strict=True):
            if set(sizes) == {_UNUSED}:
                continue
            counts = [max(size, 0) for size in sizes]
            table.has_dense_gradient |= _DENSE in sizes
            if _DENSE in sizes or (sum(counts) > 2 * table.rows and not table.rule.moves_rows_without_gradient):
                dense.append(table)
            else:
                sparse[table] = counts
        if dense:
            self._reduce_dense(channel, by_store(dense))
        if sparse:
            self._reduce_sparse(channel, sparse)
        return [*sparse, *dense]

    def _own_rows(self, store: RowStore, tables: Iterable[Table]) -> tuple[Tensor, Tensor]:
        pieces = [self._rows[table] for table in tables if table in self._rows] or [sum_rows(store, [])]
        return join([slots for slots, _ in pieces]), join([values for _, values in pieces])

    def _reduce_dense(self, channel: Channel, stores: dict[RowStore, list[Table]]) -> None:
        blocks = {store: self._own_block(store, tables) for store, tables in stores.items()}
        for dtype in dict.fromkeys(store.kind.dtype for store in stores):
            alike = [store for store in stores if store.kind.dtype == dtype]
            for store, total in zip(alike, wire.all_sum(channel, _WHAT, [blocks[x] for x in alike]), strict=True):
                add_block(stores[store], total.div_(channel.size))

    def _own_block(self, store: RowStore, tables: list[Table]) -> Tensor:
        """This rank's dense gradients for the tables, end to end."""
        heights = [table.rows for table in tables]
        block = store.zeros(sum(heights))
        slots, values = self._own_rows(store, tables)
        counts = [self._rows[table][0].numel() if table in self._rows else 0 for table in tables]
        block.index_copy_(0, places_end_to_end(tables, slots, counts), values)
        for table, part in zip(tables, block.split_with_sizes(heights), strict=True):
            if table in self._dense:
                part.add_(self._dense[table])
        return block

    def _reduce_sparse(self, channel: Channel, counts: dict[Table, list[int]]) -> None:
        stores = by_store(counts)
        message: list[Tensor] = []
        expected: list[list[wire.TensorSpec]] = [[] for _ in range(channel.size)]
        for store, tables in stores.items():
            own = self._own_rows(store, tables)
            message += own
            for rank, items in enumerate(expected):
                count = sum(counts[table][rank] for table in tables)
                items += [wire.TensorSpec((count, *tensor.shape[1:]), tensor.dtype) for tensor in own]
        arrived = map(join, zip(*wire.all_to_all(channel, _WHAT, [message] * channel.size, expected), strict=True))
        for store, tables in stores.items():
            add_rows(store, tables, *sum_rows(store, [RowGradients(next(arrived), next(arrived))], channel.size))
