"""From placements to stores: which shards share one, and which class of store each gets."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import Path

from lightning_shard.comm.channel import Channel
from lightning_shard.plan.memory import cache_rows
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.store.base import ResidentStore, RowStore, StoreKind
from lightning_shard.store.cached import CachedStore
from lightning_shard.store.keyed.table import KeyedTable, add_index, keyed
from lightning_shard.store.layout import KeyLayout
from lightning_shard.store.table import Table


def build_stores(plans: Mapping[Table, TablePlan], channel: Channel, directory: Path) -> list[RowStore]:
    """New, unfilled stores. The tables do not point at them until `Table.bind`."""
    members: dict[StoreKind, dict[Hashable, list[Shard]]] = {}
    cached: dict[StoreKind, int] = {}  # the rows of this rank's caches
    for table, plan in plans.items():
        index = table.index_kind if isinstance(table, KeyedTable) else None
        is_half = table.stored_dtype != table.dtype
        for shard in plan.shards:
            cached_table = "" if plan.storage == "device" else table.name
            kind = StoreKind(
                len(shard.cols), table.dtype, plan.kernel, plan.storage, plan.replicated, cached_table, index, is_half
            )
            members.setdefault(kind, {}).setdefault(table, []).append(shard)
            if cached_table and shard.rank == channel.rank:
                cached[kind] = cache_rows(plan, shard, table.stored_dtype.itemsize)
    stores: list[RowStore] = []
    for kind, shards in members.items():
        layout = KeyLayout(shards, channel.size, kind.replicated, channel.device)
        common = (kind, layout, channel.rank, channel.device, directory)
        stores.append(CachedStore(*common, cache_rows=cached[kind]) if kind in cached else ResidentStore(*common))
        if kind.keyed is not None:
            add_index(stores[-1], keyed(shards), channel.rank)  # type: ignore[arg-type]
    return stores
