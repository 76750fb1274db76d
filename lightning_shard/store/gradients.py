"""Gradients on the owner.

Note [Gradients wait in `.grad`]
Backward only records. When it ends, the gradients travel once, are averaged over the ranks, and become the
`.grad` of each `Table.local`: sparse if the optimizer touches only used rows, dense otherwise. Accumulation,
`zero_grad`, unscaling, clipping and `weight.grad` all find them there. A table that any rank used gets a gradient on
every rank, even an empty one, or step counters would diverge. A store's gradients are views of one tensor.
Under a row rule, that `.grad` is made only when someone asks: see Note [Gradients are built on demand].
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_shard.store.base import RowStore
from lightning_shard.store.kernels.gradients import RowGradients, merge
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import as_one, cast, counts_between, join, repeat, upload_once, where_true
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
    gradients = [gradient for table in tables if (gradient := table.gradient.value) is not None]
    tallest = max([gradient.shape[0] for gradient in gradients if not gradient.is_sparse], default=0)
    every_row = torch.arange(tallest, device=gradients[0].device)
    indices = []
    values = []
    for gradient in gradients:
        if gradient.is_sparse:
            own_indices, own_values = touched_rows(gradient)
        else:
            own_indices = every_row[: len(gradient)]
            own_values = gradient
        indices.append(own_indices)
        values.append(own_values)
    starts = repeat([table.start - origin for table in tables], [rows.numel() for rows in indices], device)
    return RowGradients(cast(join(indices), device) + starts, cast(join(values), device))


def sum_rows(store: RowStore, parts: list[RowGradients], scale: float = 1) -> tuple[Tensor, Tensor]:
    """Distinct, ascending slots and the sum of what each gains. The functions below take such slots."""
    gradients = merge(parts or [store.no_gradients()])
    groups = store.kernel.group(_sorted(store, gradients))
    sums = store.kernel.sum(groups, gradients.rows, gradients.sources, gradients.per_sample_weights, scale)
    return groups.keys, sums


def _sorted(store: RowStore, gradients: RowGradients) -> KeyOrder:
    return gradients.order or store.kernel.sort(gradients.slots, store.layout.stride)


def padding_slots(store: RowStore, tables: Sequence[Table]) -> Tensor | None:
    """The slots of the tables' padding rows on this rank. They ascend if the tables are in slot order."""
    slots = []
    for table in tables:
        row = table.padding_idx
        if row is not None and table.shard and row in table.shard.rows:
            slots.append(table.start + row - table.shard.rows.start)
    return upload_once(slots, store.device) if slots else None


def add_arrived(
    store: RowStore, tables: Sequence[Table], gradients: RowGradients, scale: float, padding: Tensor | None
) -> None:
    """Like `add_rows`, for a gradient that has not been summed. It leaves out the `padding` slots."""
    if not takes_cpu_path(store.device) and all(map(_gets_dense_gradient, tables)):
        slots, values = _sum_without_waiting(store, gradients, scale, padding)
    else:
        slots, values = sum_rows(store, [gradients], scale)
        if padding is not None:
            kept = where_true(~_is_in(slots, padding))
            if len(kept) < len(slots):
                slots = slots.index_select(0, kept)
                values = values.index_select(0, kept)
    add_rows(store, tables, slots, values)


def _gets_dense_gradient(table: Table) -> bool:
    present = table.gradient.value
    return table.rule.needs_dense_gradient if present is None else not present.is_sparse


def _sum_without_waiting(
    store: RowStore, gradients: RowGradients, scale: float, padding: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Like `sum_rows`, but repeated and padding slots stay, with zeros. See Note [Waiting for the device]."""
    order = _sorted(store, gradients)
    slots = order.ordered
    values = order.sum_for_each(gradients.rows, gradients.sources, gradients.per_sample_weights, scale)
    is_void = slots.diff(prepend=slots[:1] - 1) == 0
    if padding is not None:
        is_void |= _is_in(slots, padding)
    return slots, values.masked_fill_(is_void[:, None], 0)


def _is_in(values: Tensor, ascending: Tensor) -> Tensor:
    nearest = torch.searchsorted(ascending, values).clamp_(max=len(ascending) - 1)
    return ascending.index_select(0, nearest) == values


def count_by_table(store: RowStore, tables: Sequence[Table], slots: Tensor) -> list[int]:
    """How many of the slots each table has. The tables are in slot order, and have them all."""
    edges = [table.start for table in tables] + [store.layout.stride]
    return counts_between(slots, upload_once(edges, store.device))


def places_end_to_end(tables: Sequence[Table], slots: Tensor) -> Tensor:
    """Where the slots would be if the store held only these tables."""
    shifts = []
    place = 0
    for table in tables:
        shifts.append(place - table.start)
        place += table.local_shape[0]
    starts = upload_once([table.start for table in tables], slots.device)
    table_numbers = torch.bucketize(slots, starts[1:], right=True)
    return slots + upload_once(shifts, slots.device).index_select(0, table_numbers)


def add_rows(store: RowStore, tables: Sequence[Table], slots: Tensor, values: Tensor) -> None:
    """Add to the gradients of `tables`, which are in slot order. Each gets one, even if none of the slots is its."""
    # Earlier sparse gradients are summed with the new rows, and then built anew.
    sparse = [table for table in tables if table.gradient.value is not None and table.gradient.value.is_sparse]
    if sparse:
        earlier = collect(sparse, 0, store.device)
        slots, values = sum_rows(store, [earlier, RowGradients(slots, values)])
        for table in sparse:
            table.gradient.value = None
    needing_zeros = [table for table in tables if table.gradient.value is None and table.rule.needs_dense_gradient]
    if needing_zeros:
        add_block(needing_zeros, store.zeros(sum(table.local_shape[0] for table in needing_zeros)))

    device = store.memory_device
    dense = [table.gradient.value for table in tables if table.gradient.value is not None]
    block = as_one(dense) if len(dense) == len(tables) else None
    if block is not None:
        block.index_add_(0, cast(places_end_to_end(tables, slots), device), cast(values, device))
        return
    counts = count_by_table(store, tables, slots)
    rows = slots - repeat([table.start for table in tables], counts, store.device)
    rows_by_table = cast(rows, device).split_with_sizes(counts)
    values_by_table = cast(values, device).split_with_sizes(counts)
    for table, own_rows, own_values in zip(tables, rows_by_table, values_by_table, strict=True):
        if table.gradient.value is None:
            table.gradient.value = sparse_rows(own_rows, own_values, table.local_shape)
        else:
            table.gradient.value.index_add_(0, own_rows, own_values)


def add_block(tables: Sequence[Table], block: Tensor) -> None:
    """Add dense gradients that lie end to end. The tables' gradients then share the memory of `block`."""
    parts = block.split_with_sizes([table.local_shape[0] for table in tables])
    for table, part in zip(tables, parts, strict=True):
        earlier = table.gradient.value
        table.gradient.value = part.data  # `zero_grad` detaches a gradient in place, which a view does not allow
        if earlier is not None:
            part.add_(earlier)


def add_nothing(table: Table) -> None:
    """Give a gradient to a table of which this rank holds no row."""
    local = table.local
    if local.grad is not None:
        return
    no_values = local.new_empty(table.local_shape, dtype=table.held_dtype)
    if table.rule.needs_dense_gradient:
        local.grad = no_values
    else:
        local.grad = sparse_rows(local.new_empty(0, dtype=torch.int64), no_values, table.local_shape)


def add_gradients(earlier: Tensor | None, new: Tensor | None) -> Tensor | None:
    """Their sum, in the memory of one of them. It is sparse only if both are."""
    if earlier is None:
        return new
    if new is None:
        return earlier
    if not earlier.is_sparse:
        return earlier.add_(new)
    if not new.is_sparse:
        return new.add_(earlier)
    return new.add_(earlier).coalesce()


def take_direct_gradient(table: Table) -> Tensor | None:
    """What autograd itself has put on the parameter, for the whole table. Call it under `plain_torch_functions`."""
    gradient = table.weight.grad
    if gradient is not None:
        table.weight.grad = None
    return gradient
