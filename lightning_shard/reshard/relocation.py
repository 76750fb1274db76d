"""Taking placed tables and their optimizer state to other places, bit for bit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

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
_MOST_BANKS = 3  # of one kind


def check_room(current: ShardingPlan, target: ShardingPlan, names: Collection[str], waste: Sequence[int] = ()) -> None:
    """While tables move, a rank holds both their old and their new shards."""
    limit = target.cluster.memory
    if limit is None or not names:
        return
    arriving: Counter[int] = Counter(dict(enumerate(waste)))
    for name in names:
        for rank, (_, memory) in target.usage(name).shards.items():
            shard = target.tables[name].shard_on(rank)
            arriving[rank] += memory.weights + memory.optimizer_state + memory.cache
            arriving[rank] += len(shard.rows if shard else ()) * target.specs[name].bookkeeping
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
    moving = {t: target for t, target in targets.items() if target != t.plan or _changes_dtype(t)}
    steppings = find_steppings(targets, plan, adapters)
    odd = misfits({table: stepping for table, stepping in steppings.items() if table not in moving})
    if not moving and not odd:
        return 0
    waste = _waste(targets, channel.mesh.size)
    check_room(current, plan, [table.name for table in moving], waste)

    def joined_by(others: Collection[Table]) -> dict[Table, TablePlan]:
        """Without room, they stay as they are until a later move has it."""
        more = {table: target for table, target in targets.items() if table in moving or table in others}
        try:
            check_room(current, plan, [table.name for table in more], waste)
        except DoesNotFitError:
            return moving
        return more

    if moving:
        moving = joined_by(_with_neighbours(targets, moving))
    if odd and has_room_off_device(current, plan, [table.name for table in (*moving, *odd)]):
        moving = joined_by(odd)
    if not moving:
        return 0

    before = {table: (table.plan, stores_of([table]), table.shard_for_read(), table.gradient.value) for table in moving}
    cast = {table: table.dtype for table in moving if table.dtype != table.held_dtype}  # their state is cast too
    bookkeeping = {table: table.bookkeeping() for table in moving}
    states = [
        (
            adapter.state,
            dict(adapter.state.blocks),
            {t: adapter.state.arrays_for_read(t) for t in adapter.groups() if t in moving},
        )
        for adapter in adapters
    ]

    def roll_back() -> None:
        for table, (old_plan, old_stores, _, gradient) in before.items():
            assert old_plan is not None
            table.bind(old_plan, old_stores, channel.mesh)
            table.gradient.value = gradient
        for state, blocks, arrays in states:
            state.blocks = dict(blocks)
            for table in arrays.keys() & blocks.keys():
                state.use_block(table, *blocks[table])

    undo.callback(roll_back)
    with channel.raising_on_all("the new shards to be allocated"):
        stores = build_stores(moving, channel.mesh, directory, steppings)
        for table, target in moving.items():
            table.bind(target, stores, channel.mesh)
        for state, _, arrays in states:
            state.allocate({table: layout_of(own, cast.get(table)) for table, own in arrays.items()})
    with channel.raising_on_all("the other ranks to receive their shards"):
        moves = []
        for table, (old_plan, _, weight, _) in before.items():
            assert old_plan is not None
            pairs = [(weight, table.shard_for_write())]
            pairs += [(bookkeeping[table][name], new) for name, new in table.bookkeeping().items()]
            for state, _, arrays in states:
                pairs += [(old, state.blocks[table][1][name]) for name, old in arrays.get(table, {}).items()]
            moves += [Move(old_plan.shards, source, moving[table].shards, target) for source, target in pairs]
        return transfer(channel, "the shards that are moving", moves)


def _changes_dtype(table: Table) -> bool:
    return table.dtype != table.held_dtype or table.stored_dtype != table.view.dtype


def _unused_rows(store: RowStore, staying: Collection[Table]) -> list[int]:
    rows = list(store.layout.sizes)
    for band in (band for table in staying for band in table.bands if band.store is store):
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

    That is for the device. Offloaded stores may be too large to copy, and give their gaps back: see `note_vacancies`.
    """
    staying = {table for table in tables if table not in moving}
    stores = stores_of(table for table in tables if table in staying and table.is_resident)
    kinds = Counter(store.kind for store in stores)
    for store in stores:
        gaps = zip(_unused_rows(store, staying), store.layout.sizes, strict=True)
        if kinds[store.kind] >= _MOST_BANKS or any(gap > size * _MOST_WASTE for gap, size in gaps):
            staying -= {table for table in staying if table.is_in(store)}
    return set(tables) - staying
