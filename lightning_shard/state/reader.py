"""Reading a checkpoint directory, with every byte checked and no process group. docs/checkpoints.md has the format."""

from __future__ import annotations

import io
import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from lightning_shard.plan.placement import overlap

FORMAT = 1
METADATA = ".metadata"
MANIFEST = "lightning_shard"
DIGEST_BYTES = 8

_METADATA_NAMES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "StorageMeta", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written or read."""


class _MetadataUnpickler(pickle.Unpickler):
    """torch.distributed.checkpoint reads `.metadata` with plain pickle, which runs whatever the file says."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which has no place in it")
        return super().find_class(module, name)


class Reader:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        self.metadata = self._read_metadata()
        self.manifest: dict[str, Any] = self.metadata.planner_data[MANIFEST]
        for name, size in self.manifest["files"].items():
            file = self.directory / name
            if not file.is_file():
                raise CheckpointError(f"The checkpoint file {file} is missing.")
            if file.stat().st_size != size:
                raise CheckpointError(f"The checkpoint file {file} has {file.stat().st_size} bytes instead of {size}.")

    def _read_metadata(self) -> Metadata:
        file = self.directory / METADATA
        if not file.is_file():
            raise CheckpointError(f"{self.directory} is not a checkpoint directory: {file} is missing.")
        data = file.read_bytes()
        if xxhash.xxh3_64_digest(data[:-DIGEST_BYTES]) != data[-DIGEST_BYTES:]:
            raise CheckpointError(f"{file} is damaged or was not written by lightning-shard: its checksum is wrong.")
        try:
            metadata = _MetadataUnpickler(io.BytesIO(data)).load()
            version = metadata.planner_data[MANIFEST]["format"]
        except Exception as error:
            raise CheckpointError(
                f"{file} cannot be read: {error}. A newer lightning-shard may have written it."
            ) from error
        if version > FORMAT:
            raise CheckpointError(
                f"{file} has format version {version}, and this lightning-shard reads up to {FORMAT}. Upgrade it."
            )
        return metadata

    def __contains__(self, key: str) -> bool:
        return key in self.metadata.state_dict_metadata

    def item(self, index: MetadataIndex) -> io.BytesIO:
        where = self.metadata.storage_data[index]
        file = self.directory / where.relative_path
        with file.open("rb") as stream:
            stream.seek(where.offset)
            data = stream.read(where.length)
        if xxhash.xxh3_64_hexdigest(data) != self.manifest["checksums"][where.relative_path][where.offset]:
            raise CheckpointError(f"The checkpoint file {file} is damaged: the checksum of '{index.fqn}' is wrong.")
        return io.BytesIO(data)

    def load_object(self, key: str, weights_only: bool) -> Any:
        try:
            return torch.load(self.item(MetadataIndex(key)), map_location="cpu", weights_only=weights_only)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{self.directory} holds objects whose loading could run code. If you trust it, pass "
                f"weights_only=False. {error}"
            ) from error

    def verify(self) -> None:
        for index in self.metadata.storage_data:
            self.item(index)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still on disk. `load()` gives all of it."""

    reader: Reader
    key: str
    shape: torch.Size

    @property
    def _stored(self) -> TensorStorageMetadata:
        stored = self.reader.metadata.state_dict_metadata[self.key]
        assert isinstance(stored, TensorStorageMetadata)
        return stored

    @property
    def dtype(self) -> torch.dtype:
        return self._stored.properties.dtype

    def load(self) -> Tensor:
        whole = torch.empty(self._stored.size, dtype=self.dtype, device="cpu")
        self._read(whole, [range(size) for size in whole.shape])
        return whole.view(self.shape)

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        if self._stored.size == self.shape:
            self._read(target, [rows, cols][: target.dim()])
        else:  # it was saved flattened, as a partitioned dense parameter
            target.copy_(self.load()[rows.start : rows.stop, cols.start : cols.stop])

    def _read(self, target: Tensor, wanted: list[range]) -> None:
        filled = 0
        for chunk in self._stored.chunks:
            held = [range(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True)]
            common = [overlap(*spans) for spans in zip(held, wanted, strict=True)]
            if all(common):
                data = torch.load(self.reader.item(MetadataIndex(self.key, chunk.offsets)), weights_only=True)
                filled += target[_within(wanted, common)].copy_(data[_within(held, common)]).numel()
        if filled != target.numel():
            raise CheckpointError(f"{self.reader.directory} holds only part of '{self.key}'.")


def _within(outer: list[range], inner: list[range]) -> tuple[slice, ...]:
    return tuple(
        slice(part.start - span.start, part.stop - span.start) for span, part in zip(outer, inner, strict=True)
    )
