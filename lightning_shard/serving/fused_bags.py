"""Summing bags of packed rows with torch's fused operator, which unpacks no row but takes only simple arguments."""

from __future__ import annotations

from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.serving.packed_rows import sum_bags
from lightning_shard.tensors.devices import takes_cpu_path

ID_DTYPES = (torch.int64, torch.int32)


class BagOptions(TypedDict):
    """The arguments of `F.embedding_bag` after the ids and the weight. It passes them all on by name."""

    offsets: Tensor | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    mode: str
    sparse: bool
    per_sample_weights: Tensor | None
    include_last_offset: bool
    padding_idx: int | None


def fused_bags(packed: Tensor, bits: int, width: int, ids: Tensor, options: BagOptions) -> Tensor | None:
    """[bags, width] in float32. None if the operator cannot make these bags, or torch should refuse an argument."""
    if torch.compiler.is_compiling():  # the checks below read values, on which a graph cannot branch
        return None
    if not takes_cpu_path(packed) or not _are_simple(options, ids) or not _are_rows(ids, len(packed)):
        return None
    edges = _edges(ids, options["offsets"], options["include_last_offset"])
    if edges is None:
        return None
    weights = options["per_sample_weights"]
    if weights is not None:
        weights = weights.flatten()
    sums = sum_bags(packed, bits, width, ids.flatten(), edges, weights)
    if options["mode"] == "mean":
        sums.div_(edges.diff().clamp_(min=1)[:, None])
    return sums


def _are_simple(options: BagOptions, ids: Tensor) -> bool:
    if options["padding_idx"] is not None or options["max_norm"] is not None:
        return False
    weights = options["per_sample_weights"]
    if weights is None:
        return options["mode"] in ("sum", "mean")
    return options["mode"] == "sum" and weights.shape == ids.shape and not weights.requires_grad


def _are_rows(ids: Tensor, row_count: int) -> bool:
    if ids.dtype not in ID_DTYPES or not ids.numel():
        return False
    least, most = ids.aminmax()
    return bool(least >= 0 and most < row_count)


def _edges(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor | None:
    """[bags + 1]: each bag's start, and the last one's end. None unless the bags cover all the ids, in order."""
    if offsets is None:
        if ids.dim() != 2:
            return None
        return torch.arange(0, ids.numel() + 1, ids.shape[1], dtype=ids.dtype, device=ids.device)
    if ids.dim() != 1 or offsets.dim() != 1 or offsets.dtype not in ID_DTYPES or not len(offsets):
        return None
    edges = offsets if include_last_offset else F.pad(offsets, (0, 1), value=len(ids))
    if edges[0] != 0 or edges[-1] != len(ids) or (edges.diff() < 0).any():
        return None
    return edges.to(ids.dtype)
