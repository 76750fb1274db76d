"""Allocating the blocks that hold tables' optimizer state. See Note [State stays the optimizer's]."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from torch import Tensor

from lightning_shard.store.base import StateBlock, StateLayout
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import own_storage

TableBlock = tuple[StateBlock, dict[str, Tensor]]  # a block, and one table's views of its arrays


def new_blocks(layouts: Mapping[Table, StateLayout]) -> Iterator[tuple[Table, TableBlock]]:
    """Unfilled arrays for each table. Neighbours with the same layout share a block."""
    for run in _runs(layouts):
        first = run[0]
        span = slice(first.start, run[-1].stop)
        if first.store is not None:
            block = first.store.allocate_state(span, layouts[first])
        else:  # this rank has none of its rows
            block = StateBlock(span, {}, first.bands[0].store.layout)
            for name, (dimensions, dtype) in layouts[first].items():
                block.arrays[name] = first.local.new_empty(first.local_shape[:dimensions], dtype=dtype)
        for table in run:
            rows = slice(table.start - first.start, table.stop - first.start)
            views = {name: array[rows] for name, array in block.arrays.items()}
            if not table.is_resident:  # each table's part of offloaded memory is released on its own
                views = {name: own_storage(view) for name, view in views.items()}
            yield table, (block, views)


def shortened_blocks(blocks: Mapping[Table, TableBlock], leaving: Collection[Table]) -> dict[Table, TableBlock]:
    """For the tables that stay in an offloaded block which others leave: blocks over their own rows alone.

    Otherwise a cache would mirror both the old and the new state of those that leave.
    """
    offloaded = [table for table in leaving if table in blocks and not table.is_resident]
    left = {(blocks[table][0], table.store) for table in offloaded}
    others = {table: block for table, (block, _) in blocks.items() if table not in leaving}
    staying = {table: block for table, block in others.items() if (block, table.store) in left}

    shortened = {}
    for run in _runs(staying):
        old = staying[run[0]]
        span = slice(run[0].start, run[-1].stop)
        rows = slice(span.start - old.span.start, span.stop - old.span.start)
        block = StateBlock(span, {name: array[rows] for name, array in old.arrays.items()}, old.layout)
        for table in run:
            _, views = blocks[table]
            shortened[table] = block, views
    return shortened


def _runs(labels: Mapping[Table, object]) -> list[list[Table]]:
    """The tables, in runs of neighbours in one store that have equal labels."""
    runs: list[list[Table]] = []
    for table in sorted(labels, key=lambda table: (id(table.store), table.start)):
        if runs and _are_neighbours(runs[-1][-1], table) and labels[runs[-1][-1]] == labels[table]:
            runs[-1].append(table)
        else:
            runs.append([table])
    return runs


def _are_neighbours(first: Table, second: Table) -> bool:
    return first.store is not None and first.store is second.store and first.stop == second.start
