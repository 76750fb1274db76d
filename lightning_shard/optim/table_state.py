"""Where an optimizer's state for the tables lives.

Note [State stays the optimizer's]
`optimizer.state[weight]` has the optimizer's usual keys. Its arrays are views of a `StateBlock`, which a store
allocates beside the rows of neighbouring tables, so that one kernel call steps them all.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.lookup.engine import engine_of
from lightning_shard.nn.view.tensors import ShardedTensor
from lightning_shard.optim.cached_state import CachedState, unmarked
from lightning_shard.plan import progress
from lightning_shard.store.base import StateBlock, StateLayout
from lightning_shard.store.table import Table, read_shard
from lightning_shard.tensors.arrays import own_storage


def arrays_in(state: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """The entries that are sharded with a table of this shape. The rest, such as step counts, are replicated."""
    shaped = {name: value for name, value in state.items() if not isinstance(value, ShardedTensor)}  # a wrapper's
    return {name: value for name, value in shaped.items() if getattr(value, "shape", None) in (shape, shape[:1])}


class TableState:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.blocks: dict[Table, tuple[StateBlock, dict[str, Tensor]]] = {}  # and the table's views of the block

    def of(self, table: Table) -> dict[str, Any]:
        return self._optimizer.state[table.weight]

    def arrays(self, table: Table) -> dict[str, Tensor]:
        state = self._optimizer.state.get(table.weight, {})
        return arrays_in({name: unmarked(value) for name, value in state.items()}, table.held_shape)

    def give_arrays(self, table: Table) -> dict[str, Tensor]:
        """`arrays`, with their current values. See Note [A store owns its memory]."""
        table.give_block()
        return self.arrays(table)

    def is_packed(self, table: Table, state: Mapping[str, Any], names: Iterable[str]) -> bool:
        if table not in self.blocks:
            return False
        block, views = self.blocks[table]
        if table.store is not None and block.layout is not table.store.layout:  # another Trainer has moved the table
            return False
        for name in names:  # noqa: SIM110 (it runs for each table in each step)
            if name not in views or state.get(name) is not views[name]:
                return False
        return True

    def allocate(self, layouts: Mapping[Table, StateLayout]) -> None:
        """Give the tables new, unfilled arrays."""
        self._cut_out(layouts)
        for run in _runs(layouts):
            first, span = run[0], slice(run[0].start, run[-1].stop)
            if first.store is None:  # this rank has none of its rows
                block = StateBlock(span, {})
                for name, (dimensions, dtype) in layouts[first].items():
                    block.arrays[name] = first.weight.new_empty(first.local_shape[:dimensions], dtype=dtype)
            else:
                block = first.store.allocate_state(span, layouts[first])
            for table in run:
                rows = slice(table.start - first.start, table.stop - first.start)
                views = {name: array[rows] for name, array in block.arrays.items()}
                if table.store is not None and not table.is_resident:  # `release_after` needs storages of their own
                    place = weakref.ref(table.store), slice(table.start, table.stop)
                    views = {name: CachedState.of(own_storage(view), *place) for name, view in views.items()}
                self.blocks[table] = (block, views)
                if block.arrays:
                    self.of(table).update(self.blocks[table][1])

    def _cut_out(self, tables: Collection[Table]) -> None:
        """Shorten the offloaded blocks that these tables leave, or a cache would mirror old and new state."""
        left = {(self.blocks[t][0], t.store) for t in tables if t in self.blocks and not t.is_resident}
        staying = {t: block for t, (block, _) in self.blocks.items() if (block, t.store) in left and t not in tables}
        for run in _runs(staying):
            old, span = staying[run[0]], slice(run[0].start, run[-1].stop)
            rows = slice(span.start - old.span.start, span.stop - old.span.start)
            block = StateBlock(span, {name: array[rows] for name, array in old.arrays.items()}, old.layout)
            self.blocks.update({table: (block, self.blocks[table][1]) for table in run})

    def pack(self, tables: Iterable[Table], recast: Collection[Table] = ()) -> None:
        """Move the tables' present arrays into blocks. Those of `recast` take their table's dtype."""
        present = {table: self.arrays(table) for table in tables}
        self.allocate({t: layout_of(arrays, t.dtype if t in recast else None) for t, arrays in present.items()})
        for table, arrays in present.items():
            for name in list(arrays):
                self.of(table)[name].copy_(arrays.pop(name).to_dense())

    def pack_loose(self, tables: Iterable[Table], recast: Collection[Table]) -> None:
        """The state that the optimizer's constructor made, before the tables had a place."""
        self.pack([table for table in tables if self.arrays(table) and table not in self.blocks], recast)

    def load(self, saved: Mapping[Table, Mapping[str, Any]]) -> None:
        """Fill the arrays from those of whole tables, in memory or on disk, reusing the blocks that fit."""
        layouts = {table: layout_of(arrays, table.dtype) for table, arrays in saved.items()}
        self.allocate({t: x for t, x in layouts.items() if t not in self.blocks or layout_of(self.blocks[t][1]) != x})
        sizes = [(t.plan, dims, x.itemsize) for t, own in layouts.items() if t.plan for dims, x in own.values()]
        rank = next((engine_of(table).channel.rank for table in saved), 0)
        with progress.filling("Loading optimizer state", sizes, rank) as bar:
            for table, arrays in saved.items():
                table.take_block()
                for name, source in arrays.items():
                    self.of(table)[name] = view = self.blocks[table][1][name]
                    for part, rectangle in bar.stretches(unmarked(view), table.shard):
                        read_shard(source, part, rectangle)


def _runs(labels: Mapping[Table, Any]) -> list[list[Table]]:
    """Of neighbours in one store, with equal labels."""
    runs: list[list[Table]] = []
    for table in sorted(labels, key=lambda table: (id(table.store), table.start)):
        last = runs[-1][-1] if runs else None
        is_next = last and last.store and (last.store, last.stop) == (table.store, table.start)
        if last and is_next and labels[last] == labels[table]:
            runs[-1].append(table)
        else:
            runs.append([table])
    return runs


def layout_of(arrays: Mapping[str, Any], dtype: torch.dtype | None = None) -> StateLayout:
    return {name: (len(array.shape), dtype or array.dtype) for name, array in arrays.items()}
