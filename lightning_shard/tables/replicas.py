"""Data-parallel tables: stock lookups on a whole copy, with gradients averaged here rather than by DDP.

That lets a table move to and from replication without rebuilding DDP, and lets its gradient be sparse on NCCL.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.tables import wire
from lightning_shard.tables.arrays import Groups
from lightning_shard.tables.channel import Channel
from lightning_shard.tables.gradients import add_rows, touched_rows
from lightning_shard.tables.lookups import Lookup
from lightning_shard.tables.table import Table

_WHAT = "the gradients of data-parallel tables"
_UNUSED, _DENSE = -1, -2


def look_up(lookup: Lookup) -> Tensor:
    if lookup.end is not None:
        lookup.trim(int(lookup.end))
    lookup.check_offsets()
    table, ids, starts, factors = lookup.table, lookup.ids, lookup.starts, lookup.factors
    table.check_ids(ids)
    if lookup.pooling is not None or (
        starts is None and len(ids) == lookup.bags and lookup.skip < 0 and factors is None
    ):
        rows = F.embedding(ids, table.weight, table.padding_idx, sparse=True)
        result = rows if lookup.pooling is None else lookup.pooling(rows, lookup.learned_factors)
    else:
        if starts is None:
            starts = torch.arange(lookup.bags, device=ids.device) * (len(ids) // max(lookup.bags, 1))
        mode = "mean" if lookup.mean else "sum"
        result = F.embedding_bag(
            ids, table.weight, starts, mode=mode, sparse=True, per_sample_weights=factors, padding_idx=table.padding_idx
        )
    return result.view(lookup.shape).to(lookup.device, table.dtype)


class ReplicaGradients:
    """Spans one backward pass: sets earlier gradients aside, then adds the mean of the ranks' new ones to them."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._earlier = {table: table.weight.grad for table in tables}
        self._new: dict[Table, Tensor | None] = {}
        for table in tables:
            table.weight.grad = None

    def sizes(self) -> list[int]:
        """What this rank has for each table. Call it once, after the backward pass."""
        sizes = []
        for table, earlier in self._earlier.items():
            new, table.weight.grad = table.weight.grad, earlier
            self._new[table] = new = new.coalesce() if new is not None and new.is_sparse else new
            sizes.append(_UNUSED if new is None else len(new.values()) if new.is_sparse else _DENSE)
        return sizes

    def reduce(self, channel: Channel, sizes_by_rank: Sequence[Sequence[int]]) -> list[Table]:
        """Returns the tables that any rank had a gradient for."""
        dense: dict[torch.dtype, list[Table]] = {}
        sparse: dict[Table, list[int]] = {}
        for table, sizes in zip(self._new, zip(*sizes_by_rank, strict=True), strict=True):
            if set(sizes) == {_UNUSED}:
                continue
            counts = [max(size, 0) for size in sizes]
            # Adam moves every row that it is given, so it must be given only the used ones.
            if _DENSE in sizes or (sum(counts) > 2 * table.rows and table.rule != "adam"):
                dense.setdefault(table.weight.dtype, []).append(table)
            else:
                sparse[table] = counts
        for tables in dense.values():
            self._reduce_dense(channel, tables)
        if sparse:
            self._reduce_sparse(channel, sparse)
        return [*sparse, *(table for tables in dense.values() for table in tables)]

    def _reduce_dense(self, channel: Channel, tables: list[Table]) -> None:
        own = [torch.zeros_like(t.weight) if (new := self._new[t]) is None else new.to_dense() for t in tables]
        for table, total in zip(tables, wire.all_sum(channel, _WHAT, own), strict=True):
            earlier = table.weight.grad
            table.weight.grad = total.div_(channel.size) if earlier is None else total.div_(channel.size).add_(earlier)

    def _reduce_sparse(self, channel: Channel, counts: dict[Table, list[int]]) -> None:
        message: list[Tensor] = []
        expected: list[list[wire.Expected]] = [[] for _ in range(channel.size)]
        for table, by_rank in counts.items():
            new = self._new[table]
            message += touched_rows(table.weight.detach()[:0] if new is None else new)
            for items, count in zip(expected, by_rank, strict=True):
                items += [wire.Expected((count,), torch.int64), wire.Expected((count, table.cols), table.weight.dtype)]
        incoming = wire.all_to_all(channel, _WHAT, [message] * channel.size, expected)
        for index, table in enumerate(counts):
            indices, values = (torch.cat([tensors[2 * index + part] for tensors in incoming]) for part in (0, 1))
            groups = Groups(indices, table.rows)
            add_rows(table, groups.keys, groups.sum(values).div_(channel.size))
