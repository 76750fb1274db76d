"""What one rank can ask of all. `run` is a collective; `askers` are the ranks that made this very request."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.rectangles import Delivery, deliver
from lightning_shard.comm.request_headers import LOOKUP_PRIORITY
from lightning_shard.plan.placement import Shard
from lightning_shard.store.gradients import touched_rows
from lightning_shard.weight.remote.arrays import Array, Arrays, shape_of, shard_on, whole, within
from lightning_shard.weight.remote.nodes import Gradient, Leaf, Local, Node, Operand, Stored, detached, evaluate
from lightning_shard.weight.remote.tiles import WHAT, Tiling, seen_from


class Priority(IntEnum):
    """Of requests that are made at the same point of a run. See Note [Requests take turns]."""

    READ = LOOKUP_PRIORITY - 1
    WRITE = LOOKUP_PRIORITY + 1


class Request:
    priority: ClassVar[Priority] = Priority.READ

    def set_askers(self, askers: Sequence[int]) -> None:
        """Before it runs. Its expression's ordinary tensors are held by the ranks that made the request."""
        node: Node | None = getattr(self, "node", None)
        if node is None:
            return
        for use in node.uses.values():
            if isinstance(use.leaf, Operand):
                use.leaf.tensor.holders = askers

    def run(self, arrays: Arrays, askers: Sequence[int]) -> object:
        raise NotImplementedError


@dataclass
class Fetch(Request):
    """Some rows of a leaf."""

    node: Leaf
    ids: Tensor  # ascending

    def run(self, arrays: Arrays, askers: Sequence[int]) -> Tensor | None:
        mesh = arrays.channel.mesh
        leaf = self.node
        source = arrays.of(leaf)

        # The rectangles are those of the result, [ids, width]. As the ids ascend, each shard fills one.
        senders = []
        for shard in source.shards:
            part = within(self.ids, shard.rows)
            senders.append(Shard(shard.rank, range(part.start, part.stop), shard.cols))
        receivers = [Shard(rank, range(len(self.ids)), range(leaf.width)) for rank in askers]
        result_rows = len(self.ids) if mesh.rank in askers else 0
        result = torch.empty(result_rows, leaf.width, dtype=leaf.dtype, device=mesh.device)
        target = Array(receivers, shard_on(mesh.rank, receivers), result)

        def read(rows: range, cols: range) -> Tensor:
            return source.select(self.ids[rows.start : rows.stop])

        deliver(arrays.channel, WHAT, [Delivery(senders, read, receivers, target.write, leaf.dtype)])
        if mesh.rank not in askers:
            return None
        return result.view(len(self.ids), *leaf.shape[1:])


@dataclass
class Gather(Request):
    """All of a node."""

    node: Node
    device: Local

    def run(self, arrays: Arrays, askers: Sequence[int]) -> Tensor | None:
        node = self.node
        receivers = [whole(node, rank) for rank in askers]
        own = shard_on(arrays.channel.mesh.rank, receivers)
        result = torch.empty(shape_of(own), dtype=node.dtype, device=self.device.value if own else "cpu")
        Tiling(arrays, node).write_to(Array(receivers, own, result))
        return None if own is None else result.view(node.shape)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "amax": torch.amax, "amin": torch.amin}
_NEUTRAL = {"sum": 0.0, "amax": -torch.inf, "amin": torch.inf}


@dataclass
class Reduce(Request):
    """A node reduced over its rows, in float64. Every rank gets the same bits."""

    node: Node
    operation: str

    def run(self, arrays: Arrays, askers: Sequence[int]) -> Tensor:
        channel = arrays.channel
        own = self._reduce_own_rows(arrays)
        specs = [[wire.TensorSpec(tuple(own.shape), own.dtype)]] * channel.mesh.size
        arrived = wire.all_to_all(channel, WHAT, [[own]] * channel.mesh.size, specs)
        partials = torch.stack([partial for (partial,) in arrived])  # [ranks, width]
        return _REDUCTIONS[self.operation](partials, 0).view(self.node.shape[1:])

    def _reduce_own_rows(self, arrays: Arrays) -> Tensor:
        """[width]. The columns that this rank does not evaluate hold the neutral value."""
        device = arrays.channel.mesh.device
        total = torch.full((self.node.width,), _NEUTRAL[self.operation], dtype=torch.float64, device=device)
        touched = on_touched_rows(arrays, self.node)
        if touched is None:
            for _, tile in Tiling(arrays, self.node).values():
                if tile.own:
                    self._include(total, tile.own.cols, tile.block)
            return total
        self._include(total, touched.cols, touched.values)
        if touched.other_rows:  # one row of zeros stands for them all
            self._include(total, touched.cols, touched.values.new_zeros(1, len(touched.cols)))
        return total

    def _include(self, total: Tensor, cols: range, values: Tensor) -> None:
        if not len(values):
            return
        if self.operation == "sum" and values.is_floating_point():
            values = values.to(torch.promote_types(values.dtype, torch.float32))  # enough for one tile's pairwise sum
        elif self.operation == "sum":
            values = values.to(torch.int64)
        reduce = _REDUCTIONS[self.operation]
        so_far = total[cols.start : cols.stop]
        of_tile = reduce(values, 0).to(so_far)
        so_far.copy_(reduce(torch.stack([so_far, of_tile]), 0))


class TouchedValues(NamedTuple):
    """A node's values in the rows that this rank's sparse gradient has."""

    cols: range
    values: Tensor  # [touched rows, cols]
    other_rows: int  # the count of this rank's other rows, in which the node is 0


def on_touched_rows(arrays: Arrays, node: Node) -> TouchedValues | None:
    """A shortcut for an element-wise function of one gradient that this rank holds sparsely, and that maps 0 to 0.

    Returns None for any other node. Evaluating such a node in tiles needs no other rank either, so each rank may
    choose for itself.
    """
    use, *other_uses = node.uses.values()
    if other_uses or not isinstance(use.leaf, Gradient) or use.leaf.shape != node.shape or not node.is_separable:
        return None
    array = arrays.of(use.leaf)
    if array.own is None or not array.block.is_sparse or arrays.tables[use.leaf.table].replicated:
        return None
    cols = array.own.cols
    _, gradient = touched_rows(array.block)
    gradient = gradient.to(arrays.channel.mesh.device)
    if evaluate(node, {use.key: gradient.new_zeros(1, gradient.shape[1])}, cols).any():
        return None
    return TouchedValues(cols, evaluate(node, {use.key: gradient}, cols), len(array.own.rows) - len(gradient))


@dataclass
class TouchedRows(Request):
    """The ascending ids of the rows that a gradient has on any rank."""

    node: Gradient

    def run(self, arrays: Arrays, askers: Sequence[int]) -> Tensor:
        channel = arrays.channel
        array = arrays.of(self.node)
        if array.block.is_sparse:
            ids, _ = touched_rows(array.block)
        else:
            ids = array.block.any(1).nonzero().squeeze(1)
        ids = ids.cpu()
        if array.own:
            ids = ids + array.own.rows.start
        return torch.cat(channel.all_gather_unannounced(WHAT, ids)).unique().to(channel.mesh.device)


@dataclass
class Store(Request):
    """Evaluate a node and keep it in shards, beside a table."""

    node: Node
    table: str

    @staticmethod
    def of(node: Node, table: str) -> Store:
        return Store(detached(node), table)

    def run(self, arrays: Arrays, askers: Sequence[int]) -> Stored:
        """The shards are kept until none of the askers refers to the result."""
        stored = self.run_without_lease(arrays, askers)
        if arrays.channel.mesh.rank in askers:
            return replace(stored, lease=lease_on(arrays, stored.number))
        return stored

    def run_without_lease(self, arrays: Arrays, holders: Sequence[int]) -> Stored:
        """The shards are kept until `Arrays.release` is called for each of the holders."""
        number = arrays.allocate(self.node, self.table, holders)
        target = arrays.stored[number]
        Tiling(arrays, self.node, seen_from(self.node, target.shards, 0)).write_to(target)
        return Stored(self.node.shape, self.node.dtype, number, Local(None))


def lease_on(arrays: Arrays, number: int) -> Local:
    """An object that stands for this rank's use of a numbered array. Once it is collected, the array is released."""
    lease = Local(None)
    weakref.finalize(lease, arrays.released.append, number)
    return lease
