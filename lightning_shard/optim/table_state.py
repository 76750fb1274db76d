"""Where an optimizer's state for the tables lives.

Note [State stays the optimizer's]
`optimizer.state[weight]` has the optimizer's usual keys. Its arrays are views of blocks that run parallel to a stretch
of a bank, in the bank's storage, so that one kernel call steps many tables.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.tables.banks import caches_of
from lightning_shard.tables.table import Table, read_shard

Layout = dict[str, tuple[int, torch.dtype]]  # an array's name -> its dimensions (2, or 1 for a value a row) and dtype


@dataclass(eq=False)
class Block:
    span: slice  # of the bank's rows
    arrays: dict[str, Tensor]


def arrays_in(state: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """The entries that follow a table of this shape around; the rest, such as step counts, are alike on all ranks."""
    return {name: value for name, value in state.items() if getattr(value, "shape", None) in (shape, shape[:1])}


class TableState:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.homes: dict[Table, tuple[Block, dict[str, Tensor]]] = {}

    def of(self, table: Table) -> dict[str, Any]:
        return self._optimizer.state[table.weight]

    def arrays(self, table: Table) -> dict[str, Tensor]:
        return arrays_in(self._optimizer.state.get(table.weight, {}), tuple(table.weight.shape))

    def is_packed(self, table: Table, names: Iterable[str]) -> bool:
        if table not in self.homes:
            return False
        state, views = self.of(table), self.homes[table][1]
        return all(name in views and state.get(name) is views[name] for name in names)

    def allocate(self, layouts: Mapping[Table, Layout]) -> None:
        """Give the tables new, unfilled arrays."""
        stretches: list[list[Table]] = []
        for table in sorted(layouts, key=lambda table: (id(table.bank), table.start)):
            last = stretches[-1][-1] if stretches else None
            if (
                last
                and last.bank
                and (last.bank, last.stop, layouts[last]) == (table.bank, table.start, layouts[table])
            ):
                stretches[-1].append(table)
            else:
                stretches.append([table])
        for stretch in stretches:
            first = stretch[0]
            shape = (stretch[-1].stop - first.start, first.local_shape[1])
            block = Block(slice(first.start, first.start + shape[0]), {})
            for name, (dimensions, dtype) in layouts[first].items():
                make = first.weight.new_empty if first.bank is None else first.bank.allocate
                block.arrays[name] = make(shape[:dimensions], dtype=dtype)
            for table in stretch:
                if table.bank is not None and table.bank.cache is not None:
                    table.bank.cache.keep_only(table.bank.weights)
                rows = slice(table.start - first.start, table.stop - first.start)
                self.homes[table] = (block, {name: array[rows] for name, array in block.arrays.items()})
                if block.arrays:
                    self.of(table).update(self.homes[table][1])

    def pack(self, tables: Iterable[Table], recast: Collection[Table] = ()) -> None:
        """Move the tables' present arrays into blocks. Those of `recast` take their table's dtype."""
        present = {table: self.arrays(table) for table in tables}
        self.allocate({t: layout_of(arrays, t.dtype if t in recast else None) for t, arrays in present.items()})
        for table, arrays in present.items():
            for name in list(arrays):
                self.of(table)[name].copy_(arrays.pop(name).to_dense())

    def load(self, saved: Mapping[Table, Mapping[str, Any]]) -> None:
        """Fill the arrays from those of whole tables, in memory or on disk, reusing the blocks that fit."""
        for cache in caches_of(saved):
            cache.clear()
        layouts = {table: layout_of(arrays, table.dtype) for table, arrays in saved.items()}
        self.allocate(
            {t: new for t, new in layouts.items() if t not in self.homes or layout_of(self.homes[t][1]) != new}
        )
        for table, arrays in saved.items():
            for name, source in arrays.items():
                self.of(table)[name] = view = self.homes[table][1][name]
                read_shard(source, view, table.shard)


def layout_of(arrays: Mapping[str, Any], dtype: torch.dtype | None = None) -> Layout:
    return {name: (len(array.shape), dtype or array.dtype) for name, array in arrays.items()}
