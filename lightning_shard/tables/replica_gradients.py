"""Averaging the gradients of data-parallel tables, here rather than in DDP.

That lets a table move to and from replication without rebuilding DDP, and lets its gradient be sparse on NCCL.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor

from lightning_shard.tables import wire
from lightning_shard.tables.arrays import join
from lightning_shard.tables.banks import Bank, by_bank
from lightning_shard.tables.channel import Channel
from lightning_shard.tables.gradients import (
    Contribution,
    add_block,
    add_rows,
    collect,
    count_by_table,
    places_end_to_end,
    sum_rows,
    without_padding,
)
from lightning_shard.tables.lookups import Lookup
from lightning_shard.tables.routing import make_parcels
from lightning_shard.tables.table import Table

_WHAT = "the gradients of data-parallel tables"
_UNUSED, _DENSE = -1, -2


class ReplicaGradients:
    """Spans one backward pass: sets earlier gradients aside, then adds the mean of the ranks' new ones to them.

    New ones are recorded by lookups, or put in `.grad` by autograd where the weight was used in some other way.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self._earlier = {table: table.weight.grad for table in tables}
        self._recorded: dict[Lookup, Tensor] = {}
        self._rows: dict[Table, tuple[Tensor, Tensor]] = {}  # distinct slots, and their gradients
        self._dense: dict[Table, Tensor] = {}
        for table in tables:
            table.weight.grad = None

    def record(self, lookup: Lookup, gradient: Tensor) -> None:
        self._recorded[lookup] = gradient + self._recorded[lookup] if lookup in self._recorded else gradient

    def sizes(self) -> list[int]:
        """What this rank has for each table. Call it once, after the backward pass."""
        recorded: dict[Bank, list[Contribution]] = {}
        for parcel in make_parcels(list(self._recorded)):
            recorded.setdefault(parcel.bank, []).append(Contribution(parcel.keys, parcel.reduce(self._recorded)))
        looked_up, self._recorded = {lookup.table for lookup in self._recorded}, {}
        used = [table for table in self._earlier if table in looked_up or table.weight.grad is not None]
        for bank, tables in by_bank(used).items():
            self._take(bank, tables, recorded.get(bank, []))
        for table, earlier in self._earlier.items():
            table.weight.grad = earlier
        return [
            _DENSE if table in self._dense else self._rows[table][0].numel() if table in self._rows else _UNUSED
            for table in self._earlier
        ]

    def _take(self, bank: Bank, tables: list[Table], recorded: list[Contribution]) -> None:
        slots, values = without_padding(tables, *sum_rows(bank, recorded))
        direct = {table: table.weight.grad for table in tables if table.weight.grad is not None}
        self._dense.update((table, gradient) for table, gradient in direct.items() if not gradient.is_sparse)
        if sparse := [table for table in direct if table not in self._dense]:
            slots, values = sum_rows(bank, [collect(sparse, 0, bank.device), Contribution(slots, values)])
        counts = count_by_table(bank, tables, slots)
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
            # Adam moves every row that it is given, so it must be given only the used ones.
            if _DENSE in sizes or (sum(counts) > 2 * table.rows and table.rule != "adam"):
                dense.append(table)
            else:
                sparse[table] = counts
        if dense:
            self._reduce_dense(channel, by_bank(dense))
        if sparse:
            self._reduce_sparse(channel, sparse)
        return [*sparse, *dense]

    def _own_rows(self, bank: Bank, tables: Iterable[Table]) -> tuple[Tensor, Tensor]:
        pieces = [self._rows[table] for table in tables if table in self._rows] or [sum_rows(bank, [])]
        return join([slots for slots, _ in pieces]), join([values for _, values in pieces])

    def _reduce_dense(self, channel: Channel, banks: dict[Bank, list[Table]]) -> None:
        blocks = {bank: self._own_block(bank, tables) for bank, tables in banks.items()}
        for dtype in dict.fromkeys(bank.kind.dtype for bank in banks):
            alike = [bank for bank in banks if bank.kind.dtype == dtype]
            for bank, total in zip(alike, wire.all_sum(channel, _WHAT, [blocks[x] for x in alike]), strict=True):
                add_block(banks[bank], total.div_(channel.size))

    def _own_block(self, bank: Bank, tables: list[Table]) -> Tensor:
        """This rank's dense gradients for the tables, end to end."""
        heights = [table.rows for table in tables]
        block = bank.weights.new_zeros(sum(heights), bank.kind.width)
        slots, values = self._own_rows(bank, tables)
        counts = [self._rows[table][0].numel() if table in self._rows else 0 for table in tables]
        block.index_copy_(0, places_end_to_end(tables, slots, counts), values)
        for table, part in zip(tables, block.split_with_sizes(heights), strict=True):
            if table in self._dense:
                part.add_(self._dense[table])
        return block

    def _reduce_sparse(self, channel: Channel, counts: dict[Table, list[int]]) -> None:
        banks = by_bank(counts)
        message: list[Tensor] = []
        expected: list[list[wire.Expected]] = [[] for _ in range(channel.size)]
        for bank, tables in banks.items():
            own = self._own_rows(bank, tables)
            message += own
            for rank, items in enumerate(expected):
                count = sum(counts[table][rank] for table in tables)
                items += [wire.Expected((count, *tensor.shape[1:]), tensor.dtype) for tensor in own]
        arrived = map(join, zip(*wire.all_to_all(channel, _WHAT, [message] * channel.size, expected), strict=True))
        for bank, tables in banks.items():
            add_rows(bank, tables, *sum_rows(bank, [Contribution(next(arrived), next(arrived))], channel.size))
