"""Reading a checkpoint directory, with every byte checked and no process group. docs/checkpoints.md has the format.

Note [The manifest]
`.metadata` starts with the pickle that torch.distributed.checkpoint reads, and ends with the same index as JSON. Only
the JSON is read here: a pickle can run code, and names classes that a later torch may move.
"""

from __future__ import annotations

import io
import json
import math
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from lightning_shard.plan.placement import overlap

FORMAT = 1
METADATA = ".metadata"

Piece = tuple[tuple[int, ...], Tensor]  # a box of a larger tensor: where it starts, and its values


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written or read."""


def seal(index: bytes, manifest: Mapping[str, Any]) -> bytes:
    """The contents of `.metadata`. Every format ends this way, so that any release can tell the version."""
    text = json.dumps(manifest, separators=(",", ":")).encode()
    data = index + text + len(text).to_bytes(8, "little")
    return data + xxhash.xxh3_64_digest(data)


def _read_manifest(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise CheckpointError(f"{file.parent} is not a checkpoint directory: {file} is missing.")
    data = file.read_bytes()
    if xxhash.xxh3_64_digest(data[:-8]) != data[-8:]:
        raise CheckpointError(f"{file} is damaged or was not written by lightning-shard: its checksum is wrong.")
    manifest = json.loads(data[-16 - int.from_bytes(data[-16:-8], "little") : -16])
    if manifest["format"] > FORMAT:
        raise CheckpointError(
            f"{file} has format version {manifest['format']}, and this lightning-shard reads up to {FORMAT}. "
            "Upgrade it."
        )
    return manifest


class Reader:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).resolve()  # a link such as last.ckpt may move on while this reads
        self.manifest = _read_manifest(self.directory / METADATA)
        self._buffer = bytearray()
        for name, size in self.manifest["files"].items():
            file = self.directory / name
            if not file.is_file():
                raise CheckpointError(f"The checkpoint file {file} is missing.")
            if file.stat().st_size != size:
                raise CheckpointError(f"The checkpoint file {file} has {file.stat().st_size} bytes instead of {size}.")

    def read(self, key: str, item: Mapping[str, Any]) -> memoryview:
        """An item's bytes, which last until the next call."""
        if len(self._buffer) < item["length"]:
            self._buffer = bytearray(item["length"])
        file, data = self.directory / item["file"], memoryview(self._buffer)[: item["length"]]
        with file.open("rb") as stream:
            stream.seek(item["start"])
            count = stream.readinto(data)
        if count != len(data) or xxhash.xxh3_64_hexdigest(data) != item["checksum"]:
            raise CheckpointError(f"The checkpoint file {file} is damaged: the checksum of '{key}' is wrong.")
        return data

    def load_object(self, key: str, weights_only: bool) -> Any:
        data = io.BytesIO(self.read(key, self.manifest["objects"][key]))
        try:
            return torch.load(data, map_location="cpu", weights_only=weights_only)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{self.directory} holds objects whose loading could run code. If you trust it, pass "
                f"weights_only=False. {error}"
            ) from error

    def tensor(self, key: str) -> StoredTensor:
        entry = self.manifest["tensors"][key]
        dtype = vars(torch).get(entry["dtype"])
        if not isinstance(dtype, torch.dtype):
            raise CheckpointError(f"'{key}' in {self.directory} has dtype {entry['dtype']}, which this torch lacks.")
        return StoredTensor(self, key, torch.Size(entry["shape"]), dtype)

    def verify(self) -> int:
        """Read every item, and return their count."""
        items = list(self.manifest["objects"].items())
        items += [(key, chunk) for key, entry in self.manifest["tensors"].items() for chunk in entry["chunks"]]
        for key, item in items:
            self.read(key, item)
        return len(items)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still on disk. `load()` gives all of it."""

    reader: Reader
    key: str
    shape: torch.Size
    dtype: torch.dtype

    def load(self, out: Tensor | None = None) -> Tensor:
        order = self.reader.manifest["tensors"][self.key].get("dim_order")
        if out is None or order is not None:
            out = torch.empty_permuted(self.shape, order or [*range(len(self.shape))], dtype=self.dtype, device="cpu")
        self._fill((0,) * len(self.shape), out)
        return out

    def load_flat(self, part: range) -> Tensor:
        """A stretch of the flattened tensor."""
        flat = torch.empty(len(part), dtype=self.dtype, device="cpu")
        for offset, box in boxes(self.shape, part.start, flat):
            self._fill(offset, box)
        return flat

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        self._fill((rows.start, cols.start)[: target.dim()], target)

    def _fill(self, offset: tuple[int, ...], target: Tensor) -> None:
        wanted, filled = _spans(offset, target.shape), 0
        for chunk in self.reader.manifest["tensors"][self.key]["chunks"]:
            held = _spans(chunk["offset"], chunk["shape"])
            common = [overlap(*spans) for spans in zip(held, wanted, strict=True)]
            if all(common):
                data = self.reader.read(self.key, chunk)[chunk["values"] :]
                values = torch.frombuffer(data, dtype=self.dtype, count=math.prod(chunk["shape"])).view(chunk["shape"])
                filled += target[_within(wanted, common)].copy_(values[_within(held, common)]).numel()
        if filled != target.numel():
            raise CheckpointError(f"{self.reader.directory} holds only part of '{self.key}'.")


def boxes(shape: Sequence[int], start: int, flat: Tensor) -> Iterator[Piece]:
    """`flat`, which lies at `start` in a flattened tensor of `shape`, as views that are boxes of that tensor."""
    if not shape:
        yield from (((), value) for value in flat)
        return
    width = math.prod(shape[1:])
    while len(flat):
        row, within = divmod(start, width)
        if within == 0 and len(flat) >= width:
            count = len(flat) - len(flat) % width
            yield (row, *[0] * len(shape[1:])), flat[:count].view(-1, *shape[1:])
        else:
            count = min(len(flat), width - within)
            for offset, box in boxes(shape[1:], within, flat[:count]):
                yield (row, *offset), box.unsqueeze(0)
        start, flat = start + count, flat[count:]


def _spans(offset: Sequence[int], shape: Sequence[int]) -> list[range]:
    return [range(start, start + size) for start, size in zip(offset, shape, strict=True)]


def _within(outer: list[range], inner: list[range]) -> tuple[slice, ...]:
    return tuple(
        slice(part.start - span.start, part.stop - span.start) for span, part in zip(outer, inner, strict=True)
    )
