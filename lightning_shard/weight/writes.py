"""Changes in place. Those to a table's own arrays go to its owners; any other only changes a storage's node."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_shard.deferred import LARGEST_DRAW, Deferred, Recipe
from lightning_shard.store.gradients import take_direct_gradient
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
from lightning_shard.weight.remote.service import LazyStorage, Service, service_of
from lightning_shard.weight.remote.writes import RowWrite, Write, differs
from lightning_shard.weight.views import Call, Handler, Redirect, View, needs_gradient

_RECORDABLE_FILLS = {"normal_", "uniform_", "kaiming_uniform_"}  # a `Recipe` can draw them in blocks
_RANDOM_FILLS = {*_RECORDABLE_FILLS, "bernoulli_", "exponential_", "log_normal_", "cauchy_"}


def check_writable(view: View) -> None:
    if view.storage.is_alias and view.needs_gradient_now:
        raise RuntimeError(
            f"a leaf Variable that requires grad is being used in an in-place operation: the weight of table "
            f"'{view.storage.table.name}'. Change it under `torch.no_grad()`."
        )


def before_local_write(view: View, operands: Sequence[object]) -> None:
    """Gather a derived storage if gradients flow through a change to some of its rows, which a node cannot record."""
    if view.storage.is_alias:
        return
    if view.storage.node.is_differentiable or any(map(needs_gradient, operands)):
        pin(view.storage)


def in_place(call: Call) -> object:
    """An element-wise or row-wise change of many rows."""
    target = call.first
    function = Named.of(call, on_copy=True)
    if not isinstance(target, View) or function is None or target.storage.real is not None:
        return NotImplemented
    check_writable(target)
    is_derived = not target.storage.is_alias
    if target.is_few_rows or (is_derived and not _may_replace(target)):
        return NotImplemented
    with torch.set_grad_enabled(torch.is_grad_enabled() and is_derived):
        is_pointwise = not maps.renorms_rows(call)
        node = maps.build(function, call.args, call.kwargs, target, is_pointwise, is_kept=is_derived)
        if node is None or (is_derived and node.is_differentiable and not target.tracks):
            return NotImplemented
        replace_values(target, node)
    return target


def _may_replace(view: View) -> bool:
    """Whether a derived storage's node can simply be replaced by one that is built from `view`."""
    keeps_graph = view.needs_gradient_now or not view.storage.node.is_differentiable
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
    storage: LazyStorage, ids: Tensor, before: Tensor, after: Tensor, adds: bool = False, is_repeatable: bool = False
) -> None:
    """Pass on what has been changed in a copy of some of the storage's rows. `ids` ascend."""
    node = storage.node
    if not storage.is_alias:
        if len(ids):
            row_numbers = Generated(node.shape[:1], torch.int64, RowNumbers())
            patched = Map(node.shape, node.dtype, _patch, (node, row_numbers, ids, after.detach().clone()))
            replace_values(View.of(storage), patched)
        return

    assert isinstance(node, TableLeaf)
    before = before.detach().reshape(len(ids), node.width)
    after = after.detach().reshape(len(ids), node.width)
    changed = differs(after, before)
    rows = changed.any(1).nonzero().squeeze(1)
    values = after[rows]
    if adds:
        values -= before[rows]
    storage.service.ask(RowWrite((node,), ids[rows], values, changed[rows], adds), is_repeatable)


def _patch(rows: Tensor, row_numbers: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    """`rows`, with `values` in the place of those whose numbers are among the ascending `ids`."""
    places = torch.searchsorted(ids, row_numbers.contiguous()).clamp_(max=len(ids) - 1)
    is_patched = ids[places] == row_numbers
    return torch.where(is_patched.view(-1, *[1] * (rows.dim() - 1)), values[places], rows)


def write_span(view: View, before: Tensor, after: Tensor) -> None:
    """`write_rows`, for the rows of its span."""
    span = view.span
    if view.is_few_rows:
        write_rows(view.storage, torch.arange(span.start, span.stop, device=view.device), before, after)
    else:
        assert isinstance(view.storage.node, TableLeaf)
        view.service.ask(Write((view.storage.node,), span.start, maps.operand(after.detach())))


def round_rows(table: Table, dtype: torch.dtype) -> None:
    """Give the stored rows the values that a cast to `dtype` and back would leave."""
    stored = Weight((table.rows, table.cols), table.held_dtype, table.name)
    rounded = Map(stored.shape, stored.dtype, Named("Tensor", "to"), (detached(stored), dtype), is_pointwise=True)
    service_of(table).ask(Write((stored,), 0, rounded))


# Initialisers


def _random_fill(call: Call) -> object:
    """Draws what the plain module would, so that the generator ends where it would, unless that is too much."""
    target = call.argument(0, "tensor")
    args = call.args[1:]
    kwargs = {name: value for name, value in call.kwargs.items() if name != "tensor"}
    if not isinstance(target, View) or target.is_few_rows:
        return NotImplemented
    if any(isinstance(value, View) for value in (*args, *kwargs.values())):
        return NotImplemented
    is_init = call.func is getattr(torch.nn.init, call.name, None)  # which turns gradients off by itself

    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_init):
        check_writable(target)
        if call.name in _RECORDABLE_FILLS and _is_too_large_to_draw(target):
            recipe = Recipe((target.shape[0], target.shape[1]))
            call.func(Deferred.of(recipe, target.dtype, torch.device("cpu")), *args, **kwargs)
            seeded = recipe.seeded(_draw_seed(kwargs.get("generator")))
            replace_values(target, Generated(target.shape, target.dtype, seeded))
            return target
        if target.is_cover:
            values = torch.empty_like(target.twin(), device=target.device)
        else:  # torch draws in another way for a tensor with gaps
            values = torch.empty_strided(target.shape, target.stride, dtype=target.dtype, device=target.device)
        call.func(values, *args, **kwargs)
        return Redirect.to_method("copy_", target.detach() if is_init else target, values, result=target)


def _is_too_large_to_draw(target: View) -> bool:
    is_rows_of_table = len(target.shape) == 2 and target.storage.is_alias and target.is_row_first
    return is_rows_of_table and target.numel * target.dtype.itemsize > LARGEST_DRAW


def _draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**31, (), generator=generator, device=device))


def _constant_fill(call: Call) -> object:
    """`nn.init.constant_`."""
    view = call.kwargs["tensor"]
    return Redirect.to_method("fill_", view.detach(), call.kwargs["val"], result=view)


HANDLERS: dict[str, Handler] = {**dict.fromkeys(_RANDOM_FILLS, _random_fill), "constant_": _constant_fill}


# Dropping one of a table's arrays


def drop_gradient(table: Table, service: Service) -> None:
    """`weight.grad = None`. Call it under `plain_torch_functions`."""
    if table.replicated:
        take_direct_gradient(table)
    may_have_aliases = (service.storages or service.watched.copies) and table.gradient.value is not None
    table.gradient.drop()
    if may_have_aliases:
        let_go(table, Gradient, service)


def let_go(table: Table, kind: type[TableLeaf], service: Service, keep: LazyStorage | None = None) -> None:
    """Before the weight or the gradient is replaced: the tensors that shared the old one keep its values."""
    service.watched.forget(kind.key_of(table))
    for storage in service.storages:
        if storage.is_alias and storage.table is table and type(storage.node) is kind and storage is not keep:
            storage.is_alias = False
