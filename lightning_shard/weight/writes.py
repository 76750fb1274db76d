"""Changes in place. Those to a table's own arrays go to its owners; any other only changes a storage's node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.deferred import LARGEST_DRAW, Deferred, Recipe
from lightning_shard.store.gradients import take_direct_gradient, touched_rows
from lightning_shard.store.table import Table
from lightning_shard.weight import maps
from lightning_shard.weight.maps import Named
from lightning_shard.weight.reads import pin
from lightning_shard.weight.remote.nodes import (
    Generated,
    Gradient,
    Map,
    Node,
    RowNumbers,
    TableLeaf,
    Weight,
    detached,
)
from lightning_shard.weight.remote.service import LazyStorage, Service
from lightning_shard.weight.remote.writes import RowWrite, SetSparseGradient, Write, differs
from lightning_shard.weight.views import Call, Instead, View

RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "bernoulli_", "exponential_", "log_normal_", "cauchy_"}


def check_writable(view: View) -> None:
    if view.storage.is_alias and view.tracks and torch.is_grad_enabled():
        raise RuntimeError(
            f"a leaf Variable that requires grad is being used in an in-place operation: the weight of table "
            f"'{view.storage.table.name}'. Change it under `torch.no_grad()`."
        )


def in_place(call: Call) -> Any:
    """An element-wise or row-wise change of many rows."""
    target, function = call.args[0], Named.of(call, on_copy=True)
    if not isinstance(target, View) or function is None or target.storage.real is not None:
        return NotImplemented
    storage = target.storage
    check_writable(target)
    if target.is_few_rows or not (storage.is_alias or _may_replace(target)):
        return NotImplemented
    with torch.set_grad_enabled(torch.is_grad_enabled() and not storage.is_alias):
        node = maps.build(function, call.args, call.kwargs, target, not maps.renorms_rows(call), not storage.is_alias)
        if node is None or (node.is_differentiable and not (storage.is_alias or target.tracks)):
            return NotImplemented
        replace_values(target, node)
    return target


def _may_replace(view: View) -> bool:
    """Whether a derived storage's node can simply be replaced by one that is built from `view`."""
    keeps_graph = (view.tracks and torch.is_grad_enabled()) or not view.storage.node.is_differentiable
    return keeps_graph and len(view.span) == view.storage.node.shape[0]


def replace_values(view: View, node: Node) -> None:
    """`node` is shaped as `maps.build` gives it."""
    storage = view.storage
    if view.is_row_first and not view.has_plain_rows:
        node = Map(view.spanned.shape, view.dtype, view.inside_rows.scatter, (view.spanned, node))
    if storage.is_alias:
        assert isinstance(storage.node, TableLeaf)
        storage.service.ask(Write((storage.node,), view.span.start, detached(node)))
    elif node.depth > maps.DEEPEST and not node.is_differentiable:
        storage.node = storage.service.store(node, storage.table)
    else:
        storage.node = node


def write_rows(
    storage: LazyStorage, ids: Tensor, before: Tensor, after: Tensor, adds: bool = False, **options: Any
) -> None:
    """Pass on what has been changed in a copy of some of the storage's rows. `ids` ascend."""
    before, after = before.detach(), after.detach()
    if storage.is_alias:
        assert isinstance(storage.node, TableLeaf)
        before, after = (rows.reshape(len(ids), storage.node.width) for rows in (before, after))
        changed = differs(after, before)
        rows = changed.any(1).nonzero().squeeze(1)
        values = after[rows] - before[rows] if adds else after[rows]
        storage.service.ask(RowWrite((storage.node,), ids[rows], values, changed[rows], adds), **options)
    elif len(ids):
        numbers = Generated(storage.node.shape[:1], torch.int64, RowNumbers())
        patched = Map(storage.node.shape, storage.node.dtype, _patch, (storage.node, numbers, ids, after.clone()))
        replace_values(View.of(storage), patched)


def _patch(rows: Tensor, numbers: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    places = torch.searchsorted(ids, numbers.contiguous()).clamp_(max=len(ids) - 1)
    return torch.where((ids[places] == numbers).view(-1, *[1] * (rows.dim() - 1)), values[places], rows)


def write_span(view: View, before: Tensor, after: Tensor) -> None:
    """`write_rows`, for the rows of its span."""
    span = view.span
    if view.is_few_rows:
        write_rows(view.storage, torch.arange(span.start, span.stop, device=view.device), before, after)
    else:
        assert isinstance(view.storage.node, TableLeaf)
        view.service.ask(Write((view.storage.node,), span.start, maps.operand(after.detach())))


def random_fill(call: Call) -> Any:
    """Draws what the plain module would, so that the generator ends where it would, unless that is too much."""
    target = call.args[0] if call.args else call.kwargs.get("tensor")
    others = [*call.args[1:], *(value for name, value in call.kwargs.items() if name != "tensor")]
    if not isinstance(target, View) or any(isinstance(other, View) for other in others) or target.is_few_rows:
        return NotImplemented
    is_init = call.func is getattr(torch.nn.init, call.name, None)  # which turns gradients off by itself

    def fill(tensor: Tensor) -> None:
        call.func(tensor, *call.args[1:], **{name: value for name, value in call.kwargs.items() if name != "tensor"})

    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_init):
        check_writable(target)
        is_large = target.numel * target.dtype.itemsize > LARGEST_DRAW
        is_recordable = call.name in ("normal_", "uniform_", "kaiming_uniform_") and len(target.shape) == 2
        if is_large and is_recordable and target.storage.is_alias and target.is_row_first:
            recipe = Recipe((target.shape[0], target.shape[1]))
            fill(Deferred.of(recipe, target.dtype, torch.device("cpu")))
            seed = torch.randint(2**31, (), generator=call.kwargs.get("generator"), device=_generator_device(call))
            replace_values(target, Generated(target.shape, target.dtype, recipe.seeded(int(seed))))
            return target
        values = torch.empty_like(target.twin(), device=target.device)
        if not target.is_cover:  # torch draws in another way for a tensor with gaps
            values = torch.empty_strided(target.shape, target.stride, dtype=target.dtype, device=target.device)
        fill(values)
        return Instead(Call(Tensor.copy_, "copy_", (target.detach() if is_init else target, values), {}), target)


def _generator_device(call: Call) -> torch.device | str:
    return "cpu" if call.kwargs.get("generator") is None else call.kwargs["generator"].device


def drop_gradient(table: Table, service: Service) -> None:
    """`weight.grad = None`. Call it under `plain_torch_functions`."""
    if table.replicated:
        take_direct_gradient(table)
    may_have_aliases = service.storages and table.gradient.value is not None
    table.gradient.drop()
    if may_have_aliases:
        let_go(table, Gradient, service)


def let_go(table: Table, kind: type[TableLeaf], service: Service, keep: LazyStorage | None = None) -> None:
    """Before another tensor is assigned: those that shared the old one keep its values."""
    for storage in service.storages:
        if storage.is_alias and storage.table is table and type(storage.node) is kind and storage is not keep:
            storage.is_alias = False


def assign(table: Table, kind: type[Weight | Gradient], value: View | Tensor, run: Callable[[Call], Any]) -> None:
    """`weight.data = value` or `weight.grad = value`. `run` dispatches a call."""
    target = View.to(table, kind.of(table)).detach()
    service, leaf = target.service, target.storage.node
    assert isinstance(leaf, TableLeaf)
    is_alias = isinstance(value, View) and value.service is service and value.storage.is_alias and value.is_whole
    if is_alias and value.storage.node.key == leaf.key:  # type: ignore[union-attr]
        return
    if tuple(value.shape) != leaf.shape:
        raise ValueError(wrong_shape(table, tuple(value.shape), "data" if kind is Weight else "grad"))
    if kind is Weight and isinstance(value, Tensor) and _is_trained_elsewhere(value, service):
        raise RuntimeError(tied_by_data(table))
    let_go(table, kind, service, keep=target.storage)
    if isinstance(value, Tensor) and value.is_sparse and kind is Gradient:
        service.ask(SetSparseGradient((leaf,), *(x.to(target.device) for x in touched_rows(value.detach()))))
        return
    if kind is Gradient:
        table.gradient.is_dense_in_torch = True
    # As in plain torch, the value then shares the table's memory. That also spares storing it before the write.
    joins = isinstance(value, View) and value.is_whole and value.service is service and value.dtype == leaf.dtype
    if isinstance(value, View) and joins and not value.storage.is_alias and value.storage.real is None:
        node, storage = value.storage.node, value.storage
        storage.node, storage.table, storage.is_alias = leaf, table, True
        replace_values(target, node)
    else:
        with torch.no_grad():
            run(Call(Tensor.copy_, "copy_", (target, value), {}))


def _is_trained_elsewhere(value: Tensor, service: Service) -> bool:
    dense = [x for x in service.arrays.dense_parameters().values() if type(x) is nn.Parameter and x.requires_grad]
    return type(value) in (Tensor, nn.Parameter) and any(compat.is_alias(value, parameter) for parameter in dense)


def tied_by_data(table: Table) -> str:
    return (
        f"Table '{table.name}' is sharded, so it cannot share its memory with another trained parameter. Tie the "
        "parameters themselves before the fit (`head.weight = table.weight`), or assign a `clone()`."
    )


def wrong_shape(table: Table, shape: tuple[int, ...], attribute: str) -> str:
    return (
        f"Table '{table.name}' had a {shape} tensor assigned to its `weight.{attribute}`. Assign the whole table, "
        f"{(table.rows, table.cols)}, or this rank's shard inside `strategy.local_shards()`. To resize a table, call "
        "`strategy.unshard()` first."
    )


def before_local_write(view: View, others: Sequence[Any]) -> None:
    """Pin a derived storage if a change to some of its rows could not be kept as a patch."""
    needs_graph = view.storage.node.is_differentiable or any(
        x.tracks if isinstance(x, View) else isinstance(x, Tensor) and x.requires_grad for x in others
    )
    if not view.storage.is_alias and needs_graph:
        pin(view.storage)
