"""Which offloaded tables share a store, and what becomes of a store that some of them leave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

from lightning_shard import compat
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.store.cached import CachedStore
from lightning_shard.store.memory import release_after
from lightning_shard.store.table import Table, by_store, stores_of


def find_steppings(
    tables: Iterable[Table], plan: ShardingPlan, adapters: Sequence[OptimizerAdapter]
) -> dict[Table, Hashable]:
    """For those that `plan` offloads: the update rule, its state and the groups. See Note [Sharing a cache]."""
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
    host, disk = target.cluster.host_memory, target.cluster.disk
    return all((host is None or own.host <= host) and (disk is None or own.disk <= disk) for own in held)


def note_vacancies(tables: Collection[Table], adapters: Sequence[OptimizerAdapter]) -> Callable[[], None]:
    """Before a move. Once that is final, the result gives back what the moved tables had in stores that remain."""
    stores = {
        store: {table: table.view for table in members}
        for store, members in by_store(tables).items()
        if isinstance(store, CachedStore)
    }
    states = [dict(adapter.state.blocks) for adapter in adapters]

    def vacate() -> None:
        remaining = set(stores_of(tables))
        for store, members in stores.items():
            views = {table: view for table, view in members.items() if table.store is not store}
            if not views or store not in remaining:
                continue
            store.vacate(views)
            for block, own in (blocks[table] for blocks in states for table in views if table in blocks):
                for name, view in own.items() if block.layout else ():  # or the optimizer made them, one by one
                    release_after(view, block.arrays[name], store.kind.storage)

    return vacate
