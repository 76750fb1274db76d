"""Requests that score every row of a table for some queries. All ranks run them together.

Note [Queries are sent to the rows]
All ranks' queries go to every rank, each scores its own rows, and a few numbers a query come back. No rank answers
requests during a backward pass, so the forward pass also returns the mean row under the softmax, of which a query's
gradient is a multiple. The rows' gradient is made after the backward pass, from the same tiles computed again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.plan.placement import Shard
from lightning_shard.scoring.product import DenseParameter
from lightning_shard.scoring.tiles import LogSumExp, TiledScores, TileMasks, TopK, accumulation_dtype
from lightning_shard.weight.remote.arrays import Arrays
from lightning_shard.weight.remote.gradients import Backpropagate, backpropagate
from lightning_shard.weight.remote.nodes import Local, Node
from lightning_shard.weight.remote.requests import Request
from lightning_shard.weight.remote.tiles import WHAT, Tiling

_QUERIES_WORTH_LENDING = 256  # of all ranks. With this many, scoring a row takes far longer than sending it
_LOPSIDED = 1.5  # the most rows on one rank, as a multiple of an even share


class Queries(NamedTuple):
    vectors: Tensor  # [queries, width]
    masks: TileMasks
    extras: Tensor  # [queries, any]: what a backward pass needs to know of each query

    @staticmethod
    def joined(parts: Sequence[Queries]) -> Queries:
        return Queries(
            torch.cat([part.vectors for part in parts]),
            TileMasks.joined([part.masks for part in parts], [len(part.vectors) for part in parts]),
            torch.cat([part.extras for part in parts]),
        )


class Setting(NamedTuple):
    """What ranks must agree in for their queries to share one pass over the rows."""

    table: str
    dtype: torch.dtype  # of the product
    columns: Tensor  # see `TileMasks`
    column_values: Tensor
    cap: float | None


class _SizesHeader(NamedTuple):
    queries: int
    masked_scores: int  # apart from whole columns


@dataclass
class Score(Request):
    """Gives each asker the result of `LogSumExp.merge` for its own queries or, with `k`, that of `TopK.merge`."""

    node: Node  # [rows, width]
    setting: Setting
    queries: Local  # holds `Queries`
    k: int | None = None
    with_gradient: bool = False

    def run(self, arrays: Arrays, askers: Sequence[int]) -> tuple[Tensor, Tensor]:
        channel = arrays.channel
        by_rank = all_gather_queries(channel, self.queries.value, self.setting, self.node.width, num_extras=0)
        queries = Queries.joined(by_rank)
        scores = TiledScores(queries.vectors, queries.masks)
        running: LogSumExp | TopK
        if self.k is None:
            running = LogSumExp(scores, self.with_gradient)
        else:
            running = TopK(scores, self.k)
        if len(queries.vectors):
            for _, tile in _tiling(arrays, self.node, self.setting, len(queries.vectors)).values():
                if tile.own:
                    running.add(tile.block, tile.own.rows.start)

        # Each rank gets every rank's partial results for its own queries.
        counts = [len(own.vectors) for own in by_rank]
        outgoing = list(zip(*(tensor.split(counts) for tensor in running.partial()), strict=True))
        expected = [wire.TensorSpec(tuple(tensor.shape), tensor.dtype) for tensor in outgoing[channel.mesh.rank]]
        return running.merge(wire.all_to_all(channel, WHAT, outgoing, [expected] * channel.mesh.size))


@dataclass
class BackpropagateScores(Backpropagate):
    """`gradient` holds `Queries`, whose two extras are each query's logsumexp and the gradient of that."""

    setting: Setting
    bias: DenseParameter | None  # the node's last column, if that is a learned dense parameter

    def add(self, other: Backpropagate) -> None:
        self.gradient.value = Queries.joined([self.gradient.value, other.gradient.value])

    def run(self, arrays: Arrays, askers: Sequence[int]) -> None:
        channel = arrays.channel
        by_rank = all_gather_queries(channel, self.gradient.value, self.setting, self.node.width, num_extras=2)
        queries = Queries.joined(by_rank)
        scores = TiledScores(queries.vectors, queries.masks)
        totals, of_totals = queries.extras.unbind(1)
        bias_size = 0 if self.bias is None else self.node.shape[0]
        of_bias = torch.zeros(bias_size, dtype=scores.dtype, device=channel.mesh.device)

        def gradient_of(tiles: list[Shard], own: Shard | None, rows: Tensor) -> Tensor:
            if own is None:
                return rows
            gradient = scores.row_gradients(rows, own.rows.start, totals, of_totals)
            if self.bias is not None:
                of_bias[own.rows.start : own.rows.stop] = gradient[:, -1]
            return gradient

        backpropagate(arrays, _tiling(arrays, self.node, self.setting, len(queries.vectors)), gradient_of)
        if self.bias is not None:
            _add_bias_gradient(arrays, self.bias, of_bias)


def _add_bias_gradient(arrays: Arrays, bias: DenseParameter, own_part: Tensor) -> None:
    """A collective. `own_part` is [rows], and zero for the rows that other ranks have scored."""
    (total,) = wire.all_sum(arrays.channel, WHAT, [own_part])
    parameter = arrays.dense_parameters()[bias.name]
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    parameter.grad.view(-1)[bias.offset : bias.offset + len(total)] += total / arrays.channel.mesh.size


def all_gather_queries(
    channel: Channel, own: Queries | None, setting: Setting, width: int, num_extras: int
) -> list[Queries]:
    """A collective. Every rank's queries. `own` is None on a rank that has not asked."""
    extras_dtype = accumulation_dtype(setting.dtype)

    def specs_for(sizes: _SizesHeader) -> list[wire.TensorSpec]:
        return [
            wire.TensorSpec((sizes.queries, width), setting.dtype),
            wire.TensorSpec((sizes.queries, num_extras), extras_dtype),
            wire.TensorSpec((sizes.masked_scores,), torch.int64),
            wire.TensorSpec((sizes.masked_scores,), torch.int64),
            wire.TensorSpec((sizes.masked_scores,), torch.float64),
        ]

    if own is None:
        sizes = _SizesHeader(0, 0)
        sent = [torch.empty(spec.shape, dtype=spec.dtype, device=channel.mesh.device) for spec in specs_for(sizes)]
    else:
        sizes = _SizesHeader(len(own.vectors), len(own.masks.ids))
        sent = [own.vectors, own.extras.to(extras_dtype), own.masks.ids, own.masks.queries, own.masks.values]
    expected = [specs_for(header) for header in channel.all_gather_headers(WHAT, sizes)]
    received = wire.all_to_all(channel, WHAT, [sent] * channel.mesh.size, expected)
    return [
        Queries(vectors, TileMasks(setting.columns, setting.column_values, ids, queries, values, setting.cap), extras)
        for vectors, extras, ids, queries, values in received
    ]


def _tiling(arrays: Arrays, node: Node, setting: Setting, num_queries: int) -> Tiling:
    """Which rank scores which rows. Each scores its own, unless that would leave most ranks idle for long."""
    tiling = Tiling(arrays, node, whole_rows=True)
    most_rows = max(len(part.rows) for part in tiling.parts)
    is_lopsided = most_rows * arrays.channel.mesh.size > _LOPSIDED * node.shape[0]
    options = arrays.tables[setting.table].options
    is_planners_choice = options.sharding == "auto" and not options.ranks
    if is_lopsided and is_planners_choice and num_queries >= _QUERIES_WORTH_LENDING:
        # The planner did not know that the table is scored, so the owners lend their rows to the other ranks.
        return Tiling(arrays, node, arrays.row_bands(node), whole_rows=True)
    return tiling
