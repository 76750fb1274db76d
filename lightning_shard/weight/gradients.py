"""What a backward pass does for whole tables: gradients of reads, hooks on weights, and `torch.autograd.grad`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.autograd import look_up_with_torch
from lightning_shard.lookup.pending import plain
from lightning_shard.store.gradients import add_gradients, take_direct_gradient, touched_rows
from lightning_shard.store.table import Table, table_of
from lightning_shard.weight.reads import read
from lightning_shard.weight.remote.gradients import Backpropagate, RowGradient
from lightning_shard.weight.remote.nodes import Gradient, Local, TableLeaf, Weight, evaluate, is_gradient
from lightning_shard.weight.remote.service import LazyStorage, Service, engine_of, service_of
from lightning_shard.weight.views import View


def has_direct_gradients(service: Service) -> bool:
    """When autograd has ended: whether this rank has gradients from computing with a table's `weight`."""
    for table in service.engine.tables:
        # C++ code that was given a parameter itself, as by `torch.as_tensor`, leaves a whole gradient on it.
        if table.replicated or (gradient := take_direct_gradient(table)) is None:
            continue
        if gradient.is_sparse:
            service.record(RowGradient(table.name, *touched_rows(gradient), is_dense=False))
        else:
            service.record(Backpropagate(Weight.of(table), False, Local(gradient)))
    return bool(service.gradients)


def keep_stray_gradient(table: Table) -> None:
    """What a backward pass that was not the strategy's has left on the parameter. It is this rank's alone."""
    with compat.plain_torch_functions():
        if engine_of(table).backward_pass is not None or (gradient := take_direct_gradient(table)) is None:
            return
        if not table.replicated:
            engine_of(table).require_backward_pass(table.name)
        table.gradient.value = add_gradients(table.gradient.value, gradient.to(table.held_dtype))
        table.gradient.is_dense_in_torch |= not gradient.is_sparse


def run_gradient_hooks(service: Service, earlier: dict[Table, Tensor | None]) -> None:
    """They see this pass's whole gradient, as in one process that trains on the mean of the ranks' losses."""
    with compat.plain_torch_functions():
        hooks = {table: compat.gradient_hooks(table.weight) for table in earlier if table.gradient.value is not None}
    for table, (before_accumulation, _) in hooks.items():
        for hook in before_accumulation:
            with torch.no_grad():
                if (changed := hook(table.weight.grad)) is not None:
                    table.weight.grad = changed
                del changed
    for storage in service.storages:
        storage.is_alias &= not (isinstance(storage.node, Gradient) and storage.table in hooks)
    service.prepare_change("the tables' gradient hooks", is_gradient)
    for table, gradient in earlier.items():
        table.gradient.value = add_gradients(gradient, table.gradient.value)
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
        whole = read(View.to(table, Weight.of(table)))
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
            values = read(View.of(LazyStorage(service_of(table), table, leaf)).detach())
            values = values + (whole - whole.detach()) if is_own else values  # a snapshot, with the table's gradient
        leaves[key] = values[shift : shift + source.node.shape[0]]
    values = evaluate(source.node, leaves)
    return values.sum(0) if source.is_sum else values
