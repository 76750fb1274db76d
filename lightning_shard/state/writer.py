"""Writing a torch.distributed.checkpoint directory, atomically and with checksums.

Note [Atomic saves]
Ranks write into a hidden sibling directory, under file names that are new for every save. A new checkpoint appears by
renaming that directory. An existing one gains the new files and then has its `.metadata` replaced in one step, and
only then loses the old files. So a path always opens as the whole old checkpoint or the whole new one.
"""

from __future__ import annotations

import io
import os
import pickle
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp

from lightning_shard import internals
from lightning_shard.state.reader import FORMAT, MANIFEST, METADATA, CheckpointError
from lightning_shard.tables.channel import Channel

CHUNK_BYTES = 16 << 20  # a reader takes a whole chunk for any part of it


@dataclass(frozen=True, eq=False)
class TensorPart:
    """This rank's part of a tensor that no rank holds whole."""

    shape: tuple[int, ...]  # of the whole tensor
    local: Tensor
    offset: tuple[int, ...] | None  # where `local` lies; None if this rank writes nothing
    flattened: bool = False  # `local` and `offset` count in the flattened tensor

    @property
    def stored_shape(self) -> torch.Size:
        return torch.Size([torch.Size(self.shape).numel()] if self.flattened else self.shape)


class _Item(NamedTuple):
    key: str
    offset: tuple[int, ...] | None  # None for an object
    shape: tuple[int, ...]
    start: int
    length: int
    checksum: str


class _Sink(io.RawIOBase):
    """Hashes what `torch.save` writes, and keeps a write error that torch would turn into a riddle."""

    def __init__(self, file: io.BufferedWriter) -> None:
        self._file, self.hash = file, xxhash.xxh3_64()
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        self.hash.update(data)
        try:
            self._file.write(data)
        except OSError as error:
            self.error = self.error or error
        return len(data)


def write_directory(
    path: Path, channel: Channel, tensors: Mapping[str, TensorPart], objects: Mapping[str, Any], summary: dict[str, Any]
) -> None:
    """A collective. Every rank names the same tensors; `objects` are its own; rank 0's `path` and `summary` count."""
    path, token = channel.share("a checkpoint, which all ranks must save", (path, uuid.uuid4().hex[:12]))[0]
    staging = _hidden(path, "partial")
    names = [f"__{rank}_{token}.distcp" for rank in range(channel.size)]
    try:
        with channel.together("the checkpoint's directory"), _naming(path):
            if channel.rank == 0:
                _make_staging(path, staging)
        with channel.together("the other ranks to write their shards"), _naming(staging / names[channel.rank]):
            staging.mkdir(parents=True, exist_ok=True)
            own = _write_items(staging / names[channel.rank], tensors, objects)
        items = dict(zip(names, channel.gather("the checkpoint's contents", own), strict=True))
        with channel.together("the checkpoint to be committed"), _naming(path):
            if channel.rank == 0:
                _write_metadata(staging, tensors, items, summary)
                _commit(staging, path)
    finally:
        if channel.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def remove(path: Path) -> None:
    """Remove a checkpoint so that no half of it is ever left under its name."""
    if path.is_symlink() or path.is_file():
        path.unlink()
    elif path.is_dir():
        doomed = _hidden(path, "removed")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error}. Any earlier checkpoint there is unchanged.") from error


def _make_staging(path: Path, staging: Path) -> None:
    if path.is_dir() and any(file.suffix != ".distcp" for file in path.iterdir()) and not (path / METADATA).exists():
        raise CheckpointError(f"{path} is a directory with other files in it. Give the checkpoint a path of its own.")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)


def _chunks(part: TensorPart) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    if part.offset is None or not part.local.numel():
        return
    local = part.local.detach()
    if not local.dim():
        yield (), local.to("cpu", copy=True)
        return
    height = max(1, CHUNK_BYTES // local[0].nbytes)
    for start in range(0, len(local), height):
        # `torch.save` writes a view's whole storage. Through DLPack the view becomes a storage, with no copy.
        chunk = torch.from_dlpack(local[start : start + height].cpu().contiguous())
        yield (part.offset[0] + start, *part.offset[1:]), chunk


def _write_items(file: Path, tensors: Mapping[str, TensorPart], objects: Mapping[str, Any]) -> list[_Item]:
    items: list[_Item] = []

    def write(key: str, offset: tuple[int, ...] | None, value: Any) -> None:
        start, sink = stream.tell(), _Sink(stream)
        torch.save(value, sink)  # type: ignore[arg-type]
        if sink.error is not None:
            raise sink.error
        shape = () if offset is None else tuple(value.shape)
        items.append(_Item(key, offset, shape, start, stream.tell() - start, sink.hash.hexdigest()))

    with file.open("wb") as stream:
        for key, value in objects.items():
            write(key, None, value)
        for key, part in tensors.items():
            for offset, chunk in _chunks(part):
                write(key, offset, chunk)
        stream.flush()
        os.fsync(stream.fileno())
    return items


def _write_metadata(
    staging: Path, tensors: Mapping[str, TensorPart], items: dict[str, list[_Item]], summary: dict[str, Any]
) -> None:
    entries: dict[str, Any] = {
        key: dcp.TensorStorageMetadata(dcp.TensorProperties(dtype=part.local.dtype), part.stored_shape, [])
        for key, part in tensors.items()
    }
    locations = {}
    for name, written in items.items():
        if not (staging / name).exists():
            raise CheckpointError(f"Rank 0 cannot see {staging / name}. Save to a file system that all hosts share.")
        for item in written:
            if item.offset is None:
                entries[item.key] = dcp.BytesStorageMetadata()
            else:
                entries[item.key].chunks.append(
                    dcp.ChunkStorageMetadata(torch.Size(item.offset), torch.Size(item.shape))
                )
            locations[dcp.MetadataIndex(item.key, item.offset)] = internals.StorageInfo(name, item.start, item.length)
    for key, part in tensors.items():
        if sum(chunk.sizes.numel() for chunk in entries[key].chunks) != part.stored_shape.numel():
            raise CheckpointError(f"The ranks' parts of '{key}' do not add up to the whole; their checkpoints differ.")
    manifest = summary | {
        "format": FORMAT,
        "files": {name: sum(item.length for item in written) for name, written in items.items()},
        "checksums": {name: {item.start: item.checksum for item in written} for name, written in items.items()},
    }
    data = pickle.dumps(dcp.Metadata(entries, {MANIFEST: manifest}, locations, version="1.0.0"), protocol=4)
    with (staging / METADATA).open("wb") as stream:
        stream.write(data + xxhash.xxh3_64_digest(data))  # pickle stops reading before the checksum
        stream.flush()
        os.fsync(stream.fileno())


def _commit(staging: Path, path: Path) -> None:
    _sync_directory(staging)
    if path.is_dir() and not path.is_symlink():
        old = list(path.glob("*.distcp"))
        for file in list(staging.glob("*.distcp")):
            file.rename(path / file.name)
        _sync_directory(path)
        (staging / METADATA).replace(path / METADATA)
        _sync_directory(path)
        for file in old:
            file.unlink()
        return
    aside = _hidden(path, "replaced")
    if os.path.lexists(path):  # an ordinary checkpoint or a link; a directory cannot be renamed over either
        path.replace(aside)
    staging.rename(path)
    _sync_directory(path.parent)
    aside.unlink(missing_ok=True)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
