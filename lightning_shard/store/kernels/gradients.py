"""A gradient as ids and their bags' gradients, which is how it arrives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.tensors.arrays import join
from lightning_shard.tensors.grouping import KeyOrder


class RowGradients(NamedTuple):
    """Slot `slots[i]` gains `rows[sources[i]] * per_sample_weights[i]`. None stands for `i` and for 1."""

    slots: Tensor
    rows: Tensor
    sources: Tensor | None = None  # it never falls
    per_sample_weights: Tensor | None = None
    order: KeyOrder | None = None  # of `slots`, if they have been sorted already


def merge(parts: Sequence[RowGradients]) -> RowGradients:
    if len(parts) == 1:
        return parts[0]
    sources, first_row = [], 0
    for part in parts:
        own = torch.arange(len(part.slots), device=part.slots.device) if part.sources is None else part.sources
        sources.append(own + first_row)
        first_row += len(part.rows)
    per_sample_weights = None
    if any(part.per_sample_weights is not None for part in parts):
        per_sample_weights = torch.cat(
            [x.rows.new_ones(len(x.slots)) if x.per_sample_weights is None else x.per_sample_weights for x in parts]
        )
    return RowGradients(
        join([x.slots for x in parts]), join([x.rows for x in parts]), torch.cat(sources), per_sample_weights
    )
