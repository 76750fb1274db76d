"""Getting real tensors from views, tied to autograd so that their gradients go back to the tables."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.compat import plainly
from lightning_shard.lookup.engine import call_site
from lightning_shard.lookup.pending import plain
from lightning_shard.plan.sizes import format_size
from lightning_shard.store.gradients import read_replica
from lightning_shard.weight.remote.gradients import Backpropagate, RowGradient
from lightning_shard.weight.remote.nodes import (
    Constant,
    Generated,
    Gradient,
    Local,
    Node,
    Operand,
    Rows,
    Stored,
    TableLeaf,
    Weight,
    bare_leaf,
    detached,
    evaluate,
    rows_of,
)
from lightning_shard.weight.remote.requests import Fetch, Gather, Reduce, Request, TouchedRows
from lightning_shard.weight.remote.service import LazyStorage, Service
from lightning_shard.weight.views import View

ALWAYS_FITS = 64 << 20  # bytes, whatever the plan's budget
_OLDEST_GRAPH = 1  # steps


def read(view: View, device: torch.device | None = None) -> Tensor:
    """Its values. They may be shared with other reads, so they must not be written to."""
    return view.within(read_span(view, device))


def read_span(view: View, device: torch.device | None = None, is_all_needed: bool = False) -> Tensor:
    """The rows of its span. `is_all_needed` makes them part of one lasting tensor with all the storage's rows."""
    storage, span, leaf = view.storage, view.span, bare_leaf(view.storage.node)
    device, is_tracked = device or view.device, view.tracks and torch.is_grad_enabled()
    is_most = is_all_needed or 2 * len(span) > storage.node.shape[0]
    if storage.real is None and not storage.is_alias and is_most and device == view.device:
        pin(storage)
    if storage.real is not None:
        return _cut(storage.real if is_tracked else storage.real.detach(), span).to(device)
    if not span:
        return read_rows(view, torch.empty(0, dtype=torch.int64, device=view.device)).to(device)
    if is_all_needed and isinstance(leaf, TableLeaf):
        whole = _whole(storage, leaf, may_gather=True)
        if not storage.is_in_state_dict:  # the address must outlive a tensor that was made for this one call
            storage.service.addressed[leaf.key] = whole
    elif view.is_here and isinstance(leaf, Weight):
        if is_tracked:
            return read_replica(storage.table, span).to(device)
        return _cut(storage.table.shard_for_read(), span).to(device, leaf.dtype)
    node = rows_of(view.base, span)
    if isinstance(leaf, TableLeaf) and (whole := _whole(storage, leaf, is_most and device == view.device)) is not None:
        return _linked(storage, node, _cut(whole, span).to(device))
    return _linked(storage, node, _gather(storage, node, device))


def pin(storage: LazyStorage, device: torch.device | None = None) -> Tensor:
    """Make a derived storage an ordinary tensor of this rank's."""
    if storage.real is None:
        values, node = _gather(storage, storage.node, device or storage.service.channel.mesh.device), storage.node
        with torch.inference_mode(False), torch.enable_grad():
            storage.real = _linked(storage, node, values)
        storage.node, storage.is_alias = Generated(node.shape, node.dtype, Constant(0)), False
    return storage.real


def _cut(whole: Tensor, rows: range) -> Tensor:
    return whole if len(rows) == len(whole) else whole[rows.start : rows.stop]


def _whole(storage: LazyStorage, leaf: TableLeaf, may_gather: bool) -> Tensor | None:
    service, device = storage.service, storage.service.channel.mesh.device
    whole = service.gathered_for(leaf)
    is_replica = storage.table.replicated and isinstance(leaf, Weight | Gradient)
    if whole is None and (is_replica or service.channel.mesh.size == 1):
        block = service.arrays.of(leaf).block
        if not block.is_sparse and (block.device, block.dtype) == (device, leaf.dtype):
            return block.view(leaf.shape)
        if is_replica and block.is_sparse:
            return block.to_dense()
        if is_replica:
            whole = block.to(device, leaf.dtype)
    if whole is None and may_gather:
        whole = _gather(storage, leaf, device)
    if whole is not None:
        service.gathered[leaf.key] = whole
        storage.gathered = whole if service.channel.is_standby else None
    return whole


def _gather(storage: LazyStorage, node: Node, device: torch.device) -> Tensor:
    service, table = storage.service, storage.table
    where, size = call_site(), format_size(node.nbytes)
    if node.nbytes > ALWAYS_FITS and node.nbytes > (room := _room(service, device)):
        raise MemoryError(
            f"{where} needs all of table '{table.name}' on one rank: {size}, with room for {format_size(room)}. "
            "Lookups, element-wise and row-wise operations, reductions and writes to rows work on the shards, and "
            "`strategy.local_shards()` shows this rank's. Otherwise raise `memory_per_rank`, or use a checkpoint."
        )
    is_large = 2 * node.shape[0] * node.width > table.rows * table.cols
    is_quiet = service.is_quiet or service.channel.is_standby  # after a run, a gather is how a model is saved
    if is_large and service.channel.mesh.size > 1 and not table.replicated and not is_quiet:
        service.warn_once(
            ("gather", table.name),
            f"This line gathers all of table '{table.name}' ({size}) on each rank that runs it. The result is exact, "
            "but takes that much memory and traffic. Lookups, element-wise and row-wise operations, reductions and "
            "writes to rows do not.",
        )
    return service.ask(Gather(detached(node), Local(device)))


def _room(service: Service, device: torch.device) -> int:
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        free -= torch.cuda.memory_allocated(device)
    else:
        free = psutil.virtual_memory().available
    return min(free, service.budget) if service.budget and device == service.channel.mesh.device else free


def read_rows(view: View, ids: Tensor, is_sparse: bool = False) -> Tensor:
    """A copy of the storage's rows at ascending `ids`. With `is_sparse`, plain torch's gradient would be sparse."""
    if view.is_here:
        whole = read_span(View.of(view.storage).detach() if not view.tracks else View.of(view.storage))
        if is_sparse and whole.requires_grad and view.storage.is_alias:
            return torch.nn.functional.embedding(ids, whole, sparse=True)
        return whole.index_select(0, ids.to(whole.device))
    service, node, leaves, missing = view.service, view.base, {}, {}
    for key, (leaf, shift, _) in node.uses.items():
        if isinstance(leaf, Generated):
            leaves[key] = leaf.source.select(ids + shift, leaf)  # type: ignore[attr-defined]
        elif (held := leaf.tensor.value if isinstance(leaf, Operand) else service.gathered_for(leaf)) is not None:
            leaves[key] = held.index_select(0, (ids + shift).to(held.device)).to(ids.device)
        else:
            missing[key] = Fetch(leaf, ids + shift)
    if missing:
        leaves.update(zip(missing, service.ask_all(list(missing.values())), strict=True))
    for key, use in node.uses.items():
        if use.is_tracked and (name := use.leaf.gradient_to):
            request = partial(RowGradient, name, ids + use.shift, is_dense=not is_sparse)
            leaves[key] = _link(service, [name], leaves[key], request)
    return evaluate(node, leaves)


def reduce_rows(view: View, operation: str) -> Tensor:
    """In float64, over dimension 0 of a view that `is_row_first`. Only a sum is differentiable."""
    node = view.as_node()
    values = view.service.ask(Reduce(detached(node), operation))
    return _linked(view.storage, node, values, is_sum=True) if operation == "sum" else values


def read_sparse(view: View) -> tuple[Tensor, Tensor]:
    """The rows that a gradient has on any rank, and their values."""
    assert isinstance(view.storage.node, Gradient)
    ids = view.service.ask(TouchedRows(view.storage.node))
    return ids, read_rows(view, ids)


class GraphStorage(LazyStorage):
    """An expression that a backward pass will evaluate again."""

    age = 0  # the steps for which it has kept a copy of an earlier weight

    def check_age(self) -> None:
        if self.age > _OLDEST_GRAPH:
            raise RuntimeError(
                f"The backward pass needs table '{self.table.name}' as it was several steps ago, which is no longer "
                "kept. `detach()` what is carried from one step to a later one, or compute it again."
            )


def age_graphs(service: Service) -> None:
    """Before a step. A hook that collects `weight.norm()` without `detach` would otherwise keep a table for each."""
    for storage in [storage for storage in service.storages if isinstance(storage, GraphStorage)]:
        storage.age += any(isinstance(use.leaf, Stored) and use.is_tracked for use in storage.node.uses.values())
        if storage.age > _OLDEST_GRAPH:
            storage.node = Generated(storage.node.shape, storage.node.dtype, Constant(0))
            service.storages.discard(storage)


def _linked(storage: LazyStorage, node: Node, values: Tensor, is_sum: bool = False) -> Tensor:
    names = [use.leaf.gradient_to or "" for use in node.uses.values() if use.is_tracked]
    if not names:
        return values
    kept = GraphStorage(storage.service, storage.table, node)
    if isinstance(node.node if isinstance(node, Rows) else node, Weight):  # its gradient does not depend on its values
        kept.service.storages.discard(kept)

    def request(gradient: Tensor) -> Request:
        kept.check_age()
        kept.service.storages.discard(kept)
        return Backpropagate(kept.node, is_sum, Local(gradient))

    return _link(storage.service, names, values, request)


def _link(service: Service, names: list[str], values: Tensor, request: Callable[[Tensor], Request]) -> Tensor:
    weights = [service.arrays.tables[name].weight for name in dict.fromkeys(names)]
    with compat.outside_function_transforms():
        return _ReadFunction.apply(service, names[0], [values], request, *weights)


class _ReadFunction(torch.autograd.Function):
    """Like a lookup, it only records its gradient. See Note [Gradients wait in `.grad`]."""

    apply = compat.direct_apply

    @staticmethod
    def forward(ctx: Any, service: Service, name: str, values: list[Tensor], request: Any, *weights: Tensor) -> Tensor:
        ctx.service, ctx.table, ctx.request = service, name, request
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        engine = ctx.service.engine
        if gradient is not None and engine.captured is not None:
            engine.captured.append((ctx.request(gradient), gradient))
        elif gradient is not None:
            engine.require_backward_pass(ctx.table)
            with plainly():  # a copy, since DDP may write to a dense gradient that autograd has aliased with it
                ctx.service.record(ctx.request(plain(gradient).to_dense().to(engine.channel.mesh.device, copy=True)))
        return (None,) * len(ctx.needs_input_grad)
