"""The owner's side of keyed tables' gradients and steps. See Note [Keys wait for the step]."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_shard.keyed.admission import take_rows, with_rows
from lightning_shard.keyed.index import Sightings
from lightning_shard.keyed.table import KeyedTable, pending_in
from lightning_shard.store.base import RowStore
from lightning_shard.store.gradients import add_rows, count_by_table
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.table import Table, by_store
from lightning_shard.store.unsummed import DeferredGradients


class KeyedGradients:
    """Spans one backward pass. Call its methods under `plain_torch_functions`."""

    def __init__(self, tables: Sequence[KeyedTable], deferred: DeferredGradients) -> None:
        self.tables, self._deferred = tables, deferred
        self.arrived: dict[RowStore, list[tuple[Sightings, Tensor]]] = {}
        self._waiting: dict[RowStore, tuple[Tensor, Tensor]] = {}  # slots and gradients that are not yet in `.grad`

    def reopen(self) -> None:
        """Before the pass. Keys whose gradient was dropped, or whose step was skipped, are forgotten."""
        for table in self.tables:
            table.is_pending &= table.unstepped and table.local.grad is not None
        for store, tables in by_store(self.tables).items():
            pending = pending_in(store)
            if not all(flags := _flags(store, _pending(tables))):
                pending.remove([not flag for flag in flags])
            pending.reopen(partial(_take, store, _pending(tables)))

    def sum(self, used: Sequence[Any], ranks: int) -> None:
        """`used` are the tables that some rank has looked up by key."""
        for table in used:
            table.is_pending = True
        for store in by_store(_pending(self.tables)):
            seen, gradients = zip(*self.arrived[store], strict=True) if store in self.arrived else ((), ())
            self._waiting[store] = pending_in(store).add(seen, gradients, 1 / ranks)
        self.arrived = {}

    def add_held(self) -> None:
        """For direct uses of `weight`. As in the plain module, they come before new keys take slots."""
        for store, tables in by_store(_pending(self.tables)).items():
            slots, values = self._waiting[store]
            is_new = torch.isin(slots, pending_in(store).new_slots)
            add_rows(store, tables, slots[~is_new], values[~is_new])
            self._waiting[store] = slots[is_new], values[is_new]

    def finish(self, earlier: dict[Table, Tensor | None]) -> None:
        """`earlier` has the gradients of the passes before, for the tables whose hooks must see this pass's alone."""
        for store, tables in by_store(_pending(self.tables)).items():
            if store in self._deferred.stores:
                self._deferred.build()
            new, carried = pending_in(store).new_slots, pending_in(store).take_carried()
            if any(table.local.grad is not None for table in tables):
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
            self._deferred.add(store, tables, parts, 1, has_padding=False)


def _pending(tables: Sequence[Table]) -> list[Table]:
    return [table for table in tables if isinstance(table, KeyedTable) and table.is_pending]


def _flags(store: RowStore, tables: Sequence[Table]) -> list[bool]:
    chosen = set(tables)
    return [member in chosen for member in store.members]


def _by_table(store: RowStore, tables: Sequence[Table], slots: Tensor) -> Iterator[tuple[Table, Tensor]]:
    """The tables that have some of the slots, which ascend by bucket, and those slots as rows of their shards."""
    for table, own in zip(tables, slots.split_with_sizes(count_by_table(store, tables, slots)), strict=True):
        if len(own):
            yield table, own - table.start


def _take(store: RowStore, tables: Sequence[Table], slots: Tensor) -> Tensor:
    parts = [take_rows(x.local, rows) for x, rows in _by_table(store, tables, slots) if x.local.grad is not None]
    return torch.cat([store.read_rows(slots[:0]), *(part.to(store.device) for part in parts)])


def admit(tables: Sequence[KeyedTable]) -> None:
    """At an optimizer's step, on every rank."""
    due = [
        table
        for table in tables
        if table.is_pending and table.unstepped and (table.is_deferred or table.local.grad is not None)
    ]
    for store, members in by_store(due).items():
        pending = pending_in(store)
        new = pending.commit(_flags(store, members))
        pending.index.write_initial_rows(store.take_rows(new.slots), new.slots, new.firsts, new.keys)
        for member, rows in _by_table(store, members, new.slots):  # only those rows need leave a cache, and they have
            member.resets.admitted(member.local, rows)  # type: ignore[attr-defined]
    for table in due:
        table.history.clock += 1
        table.is_pending = False
