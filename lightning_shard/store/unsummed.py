"""Gradients that are not summed until someone needs them.

Note [Gradients are built on demand]
Most steps only hand a gradient to its update rule, which can sum and update in one pass over the rows. So a store's
gradient stays as it arrived, in the state UNSUMMED and with no `.grad`. `build` makes the ordinary `.grad` of Note
[Gradients wait in `.grad`], and every way to a gradient calls it first: the weight's `grad` attribute, a request from
another rank, the package's own work on the shards, and the next backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_shard import compat
from lightning_shard.store.base import RowStore
from lightning_shard.store.gradients import add_arrived, add_nothing, padding_slots
from lightning_shard.store.kernels.gradients import RowGradients, merge
from lightning_shard.store.table import Table


class Arrived(NamedTuple):
    """One backward pass's gradient for the tables of one store."""

    tables: Sequence[Table]  # in slot order
    gradients: RowGradients
    scale: float
    padding: Tensor | None  # slots to leave out: the padding rows when it arrived, since a hook may change them
    parts: Sequence[Tensor]  # the tensors of slots that `gradients` joins, by which a cache knows that it has the rows


class UnsummedGradients:
    """Call its methods under `plain_torch_functions`, apart from `build`."""

    def __init__(self) -> None:
        self.stores: dict[RowStore, Arrived] = {}
        self._tables: list[Table] = []  # also those with no rows here, and those that `zero_grad` has reached since

    def add(
        self, store: RowStore, tables: Sequence[Table], parts: list[RowGradients], scale: float, has_padding: bool
    ) -> None:
        """Add to the gradients of `tables`. Each gets one, even if none of the slots is its."""
        if store in self.stores:
            self.build()
        padding = padding_slots(store, tables) if has_padding else None
        gradients = merge(parts or [store.no_gradients()])
        slots = [part.slots for part in parts]
        if store.takes_unsummed(slots) and len(_able_to_wait(tables)) == len(tables):
            self.stores[store] = Arrived(tables, gradients, scale, padding, slots)
            self._defer(tables)
        else:
            add_arrived(store, tables, gradients, scale, padding)

    def add_nothing(self, tables: Sequence[Table]) -> None:
        """Give empty gradients to tables of which this rank holds no row."""
        self._defer(_able_to_wait(tables))
        for table in tables:
            if not table.gradient.is_unsummed:
                add_nothing(table)

    def _defer(self, tables: Sequence[Table]) -> None:
        self._tables += tables
        for table in tables:
            table.gradient.is_unsummed = True

    def suits(self, tables: Sequence[Table]) -> bool:
        """Whether one kernel call can step these neighbours without `build`."""
        store = tables[0].store
        if store is None or store not in self.stores:
            return True
        arrived = self.stores[store]
        return (
            arrived.tables == tables
            and all([table.gradient.is_unsummed for table in tables])
            and store.takes_unsummed(arrived.parts)
        )

    def begin_backward(self) -> None:
        if any([table.gradient.is_unsummed for table in self._tables]):
            self.build()
        self.stores = {}
        self._tables = []

    def build(self) -> None:
        """Sum all that has arrived into `.grad`."""
        if not self._tables:
            return
        stores = self.stores
        tables = dict.fromkeys(self._tables)
        self.stores = {}
        self._tables = []
        dropped = [table for table in tables if not table.gradient.is_unsummed]
        with compat.plainly():
            for table in tables:
                table.gradient.is_unsummed = False
                if table.store is None:
                    add_nothing(table)
            for store, arrived in stores.items():
                add_arrived(store, arrived.tables, arrived.gradients, arrived.scale, arrived.padding)
            for table in dropped:
                table.gradient.drop()


def _able_to_wait(tables: Sequence[Table]) -> list[Table]:
    """The tables whose gradient may stay unsummed: their rule takes rows, and there is no `.grad` to add to."""
    return [table for table in tables if not table.rule.needs_dense_gradient and table.gradient.value is None]
