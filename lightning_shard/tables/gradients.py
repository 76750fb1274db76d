"""Gradients on the owner.

Note [Gradients wait in `.grad`]
Backward only records. When it ends, the gradients travel once, are averaged over the ranks, and become each shard's
ordinary `.grad`: sparse if the optimizer touches only used rows, dense otherwise. Accumulation, `zero_grad`,
unscaling, clipping and the user's own hooks all see them there. A table that any rank used gets a gradient on every
rank, even an empty one, or step counters would diverge. A bank's sparse gradients are views of one tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.tables.arrays import Groups, cast, counts_between, join, repeat, repeat_again
from lightning_shard.tables.banks import Bank
from lightning_shard.tables.table import Table


class Contribution(NamedTuple):
    """Slot `slots[i]` gains `rows[sources[i]] * factors[i]`. None stands for `i` and for 1."""

    slots: Tensor
    rows: Tensor
    sources: Tensor | None = None
    factors: Tensor | None = None
    groups: Groups | None = None  # of `slots`, if they have been sorted already


def sparse_rows(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """A sparse tensor that shares `values`. The indices are distinct and ascending."""
    return torch.sparse_coo_tensor(
        indices.unsqueeze(0), values, shape, device=values.device, is_coalesced=True, check_invariants=False
    )


def touched_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of a gradient, ascending, and their values. A dense gradient touches every row."""
    if not gradient.is_sparse:
        return torch.arange(len(gradient), device=gradient.device), gradient
    gradient = gradient.coalesce()
    return gradient.indices().select(0, 0), gradient.values()


def collect(tables: Sequence[Table], origin: int, device: torch.device) -> Contribution:
    """The present gradients of tables that share a bank, with slots counted from `origin`."""
    indices, values = zip(*(touched_rows(t.weight.grad) for t in tables if t.weight.grad is not None), strict=True)
    starts = repeat([table.start - origin for table in tables], [rows.numel() for rows in indices], device)
    return Contribution(cast(join(indices), device) + starts, cast(join(values), device))


def add_gradients(bank: Bank, tables: Sequence[Table], contributions: list[Contribution], ranks: int) -> None:
    """Add the mean over the ranks of `contributions` to the gradients of `tables`, which are in slot order."""
    slots, values = _sum(bank, contributions, ranks)
    padding = [
        table.start + table.padding_idx - table.shard.rows.start
        for table in tables
        if table.shard and table.padding_idx is not None and table.padding_idx in table.shard.rows
    ]
    if padding:
        kept = torch.isin(slots, slots.new_tensor(padding), invert=True).nonzero().squeeze(1)
        if len(kept) < len(slots):
            slots, values = slots[kept], values.index_select(0, kept)
    waiting = [table for table in tables if table.weight.grad is not None and table.weight.grad.is_sparse]
    if waiting:
        slots, values = _sum(bank, [collect(waiting, 0, bank.device), Contribution(slots, values)], 1)
        for table in waiting:
            table.weight.grad = None

    starts = [table.start for table in tables]
    counts = counts_between(slots, repeat_again((*starts, bank.stride), (1,) * (len(starts) + 1), bank.device))
    rows, home = slots - repeat(starts, counts, bank.device), bank.weights.device
    pieces = (cast(tensor, home).split_with_sizes(counts) for tensor in (rows, values))
    for table, indices, gradient in zip(tables, *pieces, strict=True):
        add_rows(table, indices, gradient)


def add_rows(table: Table, indices: Tensor, values: Tensor) -> None:
    """Add distinct, ascending rows to a table's gradient."""
    weight = table.weight
    if weight.grad is None and table.rule == "dense":
        weight.grad = torch.zeros_like(weight)
    if weight.grad is None:
        weight.grad = sparse_rows(indices, values, weight.shape)
    elif weight.grad.is_sparse:
        weight.grad = (weight.grad + sparse_rows(indices, values, weight.shape)).coalesce()
    else:
        weight.grad.index_add_(0, indices, values)


def _sum(bank: Bank, parts: list[Contribution], divisor: int) -> tuple[Tensor, Tensor]:
    if not parts:
        slots = torch.empty(0, dtype=torch.int64, device=bank.device)
        return slots, bank.read(slots)
    slots, rows, sources, factors, groups = parts[0] if len(parts) == 1 else _merge(parts)
    groups = groups or Groups(slots, bank.stride)
    return groups.keys, groups.sum(rows, sources, factors, 1 / divisor)


def _merge(parts: list[Contribution]) -> Contribution:
    sources, first_row = [], 0
    for part in parts:
        own = torch.arange(len(part.slots), device=part.slots.device) if part.sources is None else part.sources
        sources.append(own + first_row)
        first_row += len(part.rows)
    factors = None
    if any(part.factors is not None for part in parts):
        factors = torch.cat([x.rows.new_ones(len(x.slots)) if x.factors is None else x.factors for x in parts])
    return Contribution(join([x.slots for x in parts]), join([x.rows for x in parts]), torch.cat(sources), factors)
