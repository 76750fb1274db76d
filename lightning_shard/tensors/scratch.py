"""Reused buffers for a step's large temporaries.

On CPU the allocator hands such memory back to the system after each step, and faulting it in again costs as much as
filling it. CUDA's allocator already keeps it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.tensors.arrays import own_storage
from lightning_shard.tensors.devices import takes_cpu_path

_SMALLEST = 1 << 18
_buffers: dict[str, Tensor] = {}


def scratch(purpose: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor. It is the memory last given for `purpose`, if nothing uses that any more."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not takes_cpu_path(device) or nbytes < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = _buffers.get(purpose)
    if buffer is None or not nbytes <= buffer.numel() <= 2 * nbytes or compat.is_shared(buffer):
        with torch.inference_mode(False):
            buffer = _buffers[purpose] = torch.empty(nbytes + nbytes // 16, dtype=torch.uint8, device=device)
    return own_storage(buffer[:nbytes].view(dtype).view(shape))


def release(purpose: str | None = None) -> None:
    """One buffer, or all."""
    _buffers.pop(purpose, None) if purpose else _buffers.clear()


def gather_rows(purpose: str, rows: Tensor, indices: Tensor) -> Tensor:
    return torch.index_select(
        rows, 0, indices, out=scratch(purpose, (indices.numel(), rows.shape[1]), rows.dtype, rows.device)
    )
