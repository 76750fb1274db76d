"""Gradients on the owner.

Note [Gradients wait in `.grad`]
Backward only records. When it ends, the gradients travel once, are averaged over the ranks, and become the
`.grad` of each `Table.local`: sparse if the optimizer touches only used rows, dense otherwise. Accumulation,
`zero_grad`, unscaling, clipping and `weight.grad` all find them there. A table that any rank used gets a gradient on
every rank, even an empty one, or step counters would diverge. A store's gradients are views of one tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard import compat
from lightning_shard.store.base import RowStore
from lightning_shard.store.kernels.gradients import RowGradients, merge
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import as_one, cast, counts_between, join, repeat, repeat_again, where_true
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.grouping import KeyOrder


def sparse_rows(indices: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """A sparse tensor that shares `values`. The indices are distinct and ascending."""
    return torch.sparse_coo_tensor(
        indices.unsqueeze(0), values, shape, device=values.device, is_coalesced=True, check_invariants=False
    )


def touched_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of a sparse gradient, ascending, and their values."""
    gradient = gradient.coalesce()
    return gradient.indices().select(0, 0), gradient.values()


def gradient_values(parameter: Tensor) -> Tensor:
    """The values of its gradient, one row for each touched row. They may be changed in place."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return parameter.grad
    if not parameter.grad.is_coalesced():
        parameter.grad = parameter.grad.coalesce()
    return parameter.grad.values()


def collect(tables: Sequence[Table], origin: int, device: torch.device) -> RowGradients:
    """The present gradients of tables that share a store, with slots counted from `origin`.

    A dense gradient touches every row.
    """
    gradients = [table.gradient.value for table in tables if table.gradient.value is not None]
    heights = [gradient.shape[0] for gradient in gradients if not gradient.is_sparse]
    every = torch.arange(max(heights), device=gradients[0].device) if heights else gradients[0]
    indices, values = zip(*(touched_rows(x) if x.is_sparse else (every[: len(x)], x) for x in gradients), strict=True)
    starts = repeat([table.start - origin for table in tables], [rows.numel() for rows in indices], device)
    return RowGradients(cast(join(indices), device) + starts, cast(join(values), device))


def sum_rows(store: RowStore, parts: list[RowGradients], scale: float = 1) -> tuple[Tensor, Tensor]:
    """Distinct, ascending slots and the sum of what each gains. The functions below take such slots."""
    gradients = merge(parts or [store.no_gradients()])
    groups = store.kernel.group(_sorted(store, gradients))
    return groups.keys, store.kernel.sum(groups, *gradients[1:4], scale)


def _sorted(store: RowStore, gradients: RowGradients) -> KeyOrder:
    return gradients.order or store.kernel.sort(gradients.slots, store.layout.stride)


def padding_slots(store: RowStore, tables: Sequence[Table]) -> Tensor | None:
    """Ascending, if the tables are in slot order."""
    slots = tuple(
        table.start + row - table.shard.rows.start
        for table in tables
        if (row := table.padding_idx) is not None and table.shard and row in table.shard.rows
    )
    return repeat_again(slots, (1,) * len(slots), store.device) if slots else None


def add_arrived(
    store: RowStore, tables: Sequence[Table], gradients: RowGradients, scale: float, padding: Tensor | None
) -> None:
    """`add_rows`, for a gradient that has not been summed. It leaves out the `padding` slots."""
    is_dense = all(
        x.rule.needs_dense_gradient if x.gradient.value is None else not x.gradient.value.is_sparse for x in tables
    )
    if is_dense and not takes_cpu_path(store.device):  # see Note [Waiting for the device]
        order = _sorted(store, gradients)
        slots, values = order.ordered, order.sum_for_each(*gradients[1:4], scale)
        is_void = slots.diff(prepend=slots[:1] - 1) == 0
        values.masked_fill_((is_void if padding is None else is_void | _is_in(slots, padding))[:, None], 0)
    else:
        slots, values = sum_rows(store, [gradients], scale)
        if padding is not None and len(kept := where_true(~_is_in(slots, padding))) < len(slots):
            slots, values = slots.index_select(0, kept), values.index_select(0, kept)
    add_rows(store, tables, slots, values)


def _is_in(values: Tensor, ascending: Tensor) -> Tensor:
    return ascending.index_select(0, torch.searchsorted(ascending, values).clamp_(max=len(ascending) - 1)) == values


def count_by_table(store: RowStore, tables: Sequence[Table], slots: Tensor) -> list[int]:
    """How many of the slots each table has. The tables are in slot order, and have them all."""
    edges = (*(table.start for table in tables), store.layout.stride)
    return counts_between(slots, repeat_again(edges, (1,) * len(edges), store.device))


def places_end_to_end(tables: Sequence[Table], slots: Tensor) -> Tensor:
    """Where the slots would be if the store held only these tables."""
    firsts, ones = accumulate((table.local_shape[0] for table in tables), initial=0), (1,) * len(tables)
    shifts = repeat_again(tuple(first - x.start for x, first in zip(tables, firsts, strict=False)), ones, slots.device)
    starts = repeat_again(tuple(table.start for table in tables), ones, slots.device)
    return slots + shifts.index_select(0, torch.bucketize(slots, starts[1:], right=True))


def add_rows(store: RowStore, tables: Sequence[Table], slots: Tensor, values: Tensor) -> None:
    """Add to the gradients of `tables`, which are in slot order. Each gets one, even if none of the slots is its."""
    waiting = [table for table in tables if table.gradient.value is not None and table.gradient.value.is_sparse]
    if waiting:
        slots, values = sum_rows(store, [collect(waiting, 0, store.device), RowGradients(slots, values)])
        for table in waiting:
            table.gradient.value = None
    device = store.memory_device
    if fresh := [table for table in tables if table.gradient.value is None and table.rule.needs_dense_gradient]:
        add_block(fresh, store.zeros(sum(table.local_shape[0] for table in fresh)))

    dense = [table.gradient.value for table in tables if table.gradient.value is not None]
    if len(dense) == len(tables) and (block := as_one(dense)) is not None:
        block.index_add_(0, cast(places_end_to_end(tables, slots), device), cast(values, device))
        return
    counts = count_by_table(store, tables, slots)
    rows = slots - repeat([table.start for table in tables], counts, store.device)
    pieces = (cast(tensor, device).split_with_sizes(counts) for tensor in (rows, values))
    for table, indices, gradient in zip(tables, *pieces, strict=True):
        if table.gradient.value is None:
            table.gradient.value = sparse_rows(indices, gradient, table.local_shape)
        else:
            table.gradient.value.index_add_(0, indices, gradient)


def add_block(tables: Sequence[Table], block: Tensor) -> None:
    """Add dense gradients that lie end to end. The tables' gradients become views of `block`."""
    dense, earlier = [], []
    for table, part in zip(tables, block.split_with_sizes([x.local_shape[0] for x in tables]), strict=True):
        gradient, table.gradient.value = (
            table.gradient.value,
            part.data,
        )  # which, unlike a view, can be detached in place
        if gradient is not None and gradient.is_sparse:
            part.add_(gradient)
        elif gradient is not None:
            dense.append(part)
            earlier.append(gradient)
    if dense:
        compat.add_each(dense, earlier)


def add_nothing(table: Table) -> None:
    """Give a gradient to a table of which this rank holds no row."""
    local = table.local
    if local.grad is None:
        nothing = local.new_empty(table.local_shape, dtype=table.held_dtype)
        rows = local.new_empty(0, dtype=torch.int64)
        local.grad = nothing if table.rule.needs_dense_gradient else sparse_rows(rows, nothing, table.local_shape)


def add_gradients(earlier: Tensor | None, new: Tensor | None) -> Tensor | None:
    """Their sum, in the memory of one of them. It is sparse only if both are."""
    if earlier is None or new is None:
        return new if earlier is None else earlier
    if earlier.is_sparse:
        total = new.add_(earlier)
        return total.coalesce() if total.is_sparse else total
    return earlier.add_(new)


def take_direct_gradient(table: Table) -> Tensor | None:
    """What autograd itself has put on the parameter, for the whole table. Call it under `plain_torch_functions`."""
    gradient = table.weight.grad
    if gradient is not None:
        table.weight.grad = None
    return gradient


def read_replica(table: Table, rows: range | Tensor) -> Tensor:
    """A span of a data-parallel table, tied to its parameter. For ids, all rows, of which those are filled."""
    with compat.outside_function_transforms():
        return _ReadReplica.apply(table.weight, [table.shard_for_read()], table.dtype, rows)


class _ReadReplica(torch.autograd.Function):
    apply = compat.direct_apply

    @staticmethod
    def forward(ctx: Any, weight: Tensor, blocks: list[Tensor], dtype: torch.dtype, rows: range | Tensor) -> Tensor:
        (block,) = blocks  # in a list, where autograd does not take it for an input
        ctx.margins = (0, 0)
        if isinstance(rows, range):
            ctx.margins = rows.start, len(block) - rows.stop
            return block[rows.start : rows.stop].to(dtype).detach()
        if block.dtype == dtype:
            return block
        ids = rows.long()
        return torch.empty_like(block, dtype=dtype).index_copy_(0, ids, block.index_select(0, ids).to(dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        if any(ctx.margins):
            gradient = F.pad(gradient.to_dense(), (0, 0, *ctx.margins))
        return gradient, None, None, None
