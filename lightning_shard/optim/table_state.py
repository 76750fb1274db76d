"""Where an optimizer's state for the tables lives.

Note [State stays the optimizer's]
`optimizer.state[weight]` has the optimizer's usual keys, and each array in it is whole, as the weight is. This rank's
part is a view of a `StateBlock`, which a store allocates beside the rows of neighbouring tables, so that one kernel
call steps them all. An array that anyone else has put there is *loose*, until the ranks next `pack` it into a block.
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
from lightning_shard.optim import known
from lightning_shard.optim.state_shapes import array_shape, dimensions_of, read_array
from lightning_shard.plan import progress
from lightning_shard.store.base import StateBlock, StateLayout
from lightning_shard.store.layout import KeyLayout
from lightning_shard.store.table import Table, read_shard
from lightning_shard.tensors.arrays import constant, own_storage
from lightning_shard.weight import writes
from lightning_shard.weight.remote.arrays import beside
from lightning_shard.weight.remote.encoding import digest
from lightning_shard.weight.remote.nodes import Generated, OptimizerState
from lightning_shard.weight.remote.service import engine_of, service_of
from lightning_shard.weight.tensors import ShardedTensor, real, unwrap
from lightning_shard.weight.views import View

_PACKING = "an optimizer's new state"


class _Shown(NamedTuple):
    """An entry of `optimizer.state`, as it was put there."""

    tensor: ShardedTensor
    lazy_view: View

    def is_(self, value: Any) -> bool:
        return value is self.tensor and self.tensor.lazy_view is self.lazy_view


class _Arrival(NamedTuple):
    """A loose entry on its way into an array."""

    value: Any
    view: Tensor  # this rank's part of `target`
    target: View
    stays: bool  # `value` is to stand for the array afterwards

    def fill(self) -> None:
        table = self.target.storage.table
        with compat.plain_torch_functions():
            lazy_view = unwrap(self.value)
            is_sharded = (
                isinstance(lazy_view, View) and lazy_view.service is self.target.service and lazy_view.is_reshaped
            )
            if not is_sharded or lazy_view.storage.node.shape != self.target.shape:
                read_array(table, real(self.value), self.view, table.shard)
            elif isinstance(lazy_view.storage.node, Generated):
                read_shard(lazy_view.storage.node.source, self.view, table.shard)
            else:
                writes.replace_values(self.target, lazy_view.storage.node)
        if self.stays:  # its views follow, since they share its storage
            lazy_view.storage.node, lazy_view.storage.table, lazy_view.storage.is_alias = (
                self.target.storage.node,
                table,
                True,
            )
            lazy_view.service.storages.discard(lazy_view.storage)


class TableState:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.blocks: dict[Table, tuple[StateBlock, dict[str, Tensor]]] = {}  # and the table's views of the block
        self.state: dict[Tensor, dict[str, Tensor]] = {}  # those views by `Table.local`, as a `StateHolder` has them
        self._shown: dict[Table, dict[str, _Shown]] = {}
        self._places: dict[Table, KeyLayout] = {}  # where each table was when its arrays were made

    def of(self, table: Table) -> dict[str, Any]:
        return self._optimizer.state[table.weight]

    def _entries(self, table: Table) -> dict[str, Any]:
        entries = self._optimizer.state.get(table.weight)
        return entries if isinstance(entries, dict) else {}

    def _is_in_place(self, table: Table) -> bool:
        """False if the table has no arrays yet, or another Trainer has moved it away from them."""
        return table in self._places and bool(table.bands) and self._places[table] is table.bands[0].store.layout

    def arrays(self, table: Table) -> dict[str, Tensor]:
        """This rank's part of those that are not loose."""
        if not self._is_in_place(table):
            return {}
        entries, views = self._entries(table), self.blocks[table][1]
        return {name: views[name] for name, shown in self._shown[table].items() if shown.is_(entries.get(name))}

    def arrays_for_read(self, table: Table) -> dict[str, Tensor]:
        """`arrays`, with their current values. See Note [A store owns its memory]."""
        table.shard_for_read()
        return self.arrays(table)

    def is_packed(self, table: Table, entries: Mapping[str, Any], names: Iterable[str]) -> bool:
        """Whether a kernel can step these arrays."""
        if not self._is_in_place(table) or self.blocks[table][0].layout is None:
            return False
        shown = self._shown[table]
        for name in names:  # noqa: SIM110 (it runs for each table in each step)
            if name not in shown or not shown[name].is_(entries.get(name)):
                return False
        return True

    def loose(self, table: Table, layout: Mapping[str, int] | None = None) -> dict[str, Tensor]:
        """The entries to `pack` before a step. `layout` is that of the table's `RowRule`, if it has one."""
        packed = self.arrays(table)
        entries = {name: x for name, x in self._entries(table).items() if isinstance(x, Tensor) and name not in packed}
        if layout is None and known.is_known(self._optimizer):
            layout = dict.fromkeys(known.array_names(self._optimizer), known.dimensions(self._optimizer))
        if layout is not None:
            own = {name: entries[name] for name in layout if name in entries}
            for name, value in own.items():
                _check_shape(table, name, tuple(value.shape), layout[name])
            return own
        if not table.has_fixed_rows:  # a new key must not inherit the state of the one that it evicts
            return {name: x for name, x in entries.items() if array_shape(table, x.shape)}
        # Such an optimizer may refer to its tensors elsewhere too, so only those that can stay the same object move.
        return {name: x for name, x in entries.items() if array_shape(table, x.shape) and _unstored_view(table, x)}

    # Memory

    def allocate(self, layouts: Mapping[Table, StateLayout]) -> None:
        """Give the tables new, unfilled arrays. The entries that had arrays of those names now stand for these."""
        for table in layouts:  # the others keep their values in the earlier block
            self._shown[table] = {
                name: shown for name, shown in self._shown.get(table, {}).items() if name in layouts[table]
            }
        self._cut_out(layouts)
        for run in _runs(layouts):
            first, span = run[0], slice(run[0].start, run[-1].stop)
            if first.store is None:  # this rank has none of its rows
                block = StateBlock(span, {}, first.bands[0].store.layout)
                for name, (dimensions, dtype) in layouts[first].items():
                    block.arrays[name] = first.local.new_empty(first.local_shape[:dimensions], dtype=dtype)
            else:
                block = first.store.allocate_state(span, layouts[first])
            for table in run:
                rows = slice(table.start - first.start, table.stop - first.start)
                views = {name: array[rows] for name, array in block.arrays.items()}
                if not table.is_resident:  # `release_after` needs storages of their own
                    views = {name: own_storage(view) for name, view in views.items()}
                self.use_block(table, block, views)

    def use_block(self, table: Table, block: StateBlock, views: dict[str, Tensor]) -> None:
        """For the table in its present place."""
        self.blocks[table], self.state[table.local] = (block, views), views
        self._places[table] = table.bands[0].store.layout
        for name, (tensor, lazy_view) in self._shown.setdefault(table, {}).items():
            leaf = lazy_view.storage.node
            assert isinstance(leaf, OptimizerState)
            lazy_view.service.arrays.states[leaf.number] = beside(table, views[name])
            if views[name].dtype != leaf.dtype:
                lazy_view.storage.node = replace(leaf, dtype=views[name].dtype)
                with compat.plain_torch_functions():
                    tensor.become(lazy_view)

    def _cut_out(self, tables: Collection[Table]) -> None:
        """Shorten the offloaded blocks that these tables leave, or a cache would mirror old and new state."""
        left = {(self.blocks[t][0], t.store) for t in tables if t in self.blocks and not t.is_resident}
        staying = {t: block for t, (block, _) in self.blocks.items() if (block, t.store) in left and t not in tables}
        for run in _runs(staying):
            old, span = staying[run[0]], slice(run[0].start, run[-1].stop)
            rows = slice(span.start - old.span.start, span.stop - old.span.start)
            block = StateBlock(span, {name: array[rows] for name, array in old.arrays.items()}, old.layout)
            self.blocks.update({table: (block, self.blocks[table][1]) for table in run})

    def _show(self, table: Table, name: str, shape: tuple[int, ...], same: ShardedTensor | None = None) -> View:
        """Make an array an entry of the state. `same` is the tensor that is to stand for it, if there is one."""
        view, service = self.blocks[table][1][name], service_of(table)
        whole = same.lazy_view.storage.node.shape if same is not None else array_shape(table, shape)
        assert whole is not None
        leaf = service.new_state(table, whole, view.dtype)
        service.arrays.states[leaf.number] = beside(table, view)
        lazy_view = View.to(table, leaf)
        tensor = self.of(table)[name] = ShardedTensor.of(lazy_view.in_shape(shape)) if same is None else same
        self._shown[table][name] = _Shown(tensor, tensor.lazy_view)
        return lazy_view

    # Values

    def pack_loose(self, tables: Iterable[Table]) -> None:
        """Every rank calls it."""
        if loose := {table: entries for table in tables if (entries := self.loose(table))}:
            self.pack(loose)

    @torch.no_grad()
    def pack(self, loose: Mapping[Table, Mapping[str, Tensor]]) -> None:
        """A collective. Move the tables' arrays, and these loose ones, into new blocks."""
        channel = engine_of(next(iter(loose))).channel
        names = [(table.name, name, *x.shape) for table, entries in loose.items() for name, x in entries.items()]
        if len(set(channel.all_gather_int(_PACKING, digest(repr(names).encode())))) > 1:
            raise RuntimeError("The ranks' optimizers have different state. Change or load it on every rank.")
        kept = {table: self.arrays_for_read(table) for table in loose}
        layouts = {table: layout_of(kept[table]) | self._layout_of(table, loose[table]) for table in loose}
        for table in loose:
            self._shown[table] = {name: self._shown[table][name] for name in kept[table]}
        self.allocate(layouts)
        arrivals = []
        for table, entries in loose.items():
            for name in list(kept[table]):
                self.blocks[table][1][name].copy_(kept[table].pop(name))
            arrivals += [self._make_room(table, name, value) for name, value in entries.items()]
        for arrival in arrivals:  # now that every rank knows all the new arrays
            arrival.fill()
        channel.exchange_headers(_PACKING)

    def _make_room(self, table: Table, name: str, value: Any) -> _Arrival:
        """A derived tensor stays the entry, unless its dtype changes or it is a view of another entry."""
        view, lazy_view = self.blocks[table][1][name], _unstored_view(table, value)
        taken = {shown.lazy_view.storage for shown in self._shown[table].values()}
        stays = lazy_view is not None and lazy_view.dtype == view.dtype and lazy_view.storage not in taken
        target = self._show(table, name, tuple(value.shape), value if stays else None)
        return _Arrival(value, view, target, stays)

    def _layout_of(self, table: Table, entries: Mapping[str, Any]) -> dict[str, tuple[int, torch.dtype]]:
        is_cast = known.is_known(self._optimizer)
        return {
            name: (dimensions_of(table, x.shape), table.dtype if is_cast else x.dtype) for name, x in entries.items()
        }

    def load(self, saved: Mapping[Table, Mapping[str, Any]]) -> None:
        """Every rank calls it. Fill the arrays from whole ones, in memory or on disk, reusing the blocks that fit."""
        layouts = {table: self._layout_of(table, arrays) for table, arrays in saved.items()}
        for table in saved:
            self._shown[table] = {}
        self.allocate(
            {t: x for t, x in layouts.items() if not self._is_in_place(t) or layout_of(self.blocks[t][1]) != x}
        )
        sizes = [(t.plan, dims, x.itemsize) for t, own in layouts.items() if t.plan for dims, x in own.values()]
        rank = next((engine_of(table).channel.mesh.rank for table in saved), 0)
        for table, arrays in saved.items():
            for name, source in arrays.items():
                self._show(table, name, tuple(source.shape))
        with progress.filling("Loading optimizer state", sizes, rank) as bar:
            for table, arrays in saved.items():
                table.shard_for_write()
                for name, source in arrays.items():
                    for part, rectangle in bar.stretches(self.blocks[table][1][name], table.shard):
                        read_array(table, source, part, rectangle)

    # This rank's part, in `optimizer.state` itself

    @contextmanager
    def lending(self, table: Table) -> Iterator[None]:
        """For a known optimizer's step on `table.local`, which finds the shard's state and may add to it."""
        arrays, state = self.arrays(table), self._optimizer.state
        state[table.local] = self._entries(table) | arrays
        try:
            yield
        finally:
            stepped = state.pop(table.local)
            names = [name for name in known.array_names(self._optimizer) if stepped.get(name) is not None]
            self.of(table).update(
                {name: None if name in names else x for name, x in stepped.items() if name not in arrays}
            )
            if new := {name: stepped[name] for name in names if name not in arrays}:
                self._keep(table, arrays, new)

    def _keep(self, table: Table, arrays: dict[str, Tensor], new: dict[str, Tensor]) -> None:
        """Arrays that the optimizer has just made stay where they are. Its step needs no block."""
        self._shown[table] = {name: self._shown[table][name] for name in arrays}
        views = arrays | new
        self.use_block(table, StateBlock(slice(table.start, table.stop), views), views)
        for name in new:
            self._show(table, name, (table.rows, table.cols))

    @contextmanager
    def showing_shards(self, table: Table) -> Iterator[None]:
        """Around `local_shards()`. A shard that is assigned or loaded there is copied into its array."""
        arrays, before = self.arrays(table), dict(self._entries(table))
        if arrays:
            self.of(table).update(arrays)
        try:
            yield
        finally:
            self._take_shards(table, arrays, before)

    def _take_shards(self, table: Table, arrays: dict[str, Tensor], before: dict[str, Any]) -> None:
        """A collective, if there are shards for arrays that the optimizer has not made yet."""
        entries, dimensions = self._entries(table), known.dimensions(self._optimizer)
        shapes = dict.fromkeys(known.array_names(self._optimizer), table.local_shape[:dimensions])
        shapes |= {name: view.shape for name, view in arrays.items()}
        shards = {name: x for name, x in entries.items() if name in shapes and x is not before.get(name)}
        shards = {name: x for name, x in shards.items() if getattr(x, "shape", None) == shapes[name]}
        entries.update({name: before[name] for name in shards if name in arrays})
        if new := [name for name in shards if name not in arrays]:
            entries.update(dict.fromkeys(new, constant(0, (table.rows, table.cols)[:dimensions], table.dtype)))
            self.pack({table: self.loose(table)})
        for name, shard in shards.items():
            if shard is arrays.get(name) and not new:
                continue
            if table.codec.rounds and shard.dtype != self.blocks[table][1][name].dtype:
                raise ValueError(
                    f"Inside `local_shards()`, torch rounds the state that it loads for half-size table '{table.name}' "
                    "to bf16, so it was not taken. Assign the shards to `optimizer.state`, or load whole state outside."
                )
            with service_of(table).channel.pausing_answers():
                table.shard_for_write()
                self.blocks[table][1][name].copy_(shard.detach())


def _check_shape(table: Table, name: str, shape: tuple[int, ...], dimensions: int) -> None:
    whole = (table.rows, table.cols)[:dimensions]
    if shape != whole:
        raise ValueError(
            f"The optimizer's state {name!r} for table '{table.name}' has shape {shape}, and needs the whole table's, "
            f"{whole}. A rank's shard can be assigned only inside `strategy.local_shards()`."
        )


def _unstored_view(table: Table, value: Any) -> View | None:
    """The lazy_view of a tensor that is derived from a table and laid out in its rows, and that no rank holds whole."""
    if not isinstance(value, ShardedTensor):
        return None
    with compat.plain_torch_functions(), torch.no_grad():
        lazy_view = unwrap(value)
    if (
        not isinstance(lazy_view, View)
        or lazy_view.storage.is_alias
        or lazy_view.service is not service_of(table)
        or not lazy_view.is_reshaped
    ):
        return None
    return lazy_view if array_shape(table, lazy_view.storage.node.shape) == lazy_view.storage.node.shape else None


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


def layout_of(arrays: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> dict[str, tuple[int, torch.dtype]]:
    """With `dtype` in the place of theirs, for those that hold floating-point values."""
    return {name: (x.dim(), dtype if dtype and x.is_floating_point() else x.dtype) for name, x in arrays.items()}
