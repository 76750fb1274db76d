"""Reading safetensors by ranges: one file, or the pieces that an index lists, as in a Hugging Face folder.

The safetensors library opens only local files, so with it every rank would download all of a folder in a bucket.
"""

from __future__ import annotations

import json
import math
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

import torch
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor
from typing_extensions import override

from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.mismatches import listed
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.checkpoint.stores import as_os_errors
from lightning_shard.plan.placement import overlap

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_BLOCK_BYTES = 8 << 20
_LONGEST_HEADER = 100_000_000  # the format's limit


def is_url(path: str) -> bool:
    """Of the stores' own paths, only those of the web keep their protocol. They may end in a query."""
    return path.startswith(("http://", "https://"))


def path_in(folder: str, name: str) -> str:
    """A name in a store's folder. It may begin with `..`."""
    if not is_url(folder):
        return posixpath.normpath(posixpath.join(folder, name))
    address = urlsplit(folder)
    return address._replace(path=path_in(address.path or "/", quote(name))).geturl()


def _serves_ranges(store: AbstractFileSystem, url: str) -> bool:
    with store.open(url, cache_type="none") as stream:
        try:
            stream.seek(1)
            stream.read(1)
        except ValueError:  # fsspec has seen the whole file coming, and has not read it
            return False
    return True


class File:
    """A file of a store, which must not change while it is read."""

    def __init__(self, store: AbstractFileSystem, path: str) -> None:
        self._store = store
        self._path = self._name = path
        with self._explaining():
            if is_url(path) and not _serves_ranges(store, path):
                self._download = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it is deleted with this object)
                store.get_file(path, self._download.name)
                self._store, self._path = LocalFileSystem(), self._download.name
        self.size, *self._version = self._describe()

    def __str__(self) -> str:
        return self._name

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with as_os_errors():
                yield
        except FileNotFoundError as error:
            raise CheckpointError(f"The file {self} is missing.") from error
        except OSError as error:
            raise CheckpointError(f"Cannot read {self}: {error}") from error

    def _describe(self) -> list:
        """Its size, and whatever else the store changes when it is replaced."""
        with self._explaining():
            self._store.invalidate_cache()
            info = self._store.info(self._path)
        return [info.get(field) for field in ("size", "mtime", "ETag", "etag")]

    def check_unchanged(self) -> None:
        if self._describe() != [self.size, *self._version]:
            raise CheckpointError(f"Another job wrote {self} while it was read. Try again.")

    def read(self, start: int, length: int) -> bytes:
        with self._explaining():
            data = self._store.cat_file(self._path, start=start, end=start + length)
        if len(data) != length:
            raise CheckpointError(f"The file {self} is cut short. Download or write it again.")
        return data


@dataclass(frozen=True)
class Chunk:
    """A box of a tensor, whose values lie in a file from byte `start` on."""

    file: File
    start: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    def copy_overlap(self, dtype: torch.dtype, offset: tuple[int, ...], target: Tensor) -> int:
        """Fill its part of `target`, the box at `offset`. Reads only the rows in common, and returns their bytes."""
        inside = []
        for dim, (start, size) in enumerate(zip(self.offset, self.shape, strict=True)):
            common = overlap(range(start, start + size), range(offset[dim], offset[dim] + target.shape[dim]))
            if not common:
                return 0
            target = target.narrow(dim, common.start - offset[dim], len(common))
            inside.append(slice(common.start - start, common.stop - start))

        row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        position = self.start + inside[0].start * row_bytes
        for block in target.split(max(1, _BLOCK_BYTES // row_bytes)):
            data = bytearray(self.file.read(position, len(block) * row_bytes))
            rows = torch.frombuffer(data, dtype=dtype).view(len(block), *self.shape[1:])
            block.copy_(rows[:, *inside[1:]])
            position += len(data)
        return len(target) * row_bytes


@dataclass(frozen=True)
class Safetensor(StoredTensor):
    """It has one chunk, unless it was joined from several tensors. That of a scalar has the shape (1,)."""

    reader: None  # type: ignore[assignment]
    chunks: tuple[Chunk, ...]

    @override
    def load(self, out: Tensor | None = None, on_bytes: Callable[[int], object] | None = None) -> Tensor:
        if out is None:
            out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self._fill((0,) * len(self.shape), out, on_bytes)
        return out

    @override
    def _fill(self, offset: tuple[int, ...], target: Tensor, on_bytes: Callable[[int], object] | None = None) -> None:
        used = set()
        for chunk in self.chunks:
            if count := chunk.copy_overlap(self.dtype, offset or (0,), torch.atleast_1d(target)):
                used.add(chunk.file)
                if on_bytes is not None:
                    on_bytes(count)
        for file in used:
            file.check_unchanged()


def open_file(store: AbstractFileSystem, path: str) -> tuple[dict[str, Safetensor], dict[str, str]]:
    """Its tensors and its metadata. The file is the header's length, the header as JSON, and the values."""
    file = File(store, path)
    first_bytes = file.read(0, 8)
    length = int.from_bytes(first_bytes, "little")
    if not 0 < length <= _LONGEST_HEADER:
        raise CheckpointError(
            f"{file} is no safetensors file: it starts with {first_bytes!r}. In a Git clone, run `git lfs pull`."
        )
    tensors = {}
    end = 8 + length
    try:
        header = json.loads(file.read(8, length))
        metadata = dict(header.pop("__metadata__", None) or {})
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            shape = torch.Size(entry["shape"])
            chunk = Chunk(file, end, (0,) * max(1, len(shape)), tuple(shape) or (1,))
            tensors[key] = Safetensor(None, key, shape, DTYPES[entry["dtype"]], (chunk,))
            end += tensors[key].nbytes
            if [8 + length + offset for offset in entry["data_offsets"]] != [chunk.start, end]:
                raise ValueError(f"the offsets of '{key}' do not fit the shapes")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(f"The header of {file} is damaged, or has an unknown dtype: {error!r}") from error
    if file.size != end:
        raise CheckpointError(f"The file {file} has {file.size} bytes instead of {end}. Download or write it again.")
    return tensors, metadata


def open_index(store: AbstractFileSystem, path: str) -> tuple[dict[str, Safetensor], dict[str, str]]:
    """The tensors of all the pieces, and the last one's metadata."""
    keys_by_piece: dict[str, set[str]] = {}
    for key, piece in _weight_map(store, path).items():
        keys_by_piece.setdefault(piece, set()).add(key)
    tensors: dict[str, Safetensor] = {}
    for piece, keys in sorted(keys_by_piece.items()):
        # A link may lead anywhere, as those in the hub's cache do. The index itself may not.
        if piece.startswith("/") or "\\" in piece or ".." in piece.split("/"):
            raise CheckpointError(f"The index {path} names {piece!r}, which is outside its folder.")
        found, metadata = open_file(store, path_in(path, f"../{piece}"))
        if differing := sorted(keys ^ found.keys()):
            raise CheckpointError(
                f"The index {path} and its piece {piece} disagree on whether that holds {listed(differing)}. They may "
                "come from two saves. Download or write the folder again."
            )
        tensors |= found
    return tensors, metadata


def _weight_map(store: AbstractFileSystem, path: str) -> dict[str, str]:
    try:
        weight_map = json.loads(store.cat_file(path))["weight_map"]
        if weight_map and all(isinstance(piece, str) for piece in weight_map.values()):
            return weight_map
    except ValueError as error:
        raise CheckpointError(f"The index {path} is not valid JSON: {error}") from error
    except (TypeError, KeyError, AttributeError):
        pass
    raise CheckpointError(f"The index {path} has no 'weight_map' from the names of tensors to those of files.")
