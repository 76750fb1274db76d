"""Reused buffers for a step's large temporaries.

On CPU the allocator hands such memory back to the system after each step, and faulting it in again costs as much as
filling it. CUDA's allocator already keeps it.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_shard.tensors.devices import takes_cpu_path

_SMALLEST = 1 << 18
_buffers: dict[str, tuple[np.ndarray, weakref.ref[np.ndarray]]] = {}  # each with the part of it that was given out


def scratch(purpose: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor. It is the memory last given for `purpose`, if nothing uses that any more."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALLEST or not takes_cpu_path(device):
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = _take_unused(purpose, nbytes)
    if buffer is None:
        buffer = torch.empty(nbytes + nbytes // 16, dtype=torch.uint8, device=device).numpy()  # torch aligns it
    part = buffer[:nbytes]
    _buffers[purpose] = buffer, weakref.ref(part)
    return torch.frombuffer(part, dtype=dtype).view(shape)


def _take_unused(purpose: str, nbytes: int) -> np.ndarray | None:
    entry = _buffers.pop(purpose, None)  # it is removed, so that no other thread takes it meanwhile
    if entry is None:
        return None
    buffer, given_out = entry
    return buffer if given_out() is None and nbytes <= len(buffer) <= 2 * nbytes else None


def release(purpose: str | None = None) -> None:
    """Free one buffer, or all."""
    if purpose is None:
        _buffers.clear()
    else:
        _buffers.pop(purpose, None)


def gather_rows(purpose: str, rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[indices]`, in a scratch buffer."""
    result = scratch(purpose, (indices.numel(), rows.shape[1]), rows.dtype, rows.device)
    return torch.index_select(rows, 0, indices, out=result)
