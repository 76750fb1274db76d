"""`weight.data = value` and `weight.grad = value`. Plain torch shares the value's memory; here it is written."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.store.gradients import touched_rows
from lightning_shard.store.table import Table
from lightning_shard.weight import writes
from lightning_shard.weight.dispatch import dispatch
from lightning_shard.weight.lazy import LazyTensor, view_of
from lightning_shard.weight.remote.nodes import Gradient, Weight, bare_leaf
from lightning_shard.weight.remote.service import Service, service_of
from lightning_shard.weight.remote.watching import Tie
from lightning_shard.weight.remote.writes import SetSparseGradient
from lightning_shard.weight.views import Call, View

_ATTRIBUTES = {Weight: "data", Gradient: "grad"}


def assign(table: Table, kind: type[Weight | Gradient], value: View | Tensor) -> None:
    """Call it under `plain_torch_functions`."""
    leaf = kind.of(table)
    target = View.of_table(table, leaf).detach()
    service = target.service
    if isinstance(value, View) and _is_array_itself(value, service, leaf):
        return
    if tuple(value.shape) != leaf.shape:
        raise ValueError(
            f"Table '{table.name}' had a {tuple(value.shape)} tensor assigned to its `weight.{_ATTRIBUTES[kind]}`. "
            f"Assign the whole table, {(table.rows, table.cols)}, or this rank's shard inside "
            "`strategy.local_shards()`. To resize a table, call `strategy.unshard()` first."
        )
    if kind is Weight and _is_trained_elsewhere(value, service):
        raise RuntimeError(tied_by_data(table))

    writes.let_go(table, kind, service, keep=target.storage)
    if kind is Gradient and isinstance(value, Tensor) and value.is_sparse:
        ids, rows = touched_rows(value.detach())
        service.ask(SetSparseGradient((leaf,), ids.to(target.device), rows.to(target.device)))
        return
    if kind is Gradient:
        table.gradient.is_dense_in_torch = True

    if isinstance(value, View) and _can_become_alias(value, target):
        # As in plain torch, the value then shares the table's memory. That also spares storing it before the write.
        storage = value.storage
        node = storage.node
        storage.node = leaf
        storage.table = table
        storage.is_alias = True
        writes.replace_values(target, node)
        return
    with torch.no_grad():
        dispatch(Call(Tensor.copy_, "copy_", (target, value), {}))
    if isinstance(value, Tensor):
        watch_assigned(table, value, kind)
    elif kind is Weight and value.service is service:
        _watch_tie(table, value)


def _watch_tie(table: Table, value: View) -> None:
    """Not yet an error, since it may be the first half of a swap of two tables' `data`."""
    other = value.storage.table
    if value.storage.is_alias and isinstance(value.storage.node, Weight) and other is not table:
        is_trained = table.weight.requires_grad or other.weight.requires_grad
        value.service.watched.ties.append(Tie((Weight.of(table), Weight.of(other)), is_trained, tied_by_data(table)))


def before_assigned_load(table: Table, value: object) -> None:
    """`load_state_dict(assign=True)` replaces the weight's memory, so the tensors that shared it keep their values."""
    service = service_of(table)
    with compat.plain_torch_functions():
        if not (isinstance(value, LazyTensor) and _is_array_itself(view_of(value), service, Weight.of(table))):
            writes.let_go(table, Weight, service)


def watch_assigned(table: Table, value: Tensor, kind: type[Weight | Gradient] = Weight) -> None:
    """After an ordinary tensor's values have been copied into a table. A later write to it becomes an error."""
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
        return
    attribute = f"weight.{_ATTRIBUTES[kind]}"
    service_of(table).watched.add(
        value,
        f"A tensor was changed after it had been assigned to the `{attribute}` of table '{table.name}'. The table is "
        f"sharded and holds a copy, which the change does not reach. Write to `{attribute}` itself, or assign the "
        "tensor again afterwards. If the table should not change, assign a `clone()`.",
        assigned_to=kind.key_of(table),
    )


def _is_array_itself(value: View, service: Service, leaf: Weight | Gradient) -> bool:
    if not (value.service is service and value.storage.is_alias and value.is_whole):
        return False
    aliased = bare_leaf(value.storage.node)
    return aliased is not None and aliased.key == leaf.key


def _can_become_alias(value: View, target: View) -> bool:
    is_expression = not value.storage.is_alias and value.storage.real is None
    return is_expression and value.is_whole and value.service is target.service and value.dtype == target.dtype


def _is_trained_elsewhere(value: View | Tensor, service: Service) -> bool:
    if type(value) not in (Tensor, nn.Parameter):
        return False
    dense = service.arrays.dense_parameters().values()
    trained = [parameter for parameter in dense if type(parameter) is nn.Parameter and parameter.requires_grad]
    return any(compat.is_alias(value, parameter) for parameter in trained)


def tied_by_data(table: Table) -> str:
    return (
        f"Table '{table.name}' is sharded, so it cannot share its memory with another trained parameter. Tie the "
        "parameters themselves before the fit (`head.weight = table.weight`), or assign a `clone()`."
    )
