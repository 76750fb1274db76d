"""The items of a data file: objects, chunks of tensors, and patches of chunks."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch
import xxhash
from torch import Tensor

from lightning_shard.checkpoint.format import ROW_NUMBER, Piece
from lightning_shard.tensors.arrays import own_storage

_VALUES = b"archive/data/0"  # the member of a `torch.save` archive that holds one tensor's values
_HEAD_BYTES = 4096  # this much of an archive includes that member's header

Item = dict[str, Any]  # where something lies in a data file, as the manifest says it


@dataclass(frozen=True, eq=False)
class TensorPart:
    """What this rank writes of a tensor, which may be nothing. `shape` is the whole tensor's."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: Sequence[Piece]
    dim_order: tuple[int, ...] = ()  # as `Tensor.dim_order` gives it; nothing for the usual one


@dataclass(frozen=True)
class Serialized:
    """An object that has been through `torch.save` already."""

    data: bytes


@dataclass(frozen=True, eq=False)
class Chunk:
    """A box of the tensor `key`. `view` is on the tensor's own device, and need not be contiguous."""

    key: str
    offset: tuple[int, ...]
    view: Tensor

    @property
    def identity(self) -> tuple[str, tuple[int, ...], torch.Size, torch.dtype]:
        """Equal for the same box of the same tensor in two saves."""
        return self.key, self.offset, self.view.shape, self.view.dtype

    def values(self) -> Tensor:
        """Contiguous, on CPU, and with a storage of its own, since `torch.save` would write a view's whole storage."""
        if not self.view.dim():
            return self.view.to("cpu", copy=True)
        return own_storage(self.view.cpu().resolve_conj().contiguous())


def row_bytes(values: Tensor) -> np.ndarray:
    """[rows, bytes a row]: the memory of a contiguous tensor on CPU. A scalar has one row."""
    flat = values.as_strided((values.numel(),), (1,))  # a dimension of size 1 may have any stride
    rows = len(values) if values.dim() else 1
    return flat.view(torch.uint8).numpy().reshape(rows, -1)


class _Sink(io.RawIOBase):
    """Hashes what `torch.save` writes, and keeps a write error, which torch would report without its cause."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._head = bytearray()
        self.hash = xxhash.xxh3_64()
        self.length = 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        self.hash.update(data)
        self._head += data[: _HEAD_BYTES - len(self._head)]
        self.length += len(data)
        try:
            if self.error is None:
                self._file.write(data)
        except OSError as error:
            self.error = error
        return len(data)

    def start_of_values(self) -> int:
        """Where the tensor's values begin in the archive."""
        # A zip member's header ends with the length of its padding, its name, and that padding.
        name_start = self._head.index(_VALUES)
        padding = int.from_bytes(self._head[name_start - 2 : name_start], "little")
        return name_start + len(_VALUES) + padding


class DataFile:
    """Lays items end to end in a stream, and says where each went."""

    def __init__(self, name: str, stream: BinaryIO) -> None:
        self._name = name
        self._stream = stream
        self.size = 0

    def add_object(self, value: object) -> Item:
        sink = _Sink(self._stream)
        if isinstance(value, Serialized):
            sink.write(value.data)
        else:
            torch.save(value, sink)  # type: ignore[arg-type]
        return self._close(sink)

    def add_chunk(self, chunk: Chunk) -> Item:
        sink = _Sink(self._stream)
        torch.save(chunk.values(), sink)  # type: ignore[arg-type]
        box = {"offset": list(chunk.offset), "shape": list(chunk.view.shape)}
        return self._close(sink) | box | {"values": sink.start_of_values()}

    def add_patch(self, chunk: Chunk, rows: np.ndarray) -> Item:
        """Write the numbers of some of a chunk's rows, and then their values."""
        sink = _Sink(self._stream)
        sink.write(rows.astype(ROW_NUMBER).tobytes())
        sink.write(row_bytes(chunk.values())[rows].tobytes())
        return self._close(sink) | {"rows": len(rows)}

    def _close(self, sink: _Sink) -> Item:
        if sink.error is not None:
            raise sink.error
        start = self.size
        self.size += sink.length
        return {"file": self._name, "start": start, "length": sink.length, "checksum": sink.hash.hexdigest()}
