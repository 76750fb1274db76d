"""Each row's mean squared gradient in a table that is cut into columns, for `RowWiseAdagrad`.

The shards of a row band have gradients for the same rows, so their ranks only need to swap a sum for each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.headers import Contents
from lightning_shard.plan.placement import FIRST_ROW, RANK, shard_array
from lightning_shard.store.gradients import gradient_values
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import join

_WHAT = "the row norms of RowWiseAdagrad"


class _Band(NamedTuple):
    """The row band that this rank's shard is in. Tables that agree in this share one tensor in the message."""

    ranks: tuple[int, ...]
    cols: int  # of the whole table
    dtype: torch.dtype
    storage: str


def mean_squares(tables: Sequence[Table], channel: Channel) -> dict[Table, Tensor]:
    """A collective. For each table that this rank has a shard of: [rows with a gradient], over all their columns."""
    bands = _by_band(tables)
    # [tables, ranks]: the rows with a gradient, for each rank that holds other columns of them
    touched = np.zeros((len(tables), channel.mesh.size), dtype=np.int64)
    places = {table: place for place, table in enumerate(tables)}
    outgoing: list[tuple[Tensor, list[int]]] = []
    for band, members in bands.items():
        gradients = [gradient_values(table.local) for table in members]
        own_places = [places[table] for table in members]
        touched[np.ix_(own_places, band.ranks)] = [[gradient.shape[0]] for gradient in gradients]
        wide_dtype = torch.promote_types(gradients[0].dtype, torch.float32)
        own_sums = join(gradients).to(wide_dtype).square().sum(1)
        outgoing.append((own_sums.repeat(len(band.ranks)), touched[own_places].sum(0).tolist()))

    if not np.array_equal(channel.all_to_all_words(_WHAT, Contents(columns=touched.tolist())).T, touched):
        raise RuntimeError("The column shards of a table have gradients for different rows; did a hook edit only one?")
    expected = [(wire.TensorSpec(tuple(sums.shape), sums.dtype), counts) for sums, counts in outgoing]
    incoming = wire.all_to_all_split(channel, _WHAT, outgoing, expected)

    squares: dict[Table, Tensor] = {}
    for (band, members), sums in zip(bands.items(), incoming, strict=True):
        counts = touched[[places[table] for table in members], channel.mesh.rank].tolist()
        means = sums.view(len(band.ranks), sum(counts)).sum(0).div_(band.cols).to(band.dtype)
        squares.update(zip(members, means.split_with_sizes(counts), strict=True))
    return squares


def _by_band(tables: Sequence[Table]) -> dict[_Band, list[Table]]:
    bands: dict[_Band, list[Table]] = {}
    for table in tables:
        if table.plan is None or table.shard is None:
            continue
        shards = shard_array(table.plan.shards)
        ranks = shards[shards[:, FIRST_ROW] == table.shard.rows.start, RANK].tolist()
        bands.setdefault(_Band(tuple(ranks), table.cols, table.dtype, table.plan.storage), []).append(table)
    return bands
