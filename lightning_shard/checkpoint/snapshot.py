"""Copies in host memory of what a background save writes, so that training may go on changing the originals."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from lightning_shard.checkpoint.format import Piece
from lightning_shard.checkpoint.items import Chunk, Serialized, TensorPart, row_bytes
from lightning_shard.checkpoint.writer import chunks_of


@dataclass(frozen=True)
class Snapshot:
    tensors: dict[str, TensorPart]
    objects: dict[str, Serialized]


class NoRoom(Exception):
    def __init__(self, needed: int) -> None:
        self.needed = needed  # bytes, with those of the snapshots that are still held


class Snapshots:
    """ModelCheckpoint saves a step twice, as a top-k and as `last.ckpt`. Such snapshots share their equal chunks.

    A copy lives as long as a save holds it, and no longer.
    """

    def __init__(self) -> None:
        self._latest: WeakValueDictionary[tuple[Any, ...], Tensor] = WeakValueDictionary()  # by `Chunk.identity`
        self._all: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    @property
    def held_bytes(self) -> int:
        return sum(copy.nbytes for copy in self._all.values())

    def take(self, tensors: Mapping[str, TensorPart], objects: Mapping[str, Any], room: int) -> Snapshot:
        """Raises `NoRoom`, before it copies any tensor, if all snapshots together would take more than `room` bytes."""
        serialized = {key: _serialize(value) for key, value in objects.items()}
        shared = {chunk: self._equal_copy(chunk) for chunk in chunks_of(tensors)}
        needed = self.held_bytes + sum(len(value.data) for value in serialized.values())
        needed += sum(chunk.view.nbytes for chunk, copy in shared.items() if copy is None)
        if needed > room:
            raise NoRoom(needed)
        pieces: dict[str, list[Piece]] = {key: [] for key in tensors}
        for chunk, copy in shared.items():
            if copy is None:
                copy = torch.empty(chunk.view.shape, dtype=chunk.view.dtype, device="cpu").copy_(chunk.view)
                self._latest[chunk.identity] = self._all[id(copy)] = copy
            pieces[chunk.key].append((chunk.offset, copy))
        return Snapshot({key: replace(part, pieces=pieces[key]) for key, part in tensors.items()}, serialized)

    def _equal_copy(self, chunk: Chunk) -> Tensor | None:
        """Bits are compared, since NaN differs from itself and -0.0 equals 0.0."""
        copy = self._latest.get(chunk.identity)
        if copy is None:
            return None
        word = np.uint64 if copy.nbytes % 8 == 0 else np.uint8
        old, new = (row_bytes(values).reshape(-1).view(word) for values in (copy, chunk.values()))
        return copy if np.array_equal(old, new) else None


def _serialize(value: Any) -> Serialized:
    torch.save(value, buffer := io.BytesIO())
    return Serialized(buffer.getvalue())
