"""Writing a torch.distributed.checkpoint directory, with checksums. See Note [Atomic saves]."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch.distributed.checkpoint import metadata as dcp

from lightning_shard import compat
from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.format import (
    METADATA,
    CheckpointError,
    data_file,
    explaining_write_errors,
    format_of,
    incomplete_tensor,
    seal,
    with_patches,
)
from lightning_shard.checkpoint.incremental import Changes, SaveHistory
from lightning_shard.checkpoint.items import Chunk, DataFile, Item, TensorPart
from lightning_shard.checkpoint.payload import ALL_RANKS_SAVE, Payload
from lightning_shard.comm.mesh import Mesh

CHUNK_BYTES = 16 << 20  # a reader takes a whole chunk for any part of it

T = TypeVar("T")


class Writers(Protocol):
    """The ranks that save together: a `Channel`, or their background threads."""

    @property
    def mesh(self) -> Mesh: ...

    def broadcast_object(self, point: str, value: T) -> T: ...

    def gather_unannounced(self, point: str, value: T) -> list[T]: ...

    def raising_on_all(self, point: str) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class _RankIndex:
    """Where one rank has put its items. Rank 0 merges these into the manifest."""

    objects: dict[str, Item]
    chunks: list[tuple[str, Item]]  # each with its tensor's key
    file_sizes: dict[str, int]


def write_directory(
    destination: Destination, payload: Payload, writers: Writers, history: SaveHistory | None = None
) -> None:
    """A collective, in which rank 0's `destination` counts.

    With a `history`, only what has changed is written. See Note [Incremental checkpoints share files].
    """
    rank = writers.mesh.rank
    own_options = destination.options  # credentials do not travel between ranks
    destination = writers.broadcast_object(ALL_RANKS_SAVE, destination.with_options(None)).with_options(own_options)
    try:
        with writers.raising_on_all("the checkpoint's directory"), explaining_write_errors(destination):
            if rank == 0:
                destination.prepare()

        with writers.raising_on_all("the other ranks to write their shards"), explaining_write_errors(destination):
            chunks = list(chunks_of(payload.tensors))
            changes = Changes() if history is None else history.inherit(chunks, destination, rank)
            index, items = _write_items(destination, rank, payload.objects, chunks, changes)

        indexes = writers.gather_unannounced("the checkpoint's contents", index)
        with writers.raising_on_all("the checkpoint to be committed"), explaining_write_errors(destination):
            if rank == 0:
                manifest = _manifest(payload, indexes)
                _check_stored(destination, manifest["files"])
                _write_metadata(destination, payload.tensors, manifest)
                destination.commit()

        if history is not None:
            history.record(destination, payload.tensors.keys(), changes, items, index.file_sizes)
    finally:
        if rank == 0:
            destination.clean_up()


def chunks_of(tensors: Mapping[str, TensorPart]) -> Iterator[Chunk]:
    """This rank's pieces of the tensors, cut along their first dimension into at most `CHUNK_BYTES`, or one row."""
    for key, part in tensors.items():
        for offset, values in part.pieces:
            if values.dim() == 0:
                yield Chunk(key, (), values.detach())
            elif values.numel():
                height = max(1, CHUNK_BYTES // values[0].nbytes)
                for index, rows in enumerate(values.detach().split(height)):
                    first_row = offset[0] + index * height
                    yield Chunk(key, (first_row, *offset[1:]), rows)


def _write_items(
    destination: Destination, rank: int, objects: Mapping[str, object], chunks: Sequence[Chunk], changes: Changes
) -> tuple[_RankIndex, dict[Chunk, Item]]:
    """Write this rank's data files. Returns its index, and the same items by chunk."""
    object_items: dict[str, Item] = {}
    chunk_items = dict(changes.inherited)
    file_sizes = dict(changes.shared_sizes)

    whole_chunks = [chunk for chunk in chunks if chunk not in changes.inherited]
    if objects or whole_chunks:
        name = data_file(str(rank), destination.token)
        with destination.create(name) as stream:
            file = DataFile(name, stream)
            for key, value in objects.items():
                object_items[key] = file.add_object(value)
            for chunk in whole_chunks:
                chunk_items[chunk] = file.add_chunk(chunk)
        file_sizes[name] = file.size

    # Patches get a file of their own, so that later checkpoints do not inherit this one's dense weights with them.
    if changes.changed_rows:
        name = data_file(f"{rank}.rows", destination.token)
        with destination.create(name) as stream:
            file = DataFile(name, stream)
            for chunk, rows in changes.changed_rows.items():
                item = chunk_items[chunk]
                patches = [*item.get("patches", ()), file.add_patch(chunk, rows)]
                chunk_items[chunk] = item | {"patches": patches}
        file_sizes[name] = file.size

    index = _RankIndex(object_items, [(chunk.key, chunk_items[chunk]) for chunk in chunks], file_sizes)
    return index, chunk_items


def _manifest(payload: Payload, indexes: Sequence[_RankIndex]) -> dict[str, Any]:
    """Raises unless the ranks' chunks add up to every tensor."""
    objects: dict[str, Item] = {}
    chunks: dict[str, list[Item]] = {key: [] for key in payload.tensors}
    files: dict[str, int] = {}  # without those that were shared and then not used
    for index in indexes:
        objects |= index.objects
        items = list(index.objects.values())
        for key, item in index.chunks:
            if key not in chunks:
                raise incomplete_tensor(key)
            chunks[key].append(item)
            items.append(item)
        for item in items:
            for part in with_patches(item):
                files[part["file"]] = index.file_sizes[part["file"]]

    tensors = {key: _tensor_entry(key, part, chunks[key]) for key, part in payload.tensors.items()}
    contents = {"files": files, "objects": objects, "tensors": tensors}
    return {"format": format_of(contents), **payload.summary, **contents}


def _tensor_entry(key: str, part: TensorPart, chunks: list[Item]) -> dict[str, object]:
    elements = sum(torch.Size(chunk["shape"]).numel() for chunk in chunks)
    if elements != part.shape.numel():
        raise incomplete_tensor(key)
    dtype = str(part.dtype).removeprefix("torch.")
    entry: dict[str, object] = {"dtype": dtype, "shape": list(part.shape), "chunks": chunks}
    if list(part.dim_order) != sorted(part.dim_order):
        entry["dim_order"] = list(part.dim_order)
    return entry


def _check_stored(destination: Destination, sizes: Mapping[str, int]) -> None:
    """Raise unless the store has the whole of every file, before the commit replaces a good checkpoint."""
    stored = destination.created_sizes(sizes)
    for name, size in sizes.items():
        if name not in stored:
            raise CheckpointError(
                f"Rank 0 cannot see {name} of {destination}. Save to a file system that all hosts share."
            )
        if stored[name] != size:
            raise OSError(f"{name} was stored with {stored[name]} bytes instead of {size}")


def _write_metadata(destination: Destination, tensors: Mapping[str, TensorPart], manifest: dict[str, Any]) -> None:
    """Write the index for torch.distributed.checkpoint, followed by the manifest.

    See Note [Only the JSON index is read].
    """
    entries: dict[str, dcp.TensorStorageMetadata | dcp.BytesStorageMetadata] = {}
    items: dict[dcp.MetadataIndex, Item] = {}
    for key, item in manifest["objects"].items():
        entries[key] = dcp.BytesStorageMetadata()
        items[dcp.MetadataIndex(key)] = item
    for key, part in tensors.items():
        chunks = manifest["tensors"][key]["chunks"]
        if any("patches" in chunk for chunk in chunks):
            continue  # torch knows no patches. It is better that it misses the key than that it loads old rows
        boxes = [dcp.ChunkStorageMetadata(torch.Size(chunk["offset"]), torch.Size(chunk["shape"])) for chunk in chunks]
        entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype=part.dtype), part.shape, boxes)
        for chunk in chunks:
            items[dcp.MetadataIndex(key, chunk["offset"])] = chunk
    locations = {key: compat.StorageInfo(item["file"], item["start"], item["length"]) for key, item in items.items()}
    torch_index = pickle.dumps(dcp.Metadata(entries, {}, locations, version="1.0.0"), protocol=4)
    with destination.create(METADATA) as stream:
        stream.write(seal(torch_index, manifest))  # pickle stops reading at its own end
