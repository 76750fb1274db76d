"""Taking placed tables and their optimizer state to other places, bit for bit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.comm.channel import Channel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.table_state import layout_of
from lightning_shard.plan.fit import DoesNotFitError
from lightning_shard.plan.placement import TablePlan
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.sizes import format_size
from lightning_shard.reshard.offloaded import find_steppings, has_room_off_device, misfits
from lightning_shard.reshard.transfer import Move, transfer
from lightning_shard.store.base import RowStore
from lightning_shard.store.build import build_stores
from lightning_shard.store.table import Table, stores_of

_MOST_WASTE = 1 / 16  # of a store's rows on one rank
_MOST_STORES = 3  # of one kind


def check_room(current: ShardingPlan, target: ShardingPlan, names: Collection[str], waste: Sequence[int] = ()) -> None:
    """While tables move, a rank holds both their old and their new shards. For `waste`, see `_waste`."""
    limit = target.cluster.memory
    if limit is None or not names:
        return
    arriving: Counter[int] = Counter(dict(enumerate(waste)))
    for name in names:
        for rank, (_, memory) in target.usage(name).shards.items():
            shard = target.tables[name].shard_on(rank)
            arriving[rank] += memory.weights + memory.optimizer_state + memory.cache
            if shard is not None:
                arriving[rank] += len(shard.rows) * target.specs[name].bookkeeping
    for rank, extra in sorted(arriving.items()):
        needed = current.memory(rank).total + extra
        if needed > limit:
            raise DoesNotFitError(
                f"Moving {', '.join(map(repr, names))} does not fit in memory: rank {rank} would hold the old and the "
                f"new shards at once, {format_size(needed)} of {format_size(limit)}. Move fewer tables at a time, or "
                "save a checkpoint and resume it with the new options."
            )


def relocate(
    targets: Mapping[Table, TablePlan],
    current: ShardingPlan,
    plan: ShardingPlan,
    adapters: Sequence[OptimizerAdapter],
    channel: Channel,
    directory: Path,
    undo: ExitStack,
) -> int:
    """A collective. The old shards are only read, so unwinding `undo` puts this rank's tables back as they were."""
    steppings = find_steppings(targets, plan, adapters)
    moving = _tables_to_move(targets, current, plan, steppings, channel.mesh.size)
    if not moving:
        return 0

    old_tables = {table: _OldTable.of(table) for table in moving}
    old_states = [_OldState(adapter, moving) for adapter in adapters]
    new_dtypes = {table: table.dtype for table in moving if table.dtype != table.held_dtype}  # for their state too

    def roll_back() -> None:
        for table, old in old_tables.items():
            table.bind(old.plan, old.stores, channel.mesh)
            table.gradient.value = old.gradient
        for old_state in old_states:
            old_state.restore()

    undo.callback(roll_back)
    with channel.raising_on_all("the new shards to be allocated"):
        stores = build_stores(moving, channel.mesh, directory, steppings)
        for table, target in moving.items():
            table.bind(target, stores, channel.mesh)
        for old_state in old_states:
            old_state.allocate_anew(new_dtypes)
    with channel.raising_on_all("the other ranks to receive their shards"):
        moves = []
        for table, old in old_tables.items():
            pairs = [(old.weight, table.shard_for_write())]
            pairs += [(old.bookkeeping[name], new) for name, new in table.bookkeeping().items()]
            for old_state in old_states:
                pairs += old_state.old_and_new(table)
            moves += [Move(old.plan.shards, source, moving[table].shards, target) for source, target in pairs]
        return transfer(channel, "the shards that are moving", moves)


class _OldTable(NamedTuple):
    """A table on this rank, before it moves."""

    plan: TablePlan
    stores: list[RowStore]
    weight: Tensor
    gradient: Tensor | None
    bookkeeping: dict[str, Tensor]

    @staticmethod
    def of(table: Table) -> _OldTable:
        assert table.plan is not None
        stores = stores_of([table])
        return _OldTable(table.plan, stores, table.shard_for_read(), table.gradient.value, table.bookkeeping())


class _OldState:
    """One optimizer's state on this rank, before the tables move."""

    def __init__(self, adapter: OptimizerAdapter, moving: Collection[Table]) -> None:
        self._state = adapter.state
        self._blocks = dict(adapter.state.blocks)
        self._arrays = {table: adapter.state.arrays_for_read(table) for table in adapter.groups() if table in moving}

    def allocate_anew(self, new_dtypes: Mapping[Table, torch.dtype]) -> None:
        """Once the tables are in their new stores."""
        layouts = {table: layout_of(arrays, new_dtypes.get(table)) for table, arrays in self._arrays.items()}
        self._state.allocate(layouts)

    def old_and_new(self, table: Table) -> list[tuple[Tensor, Tensor]]:
        old_arrays = self._arrays.get(table)
        if not old_arrays:
            return []
        _, new_arrays = self._state.blocks[table]
        return [(old, new_arrays[name]) for name, old in old_arrays.items()]

    def restore(self) -> None:
        self._state.blocks = dict(self._blocks)
        for table in self._arrays.keys() & self._blocks.keys():
            self._state.use_block(table, *self._blocks[table])


def _tables_to_move(
    targets: Mapping[Table, TablePlan],
    current: ShardingPlan,
    plan: ShardingPlan,
    steppings: Mapping[Table, Hashable],
    ranks: int,
) -> dict[Table, TablePlan]:
    """Those whose place or dtype changes and, if there is room, those whose stores should be tidied."""
    moving = {table: target for table, target in targets.items() if target != table.plan or _changes_dtype(table)}
    misfitting = misfits({table: stepping for table, stepping in steppings.items() if table not in moving})
    if not moving and not misfitting:
        return moving
    waste = _waste(targets, ranks)
    check_room(current, plan, [table.name for table in moving], waste)

    def joined_by(others: Collection[Table]) -> dict[Table, TablePlan]:
        """Without room, the others stay as they are until a later move has it."""
        more = {table: target for table, target in targets.items() if table in moving or table in others}
        try:
            check_room(current, plan, [table.name for table in more], waste)
        except DoesNotFitError:
            return moving
        return more

    if moving:
        moving = joined_by(_with_neighbours(targets, moving))
    if misfitting and has_room_off_device(current, plan, [table.name for table in (*moving, *misfitting)]):
        moving = joined_by(misfitting)
    return moving


def _changes_dtype(table: Table) -> bool:
    return table.dtype != table.held_dtype or table.stored_dtype != table.view.dtype


def _unused_rows(store: RowStore, staying: Collection[Table]) -> list[int]:
    """For each rank, the rows of the store that belong to none of these tables."""
    rows = list(store.layout.sizes)
    bands = [band for table in staying for band in table.bands if band.store is store]
    for band in bands:
        for shard in band.shards:
            rows[shard.rank] -= len(shard.rows)
    return rows


def _waste(tables: Collection[Table], ranks: int) -> list[int]:
    """Bytes on each rank, in stores, that earlier moves left empty."""
    waste = [0] * ranks
    for store in stores_of(tables):
        if store.kind.storage == "device":
            for rank, rows in enumerate(_unused_rows(store, tables)):
                waste[rank] += rows * store.kind.width * store.kind.stored_dtype.itemsize
    return waste


def _with_neighbours(tables: Collection[Table], moving: Collection[Table]) -> set[Table]:
    """A table that leaves a store leaves a gap. Large gaps and many stores are mended by copying the rest locally.

    That is for the device. Offloaded stores may be too large to copy, and give their gaps back: see `Vacancies`.
    """
    staying = {table for table in tables if table not in moving}
    stores = stores_of(table for table in tables if table in staying and table.is_resident)
    kinds = Counter(store.kind for store in stores)
    for store in stores:
        gaps = zip(_unused_rows(store, staying), store.layout.sizes, strict=True)
        if kinds[store.kind] >= _MOST_STORES or any(gap > size * _MOST_WASTE for gap, size in gaps):
            staying -= {table for table in staying if table.is_in(store)}
    return set(tables) - staying
