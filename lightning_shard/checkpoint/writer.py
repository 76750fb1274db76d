"""Writing a torch.distributed.checkpoint directory, with checksums. See Note [Atomic saves]."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch.distributed.checkpoint import metadata as dcp

from lightning_shard import compat
from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.format import METADATA, CheckpointError, data_file, format_of, seal, with_patches
from lightning_shard.checkpoint.incremental import Changes, History
from lightning_shard.checkpoint.items import Chunk, DataFile, Item, TensorPart
from lightning_shard.comm.mesh import Mesh

CHUNK_BYTES = 16 << 20  # a reader takes a whole chunk for any part of it


class Writers(Protocol):
    """The ranks that save together: a `Channel`, or their background threads."""

    mesh: Mesh

    def broadcast_object(self, point: str, value: Any) -> Any: ...

    def gather_unannounced(self, point: str, value: Any) -> list[Any]: ...

    def raising_on_all(self, point: str) -> AbstractContextManager[None]: ...


def write_directory(
    place: Destination,
    channel: Writers,
    tensors: Mapping[str, TensorPart],
    objects: Mapping[str, Any],
    summary: dict[str, Any],
    history: History | None = None,
) -> None:
    """A collective. Every rank names the same tensors; `objects` are its own; rank 0's `place` and `summary` count.

    With a `history`, only what has changed is written. See Note [Every directory stands alone].
    """
    point, options = "a checkpoint, which all ranks must save", place.options  # each rank keeps its own credentials
    place = channel.broadcast_object(point, place.with_options(None)).with_options(options)
    try:
        with channel.raising_on_all("the checkpoint's directory"), naming(place):
            if channel.mesh.rank == 0:
                place.prepare()
        with channel.raising_on_all("the other ranks to write their shards"), naming(place):
            chunks = list(chunks_of(tensors))
            changes = history.changes(chunks, place, channel.mesh.rank) if history else Changes()
            written, placed, sizes = _write_items(place, channel.mesh.rank, objects, chunks, changes)
        written += [(chunk.key, placed[chunk]) for chunk in chunks]
        gathered = channel.gather_unannounced("the checkpoint's contents", (written, sizes))
        with channel.raising_on_all("the checkpoint to be committed"), naming(place):
            if channel.mesh.rank == 0:
                contents = _contents(place, tensors, gathered)
                _write_metadata(place, tensors, {"format": format_of(contents)} | summary | contents)
                place.commit()
        if history:
            history.record(place, tensors.keys(), changes, placed, sizes)
    finally:
        if channel.mesh.rank == 0:
            place.clean_up()


@contextmanager
def naming(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write {place}: {error}. Any earlier checkpoint there is unchanged.") from error


def chunks_of(tensors: Mapping[str, TensorPart]) -> Iterator[Chunk]:
    for key, part in tensors.items():
        for offset, values in part.pieces:
            if not values.dim():
                yield Chunk(key, (), values.detach())
            elif values.numel():
                height = max(1, CHUNK_BYTES // values[0].nbytes)
                for index, rows in enumerate(values.detach().split(height)):
                    yield Chunk(key, (offset[0] + index * height, *offset[1:]), rows)


def _write_items(
    place: Destination, rank: int, objects: Mapping[str, Any], chunks: Sequence[Chunk], changes: Changes
) -> tuple[list[tuple[str, Item]], dict[Chunk, Item], dict[str, int]]:
    """Returns where the objects are, where the chunks are, and the sizes of this rank's files."""
    written, placed, sizes = [], dict(changes.kept), dict(changes.sizes)

    @contextmanager
    def new_file(label: str) -> Iterator[DataFile]:
        with place.create(name := data_file(label, place.token)) as stream:
            yield (file := DataFile(name, stream))
        sizes[name] = file.size

    whole = [chunk for chunk in chunks if chunk not in placed]
    if objects or whole:
        with new_file(str(rank)) as file:
            written = [(key, file.add_object(value)) for key, value in objects.items()]
            placed |= {chunk: file.add_chunk(chunk) for chunk in whole}
    if changes.rows:  # in a file of their own, so that later checkpoints do not inherit this one's dense weights
        with new_file(f"{rank}.rows") as file:
            for chunk, rows in changes.rows.items():
                patches = [*placed[chunk].get("patches", ()), file.add_patch(chunk, rows)]
                placed[chunk] = placed[chunk] | {"patches": patches}
    return written, placed, sizes


def _contents(
    place: Destination,
    tensors: Mapping[str, TensorPart],
    gathered: Sequence[tuple[list[tuple[str, Item]], dict[str, int]]],
) -> dict[str, Any]:
    """The manifest's index, once it is certain that the files add up to a whole checkpoint."""
    items = [item for own, _ in gathered for item in own]
    sizes = {name: size for _, own in gathered for name, size in own.items()}
    files = {part["file"]: sizes[part["file"]] for _, item in items for part in with_patches(item)}
    _check_stored(place, files)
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


def _check_stored(place: Destination, sizes: Mapping[str, int]) -> None:
    """Raise unless the store has the whole of every file, before the commit replaces a good checkpoint."""
    stored = place.created_sizes(sizes)
    for name, size in sizes.items():
        if name not in stored:
            raise CheckpointError(f"Rank 0 cannot see {name} of {place}. Save to a file system that all hosts share.")
        if stored[name] != size:
            raise OSError(f"{name} was stored with {stored[name]} bytes instead of {size}")


def _write_metadata(place: Destination, tensors: Mapping[str, TensorPart], manifest: dict[str, Any]) -> None:
    entries: dict[str, Any] = {key: dcp.BytesStorageMetadata() for key in manifest["objects"]}
    items = {dcp.MetadataIndex(key): item for key, item in manifest["objects"].items()}
    for key, part in tensors.items():
        chunks = manifest["tensors"][key]["chunks"]
        if any("patches" in chunk for chunk in chunks):  # torch would load the old rows; now it finds the key missing
            continue
        places = [dcp.ChunkStorageMetadata(torch.Size(chunk["offset"]), torch.Size(chunk["shape"])) for chunk in chunks]
        entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype=part.dtype), part.shape, places)
        items.update({dcp.MetadataIndex(key, chunk["offset"]): chunk for chunk in chunks})
    locations = {index: compat.StorageInfo(at["file"], at["start"], at["length"]) for index, at in items.items()}
    index = pickle.dumps(dcp.Metadata(entries, {}, locations, version="1.0.0"), protocol=4)
    with place.create(METADATA) as stream:
        stream.write(seal(index, manifest))  # pickle stops reading at its own end
