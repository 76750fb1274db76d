"""Arrays that need not be in memory, such as a checkpoint's, and how a part of one is read."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from lightning_shard.plan.placement import Shard
from lightning_shard.tensors.arrays import cut


class Source(Protocol):
    """Values for a whole table that can be read a rectangle at a time."""

    def read_into(self, target: Tensor, rows: range, cols: range) -> None: ...


class ShapedSource(Source, Protocol):
    """A `Source` that stands in for a tensor, as in a state dict that is being loaded."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...


SavedArray = Tensor | ShapedSource


def read_shard(source: Tensor | Source, target: Tensor, shard: Shard | None) -> None:
    """Fill `target` with a shard's part of a table, or of state with one value a row."""
    if shard is None:
        return
    if isinstance(source, Tensor):
        target.copy_(cut(source.detach().to_dense(), shard.rows, shard.cols))
    else:
        source.read_into(target, shard.rows, shard.cols)


def read_rows(source: SavedArray, rows: range) -> Tensor:
    """Copy some whole rows to the CPU."""
    target = torch.empty(len(rows), *source.shape[1:], dtype=source.dtype, device="cpu")
    width = source.shape[1] if len(source.shape) > 1 else 1
    read_shard(source, target, Shard(0, rows, range(width)))
    return target


def as_tensor(source: SavedArray) -> Tensor:
    """Return a tensor as it is, and read any other source whole."""
    return source if isinstance(source, Tensor) else read_rows(source, range(source.shape[0]))
