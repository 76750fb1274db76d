"""Where an optimizer's state for the tables lives.

Note [State stays the optimizer's]
`optimizer.state[weight]` has the optimizer's usual keys, and each array in it is whole, as the weight is. This rank's
part is a view of a `StateBlock`, which a store allocates beside the rows of neighbouring tables, so that one kernel
call steps them all. An array that anyone else has put there is *loose*, until the ranks next `pack` it into a block.
The blocks come from `state_blocks.py`, and `loose_state.py` has the rules for loose arrays.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard import compat
from lightning_shard.optim import known, loose_state
from lightning_shard.optim.state_blocks import TableBlock, new_blocks, shortened_blocks
from lightning_shard.optim.state_shapes import array_shape, dimensions_of, read_array
from lightning_shard.plan import progress
from lightning_shard.store.base import StateBlock, StateLayout
from lightning_shard.store.layout import KeyLayout
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import constant
from lightning_shard.weight.remote.arrays import beside
from lightning_shard.weight.remote.encoding import digest
from lightning_shard.weight.remote.nodes import OptimizerState
from lightning_shard.weight.remote.service import engine_of, service_of
from lightning_shard.weight.tensors import ShardedTensor
from lightning_shard.weight.views import View

_PACKING = "an optimizer's new state"

Entries = dict[str, Any]  # one parameter's item in `optimizer.state`


class _WholeArray(NamedTuple):
    """The tensor that was put in `optimizer.state` to stand for a packed array."""

    tensor: ShardedTensor
    lazy_view: View  # the tensor's at that time. Assigning to its `data` gives it another

    def is_entry(self, value: object) -> bool:
        return value is self.tensor and self.tensor.lazy_view is self.lazy_view


class TableState:
    """One optimizer's packed arrays for all its tables."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.blocks: dict[Table, TableBlock] = {}
        self.state: dict[Tensor, dict[str, Tensor]] = {}  # the views by `Table.local`, as a `StateHolder` has them
        self._wholes: dict[Table, dict[str, _WholeArray]] = {}
        self._places: dict[Table, KeyLayout] = {}  # where each table was when its arrays were made

    def of(self, table: Table) -> Entries:
        return self._optimizer.state[table.weight]

    def _entries(self, table: Table) -> Entries:
        """`of`, without making an item for a table that has none."""
        entries = self._optimizer.state.get(table.weight)
        return entries if isinstance(entries, dict) else {}

    def _views(self, table: Table) -> dict[str, Tensor]:
        _, views = self.blocks[table]
        return views

    def _is_in_place(self, table: Table) -> bool:
        """False if the table has no arrays yet, or another Trainer has moved it away from them."""
        return table in self._places and bool(table.bands) and self._places[table] is table.bands[0].store.layout

    def arrays(self, table: Table) -> dict[str, Tensor]:
        """This rank's part of those that are not loose."""
        if not self._is_in_place(table):
            return {}
        entries = self._entries(table)
        _, views = self.blocks[table]
        return {name: views[name] for name, whole in self._wholes[table].items() if whole.is_entry(entries.get(name))}

    def arrays_for_read(self, table: Table) -> dict[str, Tensor]:
        """`arrays`, with their current values. See Note [A store owns its memory]."""
        table.shard_for_read()
        return self.arrays(table)

    def is_packed(self, table: Table, entries: Entries, names: Iterable[str]) -> bool:
        """Whether a kernel can step these arrays."""
        if not self._is_in_place(table):
            return False
        block, _ = self.blocks[table]
        if block.layout is None:  # the optimizer made the arrays, and not a store
            return False
        wholes = self._wholes[table]
        for name in names:  # noqa: SIM110 (it runs for each table in each step)
            if name not in wholes or not wholes[name].is_entry(entries.get(name)):
                return False
        return True

    def loose(self, table: Table, layout: Mapping[str, int] | None = None) -> dict[str, Tensor]:
        """The entries to `pack` before a step. `layout` is that of the table's `RowRule`, if it has one."""
        packed = self.arrays(table)
        entries = self._entries(table)
        tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor) and name not in packed}
        if layout is None and known.is_known(self._optimizer):
            layout = dict.fromkeys(known.array_names(self._optimizer), known.dimensions(self._optimizer))
        return loose_state.select(table, tensors, layout)

    # Memory

    def allocate(self, layouts: Mapping[Table, StateLayout]) -> None:
        """Give the tables new, unfilled arrays. The entries that had arrays of those names now stand for these."""
        for table, layout in layouts.items():
            self._forget_all_but(table, layout)  # the other entries keep their values in the earlier block
        self.blocks.update(shortened_blocks(self.blocks, leaving=layouts))
        for table, (block, views) in new_blocks(layouts):
            self.use_block(table, block, views)

    def use_block(self, table: Table, block: StateBlock, views: dict[str, Tensor]) -> None:
        """Make the table's entries stand for these views, which suit its present place."""
        self.blocks[table] = block, views
        self.state[table.local] = views
        self._places[table] = table.bands[0].store.layout
        for name, (tensor, lazy_view) in self._wholes.setdefault(table, {}).items():
            leaf = lazy_view.storage.node
            assert isinstance(leaf, OptimizerState)
            lazy_view.service.arrays.states[leaf.number] = beside(table, views[name])
            if views[name].dtype != leaf.dtype:
                lazy_view.storage.node = replace(leaf, dtype=views[name].dtype)
                with compat.plain_torch_functions():
                    tensor.become(lazy_view)

    def _forget_all_but(self, table: Table, names: Collection[str]) -> None:
        wholes = self._wholes.get(table, {})
        self._wholes[table] = {name: whole for name, whole in wholes.items() if name in names}

    def _add_entry(self, table: Table, name: str, shape: tuple[int, ...], tensor: ShardedTensor | None = None) -> View:
        """Put a whole tensor for an array in the optimizer's state: `tensor`, or else a new one of `shape`."""
        view = self._views(table)[name]
        service = service_of(table)
        whole_shape = array_shape(table, shape) if tensor is None else tensor.lazy_view.storage.node.shape
        assert whole_shape is not None
        leaf = service.new_state(table, whole_shape, view.dtype)
        service.arrays.states[leaf.number] = beside(table, view)
        lazy_view = View.of_table(table, leaf)
        if tensor is None:
            tensor = ShardedTensor.of(lazy_view.in_shape(shape))
        self.of(table)[name] = tensor
        self._wholes[table][name] = _WholeArray(tensor, tensor.lazy_view)
        return lazy_view

    # Values

    def pack_loose(self, tables: Iterable[Table]) -> None:
        """Every rank calls it."""
        loose = {table: entries for table in tables if (entries := self.loose(table))}
        if loose:
            self.pack(loose)

    @torch.no_grad()
    def pack(self, loose: Mapping[Table, Mapping[str, Tensor]]) -> None:
        """A collective. Move the tables' arrays, and these loose ones, into new blocks."""
        channel = engine_of(next(iter(loose))).channel
        shapes = [(table.name, name, *value.shape) for table in loose for name, value in loose[table].items()]
        digests = channel.all_gather_int(_PACKING, digest(repr(shapes).encode()))
        if len(set(digests)) > 1:
            raise RuntimeError("The ranks' optimizers have different state. Change or load it on every rank.")

        kept = {table: self.arrays_for_read(table) for table in loose}
        for table in loose:
            self._forget_all_but(table, kept[table])
        self.allocate({table: layout_of(kept[table]) | self._layout_for(table, loose[table]) for table in loose})
        arrivals = []
        for table, entries in loose.items():
            for name in list(kept[table]):
                self._views(table)[name].copy_(kept[table].pop(name))  # which lets go of the old array at once
            arrivals += [self._make_room(table, name, value) for name, value in entries.items()]
        for arrival in arrivals:  # now that every rank knows all the new arrays
            arrival.fill()
        channel.exchange_headers(_PACKING)

    def _make_room(self, table: Table, name: str, value: Tensor) -> loose_state.Arrival:
        """A derived tensor stays the entry, unless its dtype changes or it is a view of another entry."""
        view = self._views(table)[name]
        lazy_view = loose_state.derived_view(table, value)
        taken = {whole.lazy_view.storage for whole in self._wholes[table].values()}
        staying = None
        if lazy_view is not None and lazy_view.dtype == view.dtype and lazy_view.storage not in taken:
            assert isinstance(value, ShardedTensor)
            staying = value
        target = self._add_entry(table, name, tuple(value.shape), staying)
        return loose_state.Arrival(value, target, view, stays=staying is not None)

    def _layout_for(self, table: Table, wholes: Mapping[str, Any]) -> dict[str, tuple[int, torch.dtype]]:
        """Of the arrays that are to take these values. A known optimizer's state has the table's dtype."""
        is_cast = known.is_known(self._optimizer)
        layout = {}
        for name, whole in wholes.items():
            dtype = table.dtype if is_cast else whole.dtype
            layout[name] = dimensions_of(table, whole.shape), dtype
        return layout

    def load(self, saved: Mapping[Table, Mapping[str, Any]]) -> None:
        """Every rank calls it. Fill the arrays from whole ones, in memory or on disk, reusing the blocks that fit."""
        layouts = {table: self._layout_for(table, arrays) for table, arrays in saved.items()}
        new_layouts = {}
        sizes = []
        for table, layout in layouts.items():
            self._wholes[table] = {}
            if not self._is_in_place(table) or layout_of(self._views(table)) != layout:
                new_layouts[table] = layout
            if table.plan is not None:
                sizes += [(table.plan, dimensions, dtype.itemsize) for dimensions, dtype in layout.values()]
        self.allocate(new_layouts)
        for table, arrays in saved.items():
            for name, source in arrays.items():
                self._add_entry(table, name, tuple(source.shape))

        rank = next((engine_of(table).channel.mesh.rank for table in saved), 0)
        with progress.filling("Loading optimizer state", sizes, rank) as bar:
            for table, arrays in saved.items():
                table.shard_for_write()
                for name, source in arrays.items():
                    for part, rectangle in bar.stretches(self._views(table)[name], table.shard):
                        read_array(table, source, part, rectangle)

    # This rank's part, in `optimizer.state` itself

    @contextmanager
    def lending(self, table: Table) -> Iterator[None]:
        """For a known optimizer's step on `table.local`, which finds the shard's state and may add to it."""
        arrays = self.arrays(table)
        self._optimizer.state[table.local] = self._entries(table) | arrays
        try:
            yield
        finally:
            self._take_back(table, arrays, self._optimizer.state.pop(table.local))

    def _take_back(self, table: Table, lent: dict[str, Tensor], stepped: Entries) -> None:
        """Arrays that the optimizer has just made stay where they are, since its step needs no block."""
        array_names = known.array_names(self._optimizer)
        new = {name: stepped[name] for name in array_names if name not in lent and stepped.get(name) is not None}
        entries = self.of(table)
        for name, value in stepped.items():
            if name in new:
                entries[name] = None  # which holds its place in the order
            elif name not in lent:
                entries[name] = value
        if new:
            self._forget_all_but(table, lent)
            views = lent | new
            self.use_block(table, StateBlock(slice(table.start, table.stop), views), views)
            for name in new:
                self._add_entry(table, name, (table.rows, table.cols))

    @contextmanager
    def showing_shards(self, table: Table) -> Iterator[None]:
        """Around `local_shards()`. A shard that is assigned or loaded there is copied into its array."""
        shown = self.arrays(table)
        before = dict(self._entries(table))
        if shown:
            self.of(table).update(shown)
        try:
            yield
        finally:
            self._take_shards(table, shown, before)

    def _take_shards(self, table: Table, shown: dict[str, Tensor], before: Entries) -> None:
        """A collective, if there are shards for arrays that the optimizer has not made yet."""
        entries = self._entries(table)
        dimensions = known.dimensions(self._optimizer)
        shard_shapes = dict.fromkeys(known.array_names(self._optimizer), table.local_shape[:dimensions])
        shard_shapes |= {name: view.shape for name, view in shown.items()}
        shards = {}
        for name, value in entries.items():
            has_changed = name in shard_shapes and value is not before.get(name)
            if has_changed and getattr(value, "shape", None) == shard_shapes[name]:
                shards[name] = value

        # The entries become whole again. Arrays that are new are packed as zeros, and then filled like the others.
        entries.update({name: before[name] for name in shards if name in shown})
        new_names = [name for name in shards if name not in shown]
        if new_names:
            zeros = constant(0, (table.rows, table.cols)[:dimensions], table.dtype)
            entries.update(dict.fromkeys(new_names, zeros))
            self.pack({table: self.loose(table)})

        for name, shard in shards.items():
            if shard is shown.get(name) and not new_names:
                continue
            if table.codec.rounds and shard.dtype != self._views(table)[name].dtype:
                raise ValueError(
                    f"Inside `local_shards()`, torch rounds the state that it loads for half-size table '{table.name}' "
                    "to bf16, so it was not taken. Assign the shards to `optimizer.state`, or load whole state outside."
                )
            with service_of(table).channel.pausing_answers():
                table.shard_for_write()
                self._views(table)[name].copy_(shard.detach())


def layout_of(arrays: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> dict[str, tuple[int, torch.dtype]]:
    """Each array's dimensions and dtype. Those that hold floating-point values get `dtype`, if it is given."""
    layout = {}
    for name, array in arrays.items():
        own_dtype = dtype if dtype is not None and array.is_floating_point() else array.dtype
        layout[name] = array.dim(), own_dtype
    return layout
