"""Which offloaded tables share a store, and what becomes of a store that some of them leave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from lightning_shard import compat
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.store.cached import CachedStore
from lightning_shard.store.memory import release_after
from lightning_shard.store.table import Table, by_store, stores_of


def find_steppings(
    tables: Iterable[Table], plan: ShardingPlan, adapters: Sequence[OptimizerAdapter]
) -> dict[Table, Hashable]:
    """How each table that `plan` offloads is stepped: its update rule, that rule's state and its parameter groups.

    Tables share a store only if they agree in this. See Note [Sharing a cache].
    """
    groups: dict[Table, list[int]] = {table: [] for table in tables if plan.tables[table.name].storage != "device"}
    for adapter in adapters:
        for table, group in adapter.groups().items():
            # Each parameter that is stepped in backward has an optimizer of its own, so those would never share.
            if table in groups and adapter.optimizer not in compat.in_backward_optimizers(table.weight):
                groups[table].append(id(group))
    # A table that is scored against gets a gradient for every row, whose update would evict the others' rows.
    specs = {table: plan.specs[table.name] for table in groups}
    return {table: (spec.update, bool(spec.queries_per_sample), *groups[table]) for table, spec in specs.items()}


def misfits(steppings: Mapping[Table, Hashable]) -> set[Table]:
    """The tables that are stepped otherwise than most of their store, as in a fit that follows an evaluation."""
    found: set[Table] = set()
    for store in stores_of(steppings):
        members = [table for table in steppings if table.is_in(store)]
        rows: Counter[Hashable] = Counter()
        for table in members:
            rows[steppings[table]] += table.rows
        ((commonest, _),) = rows.most_common(1)
        found.update(table for table in members if steppings[table] != commonest)
    return found


def has_room_off_device(current: ShardingPlan, target: ShardingPlan, names: Collection[str]) -> bool:
    """Whether host memory and disk hold these tables' old and new shards at once."""
    held = [current.memory(rank) for rank in range(target.cluster.world_size)]
    for name in names:
        for rank, (_, memory) in target.usage(name).shards.items():
            held[rank] += memory
    host = target.cluster.host_memory
    disk = target.cluster.disk
    return all((host is None or own.host <= host) and (disk is None or own.disk <= disk) for own in held)


class Vacancies:
    """Made before a move. Once the move is final, it gives back what the moved tables had in stores that remain."""

    def __init__(self, tables: Collection[Table], adapters: Sequence[OptimizerAdapter]) -> None:
        self._tables = tables
        self._old_views = {
            store: {table: table.view for table in members}
            for store, members in by_store(tables).items()
            if isinstance(store, CachedStore)
        }
        self._old_states = [dict(adapter.state.blocks) for adapter in adapters]

    def release(self) -> None:
        remaining = set(stores_of(self._tables))
        for store, old_views in self._old_views.items():
            left = {table: view for table, view in old_views.items() if table.store is not store}
            if left and store in remaining:
                store.vacate(left)
                for table in left:
                    self._release_state(table, store)

    def _release_state(self, table: Table, store: CachedStore) -> None:
        for blocks in self._old_states:
            if table not in blocks:
                continue
            block, views = blocks[table]
            if block.layout:  # otherwise the optimizer made the arrays one by one, and they are freed as usual
                for name, view in views.items():
                    release_after(view, block.arrays[name], store.kind.storage)
