"""The shapes of optimizer state that is sharded with a table: a value for each element, or one for each row.

The first may be flattened, as Prodigy's is, and the second may be a column, as Adafactor's is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_shard.plan.placement import Shard
from lightning_shard.store.source import read_shard
from lightning_shard.store.table import Table

_MOST_VALUES = 1 << 22  # of a flattened array that are read at a time


def array_shape(table: Table, shape: Sequence[int]) -> tuple[int, ...] | None:
    """That shape with the table's rows first, or None if such state is not sharded."""
    whole = (table.rows, table.cols)
    if tuple(shape) in (whole, (table.rows,), (table.rows, 1)):
        return tuple(shape)
    return whole if tuple(shape) == (table.rows * table.cols,) else None


def dimensions_of(table: Table, shape: Sequence[int]) -> int:
    """Of a rank's part of such state: 2 if it has a value for each element, and 1 if one for each row."""
    return 2 if array_shape(table, shape) == (table.rows, table.cols) else 1


def arrays_in(table: Table, state: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of saved state that are sharded. The rest, such as step counts, are replicated."""
    return {name: value for name, value in state.items() if array_shape(table, getattr(value, "shape", ()))}


def read_array(table: Table, source: Any, target: Tensor, shard: Shard | None) -> None:
    """`read_shard`, from a tensor or a `Source` of any of those shapes."""
    if shard is None:
        return
    if len(source.shape) == target.dim():
        read_shard(source, target, shard)
    elif target.dim() == 1:  # the source is a column
        read_shard(source, target.unsqueeze(1), Shard(shard.rank, shard.rows, range(1)))
    else:  # the source is flattened
        height = max(1, _MOST_VALUES // table.cols)
        for start in range(0, len(shard.rows), height):
            rows = shard.rows[start : start + height]
            elements = range(rows.start * table.cols, rows.stop * table.cols)
            flat = torch.empty(len(elements), dtype=target.dtype, device="cpu")
            read_shard(source, flat, Shard(shard.rank, elements, range(1)))
            target[start : start + height] = flat.view(len(rows), -1)[:, shard.cols.start : shard.cols.stop]
