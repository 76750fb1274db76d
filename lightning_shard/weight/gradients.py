"""What a backward pass does for whole tables: gradients of reads, hooks on weights, and `torch.autograd.grad`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.comm.headers import Words
from lightning_shard.compat import plainly
from lightning_shard.keyed.gradients import KeyedGradients
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.autograd import look_up_with_torch
from lightning_shard.lookup.backward import BackwardPass, promise
from lightning_shard.lookup.pending import plain
from lightning_shard.phase import Phase
from lightning_shard.store.gradients import add_gradients, take_direct_gradient, touched_rows
from lightning_shard.store.table import Table, table_of
from lightning_shard.weight.reads import read
from lightning_shard.weight.refs import Ref
from lightning_shard.weight.remote.gradients import Backpropagate, RowGradient
from lightning_shard.weight.remote.nodes import Gradient, Local, TableLeaf, Weight, evaluate, is_gradient, is_stepped
from lightning_shard.weight.remote.service import Cell, Service, service_of

_HAS_REQUESTS, _IS_WATCHED = 1, 2
_POINT = "the backward pass"


class _Opening(NamedTuple):
    """What a rank says in the header before a backward pass."""

    words: Words
    hooked: list[int]  # the tables that have gradient hooks on this rank
    flags: int


def _flags(service: Service, hooked: list[int]) -> int:
    is_watched = service.has_step_hooks or hooked or service.readers(is_stepped)
    return _HAS_REQUESTS * bool(service.gradients) | _IS_WATCHED * bool(is_watched)


def _flags_after_autograd(service: Service, hooked: list[int]) -> int:
    """C++ code that was given a parameter itself, as by `torch.as_tensor`, leaves a whole gradient on it."""
    for table in [x for x in service.engine.tables if x.weight.grad is not None and not x.replicated]:
        gradient: Any = take_direct_gradient(table)
        if gradient.is_sparse:
            service.record(RowGradient(table.name, *touched_rows(gradient), is_dense=False))
        else:
            service.record(Backpropagate(Weight.of(table), False, Local(gradient)))
    return _flags(service, hooked)


def keep_stray_gradient(table: Table) -> None:
    """What a backward pass that was not the strategy's has left on the parameter. It is this rank's alone."""
    with compat.plain_torch_functions():
        if table.engine.backward_pass is not None or (gradient := take_direct_gradient(table)) is None:
            return
        if not table.replicated:
            table.engine.require_backward_pass(table.name)
        table.local.grad = add_gradients(table.local.grad, gradient.to(table.held_dtype))
        table.has_dense_gradient |= not gradient.is_sparse


def _opening(service: Service) -> _Opening:
    with compat.plain_torch_functions():
        hooked = compat.with_gradient_hooks(service.engine.weights)
    service.gradients = {}
    flags = _flags(service, hooked)
    words = [service.has_to_settle(is_gradient), len(hooked), *hooked, *promise(service.engine, flags)]
    return _Opening([words] * service.channel.size, hooked, flags)


def announce_backward(service: Service) -> None:
    """Send the header of `backward_pass` ahead of it. No code of the user's may run between the two."""
    if not service.cells:  # which dropping the last step's gradients could change
        service.opening = _opening(service)
        service.channel.start_header_exchange(_POINT, service.opening.words)


@contextmanager
def backward_pass(service: Service, loss: Tensor, is_one_pass: bool, before: Callable[[], None]) -> Iterator[None]:
    """A collective, around autograd's pass. `before` is called once all ranks have arrived."""
    engine, channel = service.engine, service.channel
    opening, service.opening = service.opening or _opening(service), None
    flags, promised = partial(_flags_after_autograd, service, opening.hooked), opening.flags
    heard = channel.exchange_headers(_POINT, opening.words)
    if any(words[0] for words in heard):
        service.settle(is_gradient)
    hooked = [engine.tables[index] for index in sorted({index for words in heard for index in words[2 : 2 + words[1]]})]
    before()

    keyed = KeyedGradients(engine.keyed_tables, engine.deferred)
    with ExitStack() as stack:
        with compat.plain_torch_functions():
            service.begin_backward()
            keyed.reopen()
            earlier = {table: table.local.grad for table in hooked}
            for table in hooked:  # autograd would call them with None, and before the ranks' gradients are averaged
                stack.enter_context(compat.without_gradient_hooks(table.weight))
                table.local.grad = None
        running = BackwardPass(engine, is_one_pass, flags, keyed, [words[2 + words[1] :] for words in heard], promised)
        stack.enter_context(engine.phases.entering(Phase.AUTOGRAD))
        stack.callback(setattr, engine, "backward_pass", None)
        if handle := engine.begin_backward(running, loss):
            stack.enter_context(handle)
        with channel.waiting_for("the dense gradients"):
            yield
        running.send()
    service.is_watched = bool(running.flags & _IS_WATCHED)
    if running.flags & _HAS_REQUESTS:
        engine.deferred.build()
    if keyed.tables and running.flags & _HAS_REQUESTS:
        with plainly():
            keyed.add_held()
    if running.flags & _HAS_REQUESTS:
        service.send_gradients()
    if keyed.tables:
        with plainly(), compat.profiler_label("accumulate"):
            keyed.finish(earlier)
    if hooked:
        engine.deferred.build()
        _run_hooks(service, earlier)


def _run_hooks(service: Service, earlier: dict[Table, Tensor | None]) -> None:
    """They see this pass's whole gradient, as in one process that trains on the mean of the ranks' losses."""
    with compat.plain_torch_functions():
        hooks = {table: compat.gradient_hooks(table.weight) for table in earlier if table.local.grad is not None}
    for table, (before_accumulation, _) in hooks.items():
        for hook in before_accumulation:
            with torch.no_grad():
                if (changed := hook(table.weight.grad)) is not None:
                    table.weight.grad = changed
                del changed
    for cell in service.cells:
        cell.is_alias &= not (isinstance(cell.node, Gradient) and cell.table in hooks)
    service.prepare_change(is_gradient, "the tables' gradient hooks")
    for table, gradient in earlier.items():
        table.local.grad = add_gradients(gradient, table.local.grad)
    for table, (_, after_accumulation) in hooks.items():
        for hook in after_accumulation:
            with torch.no_grad():
                hook(table.weight)


def autograd_grad(outputs: Any, inputs: Sequence[Tensor], **options: Any) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`. As under DDP, it gives the gradient of this rank's own outputs, here for whole tables."""
    tables = [table_of(tensor) if isinstance(tensor, Tensor) else None for tensor in inputs]
    captured: list[tuple[Any, Tensor]] = []
    with ExitStack() as stack:
        for engine in {service_of(table).engine for table in tables if table}:
            engine.flush()
            stack.callback(setattr, engine, "captured", engine.captured)
            engine.captured = captured
        lenient: dict[str, Any] = options | {"allow_unused": True, "materialize_grads": False}
        results: list[Tensor | None] = list(torch.autograd.grad(outputs, inputs, **lenient))
    for index, table in enumerate(tables):
        if table and not table.replicated:
            direct, of_reads = results[index], _whole_gradient(table, captured, options.get("create_graph", False))
            results[index] = direct if of_reads is None else of_reads if direct is None else of_reads + direct
        result = results[index]
        if table and result is not None and not table.is_sparse:
            results[index] = result.to_dense()
        elif result is None and options.get("materialize_grads"):
            like = inputs[index]
            results[index] = torch.zeros(like.shape, dtype=like.dtype, device=table.device if table else like.device)
        elif result is None and not options.get("allow_unused"):
            raise RuntimeError(
                f"The differentiated Tensor at index {index} appears to not have been used in the graph. Set "
                "allow_unused=True if this is the desired behavior."
            )
    return tuple(results)


def _whole_gradient(table: Table, captured: list[tuple[Any, Tensor]], create_graph: bool) -> Tensor | None:
    """Each read of the table is made again, from its gathered weight."""
    own = [(source, plain(gradient)) for source, gradient in captured if table.name in _tables_read(source)]
    if not own:
        return None
    with torch.enable_grad():
        whole = read(Ref.to(table, Weight.of(table)))
        results = [_read_again(source, table, whole) for source, _ in own]
    gradients = [gradient.to(result.dtype) for result, (_, gradient) in zip(results, own, strict=True)]
    return torch.autograd.grad(results, whole, gradients, create_graph=create_graph)[0]


def _tables_read(source: Any) -> set[str | None]:
    if isinstance(source, Backpropagate):
        return {use.leaf.gradient_to for use in source.node.uses.values() if use.is_tracked}
    return {source.table.name if isinstance(source, Lookup) else source.table}


def _read_again(source: Any, table: Table, whole: Tensor) -> Tensor:
    if isinstance(source, Lookup):
        return look_up_with_torch(source, whole, sparse=False)
    if not isinstance(source, Backpropagate):
        return whole[source.ids]
    leaves = {}
    for key, (leaf, shift, _) in source.node.uses.items():
        is_own = leaf.gradient_to == table.name
        values = whole
        if not (is_own and isinstance(leaf, TableLeaf)):
            values = read(Ref.of(Cell(service_of(table), table, leaf)).detach())
            values = values + (whole - whole.detach()) if is_own else values  # a snapshot, with the table's gradient
        leaves[key] = values[shift : shift + source.node.shape[0]]
    values = evaluate(source.node, leaves)
    return values.sum(0) if source.is_sum else values
