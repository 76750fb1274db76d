"""Tables under `torch.distributed.optim._apply_optimizer_in_backward`.

Torch steps such a parameter from a hook on its gradient's accumulation. A table's gradient arrives only after the
backward pass (see Note [Gradients wait in `.grad`]), so that hook is set aside, and the step is made on arrival.

These optimizers live on the parameter, not in a Trainer. They are older than the table's place, and outlive the run.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch import Tensor
from torch.optim import Optimizer

from lightning_shard import compat
from lightning_shard.deferred import Deferred
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.rules import rule_for
from lightning_shard.optim.table_state import TableState
from lightning_shard.optim.wrappers import leaves_of
from lightning_shard.phase import Phase
from lightning_shard.store.table import Table
from lightning_shard.weight.showing import LazyOptimizerState

_STATE = "_sharded_table_state"  # an optimizer's `TableState`, for the next Trainer


def tables_and_optimizers(sharded: ShardedModel) -> list[tuple[Table, Optimizer]]:
    """Each table with each optimizer that steps it in backward."""
    if not compat.any_in_backward_optimizers(sharded.engine.weights):  # a quick way out, since every step asks
        return []
    tables = sharded.tables.values()
    return [(table, optimizer) for table in tables for optimizer in compat.in_backward_optimizers(table.weight)]


def with_leaves_of(optimizers: Iterable[Optimizer], sharded: ShardedModel) -> list[Optimizer]:
    """Every optimizer that needs an adapter: the leaves of the Trainer's, then those that step in backward."""
    leaves = [leaf for optimizer in optimizers for leaf in leaves_of(optimizer)]
    in_backward = [optimizer for _, optimizer in tables_and_optimizers(sharded)]
    return list(dict.fromkeys(leaves + in_backward))


def adopt(sharded: ShardedModel, adapters: Iterable[OptimizerAdapter]) -> None:
    """Bring the state that these optimizers were made with into the form that any other optimizer's has."""
    by_optimizer = {adapter.optimizer: adapter for adapter in adapters}
    for table, optimizer in tables_and_optimizers(sharded):
        adapter = by_optimizer[optimizer]
        adapter.state = vars(optimizer).setdefault(_STATE, adapter.state)
        state = optimizer.state.get(table.weight, {})
        tensors = [value for value in state.values() if isinstance(value, Tensor)]
        if any(tensor.is_meta or isinstance(tensor, Deferred) for tensor in tensors):  # state that has no values
            with LazyOptimizerState():
                _start_afresh(table.weight, optimizer)


def with_resting(sharded: ShardedModel, adapters: Sequence[OptimizerAdapter]) -> list[OptimizerAdapter]:
    """`adapters`, and one for each optimizer that an earlier Trainer stepped, whose state must move with its table."""
    everyone = list(adapters)
    adapted = {adapter.optimizer for adapter in adapters}
    for _, optimizer in tables_and_optimizers(sharded):
        state: TableState | None = vars(optimizer).get(_STATE)
        if optimizer not in adapted and state is not None:
            adapter = OptimizerAdapter(optimizer, sharded.channel, partition=False, keep_whole=())
            adapter.state = state
            everyone.append(adapter)
    return everyone


@contextmanager
def stepping(
    sharded: ShardedModel, pairs: list[tuple[Table, Optimizer]], backward: AbstractContextManager[None]
) -> Iterator[None]:
    """Enter `backward`, after which every rank has a gradient for the same tables, and then step these pairs."""
    with ExitStack() as stack:
        for table, optimizer in pairs:
            stack.enter_context(compat.without_in_backward_hooks(table.weight))
            # The rule decides the gradient's form. The Trainer's optimizer may list the table too, and set another.
            table.rule = rule_for(optimizer, optimizer.param_groups[0], table)
        stack.enter_context(backward)
        yield
    with sharded.engine.phases.entering(Phase.STEPPING):
        for table, optimizer in pairs:
            if table.weight.grad is not None:
                optimizer.step()
        for table, _ in pairs:
            table.weight.grad = None


def drop_state(sharded: ShardedModel) -> None:
    """For tables that are whole again, which the state of their shards no longer fits."""
    for table, optimizer in tables_and_optimizers(sharded):
        if vars(optimizer).pop(_STATE, None) is not None:
            _start_afresh(table.weight, optimizer)


def _start_afresh(weight: Tensor, optimizer: Optimizer) -> None:
    fresh = type(optimizer)([weight], **compat.in_backward_arguments(weight, optimizer))
    optimizer.state.clear()
    optimizer.state.update(fresh.state)
