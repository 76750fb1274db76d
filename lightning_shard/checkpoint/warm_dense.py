"""The one place where a warm start fills a dense parameter, a buffer, or an array of their optimizer state."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.tensors.dtensors import local_values, read_own_rows


@torch.no_grad()
def copy_dense(target: Tensor, saved: Tensor | StoredTensor) -> None:
    """Overwrite `target` with `saved`. If `target` has more rows, those stay as they are."""
    if isinstance(target, DTensor):
        saved = read_own_rows(target, saved if isinstance(saved, StoredTensor) else saved.to_dense())
    target = local_values(target).detach()
    if target.shape != saved.shape:
        target = target[: saved.shape[0]]
    if isinstance(saved, StoredTensor):
        saved = saved.load(target)  # straight into it, unless it was saved in another order in memory
    target.copy_(saved.to_dense())
