"""From placements to stores: which shards share one, and which class of store each gets.

Note [Sharing a cache]
A rank's offloaded shards of one kind share a store and its cache, whose capacity is the sum of what the plan gives
them. Any slot may hold any table's row, so each array of state is mirrored for all slots. That is what the plan counts
only if the tables have the same state, and one kernel call steps them without a wait only if they are in one parameter
group. So offloaded tables must also agree in their *stepping*. Results do not depend on that: a store whose tables come
to differ stays exact.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

from lightning_shard.comm.mesh import Mesh
from lightning_shard.plan.memory import cache_rows
from lightning_shard.plan.placement import Shard, TablePlan, by_width
from lightning_shard.store.base import ResidentStore, RowStore, StoreKind
from lightning_shard.store.cached import CachedStore
from lightning_shard.store.layout import KeyLayout
from lightning_shard.store.table import Table


def build_stores(
    plans: Mapping[Table, TablePlan], mesh: Mesh, directory: Path, steppings: Mapping[Table, Hashable]
) -> list[RowStore]:
    """New, unfilled stores. The tables do not point at them until `Table.bind`."""
    shards: dict[StoreKind, dict[Table, Sequence[Shard]]] = {}
    for table, plan in plans.items():
        index_kind = table.index_kind
        for width, own in by_width(plan.shards).items():
            kind = StoreKind(
                width=width,
                dtype=table.dtype,
                kernel=plan.kernel,
                storage=plan.storage,
                replicated=plan.replicated,
                stepping=steppings.get(table),
                index_kind=index_kind,
                codec=table.next_codec,
            )
            shards.setdefault(kind, {})[table] = own
    return [_build_store(kind, own, plans, mesh, directory) for kind, own in shards.items()]


def _build_store(
    kind: StoreKind, shards: dict[Table, Sequence[Shard]], plans: Mapping[Table, TablePlan], mesh: Mesh, directory: Path
) -> RowStore:
    layout = KeyLayout(shards, mesh.size, kind.replicated, mesh.device)
    shares = {}
    for table in shards:
        shard = plans[table].shard_on(mesh.rank)
        if kind.storage != "device" and shard is not None and len(shard.cols) == kind.width:
            shares[table] = cache_rows(plans[table], shard, kind.stored_dtype.itemsize)
    store: RowStore
    if shares:
        store = CachedStore(kind, layout, mesh.rank, mesh.device, directory, shares)
    else:
        store = ResidentStore(kind, layout, mesh.rank, mesh.device, directory)
    tables = list(shards)
    store.index = tables[0].new_index(store, tables, mesh.rank)
    return store
