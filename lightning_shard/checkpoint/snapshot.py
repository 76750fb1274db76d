"""Copies in host memory of what a background save writes, so that training may go on changing the originals."""

from __future__ import annotations

import io
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from lightning_shard.checkpoint.format import Piece
from lightning_shard.checkpoint.items import Chunk, Serialized, row_bytes
from lightning_shard.checkpoint.payload import Payload
from lightning_shard.checkpoint.writer import chunks_of


class NoRoom(Exception):
    def __init__(self, needed: int) -> None:
        self.needed = needed  # bytes, with those of the snapshots that are still held


class Snapshots:
    """ModelCheckpoint saves a step twice, as a top-k and as `last.ckpt`. Such snapshots share their equal chunks.

    A copy lives as long as a save holds it, and no longer.
    """

    def __init__(self) -> None:
        self._latest: WeakValueDictionary[tuple[object, ...], Tensor] = WeakValueDictionary()  # by `Chunk.identity`
        self._all: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # by `id`

    @property
    def held_bytes(self) -> int:
        return sum(copy.nbytes for copy in self._all.values())

    def take(self, payload: Payload, room: int) -> Payload:
        """Raises `NoRoom`, before it copies any tensor, if all snapshots together would take more than `room` bytes."""
        objects = {key: _serialize(value) for key, value in payload.objects.items()}
        copies = {chunk: self._equal_copy(chunk) for chunk in chunks_of(payload.tensors)}
        object_bytes = sum(len(value.data) for value in objects.values())
        new_bytes = sum(chunk.view.nbytes for chunk, copy in copies.items() if copy is None)
        needed = self.held_bytes + object_bytes + new_bytes
        if needed > room:
            raise NoRoom(needed)

        pieces: dict[str, list[Piece]] = {key: [] for key in payload.tensors}
        for chunk, copy in copies.items():
            if copy is None:
                copy = torch.empty(chunk.view.shape, dtype=chunk.view.dtype, device="cpu").copy_(chunk.view)
                self._latest[chunk.identity] = copy
                self._all[id(copy)] = copy
            pieces[chunk.key].append((chunk.offset, copy))
        tensors = {key: replace(part, pieces=pieces[key]) for key, part in payload.tensors.items()}
        return Payload(tensors, objects, payload.summary)

    def _equal_copy(self, chunk: Chunk) -> Tensor | None:
        """An earlier copy with the same bits. Values would not do: NaN differs from itself, and -0.0 equals 0.0."""
        copy = self._latest.get(chunk.identity)
        if copy is not None and np.array_equal(_bits(copy), _bits(chunk.values())):
            return copy
        return None


def _bits(values: Tensor) -> np.ndarray:
    """The memory of a contiguous tensor, in the widest words that fit, which compare fastest."""
    flat = row_bytes(values).reshape(-1)
    return flat.view(np.uint64) if len(flat) % 8 == 0 else flat


def _serialize(value: object) -> Serialized:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return Serialized(buffer.getvalue())
