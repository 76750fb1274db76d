"""Each row's mean squared gradient in a table that is cut into columns, for `RowWiseAdagrad`.

The shards of a row band have gradients for the same rows, so their ranks only need to swap a sum for each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.store.gradients import gradient_values
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import join

_WHAT = "the row norms of RowWiseAdagrad"


class _TouchedRowsHeader(NamedTuple):
    counts: Sequence[int]  # for each table that two ranks hold columns of


class _Band(NamedTuple):
    """The row band that this rank's shard is in. Tables that agree in this share one tensor in the message."""

    ranks: tuple[int, ...]
    widths: tuple[int, ...]
    dtype: torch.dtype
    storage: str


def mean_squares(tables: Sequence[Table], channel: Channel) -> dict[Table, Tensor]:
    """A collective. For each table that this rank has a shard of: [rows with a gradient], over all their columns."""
    bands = _by_band(tables)
    touched: dict[Table, int] = {}  # the count of rows with a gradient
    outgoing: list[list[Tensor]] = [[] for _ in channel.mesh.ranks]
    counts_by_rank: list[list[int]] = [[] for _ in channel.mesh.ranks]
    for band, members in bands.items():
        gradients = [gradient_values(table.local) for table in members]
        counts = [gradient.shape[0] for gradient in gradients]
        touched.update(zip(members, counts, strict=True))
        wide_dtype = torch.promote_types(gradients[0].dtype, torch.float32)
        own_sums = join(gradients).to(wide_dtype).square().sum(1)
        for rank in band.ranks:
            outgoing[rank].append(own_sums)
            counts_by_rank[rank] += counts

    headers = [_TouchedRowsHeader(counts) for counts in counts_by_rank]
    if channel.all_to_all_headers(_WHAT, headers) != headers:
        raise RuntimeError("The column shards of a table have gradients for different rows; did a hook edit only one?")
    expected = [[wire.TensorSpec(tuple(sums.shape), sums.dtype) for sums in message] for message in outgoing]
    incoming = [iter(message) for message in wire.all_to_all(channel, _WHAT, outgoing, expected)]

    squares: dict[Table, Tensor] = {}
    for band, members in bands.items():
        sums = torch.stack([next(incoming[rank]) for rank in band.ranks]).sum(0)
        means = sums.div_(sum(band.widths)).to(band.dtype)
        squares.update(zip(members, means.split_with_sizes([touched[table] for table in members]), strict=True))
    return squares


def _by_band(tables: Sequence[Table]) -> dict[_Band, list[Table]]:
    bands: dict[_Band, list[Table]] = {}
    for table in tables:
        if table.plan is None or table.shard is None:
            continue
        shards = [shard for shard in table.plan.shards if shard.rows == table.shard.rows]
        ranks = tuple(shard.rank for shard in shards)
        widths = tuple(len(shard.cols) for shard in shards)
        bands.setdefault(_Band(ranks, widths, table.dtype, table.plan.storage), []).append(table)
    return bands
