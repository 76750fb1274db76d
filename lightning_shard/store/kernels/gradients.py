"""A gradient as ids and their bags' gradients, which is how it arrives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.store.kernels.noise import StoreNoise
from lightning_shard.tensors.arrays import join
from lightning_shard.tensors.grouping import KeyOrder


class RowGradients(NamedTuple):
    """Slot `slots[i]` gains `rows[sources[i]] * per_sample_weights[i]`. None stands for `i` and for 1."""

    slots: Tensor
    rows: Tensor
    sources: Tensor | None = None  # in ascending order
    per_sample_weights: Tensor | None = None
    order: KeyOrder | None = None  # of `slots`, if they have been sorted already
    noise: StoreNoise | None = None  # for each of `slots`, if they are to update bf16 rows


def merge(parts: Sequence[RowGradients]) -> RowGradients:
    """One gradient that has the terms of all the parts."""
    if len(parts) == 1:
        return parts[0]
    sources = []
    first_row = 0
    for part in parts:
        own = part.sources
        if own is None:
            own = torch.arange(len(part.slots), device=part.slots.device)
        sources.append(own + first_row)
        first_row += len(part.rows)
    per_sample_weights = None
    if any(part.per_sample_weights is not None for part in parts):
        per_sample_weights = torch.cat([_weights_or_ones(part) for part in parts])
    slots = join([part.slots for part in parts])
    rows = join([part.rows for part in parts])
    return RowGradients(slots, rows, torch.cat(sources), per_sample_weights)


def _weights_or_ones(gradients: RowGradients) -> Tensor:
    if gradients.per_sample_weights is None:
        return gradients.rows.new_ones(len(gradients.slots))
    return gradients.per_sample_weights
