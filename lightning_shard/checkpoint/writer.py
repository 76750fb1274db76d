"""Writing a torch.distributed.checkpoint directory, with checksums. See Note [Atomic saves]."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
import xxhash
from torch.distributed.checkpoint import metadata as dcp

from lightning_shard import compat
from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.format import FORMAT, METADATA, CheckpointError, Piece, seal
from lightning_shard.comm.channel import Channel
from lightning_shard.tensors.arrays import own_storage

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
    """Hashes what `torch.save` writes, and keeps a write error, which torch would report without its cause."""

    def __init__(self, file: BinaryIO) -> None:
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
    place: Destination,
    channel: Channel,
    tensors: Mapping[str, TensorPart],
    objects: Mapping[str, Any],
    summary: dict[str, Any],
) -> None:
    """A collective. Every rank names the same tensors; `objects` are its own; rank 0's `place` and `summary` count."""
    place = channel.broadcast_object("a checkpoint, which all ranks must save", place)
    try:
        with channel.raising_on_all("the checkpoint's directory"), _naming(place):
            if channel.rank == 0:
                place.prepare()
        with channel.raising_on_all("the other ranks to write their shards"), _naming(place):
            written = _write_items(place, f"__{channel.rank}_{place.token}.distcp", tensors, objects)
        items = [item for own in channel.gather_unannounced("the checkpoint's contents", written) for item in own]
        with channel.raising_on_all("the checkpoint to be committed"), _naming(place):
            if channel.rank == 0:
                _write_metadata(place, tensors, {"format": FORMAT} | summary | _contents(place, tensors, items))
                place.commit()
    finally:
        if channel.rank == 0:
            place.clean_up()


@contextmanager
def _naming(place: Destination) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write {place}: {error}. Any earlier checkpoint there is unchanged.") from error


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


def _write_items(
    place: Destination, name: str, tensors: Mapping[str, TensorPart], objects: Mapping[str, Any]
) -> list[tuple[str, Item]]:
    items: list[tuple[str, Item]] = []

    def write(key: str, value: Any, offset: tuple[int, ...] | None = None) -> None:
        start, sink = stream.tell(), _Sink(stream)
        torch.save(value, sink)  # type: ignore[arg-type]
        if sink.error is not None:
            raise sink.error
        item = {"file": name, "start": start, "length": stream.tell() - start, "checksum": sink.hash.hexdigest()}
        if offset is not None:
            item |= {"offset": list(offset), "shape": list(value.shape), "values": sink.start_of_values()}
        items.append((key, item))

    if not objects and not any(values.numel() for part in tensors.values() for _, values in part.pieces):
        return items
    with place.create(name) as stream:
        for key, value in objects.items():
            write(key, value)
        for key, part in tensors.items():
            for offset, chunk in _chunks(part):
                write(key, chunk, offset)
    return items


def _contents(place: Destination, tensors: Mapping[str, TensorPart], items: list[tuple[str, Item]]) -> dict[str, Any]:
    """The manifest's index, once it is certain that the files add up to a whole checkpoint."""
    files = {item["file"]: item["start"] + item["length"] for _, item in items}
    for name in files:
        if not place.was_created(name):
            raise CheckpointError(f"Rank 0 cannot see {name} of {place}. Save to a file system that all hosts share.")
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


def _write_metadata(place: Destination, tensors: Mapping[str, TensorPart], manifest: dict[str, Any]) -> None:
    entries: dict[str, Any] = {key: dcp.BytesStorageMetadata() for key in manifest["objects"]}
    items = {dcp.MetadataIndex(key): item for key, item in manifest["objects"].items()}
    for key, part in tensors.items():
        chunks = manifest["tensors"][key]["chunks"]
        places = [dcp.ChunkStorageMetadata(torch.Size(chunk["offset"]), torch.Size(chunk["shape"])) for chunk in chunks]
        entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype=part.dtype), part.shape, places)
        items.update({dcp.MetadataIndex(key, chunk["offset"]): chunk for chunk in chunks})
    locations = {index: compat.StorageInfo(at["file"], at["start"], at["length"]) for index, at in items.items()}
    index = pickle.dumps(dcp.Metadata(entries, {}, locations, version="1.0.0"), protocol=4)
    with place.create(METADATA) as stream:
        stream.write(seal(index, manifest))  # pickle stops reading at its own end
