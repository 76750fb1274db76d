"""Gradients that autograd leaves on a table's parameter, hooks on weights, and `torch.autograd.grad`."""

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
from lightning_shard.weight.remote.nodes import Gradient, Leaf, Local, TableLeaf, Weight, evaluate, is_gradient
from lightning_shard.weight.remote.service import LazyStorage, Service, engine_of, service_of
from lightning_shard.weight.views import View
from lightning_shard.weight.writes import let_go

_Read = Lookup | Backpropagate | RowGradient  # what a captured gradient belongs to


def collect_direct_gradients(service: Service) -> bool:
    """Record what autograd has left on the parameters. Returns whether this rank has gradients from any `weight`."""
    for table in service.engine.tables:
        # C++ code that was given a parameter itself, as by `torch.as_tensor`, leaves a whole gradient on it.
        if table.replicated:
            continue
        gradient = take_direct_gradient(table)
        if gradient is None:
            continue
        if gradient.is_sparse:
            service.record(RowGradient(table.name, *touched_rows(gradient), is_dense=False))
        else:
            service.record(Backpropagate(Weight.of(table), False, Local(gradient)))
    return bool(service.gradients)


def keep_stray_gradient(table: Table) -> None:
    """Take over what a backward pass that was not the strategy's has left on the parameter, on this rank alone."""
    with compat.plain_torch_functions():
        engine = engine_of(table)
        if engine.backward_pass is not None:
            return
        gradient = take_direct_gradient(table)
        if gradient is None:
            return
        if not table.replicated:
            engine.require_backward_pass(table.name)
        table.gradient.value = add_gradients(table.gradient.value, gradient.to(table.held_dtype))
        table.gradient.is_dense_in_torch |= not gradient.is_sparse


def run_gradient_hooks(service: Service, earlier: dict[Table, Tensor | None]) -> None:
    """A collective. Run the users' hooks on this pass's whole gradient, and add the `earlier` accumulated one to it."""
    with compat.plain_torch_functions():
        hooks = {table: compat.gradient_hooks(table.weight) for table in earlier if table.gradient.value is not None}
    for table, (before_accumulation, _) in hooks.items():
        for hook in before_accumulation:
            with torch.no_grad():
                changed = hook(table.weight.grad)
                if changed is not None:
                    table.weight.grad = changed
                del changed  # or it would be stored before the accumulation
    for table in hooks:  # what a hook has kept must not follow the accumulation
        let_go(table, Gradient, service)
    service.prepare_change("the tables' gradient hooks", is_gradient)
    for table, gradient in earlier.items():
        table.gradient.value = add_gradients(gradient, table.gradient.value)
    for table, (_, after_accumulation) in hooks.items():
        for hook in after_accumulation:
            with torch.no_grad():
                hook(table.weight)


def autograd_grad(outputs: Sequence[Tensor], inputs: Sequence[Tensor], **options: Any) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`. As under DDP, it gives the gradient of this rank's own outputs, here for whole tables."""
    tables = [table_of(tensor) if isinstance(tensor, Tensor) else None for tensor in inputs]
    captured: list[tuple[_Read, Tensor]] = []
    with ExitStack() as stack:
        for engine in {engine_of(table) for table in tables if table}:
            engine.flush()
            stack.callback(setattr, engine, "captured", engine.captured)
            engine.captured = captured
        lenient: dict[str, Any] = options | {"allow_unused": True, "materialize_grads": False}
        direct = torch.autograd.grad(outputs, inputs, **lenient)

    results: list[Tensor | None] = []
    for index, (tensor, table) in enumerate(zip(inputs, tables, strict=True)):
        result: Tensor | None = direct[index]
        if table:
            result = _table_gradient(table, result, captured, options.get("create_graph", False))
        if result is None and options.get("materialize_grads"):
            result = torch.zeros(tensor.shape, dtype=tensor.dtype, device=(table or tensor).device)
        elif result is None and not options.get("allow_unused"):
            raise RuntimeError(
                f"The differentiated Tensor at index {index} appears to not have been used in the graph. Set "
                "allow_unused=True if this is the desired behavior."
            )
        results.append(result)
    return tuple(results)


def _table_gradient(
    table: Table, direct: Tensor | None, captured: list[tuple[_Read, Tensor]], create_graph: bool
) -> Tensor | None:
    """What autograd has found for the parameter itself, plus the gradients of its lookups and reads."""
    total = direct
    own = [(source, plain(gradient)) for source, gradient in captured if table.name in _tables_read(source)]
    if own and not table.replicated:
        total = _gradient_of_reads(table, own, create_graph)
        if direct is not None:
            total = total + direct
    return total if total is None or table.is_sparse else total.to_dense()


def _gradient_of_reads(table: Table, captured: list[tuple[_Read, Tensor]], create_graph: bool) -> Tensor:
    """Each read of the table is made again, from its gathered weight."""
    with torch.enable_grad():
        whole = read(View.of_table(table, Weight.of(table)))
        results = [_read_again(source, table, whole) for source, _ in captured]
    gradients = [gradient.to(result.dtype) for result, (_, gradient) in zip(results, captured, strict=True)]
    return torch.autograd.grad(results, whole, gradients, create_graph=create_graph)[0]


def _tables_read(source: _Read) -> set[str | None]:
    if isinstance(source, Backpropagate):
        return {use.leaf.gradient_to for use in source.node.uses.values() if use.is_tracked}
    return {source.table.name} if isinstance(source, Lookup) else {source.table}


def _read_again(source: _Read, table: Table, whole: Tensor) -> Tensor:
    if isinstance(source, Lookup):
        return look_up_with_torch(source, whole, sparse=False)
    if isinstance(source, RowGradient):
        return whole[source.ids]
    rows = source.node.shape[0]
    leaves = {}
    for key, use in source.node.uses.items():
        leaves[key] = _leaf_values(use.leaf, table, whole)[use.shift : use.shift + rows]
    values = evaluate(source.node, leaves)
    return values.sum(0) if source.is_sum else values


def _leaf_values(leaf: Leaf, table: Table, whole: Tensor) -> Tensor:
    """All of a leaf. If its gradient belongs to `table`, that flows to `whole`."""
    is_own = leaf.gradient_to == table.name
    if is_own and isinstance(leaf, TableLeaf):
        return whole
    values = read(View.of(LazyStorage(service_of(table), table, leaf)).detach())
    if is_own:  # a snapshot of the table's earlier values
        return values + (whole - whole.detach())
    return values
