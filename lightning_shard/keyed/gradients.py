"""The owner's side of keyed tables' gradients and steps. See Note [Keys wait for the step]."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_shard.keyed.admission import take_rows, with_rows
from lightning_shard.keyed.store_keys import keys_in
from lightning_shard.keyed.table import KeyedTable, keyed
from lightning_shard.store.base import RowStore
from lightning_shard.store.gradients import add_rows, count_by_table
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.table import Table, by_store
from lightning_shard.store.unsummed import UnsummedGradients


class KeyedGradients:
    """The `BackwardHooks` of keyed tables. Call its methods under `plain_torch_functions`."""

    def __init__(self, tables: Sequence[KeyedTable], unsummed: UnsummedGradients) -> None:
        self.tables = tables
        self._unsummed = unsummed
        self._waiting: dict[RowStore, tuple[Tensor, Tensor]] = {}  # slots and gradients that are not yet in `.grad`

    def before_autograd(self) -> None:
        """Keys whose gradient was dropped, or whose step was skipped, are forgotten."""
        for table in self.tables:
            table.has_pending_keys &= table.gradient.awaits_step
        for store, tables in by_store(self.tables).items():
            keys = keys_in(store)
            keys.arrived.clear()  # of a pass that failed
            if not all(flags := _flags(store, _pending(tables))):
                keys.pending.remove([not flag for flag in flags])
            keys.pending.reopen(partial(_take, store, _pending(tables)))

    def after_lookups(self, used_by_key: Sequence[Table], ranks: int) -> None:
        for table in keyed(used_by_key):
            table.has_pending_keys = True
        for store in by_store(_pending(self.tables)):
            keys = keys_in(store)
            arrived, keys.arrived = keys.arrived, []
            sightings = [seen for seen, _ in arrived]
            gradients = [rows for _, rows in arrived]
            self._waiting[store] = keys.pending.add(sightings, gradients, 1 / ranks)

    def before_direct_gradients(self) -> None:
        """As in the plain module, direct uses of `weight` come before new keys take slots."""
        for store, tables in by_store(_pending(self.tables)).items():
            slots, values = self._waiting[store]
            is_new = torch.isin(slots, keys_in(store).pending.new_slots)
            add_rows(store, tables, slots[~is_new], values[~is_new])
            self._waiting[store] = slots[is_new], values[is_new]

    def finish(self, earlier: dict[Table, Tensor | None]) -> None:
        for store, tables in by_store(_pending(self.tables)).items():
            if store in self._unsummed.stores:
                self._unsummed.build()
            new, carried = keys_in(store).pending.new_slots, keys_in(store).pending.take_carried()
            if any(table.gradient.value is not None for table in tables):
                _take(store, tables, new)  # what the keys that are to be evicted have got
            for table in tables:
                if (gradient := earlier.get(table)) is not None:
                    is_own = (new >= table.start) & (new < table.stop)
                    own = None if carried is None else carried[is_own]
                    earlier[table] = with_rows(gradient, new[is_own] - table.start, own)
                    carried = None if carried is None else carried.masked_fill(is_own[:, None], 0)
            parts = [RowGradients(*self._waiting.pop(store))]
            if carried is not None:
                parts.append(RowGradients(new, carried))
            self._unsummed.add(store, tables, parts, 1, has_padding=False)


def _pending(tables: Sequence[Table]) -> list[Table]:
    return [table for table in tables if isinstance(table, KeyedTable) and table.has_pending_keys]


def _flags(store: RowStore, tables: Sequence[Table]) -> list[bool]:
    chosen = set(tables)
    return [member in chosen for member in keys_in(store).members]


def _by_table(store: RowStore, tables: Sequence[Table], slots: Tensor) -> Iterator[tuple[Table, Tensor]]:
    """The tables that have some of the slots, which ascend by bucket, and those slots as rows of their shards."""
    for table, own in zip(tables, slots.split_with_sizes(count_by_table(store, tables, slots)), strict=True):
        if len(own):
            yield table, own - table.start


def _take(store: RowStore, tables: Sequence[Table], slots: Tensor) -> Tensor:
    parts = [take_rows(x.local, rows) for x, rows in _by_table(store, tables, slots) if x.gradient.value is not None]
    return torch.cat([store.read_rows(slots[:0]), *(part.to(store.device) for part in parts)])


def admit(tables: Sequence[KeyedTable]) -> None:
    """At an optimizer's step, on every rank."""
    due = [table for table in tables if table.has_pending_keys and table.gradient.awaits_step]
    for store, members in by_store(due).items():
        pending = keys_in(store).pending
        new = pending.commit(_flags(store, members))
        pending.index.write_initial_rows(store.slots_for_write(new.slots), new.slots, new.firsts, new.keys)
        for member, rows in _by_table(store, members, new.slots):  # only those rows need leave a cache, and they have
            assert isinstance(member, KeyedTable)
            member.resets.admitted(member.local, rows)
    for table in due:
        table.history.clock += 1
        table.has_pending_keys = False
