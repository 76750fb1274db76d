"""A keyed table as one rank knows it: a `Table` of slots, whose bookkeeping is sharded with its rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import xxhash
from torch import Tensor

from lightning_shard.keyed.admission import PendingStep, StateResets
from lightning_shard.keyed.compiled import CompiledIndex
from lightning_shard.keyed.index import KeyIndex, Member
from lightning_shard.keyed.policy import History, Policy
from lightning_shard.keyed.resizing import Restored
from lightning_shard.plan.placement import TablePlan
from lightning_shard.store.base import RowStore
from lightning_shard.store.kernels.compiled import NumbaKernel
from lightning_shard.store.table import Table, read_shard
from lightning_shard.tensors.arrays import where_true


class KeyedTable(Table):
    def __init__(self, modules: dict[str, Any]) -> None:
        super().__init__(modules)
        self.module: Any = next(iter(modules.values()))
        self.policy: Policy = self.module.policy
        # The whole bookkeeping, as tensors or `Source`s, until the table has a place.
        self.unplaced: dict[str, Any] = {name: getattr(self.module, name) for name in self.policy.layout}
        # What the module gets back if it never has one. Rows that were loaded meanwhile are dropped, so keys are too.
        self._as_found: tuple[dict[str, Tensor], History] | None = dict(self.unplaced), replace(self.history)
        self.history.tally.clear()  # or the ranks would each report the plain module's training
        self.restored: Restored | None = None  # the latest load, while optimizer state may still follow it
        self.is_pending = False  # a backward pass has looked it up since its last step, on some rank
        self.resets = StateResets()

    @property
    def history(self) -> History:
        return self.module.history

    @property
    def padding_idx(self) -> None:
        return None

    @property
    def bookkeeping_bytes(self) -> int:
        return self.policy.bytes_a_slot

    @property
    def index_kind(self) -> tuple[Policy, int]:
        pool = self.module.pool(torch.device("cpu"), torch.float64)
        return self.policy, xxhash.xxh3_64_intdigest(pool.numpy().data)

    def mark(self) -> None:
        super().mark()
        self.module._buffers.update(dict.fromkeys(self.policy.layout))  # so that DDP and `to` leave them alone
        self.resets = StateResets()  # or a new run's optimizers would reset the state of those keys again

    def unmark(self) -> None:
        super().unmark()
        if self._as_found is not None:
            buffers, self.module.history = self._as_found
            self.module._buffers.update(buffers)

    def bind(self, plan: TablePlan, stores: Sequence[RowStore], rank: int, device: torch.device) -> None:
        super().bind(plan, stores, rank, device)
        self._as_found, self.resets = None, StateResets()  # its rows count from the start of the earlier shard

    def unbind(self, wholes: Mapping[str, Tensor]) -> None:
        super().unbind(wholes)
        self.module._buffers.update({name: wholes[name] for name in self.policy.layout})

    def bookkeeping(self) -> dict[str, Tensor]:
        if self._as_found is not None:  # as `weight` is, until loaded values have a place
            return self._as_found[0]
        if self.store is None:
            return {name: torch.empty(0, dtype=dtype, device=self.device) for name, dtype in self.policy.layout.items()}
        return {name: array[self.start : self.stop] for name, array in pending_in(self.store).index.arrays.items()}

    def load_bookkeeping(self, arrays: Mapping[str, Any]) -> None:
        self.is_pending, self.resets = False, StateResets()
        if self.plan is None:
            self.unplaced = dict(arrays)
            return
        for name, own in self.bookkeeping().items():
            read_shard(arrays[name], own, self.shard)
        self.unplaced = {}

    def check_shape(self, saved: torch.Size) -> None:
        if tuple(saved[1:]) != (self.cols,):
            super().check_shape(saved)

    def fit_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if self.restored is None:
            return dict(state)
        shapes = [(self.restored.saved_capacity,), (self.restored.saved_capacity, self.cols)]
        return {name: self.restored.fit(x) if getattr(x, "shape", None) in shapes else x for name, x in state.items()}

    def held_keys(self) -> Tensor:
        """A mask over this rank's slots."""
        return self.bookkeeping()["last_used"] >= self.policy.oldest(self.history.clock)


def keyed(tables: Iterable[Table]) -> list[KeyedTable]:
    return [table for table in tables if isinstance(table, KeyedTable)]


def add_index(store: RowStore, tables: list[KeyedTable], rank: int) -> None:
    """The bookkeeping stays on the compute device, wherever the rows are."""
    store.members = [table for table in tables if (table, rank) in store.layout.starts]
    first, slots = tables[0], store.layout.sizes[rank]
    arrays = {name: store.allocate_resident(slots, dtype).zero_() for name, dtype in first.policy.layout.items()}
    members = [Member(store.layout.starts[table, rank], table.module.seed, table.history) for table in store.members]
    kind = CompiledIndex if isinstance(store.kernel, NumbaKernel) else KeyIndex
    index = kind(arrays, first.policy, members, first.module.pool(store.device, store.kind.dtype))
    store.pending = PendingStep(index, store.no_gradients().rows, store.kernel)


def pending_in(store: RowStore) -> PendingStep:
    return store.pending


def read_keys(store: RowStore, firsts: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each key's row, and its slot or -1."""
    index = pending_in(store).index
    slots = index.find(firsts, keys)
    absent = where_true(slots < 0)
    if store.kind.storage == "device":  # reading some row for an absent key is cheaper than leaving it out
        rows = store.read_rows(slots.clamp(min=0))
    else:
        held = where_true(slots >= 0)
        found = store.read_rows(slots[held])
        rows = found.new_empty(len(slots), store.kind.width).index_copy_(0, held, found)
    index.write_initial_rows(rows, absent, firsts.index_select(0, absent), keys.index_select(0, absent))
    return rows, slots
