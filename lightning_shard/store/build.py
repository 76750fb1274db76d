"""From placements to stores: which shards share one, and which class of store each gets.

Note [Sharing a cache]
A rank's offloaded shards of one kind share a store and its cache, whose capacity is the sum of what the plan gives
them. Any slot may hold any table's row, so each array of state is mirrored for all slots. That is what the plan counts
only if the tables have the same state, and one kernel call steps them without a wait only if they are in one parameter
group. So offloaded tables must also agree in their *stepping*. Results do not depend on that: a store whose tables come
to differ stays exact.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import Path

from lightning_shard.comm.channel import Channel
from lightning_shard.keyed.table import KeyedTable, add_index, keyed
from lightning_shard.plan.memory import cache_rows
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.store.base import ResidentStore, RowStore, StoreKind
from lightning_shard.store.cached import CachedStore
from lightning_shard.store.layout import KeyLayout
from lightning_shard.store.table import Table


def build_stores(
    plans: Mapping[Table, TablePlan], channel: Channel, directory: Path, steppings: Mapping[Table, Hashable]
) -> list[RowStore]:
    """New, unfilled stores. The tables do not point at them until `Table.bind`."""
    members: dict[StoreKind, dict[Hashable, list[Shard]]] = {}
    cached: dict[StoreKind, dict[Table, int]] = {}  # the rows that each table adds to this rank's caches
    for table, plan in plans.items():
        index = table.index_kind if isinstance(table, KeyedTable) else None
        is_half = table.stored_dtype != table.dtype
        stepping = steppings.get(table)
        for shard in plan.shards:
            kind = StoreKind(
                len(shard.cols), table.dtype, plan.kernel, plan.storage, plan.replicated, stepping, index, is_half
            )
            members.setdefault(kind, {}).setdefault(table, []).append(shard)
            if plan.storage != "device" and shard.rank == channel.rank:
                cached.setdefault(kind, {})[table] = cache_rows(plan, shard, table.stored_dtype.itemsize)
    stores: list[RowStore] = []
    for kind, shards in members.items():
        layout = KeyLayout(shards, channel.size, kind.replicated, channel.device)
        common = (kind, layout, channel.rank, channel.device, directory)
        shares = {table: (layout.starts[table, channel.rank], rows) for table, rows in cached.get(kind, {}).items()}
        stores.append(CachedStore(*common, shares=shares) if shares else ResidentStore(*common))
        if kind.keyed is not None:
            add_index(stores[-1], keyed(shards), channel.rank)  # type: ignore[arg-type]
    return stores
