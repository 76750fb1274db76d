"""The one place where a warm start fills a dense parameter, a buffer, or an array of their optimizer state."""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_shard.checkpoint.reader import StoredTensor


@torch.no_grad()
def copy_dense(target: Tensor, saved: Tensor | StoredTensor) -> None:
    """Overwrite `target` with `saved`. If `target` has more rows, those stay as they are."""
    target = target.detach()
    if target.shape != saved.shape:
        target = target[: saved.shape[0]]
    if isinstance(saved, StoredTensor):
        saved = saved.load(target)  # straight into it, unless it was saved in another order in memory
    target.copy_(saved.to_dense())
