"""Writing a torch.distributed.checkpoint directory, with checksums. See Note [Atomic saves]."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch.distributed.checkpoint import metadata as dcp

from lightning_shard import internals
from lightning_shard.state import commit
from lightning_shard.state.reader import FORMAT, METADATA, CheckpointError, Piece, seal
from lightning_shard.tables.arrays import own_storage
from lightning_shard.tables.channel import Channel

CHUNK_BYTES = 16 << 20  # a reader takes a whole chunk for any part of it
_VALUES = b"archive/data/0"  # the member of a `torch.save` archive that holds one tensor's values
_HEAD_BYTES = 4096  # of an archive, which reach past that member's header

Item = dict[str, Any]  # where something lies in a data file, as the manifest says it


@dataclass(frozen=True, eq=False)
class TensorPart:
    """What this rank writes of a tensor, which may be nothing. `shape` is the whole tensor's."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: Sequence[Piece]
    dim_order: tuple[int, ...] = ()  # as `Tensor.dim_order` gives it; nothing for the usual one


class _Sink(io.RawIOBase):
    """Hashes what `torch.save` writes, and keeps a write error that torch would turn into a riddle."""

    def __init__(self, file: io.BufferedWriter) -> None:
        self._file, self.hash, self.head = file, xxhash.xxh3_64(), bytearray()
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        self.hash.update(data)
        self.head += data[: _HEAD_BYTES - len(self.head)]
        try:
            self._file.write(data)
        except OSError as error:
            self.error = self.error or error
        return len(data)

    def start_of_values(self) -> int:
        name = self.head.index(_VALUES)  # a zip header ends with: the padding's length, the name, the padding
        return name + len(_VALUES) + int.from_bytes(self.head[name - 2 : name], "little")


def write_directory(
    path: Path, channel: Channel, tensors: Mapping[str, TensorPart], objects: Mapping[str, Any], summary: dict[str, Any]
) -> None:
    """A collective. Every rank names the same tensors; `objects` are its own; rank 0's `path` and `summary` count."""
    own = (path, commit.staging_for(path))
    path, staging = channel.broadcast("a checkpoint, which all ranks must save", own)
    try:
        with channel.together("the checkpoint's directory"), _naming(path):
            if channel.rank == 0:
                commit.prepare(staging, path)
        with channel.together("the other ranks to write their shards"), _naming(path):
            staging.mkdir(parents=True, exist_ok=True)
            written = _write_items(commit.data_file(staging, channel.rank), tensors, objects)
        items = [item for by_rank in channel.collect("the checkpoint's contents", written) for item in by_rank]
        with channel.together("the checkpoint to be committed"), _naming(path):
            if channel.rank == 0:
                manifest = {"format": FORMAT} | summary | _contents(staging, tensors, items)
                _write_metadata(staging / METADATA, tensors, manifest)
                commit.commit(staging, path)
    finally:
        if channel.rank == 0:
            commit.clean_up(staging, path)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error}. Any earlier checkpoint there is unchanged.") from error


def _chunks(part: TensorPart) -> Iterator[Piece]:
    for offset, values in part.pieces:
        if not values.dim():
            yield (), values.detach().to("cpu", copy=True)
        elif values.numel():
            height = max(1, CHUNK_BYTES // values[0].nbytes)
            for index, rows in enumerate(values.detach().split(height)):
                # `torch.save` would write a view's whole storage.
                chunk = own_storage(rows.cpu().resolve_conj().contiguous())
                yield (offset[0] + index * height, *offset[1:]), chunk


def _write_items(file: Path, tensors: Mapping[str, TensorPart], objects: Mapping[str, Any]) -> list[tuple[str, Item]]:
    items: list[tuple[str, Item]] = []

    def write(key: str, value: Any, offset: tuple[int, ...] | None = None) -> None:
        start, sink = stream.tell(), _Sink(stream)
        torch.save(value, sink)  # type: ignore[arg-type]
        if sink.error is not None:
            raise sink.error
        item = {"file": file.name, "start": start, "length": stream.tell() - start, "checksum": sink.hash.hexdigest()}
        if offset is not None:
            item |= {"offset": list(offset), "shape": list(value.shape), "values": sink.start_of_values()}
        items.append((key, item))

    with file.open("wb") as stream:
        for key, value in objects.items():
            write(key, value)
        for key, part in tensors.items():
            for offset, chunk in _chunks(part):
                write(key, chunk, offset)
        stream.flush()
        os.fsync(stream.fileno())
    if not items:
        file.unlink()
    return items


def _contents(staging: Path, tensors: Mapping[str, TensorPart], items: list[tuple[str, Item]]) -> dict[str, Any]:
    """The manifest's index, once it is certain that the files add up to a whole checkpoint."""
    files = {item["file"]: item["start"] + item["length"] for _, item in items}
    for name in files:
        if not (staging / name).exists():
            raise CheckpointError(f"Rank 0 cannot see {staging / name}. Save to a file system that all hosts share.")
    objects: dict[str, Item] = {}
    chunks: dict[str, list[Item]] = {key: [] for key in tensors}
    for key, item in items:
        if "offset" in item:
            chunks.setdefault(key, []).append(item)
        else:
            objects[key] = item
    entries = {}
    for key, written in chunks.items():
        part = tensors.get(key)
        if part is None or sum(torch.Size(chunk["shape"]).numel() for chunk in written) != part.shape.numel():
            raise CheckpointError(
                f"The ranks' parts of '{key}' do not add up to the whole. `on_save_checkpoint` must keep and rename "
                "the same entries on every rank."
            )
        entries[key] = {"dtype": str(part.dtype).removeprefix("torch."), "shape": list(part.shape), "chunks": written}
        if list(part.dim_order) != sorted(part.dim_order):
            entries[key]["dim_order"] = list(part.dim_order)
    return {"files": files, "objects": objects, "tensors": entries}


def _write_metadata(file: Path, tensors: Mapping[str, TensorPart], manifest: dict[str, Any]) -> None:
    entries: dict[str, Any] = {key: dcp.BytesStorageMetadata() for key in manifest["objects"]}
    items = {dcp.MetadataIndex(key): item for key, item in manifest["objects"].items()}
    for key, part in tensors.items():
        chunks = manifest["tensors"][key]["chunks"]
        places = [dcp.ChunkStorageMetadata(torch.Size(chunk["offset"]), torch.Size(chunk["shape"])) for chunk in chunks]
        entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype=part.dtype), part.shape, places)
        items.update({dcp.MetadataIndex(key, chunk["offset"]): chunk for chunk in chunks})
    locations = {index: internals.StorageInfo(at["file"], at["start"], at["length"]) for index, at in items.items()}
    index = pickle.dumps(dcp.Metadata(entries, {}, locations, version="1.0.0"), protocol=4)
    with file.open("wb") as stream:
        stream.write(seal(index, manifest))  # pickle stops reading at its own end
        stream.flush()
        os.fsync(stream.fileno())
