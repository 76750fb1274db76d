"""Requests that take the gradients of reads back to the tables. Like those of lookups, they are averaged over ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.plan.placement import Shard
from lightning_shard.store.gradients import add_nothing, add_rows
from lightning_shard.tensors.grouping import SortedKeys
from lightning_shard.weight.remote.arrays import Array, Arrays, whole, within
from lightning_shard.weight.remote.nodes import Local, Node
from lightning_shard.weight.remote.requests import Request
from lightning_shard.weight.remote.tiles import WHAT, Delivery, Tiling, add_into, deliver


@dataclass
class Backpropagate(Request):
    """Through a node that was gathered or, with `is_sum`, summed over its rows. Each tile is evaluated again."""

    node: Node
    is_sum: bool
    gradient: Local  # of the result

    def add(self, other: Backpropagate) -> None:
        self.gradient.value += other.gradient.value

    def run(self, arrays: Arrays, askers: Sequence[int]) -> None:
        total = self._summed_over_ranks(arrays) if self.is_sum else None

        def gradient_of(tiles: list[Shard], own: Shard | None, values: Tensor) -> Tensor:
            if total is None:
                return self._collect(arrays, askers, tiles, own)
            return total[own.cols.start : own.cols.stop].expand(len(own.rows), -1) if own else values

        backpropagate(arrays, Tiling(arrays, self.node), gradient_of)

    def _summed_over_ranks(self, arrays: Arrays) -> Tensor:
        own = torch.zeros(self.node.width, dtype=torch.float64, device=arrays.channel.mesh.device)
        if self.gradient.value is not None:
            own += self.gradient.value.flatten()
        return wire.all_sum(arrays.channel, WHAT, [own])[0].to(self.node.dtype)

    def _collect(self, arrays: Arrays, askers: Sequence[int], tiles: list[Shard], own: Shard | None) -> Tensor:
        """The sum of the askers' gradients for this rank's tile."""
        node, rank, gradient = self.node, arrays.channel.mesh.rank, self.gradient.value
        shape = (len(own.rows), len(own.cols)) if own else (0, 0)
        total = Array((), own, torch.zeros(shape, dtype=node.dtype, device=arrays.channel.mesh.device))
        source = Array((), whole(node, rank), total.block if gradient is None else gradient.reshape(-1, node.width))
        put = partial(add_into, total)
        deliver(arrays.channel, [Delivery([whole(node, x)], source.window, tiles, put, node.dtype) for x in askers])
        return total.block


def backpropagate(
    arrays: Arrays, tiling: Tiling, gradient_of: Callable[[list[Shard], Shard | None, Tensor], Tensor]
) -> None:
    """A collective. `gradient_of` gets a turn's tiles, this rank's and its values, and gives the sum over the ranks."""
    channel, nothing = arrays.channel, torch.empty(0, device="cpu")
    tracked = {key: use for key, use in tiling.node.uses.items() if use.is_tracked}
    targets = {key: arrays.dense_gradient(use.leaf.gradient_to or "") for key, use in tracked.items()}
    for use in tracked.values():
        arrays.tables[use.leaf.gradient_to or ""].gradient.is_dense_in_torch = True
    for tiles, own in tiling.turns():
        leaves = tiling.leaves(tiles, own)
        with torch.enable_grad():
            inputs = {key: leaves[key].detach().requires_grad_() for key in tracked if own}
            result = tiling.evaluate(own, leaves | inputs) if own else nothing
        gradient = gradient_of(tiles, own, result.detach())
        found = (
            _gradients(result, list(inputs.values()), gradient / channel.mesh.size) if own else [nothing] * len(tracked)
        )
        deliveries = []
        for (key, use), values in zip(tracked.items(), found, strict=True):
            read = Array((), tiling.of_leaf(use, [own])[0] if own else None, values).window
            put = partial(add_into, targets[key])
            deliveries.append(Delivery(tiling.of_leaf(use, tiles), read, targets[key].shards, put, use.leaf.dtype))
        deliver(channel, deliveries)


def _gradients(result: Tensor, inputs: list[Tensor], gradient: Tensor) -> Sequence[Tensor]:
    if not result.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return torch.autograd.grad(result, inputs, gradient, materialize_grads=True)


@dataclass
class RowGradient(Request):
    """Of rows that were fetched."""

    table: str
    ids: Tensor  # ascending
    values: Tensor
    is_dense: bool  # in plain torch

    def add(self, other: RowGradient) -> None:
        groups = SortedKeys(torch.cat([self.ids, other.ids]), 2**62)
        self.ids, self.values = groups.keys, groups.sum(torch.cat([self.values, other.values]))

    def run(self, arrays: Arrays, askers: Sequence[int]) -> None:
        table = arrays.tables[self.table]
        if self.is_dense and table.is_sparse and table.rule.moves_rows_without_gradient:
            arrays.dense_gradient(self.table)
        if table.store is None or table.shard is None:
            add_nothing(table)
        else:
            part, cols = within(self.ids, table.shard.rows), table.shard.cols
            values = self.values[part, cols.start : cols.stop] * (len(askers) / arrays.channel.mesh.size)
            add_rows(table.store, [table], self.ids[part] + (table.start - table.shard.rows.start), values.contiguous())
        table.gradient.assign(table.gradient.value)
        table.gradient.is_dense_in_torch |= self.is_dense
