"""The owner's side of keyed tables' gradients and steps. See Note [Only the step admits keys]."""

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
            pending_tables = _pending(tables)
            is_pending = _flags(store, pending_tables)
            if not all(is_pending):
                keys.pending.remove([not flag for flag in is_pending])
            keys.pending.reopen(partial(_take, store, pending_tables))

    def after_lookups(self, used_by_key: Sequence[Table], ranks: int) -> None:
        for table in keyed(used_by_key):
            table.has_pending_keys = True
        for store in by_store(_pending(self.tables)):
            keys = keys_in(store)
            arrived = keys.arrived
            keys.arrived = []
            seen_keys = [seen for seen, _ in arrived]
            gradients = [rows for _, rows in arrived]
            self._waiting[store] = keys.pending.add(seen_keys, gradients, 1 / ranks)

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
            pending = keys_in(store).pending
            new = pending.new_slots
            carried = pending.take_carried()
            if any(table.gradient.value is not None for table in tables):
                _take(store, tables, new)  # what the keys that are to be evicted have got
            # A table's hooks must not see the carried gradients again, so those join its earlier gradient.
            for table in tables:
                gradient = earlier.get(table)
                if gradient is None:
                    continue
                is_own = (new >= table.start) & (new < table.stop)
                own = None
                if carried is not None:
                    own = carried[is_own]
                    carried = carried.masked_fill(is_own[:, None], 0)
                earlier[table] = with_rows(gradient, new[is_own] - table.start, own)
            parts = [RowGradients(*self._waiting.pop(store))]
            if carried is not None:
                parts.append(RowGradients(new, carried))
            self._unsummed.add(store, tables, parts, 1, has_padding=False)


def _pending(tables: Sequence[Table]) -> list[Table]:
    return [table for table in tables if isinstance(table, KeyedTable) and table.has_pending_keys]


def _flags(store: RowStore, tables: Sequence[Table]) -> list[bool]:
    """For each member of the store's index, whether it is one of `tables`."""
    chosen = set(tables)
    return [member in chosen for member in keys_in(store).members]


def _by_table(store: RowStore, tables: Sequence[Table], slots: Tensor) -> Iterator[tuple[Table, Tensor]]:
    """The tables that have some of the slots, which ascend by bucket, and those slots as rows of their shards."""
    for table, own in zip(tables, slots.split_with_sizes(count_by_table(store, tables, slots)), strict=True):
        if len(own):
            yield table, own - table.start


def _take(store: RowStore, tables: Sequence[Table], slots: Tensor) -> Tensor:
    """Remove the rows at these slots from the tables' gradients, and return them."""
    parts = [store.no_gradients().rows]
    for table, rows in _by_table(store, tables, slots):
        if table.gradient.value is not None:
            parts.append(take_rows(table.local, rows).to(store.device))
    return torch.cat(parts)


def admit(tables: Sequence[KeyedTable]) -> None:
    """Write the new keys and their initial rows. Every rank calls it, at an optimizer's step."""
    due = [table for table in tables if table.has_pending_keys and table.gradient.awaits_step]
    for store, members in by_store(due).items():
        pending = keys_in(store).pending
        new = pending.commit(_flags(store, members))
        weights = store.slots_for_write(new.slots)  # these rows' optimizer state may now be written too
        pending.index.write_initial_rows(weights, new.slots, new.bucket_starts, new.keys)
        for member, rows in _by_table(store, members, new.slots):
            assert isinstance(member, KeyedTable)
            member.resets.admitted(member.local, rows)
    for table in due:
        table.history.clock += 1
        table.has_pending_keys = False
