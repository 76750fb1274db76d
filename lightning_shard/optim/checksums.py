"""Telling whether an optimizer that failed had written anything. Version counters miss writes through `.data`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16}


def checksum(value: Any) -> Any:
    """For a plain tensor, the sum of its bits as integers, so that rounding hides no change and NaN equals NaN."""
    if not isinstance(value, Tensor):
        return value if isinstance(value, int | float | None) else object()  # which equals nothing else
    if value.layout != torch.strided or type(value.data) is not Tensor:
        return object()
    dtype = _INTEGERS.get(value.itemsize, torch.int32)
    return value.numel() and int(value.data.flatten().contiguous().view(dtype).sum(dtype=dtype))
