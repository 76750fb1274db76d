"""The keys of all the keyed tables in one store. See Note [Buckets]."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from lightning_shard.keyed.admission import PendingStep
from lightning_shard.keyed.base import KeyedModule
from lightning_shard.keyed.compiled import CompiledIndex
from lightning_shard.keyed.hashing import SortedPairs, first_slots
from lightning_shard.keyed.index import KeyIndex, Member, SeenKeys
from lightning_shard.store.base import FoundSlots, RowStore
from lightning_shard.store.kernels.compiled import NumbaKernel
from lightning_shard.store.layout import StoredTable
from lightning_shard.tensors.arrays import where_true
from lightning_shard.tensors.grouping import SortedKeys


class StoreKeys:
    """A `SlotIndex`. Its bookkeeping stays on the compute device, wherever the rows are.

    It keeps no reference to its store, so that a store which a reshard has emptied is freed at once.
    """

    def __init__(self, store: RowStore, modules: Mapping[StoredTable, KeyedModule], rank: int) -> None:
        """`modules` has each table's module."""
        self._modules = modules
        starts = store.layout.starts
        self.members = [table for table in modules if (table, rank) in starts]  # those with a shard here, in order
        first = next(iter(modules.values()))  # the tables of a store agree in their policy and their pool
        arrays = {
            name: store.allocate_resident(store.layout.sizes[rank], dtype).zero_()
            for name, dtype in first.policy.layout.items()
        }
        members = [Member(starts[table, rank], modules[table].seed, modules[table].history) for table in self.members]
        index_class = CompiledIndex if isinstance(store.kernel, NumbaKernel) else KeyIndex
        self.index = index_class(arrays, first.policy, members, first.pool(store.device, store.kind.dtype))
        self.pending = PendingStep(self.index, store.no_gradients().rows, store.kernel)
        self.arrived: list[tuple[SeenKeys, Tensor]] = []  # the keys and gradients of the running backward pass

    def first_rows(self, keys: Tensor, tables: Sequence[StoredTable], per_key: Callable[[list[int]], Tensor]) -> Tensor:
        by_table = [self._modules[table].history.bucket_counts for table in tables]
        # Tables have grown unequally often. Repeating a table's last count changes nothing.
        stages = range(max(map(len, by_table)))
        by_stage = [[counts[min(stage, len(counts) - 1)] for counts in by_table] for stage in stages]
        return first_slots(keys, [per_key(counts) for counts in by_stage])

    def group(self, bucket_starts: Tensor, keys: Tensor, limit: int) -> tuple[SortedKeys, Tensor]:
        pairs = SortedPairs(bucket_starts, keys, limit)
        return pairs, pairs.raw

    def read(self, store: RowStore, bucket_starts: Tensor, keys: Tensor) -> tuple[Tensor, FoundSlots]:
        slots = self.index.find(bucket_starts, keys)
        if store.kind.storage == "device":  # reading some row for an absent key is cheaper than leaving it out
            rows = store.read_rows(slots.clamp(min=0))
        else:
            held = where_true(slots >= 0)
            held_rows = store.read_rows(slots[held])
            rows = held_rows.new_empty(len(slots), store.kind.width).index_copy_(0, held, held_rows)
        absent = where_true(slots < 0)
        self.index.write_initial_rows(rows, absent, bucket_starts.index_select(0, absent), keys.index_select(0, absent))
        return rows, FoundSlots(slots, self._clocks())

    def add_gradients(
        self, bucket_starts: Tensor, keys: Tensor, counts: Tensor, gradients: Tensor, found: FoundSlots | None
    ) -> None:
        if found is not None and found.clocks == self._clocks():
            slots = found.slots
        else:  # the keys have travelled again, or a step has come between
            slots = self.index.find(bucket_starts, keys)
        self.arrived.append((SeenKeys(bucket_starts, keys, counts, slots), gradients))

    def _clocks(self) -> list[int]:
        return [self._modules[table].history.version for table in self.members]


def keys_in(store: RowStore) -> StoreKeys:
    assert isinstance(store.index, StoreKeys)
    return store.index
