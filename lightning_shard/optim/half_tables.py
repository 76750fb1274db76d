"""Half-size tables under an optimizer that steps every row itself. See Note [Half-size rows]."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_shard.store.kernels.noise import Noise
from lightning_shard.store.table import Table
from lightning_shard.tensors.devices import takes_cpu_path

# The values that are rounded at a time.
_CPU_TILE = 1 << 16
_DEVICE_TILE = 1 << 22


@contextmanager
def stepping_in_float32(table: Table) -> Iterator[None]:
    """The optimizer steps a float32 copy of the shard, which is rounded back."""
    values = table.shard_for_write().float()
    table.hold(values)
    try:
        yield
    finally:
        table.hold(None)
        _round_back(table, values)


def _round_back(table: Table, values: Tensor) -> None:
    seed = table.seeds.next()  # on every rank, also one that has no rows
    shard = table.shard
    if shard is None:
        return
    stored = table.shard_for_write()
    noise = Noise.of(seed, torch.arange(shard.rows.start, shard.rows.stop, device=stored.device), shard.cols)
    tile_values = _CPU_TILE if takes_cpu_path(stored) else _DEVICE_TILE
    height = max(1, tile_values // len(shard.cols))
    for start in range(0, len(stored), height):
        tile = slice(start, start + height)
        table.codec.encode_into(stored[tile], values[tile], noise.part(tile))
