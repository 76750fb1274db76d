"""Getting real tensors from views, tied to autograd so that their gradients go back to the tables."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor
from torch.autograd.graph import Node as AutogradNode

from lightning_shard import compat
from lightning_shard.compat import plainly
from lightning_shard.lookup import regions
from lightning_shard.lookup.call_sites import call_site
from lightning_shard.lookup.pending import plain
from lightning_shard.plan.sizes import format_size
from lightning_shard.store.loans import lend
from lightning_shard.store.replicas import read_replica
from lightning_shard.weight import replay
from lightning_shard.weight.remote.gradients import Backpropagate, RowGradient
from lightning_shard.weight.remote.nodes import (
    Constant,
    Generated,
    Gradient,
    Local,
    Node,
    Operand,
    Rows,
    RowSource,
    Stored,
    TableLeaf,
    Weight,
    bare_leaf,
    detached,
    evaluate,
    rows_of,
    tracking_only,
)
from lightning_shard.weight.remote.requests import Fetch, Gather, Reduce, TouchedRows
from lightning_shard.weight.remote.service import LazyStorage, Service
from lightning_shard.weight.views import View

ALWAYS_FITS = 64 << 20  # bytes, whatever the plan's budget
_OLDEST_GRAPH = 1  # steps


def read(view: View, device: torch.device | None = None) -> Tensor:
    """Its values. They may be shared with other reads, so they must not be written to."""
    return view.within(read_span(view, device))


def read_span(view: View, device: torch.device | None = None, is_all_needed: bool = False) -> Tensor:
    """The rows of its span. `is_all_needed` makes them part of one lasting tensor with all the storage's rows."""
    storage = view.storage
    span = view.span
    device = device or view.device
    is_most_rows = is_all_needed or 2 * len(span) > storage.node.shape[0]
    keeps_whole = is_most_rows and device == view.device  # then later reads need not gather again
    if keeps_whole and not storage.is_alias:
        pin(storage)
    if storage.real is not None:
        values = storage.real if view.needs_gradient_now else storage.real.detach()
        return _cut(values, span).to(device)
    if not span:
        return read_rows(view, torch.empty(0, dtype=torch.int64, device=view.device)).to(device)

    leaf = bare_leaf(storage.node)
    if is_all_needed and isinstance(leaf, TableLeaf):
        addressed = _whole(storage, leaf, may_gather=True)
        if not storage.is_in_state_dict:  # the address must outlive a tensor that was made for this one call
            storage.service.addressed[leaf.key] = addressed
    elif view.is_here and isinstance(leaf, Weight):
        if view.needs_gradient_now:
            return read_replica(storage.table, span).to(device)
        return _cut(storage.table.shard_for_read(), span).to(device, leaf.dtype)

    node = rows_of(view.base, span)
    whole = None
    if isinstance(leaf, TableLeaf):
        whole = _whole(storage, leaf, may_gather=keeps_whole)
    if whole is None:
        return _with_gradient(storage, node, _gather(storage, node, device))
    return _with_gradient(storage, node, _cut(whole, span).to(device))


def pin(storage: LazyStorage) -> Tensor:
    """Gather a derived storage for good: from now on it is an ordinary tensor of this rank's."""
    if storage.real is None:
        node = storage.node
        values = _gather(storage, node, storage.service.channel.mesh.device)
        with torch.inference_mode(False), torch.enable_grad():
            storage.real = _with_gradient(storage, node, values)
        storage.node = _only_shape_of(node)
        storage.is_alias = False
    return storage.real


def _only_shape_of(node: Node) -> Node:
    """A node that refers to no table and no stored array."""
    return Generated(node.shape, node.dtype, Constant(0))


def _cut(whole: Tensor, rows: range) -> Tensor:
    return whole if len(rows) == len(whole) else whole[rows.start : rows.stop]


def _whole(storage: LazyStorage, leaf: TableLeaf, may_gather: bool) -> Tensor | None:
    """All of a table's array: this rank's own memory if that has it, or else a copy that lasts until it changes."""
    service = storage.service
    mesh = service.channel.mesh
    whole = replay.gathered(service, storage.table, leaf)
    is_replica = storage.table.replicated and isinstance(leaf, Weight | Gradient)
    if whole is None and (is_replica or mesh.size == 1):
        block = service.arrays.of(leaf).block
        if not block.is_sparse and block.device == mesh.device and block.dtype == leaf.dtype:
            if not isinstance(leaf, Weight):  # which `Table.has_alias` watches
                block = lend(block)
            return block.view(leaf.shape)
        if is_replica and block.is_sparse:
            return block.to_dense()
        if is_replica:
            whole = block.to(mesh.device, leaf.dtype)
    if whole is None and may_gather:
        whole = _gather(storage, leaf, mesh.device)
    if whole is not None and not regions.is_recomputing():  # the table may have changed since the forward pass
        service.gathered[leaf.key] = whole
        storage.gathered = whole if service.channel.is_standby else None
    return whole


def _gather(storage: LazyStorage, node: Node, device: torch.device) -> Tensor:
    service = storage.service
    table = storage.table
    if node.nbytes > ALWAYS_FITS:
        room = _room(service, device)
        if node.nbytes > room:
            raise MemoryError(
                f"{call_site()} needs all of table '{table.name}' on one rank: {format_size(node.nbytes)}, with room "
                f"for {format_size(room)}. Lookups, element-wise and row-wise operations, reductions and writes to "
                "rows work on the shards, and `strategy.local_shards()` shows this rank's. Otherwise raise "
                "`memory_per_rank`, or use a checkpoint."
            )
    is_large = 2 * node.shape[0] * node.width > table.rows * table.cols
    is_quiet = service.is_quiet or service.channel.is_standby  # after a run, a gather is how a model is saved
    if is_large and service.channel.mesh.size > 1 and not table.replicated and not is_quiet:
        service.warn_once(
            ("gather", table.name),
            f"This line gathers all of table '{table.name}' ({format_size(node.nbytes)}) on each rank that runs it. "
            "The result is exact, but takes that much memory and traffic. Lookups, element-wise and row-wise "
            "operations, reductions and writes to rows do not.",
        )
    return replay.ask(service, table, Gather(detached(node), Local(device)))


def _room(service: Service, device: torch.device) -> int:
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        free -= torch.cuda.memory_allocated(device)
    else:
        free = psutil.virtual_memory().available
    if service.budget and device == service.channel.mesh.device:
        return min(free, service.budget)
    return free


def read_rows(view: View, ids: Tensor, is_sparse: bool = False) -> Tensor:
    """A copy of the storage's rows at ascending `ids`. With `is_sparse`, plain torch's gradient would be sparse."""
    if view.is_here:
        return _read_local_rows(view, ids, is_sparse)
    node = view.base
    leaves = _rows_of_leaves(view.storage, node, ids)
    for key, use in node.uses.items():
        name = use.leaf.gradient_to
        if use.is_tracked and name:
            request_for = partial(RowGradient, name, ids + use.shift, is_dense=not is_sparse)
            leaves[key] = _link(view.service, [name], leaves[key], request_for)
    return evaluate(node, leaves)


def _read_local_rows(view: View, ids: Tensor, is_sparse: bool) -> Tensor:
    all_rows = View.of(view.storage)
    whole = read_span(all_rows if view.tracks else all_rows.detach())
    if is_sparse and whole.requires_grad and view.storage.is_alias:
        return torch.nn.functional.embedding(ids, whole, sparse=True)
    return whole.index_select(0, ids.to(whole.device))


def _rows_of_leaves(storage: LazyStorage, node: Node, ids: Tensor) -> dict[Hashable, Tensor]:
    """What the node's rows at `ids` read of each leaf. Only those that this rank lacks are fetched."""
    service, table = storage.service, storage.table
    leaves = {}
    missing = {}
    for key, use in node.uses.items():
        leaf = use.leaf
        leaf_ids = ids + use.shift
        if isinstance(leaf, Generated):
            assert isinstance(leaf.source, RowSource)
            leaves[key] = leaf.source.select(leaf_ids, leaf)
            continue
        held = leaf.tensor.value if isinstance(leaf, Operand) else replay.gathered(service, table, leaf)
        if held is None:
            missing[key] = Fetch(leaf, leaf_ids)
        else:
            leaves[key] = held.index_select(0, leaf_ids.to(held.device)).to(ids.device)
    if missing:
        leaves.update(zip(missing, replay.ask_all(service, table, list(missing.values())), strict=True))
    return leaves


def reduce_rows(view: View, operation: str) -> Tensor:
    """In float64, over dimension 0 of a view that `is_row_first`. Only a sum is differentiable."""
    node = view.as_node()
    values = replay.ask(view.service, view.storage.table, Reduce(detached(node), operation))
    if operation != "sum":
        return values
    return _with_gradient(view.storage, node, values, is_sum=True)


def read_sparse(view: View) -> tuple[Tensor, Tensor]:
    """The rows that a gradient has on any rank, and their values."""
    assert isinstance(view.storage.node, Gradient)
    ids = replay.ask(view.service, view.storage.table, TouchedRows(view.storage.node))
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
    for storage in service.storages:
        if not isinstance(storage, GraphStorage):
            continue
        if any(isinstance(use.leaf, Stored) and use.is_tracked for use in storage.node.uses.values()):
            storage.age += 1
        if storage.age > _OLDEST_GRAPH:
            storage.node = _only_shape_of(storage.node)
            service.storages.discard(storage)


def _with_gradient(storage: LazyStorage, node: Node, values: Tensor, is_sum: bool = False) -> Tensor:
    """Tie the values of a node, or with `is_sum` their sum over rows, to the tables that the node reads."""
    names = [use.leaf.gradient_to for use in node.uses.values() if use.is_tracked and use.leaf.gradient_to]
    if not names:
        return values
    kept = GraphStorage(storage.service, storage.table, node)
    source = node.node if isinstance(node, Rows) else node
    if isinstance(source, Weight):  # the gradient does not depend on its values, so they need not outlive a write
        kept.service.storages.discard(kept)

    def request_for(gradient: Tensor) -> Backpropagate:
        kept.check_age()
        kept.service.storages.discard(kept)
        return Backpropagate(kept.node, is_sum, Local(gradient))

    return _link(storage.service, names, values, request_for)


class _Read(NamedTuple):
    """What `_ReadFunction` keeps for the backward pass."""

    service: Service
    tables: list[str]  # whose weights are the function's inputs
    request_for: Callable[[Tensor], Backpropagate | RowGradient]  # takes the gradient of what was read


def _link(
    service: Service, names: list[str], values: Tensor, request_for: Callable[[Tensor], Backpropagate | RowGradient]
) -> Tensor:
    names = list(dict.fromkeys(names))
    weights = [service.arrays.tables[name].weight for name in names]
    with compat.outside_function_transforms():
        return _ReadFunction.apply(_Read(service, names, request_for), [values], *weights)


def reached_tables(
    service: Service, names: Sequence[str], edges: Sequence[tuple[AutogradNode | None, int]]
) -> set[str]:
    """The tables that the running backward pass is meant to reach. `edges` lead to their weights, in the same order.

    A table may have been frozen since the forward pass, or left out by `backward(inputs=...)`.
    """
    reached = set()
    with compat.plain_torch_functions():
        for name, (node, _) in zip(names, edges, strict=True):
            if service.arrays.tables[name].weight.requires_grad and compat.will_accumulate(node):
                reached.add(name)
    return reached


class _ReadFunction(torch.autograd.Function):
    """Like a lookup, it only records its gradient. See Note [Gradients wait in `.grad`]."""

    apply = compat.direct_apply

    @staticmethod
    def forward(ctx: Any, read: _Read, values: list[Tensor], *weights: Tensor) -> Tensor:
        """The values are in a list, where autograd does not take them for an input."""
        ctx.read = read
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        read: _Read = ctx.read
        engine = read.service.engine
        if gradient is not None and engine.captured is not None:
            engine.captured.append((read.request_for(gradient), gradient))
        elif gradient is not None:
            engine.require_backward_pass(read.tables[0])
            if reached := reached_tables(read.service, read.tables, ctx.next_functions):
                _record(read, gradient, reached)
        return (None,) * len(ctx.needs_input_grad)


def _record(read: _Read, gradient: Tensor, tables: set[str]) -> None:
    with plainly():
        # A copy, since DDP may write to a dense gradient that autograd has aliased with this one.
        copy = plain(gradient).to_dense().to(read.service.channel.mesh.device, copy=True)
        request = read.request_for(copy)
        if isinstance(request, Backpropagate):
            request.node = tracking_only(request.node, tables)
        read.service.record(request)
