"""`strategy.local_shards()`. See Note [Shards are lent under storages of their own]."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor

from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.phase import Phase
from lightning_shard.store.loans import can_lend, lend, record
from lightning_shard.store.table import Table
from lightning_shard.weight import showing


@contextmanager
def local_shards(sharded: ShardedModel, adapters: Sequence[OptimizerAdapter]) -> Iterator[None]:
    """One rank may enter it alone."""
    with ExitStack() as stack:
        if sharded.tables and Phase.SHARDS not in sharded.engine.phases:
            stack.enter_context(showing.changing_shards(sharded.service))
            for adapter in adapters:
                for table in adapter.groups():
                    stack.enter_context(adapter.state.showing_shards(table))
                    stack.enter_context(_lending_state(adapter, table))
            for table in sharded.tables.values():
                record(table.view)
                stack.enter_context(_lending_gradient(table))
                stack.enter_context(showing.showing_shard(table))
        yield


@contextmanager
def _lending_state(adapter: OptimizerAdapter, table: Table) -> Iterator[None]:
    states = adapter.optimizer.state
    loans = {}
    for name, array in list(_entries(states.get(table.weight)).items()):
        if can_lend(array) and array.dim() > 0:
            loans[name] = _Loan(array)
            states[table.weight][name] = loans[name].lent
    try:
        yield
    finally:
        entries = _entries(states.get(table.weight))  # `load_state_dict` makes a new dict
        for name, loan in loans.items():
            if loan.is_unchanged(entries.get(name)):
                entries[name] = loan.original


def _entries(state: object) -> dict[str, Tensor]:
    return state if isinstance(state, dict) else {}


@contextmanager
def _lending_gradient(table: Table) -> Iterator[None]:
    gradient = table.gradient.value
    if gradient is None or not can_lend(gradient):
        yield
        return
    loan = _Loan(gradient)
    table.gradient.value = loan.lent
    try:
        yield
    finally:
        if loan.is_unchanged(table.gradient.value):
            table.gradient.value = loan.original
        if loan.is_unchanged(table.gradient.latest):  # after `zero_grad`
            table.gradient.latest = loan.original


class _Loan:
    def __init__(self, original: Tensor) -> None:
        self.original = original
        self.lent = lend(original)

    def is_unchanged(self, present: object) -> bool:
        """False if the user has put another tensor in its place, or has assigned to its `data`."""
        return present is self.lent and self.lent.data_ptr() == self.original.data_ptr()
