"""Requests as bytes. Ranks that ask for the same thing get the same bytes, whichever devices they compute on."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

_PackedTensor = tuple[bytes, torch.dtype, tuple[int, ...]]


def encode(request: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(request)
    return stream.getvalue()


def decode(body: bytes, device: torch.device) -> Any:
    return _Unpickler(io.BytesIO(body), device).load()


def digest(*parts: bytes | Tensor) -> int:
    """A hash that fits one signed 64-bit word of a header."""
    state = xxhash.xxh3_64()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(_bytes_of(part).data)
        else:
            state.update(part)
    return state.intdigest() >> 1


def _bytes_of(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> _PackedTensor | None:
        if not isinstance(value, Tensor):
            return None
        return _bytes_of(value).tobytes(), value.dtype, tuple(value.shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, device: torch.device) -> None:
        super().__init__(stream)
        self._device = device

    def persistent_load(self, saved: _PackedTensor) -> Tensor:
        data, dtype, shape = saved
        if not data:
            return torch.empty(shape, dtype=dtype, device=self._device)
        return torch.frombuffer(bytearray(data), dtype=dtype).view(shape).to(self._device)
