"""Requests that take the gradients of reads back to the tables. Like those of lookups, they are averaged over ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.rectangles import Delivery, deliver
from lightning_shard.plan.placement import Shard
from lightning_shard.store.gradients import add_nothing, add_rows
from lightning_shard.tensors.arrays import cut
from lightning_shard.tensors.grouping import SortedKeys
from lightning_shard.weight.remote.arrays import Array, Arrays, shape_of, whole, within
from lightning_shard.weight.remote.nodes import Local, Node
from lightning_shard.weight.remote.requests import Request
from lightning_shard.weight.remote.tiles import WHAT, Tiling


@dataclass
class Backpropagate(Request):
    """The gradient of a node that was gathered or, with `is_sum`, summed over its rows."""

    node: Node
    is_sum: bool
    gradient: Local  # of the result

    def add(self, other: Backpropagate) -> None:
        self.gradient.value += other.gradient.value

    def run(self, arrays: Arrays, askers: Sequence[int]) -> None:
        if not self.is_sum:
            backpropagate(arrays, Tiling(arrays, self.node), partial(self._collect, arrays, askers))
            return
        total = self._summed_over_ranks(arrays)  # [width], and the gradient of every row

        def gradient_of(tiles: list[Shard], own: Shard | None, values: Tensor) -> Tensor:
            if own is None:
                return values
            return total[own.cols.start : own.cols.stop].expand(len(own.rows), -1)

        backpropagate(arrays, Tiling(arrays, self.node), gradient_of)

    def _summed_over_ranks(self, arrays: Arrays) -> Tensor:
        own = torch.zeros(self.node.width, dtype=torch.float64, device=arrays.channel.mesh.device)
        if self.gradient.value is not None:
            own += self.gradient.value.flatten()
        return wire.all_sum(arrays.channel, WHAT, [own])[0].to(self.node.dtype)

    def _collect(
        self, arrays: Arrays, askers: Sequence[int], tiles: list[Shard], own: Shard | None, values: Tensor
    ) -> Tensor:
        """A collective. The sum of the askers' gradients for this rank's tile."""
        node = self.node
        mesh = arrays.channel.mesh
        total = Array(tiles, own, torch.zeros(shape_of(own), dtype=node.dtype, device=mesh.device))

        def read(rows: range, cols: range) -> Tensor:
            return cut(self.gradient.value.reshape(-1, node.width), rows, cols)

        # A delivery for each asker, since the senders of one delivery would be taken for copies of each other.
        deliveries = [Delivery([whole(node, rank)], read, tiles, total.add, node.dtype) for rank in askers]
        deliver(arrays.channel, WHAT, deliveries)
        return total.block


def backpropagate(
    arrays: Arrays, tiling: Tiling, gradient_of: Callable[[list[Shard], Shard | None, Tensor], Tensor]
) -> None:
    """A collective. Evaluate each tile again with autograd, and add its leaves' gradients to their tables'.

    `gradient_of` takes a turn's tiles, this rank's tile and its values. It returns the gradient of those values,
    summed over the ranks.
    """
    channel = arrays.channel
    tracked = {key: use for key, use in tiling.node.uses.items() if use.is_tracked}
    targets = {}
    for key, use in tracked.items():
        name = use.leaf.gradient_to
        assert name is not None
        targets[key] = arrays.dense_gradient(name)
        arrays.tables[name].gradient.is_dense_in_torch = True

    for tiles, own in tiling.turns():
        leaves = tiling.leaves(tiles, own)
        with torch.enable_grad():
            inputs = {key: leaves[key].detach().requires_grad_() for key in tracked if own}
            result = tiling.evaluate(own, leaves | inputs)
        gradient = gradient_of(tiles, own, result.detach())
        if own is None:
            gradients = [result] * len(tracked)  # empty, and never read
        else:
            gradients = _gradients(result, list(inputs.values()), gradient / channel.mesh.size)

        deliveries = []
        for (key, use), values in zip(tracked.items(), gradients, strict=True):
            source = Array(tiling.of_leaf(use, tiles), tiling.own_part_of_leaf(use, own), values)
            target = targets[key]
            deliveries.append(Delivery(source.shards, source.window, target.shards, target.add, use.leaf.dtype))
        deliver(channel, WHAT, deliveries)


def _gradients(result: Tensor, inputs: list[Tensor], gradient: Tensor) -> list[Tensor]:
    if not result.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return list(torch.autograd.grad(result, inputs, gradient, materialize_grads=True))


@dataclass
class RowGradient(Request):
    """The gradient of rows that were fetched."""

    table: str
    ids: Tensor  # ascending
    values: Tensor
    is_dense: bool  # in plain torch

    def add(self, other: RowGradient) -> None:
        groups = SortedKeys(torch.cat([self.ids, other.ids]), 2**62)
        self.ids = groups.keys
        self.values = groups.sum(torch.cat([self.values, other.values]))

    def run(self, arrays: Arrays, askers: Sequence[int]) -> None:
        table = arrays.tables[self.table]
        if self.is_dense and table.is_sparse and table.rule.moves_rows_without_gradient:
            arrays.dense_gradient(self.table)
        if table.store is None or table.shard is None:
            add_nothing(table)
        else:
            part = within(self.ids, table.shard.rows)
            cols = table.shard.cols
            values = self.values[part, cols.start : cols.stop] * (len(askers) / arrays.channel.mesh.size)
            slots = self.ids[part] + (table.start - table.shard.rows.start)
            add_rows(table.store, [table], slots, values.contiguous())
        table.gradient.assign(table.gradient.value)
        table.gradient.is_dense_in_torch |= self.is_dense
