"""What one rank can ask of all. `run` is a collective; `askers` are the ranks that made this very request."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import LOOKUP_PRIORITY
from lightning_shard.store.gradients import touched_rows
from lightning_shard.weight.remote.arrays import Array, Arrays, whole, within
from lightning_shard.weight.remote.nodes import Gradient, Leaf, Local, Node, Stored, evaluate
from lightning_shard.weight.remote.tiles import WHAT, Tiling, seen_from


class Priority(IntEnum):
    """Of requests that are made at the same point of a run. See Note [Requests take turns]."""

    READ = LOOKUP_PRIORITY - 1
    WRITE = LOOKUP_PRIORITY + 1


class Request:
    priority: ClassVar[Priority] = Priority.READ

    @property
    def nodes(self) -> Sequence[Node]:
        return (self.node,) if hasattr(self, "node") else ()

    def run(self, arrays: Arrays, askers: Sequence[int]) -> Any:
        raise NotImplementedError


@dataclass
class Fetch(Request):
    """Some rows of a leaf."""

    node: Leaf
    ids: Tensor  # ascending

    def run(self, arrays: Arrays, askers: Sequence[int]) -> Tensor | None:
        channel, array, leaf = arrays.channel, arrays.of(self.node), self.node
        senders = {(shard.rows, shard.cols): shard for shard in array.shards}.values()  # one of any copies
        own = [array.select(self.ids[within(self.ids, x.rows)]) for x in senders if x.rank == channel.mesh.rank]
        parts = {shard: within(self.ids, shard.rows) for shard in senders if channel.mesh.rank in askers}
        expected: list[list[wire.TensorSpec]] = [[] for _ in channel.mesh.ranks]
        for shard, part in parts.items():
            expected[shard.rank].append(wire.TensorSpec((part.stop - part.start, len(shard.cols)), leaf.dtype))
        arrived = wire.all_to_all(channel, WHAT, [own if r in askers else [] for r in channel.mesh.ranks], expected)
        if channel.mesh.rank not in askers:
            return None
        rows = torch.empty(len(self.ids), leaf.width, dtype=leaf.dtype, device=channel.mesh.device)
        for shard, part in parts.items():
            rows[part, shard.cols.start : shard.cols.stop] = arrived[shard.rank][0]
        return rows.view(len(self.ids), *leaf.shape[1:])


@dataclass
class Gather(Request):
    """All of a node."""

    node: Node
    device: Local

    def run(self, arrays: Arrays, askers: Sequence[int]) -> Tensor | None:
        node, rank = self.node, arrays.channel.mesh.rank
        rows, device = (node.shape[0], self.device.value) if rank in askers else (0, "cpu")
        result = torch.empty(rows, node.width, dtype=node.dtype, device=device)
        Tiling(arrays, node).write_to(Array([whole(node, asker) for asker in askers], whole(node, rank), result))
        return result.view(node.shape) if rank in askers else None


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "amax": torch.amax, "amin": torch.amin}
_NEUTRAL = {"sum": 0.0, "amax": -torch.inf, "amin": torch.inf}


@dataclass
class Reduce(Request):
    """A node reduced over its rows, in float64. Every rank gets the same bits."""

    node: Node
    operation: str

    def run(self, arrays: Arrays, askers: Sequence[int]) -> Tensor:
        channel, reduce = arrays.channel, _REDUCTIONS[self.operation]
        own = torch.full((self.node.width,), _NEUTRAL[self.operation], dtype=torch.float64, device=channel.mesh.device)

        def include(cols: range, values: Tensor) -> None:
            if self.operation == "sum":  # a tile's own sum is pairwise, so float32 will do for it
                values = values.to(torch.promote_types(values.dtype, torch.float32) if is_float else torch.int64)
            if len(values):
                so_far = own[cols.start : cols.stop]
                so_far.copy_(reduce(torch.stack([so_far, reduce(values, 0).to(so_far)]), 0))

        is_float = self.node.dtype.is_floating_point
        if (sparse := on_touched_rows(arrays, self.node)) is not None:
            cols, values, untouched = sparse
            include(cols, values)
            include(cols, values.new_zeros(min(untouched, 1), len(cols)))
        else:
            for _, tile in Tiling(arrays, self.node).values():
                if tile.own:
                    include(tile.own.cols, tile.block)
        specs = [[wire.TensorSpec(tuple(own.shape), own.dtype)]] * channel.mesh.size
        partials = [x for (x,) in wire.all_to_all(channel, WHAT, [[own]] * channel.mesh.size, specs)]
        return reduce(torch.stack(partials), 0).view(self.node.shape[1:])


def on_touched_rows(arrays: Arrays, node: Node) -> tuple[range, Tensor, int] | None:
    """A shortcut for an element-wise function of one gradient that this rank holds sparsely, and that maps 0 to 0.

    Returns this rank's columns, the node's values in the touched rows, and the count of other rows. The long way needs
    no other rank for such a node either, so each rank may decide alone.
    """
    (use, *others) = node.uses.values()
    if others or not isinstance(use.leaf, Gradient) or use.leaf.shape != node.shape or not node.is_separable:
        return None
    array = arrays.of(use.leaf)
    if array.own is None or not array.block.is_sparse or arrays.tables[use.leaf.table].replicated:
        return None
    values = touched_rows(array.block)[1].to(arrays.channel.mesh.device)
    if evaluate(node, {use.key: values.new_zeros(1, values.shape[1])}, array.own.cols).any():
        return None
    return array.own.cols, evaluate(node, {use.key: values}, array.own.cols), len(array.own.rows) - len(values)


@dataclass
class TouchedRows(Request):
    """The ascending ids of the rows that a gradient has on any rank."""

    node: Gradient

    def run(self, arrays: Arrays, askers: Sequence[int]) -> Tensor:
        array = arrays.of(self.node)
        own = touched_rows(array.block)[0] if array.block.is_sparse else array.block.any(1).nonzero().squeeze(1)
        own = own.cpu() + (array.own.rows.start if array.own else 0)
        return torch.cat(arrays.channel.all_gather_unannounced(WHAT, own)).unique().to(arrays.channel.mesh.device)


@dataclass
class Store(Request):
    """Evaluate a node and keep it in shards, beside a table."""

    node: Node
    table: str
    on_release: Local  # called with the array's number when this rank no longer refers to it

    def run(self, arrays: Arrays, askers: Sequence[int]) -> Stored:
        number = arrays.allocate(self.node, self.table, askers)
        target = arrays.stored[number]
        Tiling(arrays, self.node, seen_from(self.node, target.shards, 0)).write_to(target)
        return leased(self.node, number, self.on_release.value)


def leased(node: Node, number: int, on_release: Callable[[int], None] | None) -> Stored:
    return Stored(node.shape, node.dtype, number, lease_on(number, on_release))


def lease_on(number: int, on_release: Callable[[int], None] | None) -> Local:
    """An object whose end calls `on_release` with the number of an array."""
    lease = Local(None)
    if on_release is not None:
        weakref.finalize(lease, on_release, number)
    return lease
