"""Requests that score every row of a table for some queries.

Note [The queries travel]
All ranks' queries go to every rank, each scores its own rows, and a few numbers a query come back. No rank serves
during a backward pass, so the forward pass also returns what the queries' gradient will be a multiple of. The rows'
gradient is made after the backward pass, from the same tiles computed again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.plan.placement import Shard
from lightning_shard.scoring.tiles import Best, LogSumExp, Masked, TiledScores
from lightning_shard.weight.remote.arrays import Arrays
from lightning_shard.weight.remote.gradients import Backpropagate, backpropagate
from lightning_shard.weight.remote.nodes import Local, Node
from lightning_shard.weight.remote.requests import Request
from lightning_shard.weight.remote.tiles import WHAT, Tiling

_WORTH_SHARING = 256  # queries of all ranks, from which scoring a row takes far longer than sending it


class Queries(NamedTuple):
    """One rank's."""

    vectors: Tensor  # [queries, width]
    masked: Masked
    extras: Tensor  # [queries, any], for the backward pass


class Setting(NamedTuple):
    """What ranks must agree in for their queries to share a pass."""

    table: str
    dtype: torch.dtype  # of the product
    columns: Tensor  # see `Masked`
    column_values: Tensor


class _SizesHeader(NamedTuple):
    queries: int
    singles: int  # the single scores that are masked


class _Pass:
    """All askers' queries, and this rank's share of the rows."""

    def __init__(self, arrays: Arrays, node: Node, setting: Setting, own: Queries | None, extras: int = 0) -> None:
        channel, wide = arrays.channel, torch.promote_types(setting.dtype, torch.float32)
        sizes = _SizesHeader(len(own.vectors), len(own.masked.ids)) if own else _SizesHeader(0, 0)
        headers = channel.all_gather_headers(WHAT, sizes)
        specs = [
            [
                wire.TensorSpec((queries, node.width), setting.dtype),
                wire.TensorSpec((queries, extras), wide),
                *(wire.TensorSpec((singles,), dtype) for dtype in (torch.int64, torch.int64, torch.float64)),
            ]
            for queries, singles in headers
        ]
        sent = [
            torch.empty(spec.shape, dtype=spec.dtype, device=channel.mesh.device) for spec in specs[channel.mesh.rank]
        ]
        sent = [own.vectors, own.extras.to(wide), *own.masked[2:]] if own else sent
        arrived = wire.all_to_all(channel, WHAT, [sent] * channel.mesh.size, specs)
        self.counts = [queries for queries, _ in headers]
        masks = [Masked(setting.columns, setting.column_values, *tensors[2:]) for tensors in arrived]
        self.scores = TiledScores(torch.cat([x[0] for x in arrived]), Masked.joined(masks, self.counts))
        self.extras = torch.cat([tensors[1] for tensors in arrived])

        self.tiling = Tiling(arrays, node, whole_rows=True)
        is_lopsided = max(len(part.rows) for part in self.tiling.parts) * channel.mesh.size > 1.5 * node.shape[0]
        options = arrays.tables[setting.table].options
        if is_lopsided and sum(self.counts) >= _WORTH_SHARING and options.sharding == "auto" and not options.ranks:
            # The planner did not know that the table is scored. Lending rows beats leaving ranks idle.
            self.tiling = Tiling(arrays, node, arrays.row_bands(node), whole_rows=True)


@dataclass
class Score(Request):
    """For each query, its logsumexp and that one's gradient or, with `k`, the best scores and their ids."""

    node: Node  # [rows, width]
    setting: Setting
    queries: Local
    k: int | None = None
    with_gradient: bool = False

    def run(self, arrays: Arrays, askers: Sequence[int]) -> tuple[Tensor, Tensor]:
        channel, work = arrays.channel, _Pass(arrays, self.node, self.setting, self.queries.value)
        running: Any = LogSumExp(work.scores, self.with_gradient) if self.k is None else Best(work.scores, self.k)
        for _, tile in work.tiling.values() if sum(work.counts) else ():
            if tile.own:
                running.add(tile.block, tile.own.rows.start)
        edges = pairwise(accumulate(work.counts, initial=0))
        outgoing = [[tensor[start:stop] for tensor in running.partial()] for start, stop in edges]
        expected = [wire.TensorSpec(tuple(tensor.shape), tensor.dtype) for tensor in outgoing[channel.mesh.rank]]
        return running.merge(wire.all_to_all(channel, WHAT, outgoing, [expected] * channel.mesh.size))


@dataclass
class BackpropagateScores(Backpropagate):
    """`gradient` holds `Queries`, whose extras are each one's logsumexp and its gradient."""

    setting: Setting
    # A dense parameter that is the node's last column, and its first row there. DDP has been given zeros for it.
    bias: tuple[str, int] | None

    def add(self, other: Backpropagate) -> None:
        both: list[Queries] = [self.gradient.value, other.gradient.value]
        masked = Masked.joined([x.masked for x in both], [len(x.vectors) for x in both])
        self.gradient.value = Queries(torch.cat([x.vectors for x in both]), masked, torch.cat([x.extras for x in both]))

    def run(self, arrays: Arrays, askers: Sequence[int]) -> None:
        channel, work = arrays.channel, _Pass(arrays, self.node, self.setting, self.gradient.value, extras=2)
        of_bias = torch.zeros(
            self.node.shape[0] if self.bias else 0, dtype=work.scores.dtype, device=channel.mesh.device
        )

        def gradient_of(tiles: list[Shard], own: Shard | None, rows: Tensor) -> Tensor:
            if own is None:
                return rows
            gradient = work.scores.row_gradients(rows, own.rows.start, *work.extras.unbind(1))
            if self.bias:
                of_bias[own.rows.start : own.rows.stop] = gradient[:, -1]
            return gradient

        backpropagate(arrays, work.tiling, gradient_of)
        if self.bias:
            bias, (total,) = arrays.dense_parameters()[self.bias[0]], wire.all_sum(channel, WHAT, [of_bias])
            bias.grad = torch.zeros_like(bias) if bias.grad is None else bias.grad
            bias.grad.view(-1)[self.bias[1] :][: len(total)] += total / channel.mesh.size
