"""One backward pass, from the header before it until the tables' gradients are complete and their hooks have run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from torch import Tensor

from lightning_shard import compat
from lightning_shard.kinds import by_kind
from lightning_shard.lookup.backward import Delivered
from lightning_shard.nn.kind import BackwardHooks
from lightning_shard.nn.model import ShardedModel
from lightning_shard.runtime.dense import DenseBackend
from lightning_shard.store.table import Table
from lightning_shard.weight.gradients import collect_direct_gradients, run_gradient_hooks
from lightning_shard.weight.remote.nodes import is_gradient


class _OpeningHeader(NamedTuple):
    has_to_materialize: bool  # this rank holds a tensor that is derived from a gradient which is about to change
    hooked: Sequence[int]  # the positions of the tables that have gradient hooks on this rank


@contextmanager
def backward_pass(sharded: ShardedModel, loss: Tensor, is_one_pass: bool, dense: DenseBackend | None) -> Iterator[None]:
    """A collective, around autograd's pass."""
    engine = sharded.engine
    service = sharded.service
    hooked = _meet(sharded)
    if dense is not None:
        dense.before_backward(loss)
    kinds = _hooks_of_kinds(sharded)

    with ExitStack() as stack:
        with compat.plain_torch_functions():
            service.begin_backward()
            for kind in kinds:
                kind.before_autograd()
            # The user's hooks run at the end, on this pass's gradient alone. Autograd would call them with None.
            earlier = {table: table.gradient.value for table in hooked}
            for table in hooked:
                stack.enter_context(compat.without_gradient_hooks(table.weight))
                table.gradient.value = None
        recording = engine.recording_gradients(loss, is_one_pass, partial(collect_direct_gradients, service))
        running = stack.enter_context(recording)
        with sharded.channel.waiting_for("the dense gradients"):
            sharded.blocks.begin_backward(loss)
            yield
            sharded.blocks.end_backward()
        delivered = running.send()

    _complete(sharded, delivered, kinds, earlier)
    if hooked:
        engine.unsummed.build()
        run_gradient_hooks(service, earlier)


def _meet(sharded: ShardedModel) -> list[Table]:
    """Answer the ranks that are still in their forward pass. Returns the tables with gradient hooks on any rank."""
    engine = sharded.engine
    service = sharded.service
    with compat.plain_torch_functions():
        own = _OpeningHeader(service.has_to_materialize(is_gradient), compat.with_gradient_hooks(engine.weights))
    headers = sharded.channel.all_gather_headers("the backward pass", own)
    if any(header.has_to_materialize for header in headers):
        service.materialize(is_gradient)
    positions = {position for header in headers for position in header.hooked}
    return [engine.tables[position] for position in sorted(positions)]


def _hooks_of_kinds(sharded: ShardedModel) -> list[BackwardHooks]:
    engine = sharded.engine
    hooks = [kind.backward_hooks(tables, engine.unsummed) for kind, tables in by_kind(engine.tables).items()]
    return [own for own in hooks if own is not None]


def _complete(
    sharded: ShardedModel, delivered: Delivered, kinds: Sequence[BackwardHooks], earlier: dict[Table, Tensor | None]
) -> None:
    """Add what did not come from ordinary lookups: the gradients of keys, and those of direct uses of `weight`."""
    for kind in kinds:
        with compat.plainly(), compat.profiler_label("accumulate"):
            kind.after_lookups(delivered.used_by_key, sharded.mesh.size)
    if delivered.has_direct_gradients:
        sharded.engine.unsummed.build()
        with compat.plainly():
            for kind in kinds:
                kind.before_direct_gradients()
        sharded.service.send_gradients()
    for kind in kinds:
        with compat.plainly(), compat.profiler_label("accumulate"):
            kind.finish(earlier)
