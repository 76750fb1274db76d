"""Bags with padding, for `torch.export`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def bags_without_first_row(
    places: Tensor, rows: Tensor, offsets: Tensor | None, mode: str, weights: Tensor | None, has_end: bool
) -> Tensor:
    """`F.embedding_bag` with `padding_idx=0`, where row 0 is zeros. That argument would fix the count of `rows`."""

    def pool(values: Tensor, mode: str, weights: Tensor | None = None) -> Tensor:
        return F.embedding_bag(
            places, values, offsets, mode=mode, per_sample_weights=weights, include_last_offset=has_end
        )

    if mode == "sum":
        return pool(rows, "sum", weights)
    is_real = torch.arange(rows.shape[0], device=rows.device)[:, None] > 0  # [rows, 1]
    counts = pool(is_real.float(), "sum")  # [bags, 1]
    if mode == "mean":
        return (pool(rows, "sum") / counts.clamp(min=1)).to(rows.dtype)
    return pool(rows.where(is_real, -torch.inf), "max").where(counts > 0, 0)
