"""Reading a checkpoint directory, with every byte checked. It needs no process group."""

from __future__ import annotations

import io
import json
import math
import os
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch
import xxhash
from torch import Tensor

from lightning_shard.checkpoint.destinations import Destination, destination_for
from lightning_shard.checkpoint.folders import refuse_folder_of_checkpoints
from lightning_shard.checkpoint.format import FORMAT, METADATA, ROW_NUMBER, CheckpointError, Piece, with_patches
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.plan.placement import overlap

_MOST_HELD = 64  # open files
_ATTEMPTS = 20


class Replaced(CheckpointError):
    """Another job saved to the same path while this one was reading it."""


def files_to_check(files: Sequence[str], rank: int, ranks: int) -> Sequence[str]:
    """The files whose sizes this rank checks. Many are shared out among the ranks, so that each is looked up once."""
    return files if len(files) <= _MOST_HELD else files[rank::ranks]


class Reader:
    """Keeps a checkpoint's files open, if they are few and local, so that it stays readable when it is replaced."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        channel: Channel | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        """With a `channel` it is a collective, in which rank 0 alone reads `.metadata`.

        `directory` is a path or a URL, and `storage_options` go to the URL's fsspec back end.
        """
        channel = channel or Channel(Mesh())
        self._buffer = bytearray()
        self._held: dict[str, BinaryIO] = {}
        weakref.finalize(self, _close_all, self._held)
        for _ in range(_ATTEMPTS):
            is_current = self._open(directory, storage_options, channel)
            if all(channel.all_gather_int("the checkpoint's files", is_current)):
                return
        raise Replaced(f"{directory} was replaced {_ATTEMPTS} times while it was opened. Another job is saving there.")

    def __getstate__(self) -> dict[str, object]:
        """A hook may copy the checkpoint, whose `StoredTensor`s refer to this."""
        return vars(self) | {"_held": {}, "_buffer": bytearray()}

    def _open(
        self, path: str | os.PathLike[str], storage_options: Mapping[str, object] | None, channel: Channel
    ) -> bool:
        """Returns False if the checkpoint was replaced meanwhile."""
        self.close()
        directory = destination_for(path, storage_options)
        compressed = b""
        with channel.raising_on_all("the checkpoint's index"):
            directory = directory.resolved()  # a link may move on while this reads
            if channel.mesh.rank == 0:
                try:
                    compressed = zlib.compress(directory.manifest_text(), 1)
                except CheckpointError:
                    refuse_folder_of_checkpoints(path, storage_options)
                    raise
        message = (directory.with_options(None), compressed)
        found, compressed = channel.broadcast_object("the checkpoint's index", message)
        self.directory: Destination = found.with_options(directory.options)  # each rank keeps its own credentials
        self.manifest = json.loads(zlib.decompress(compressed))
        if self.manifest["format"] > FORMAT:
            raise CheckpointError(
                f"{self.directory}/{METADATA} has format version {self.manifest['format']}, and this lightning-shard "
                f"reads up to {FORMAT}. Upgrade it."
            )
        sizes = self.manifest["files"]
        is_current = True
        with channel.raising_on_all("the other ranks to open the checkpoint"):
            try:
                for name in files_to_check(list(sizes), channel.mesh.rank, channel.mesh.size):
                    self._check_file(name, sizes[name], hold=len(sizes) <= _MOST_HELD)
            except Replaced:
                is_current = False
        return is_current

    def _check_file(self, name: str, expected: int, hold: bool) -> None:
        with self._explaining(name) as file, ExitStack() as stack:
            stream = stack.enter_context(self.directory.open(name))
            size = stream.seek(0, os.SEEK_END)
            if size != expected:
                raise CheckpointError(f"The checkpoint file {file} has {size} bytes instead of {expected}.")
            if hold:
                self._held[name] = stream
                stack.pop_all()

    @contextmanager
    def _explaining(self, name: str) -> Iterator[str]:
        """Turn the errors from using a data file into ones that name it. Gives the file's full name."""
        file = f"{self.directory}/{name}"
        try:
            yield file
        except (FileNotFoundError, IsADirectoryError):
            if name not in json.loads(self.directory.manifest_text())["files"]:
                raise Replaced(f"Another job saved over {self.directory} while it was read. Try again.") from None
            raise CheckpointError(f"The checkpoint file {file} is missing.") from None
        except OSError as error:
            raise CheckpointError(f"Cannot read the checkpoint file {file}: {error}") from error

    def close(self) -> None:
        """Let go of the files. Later reads open them again."""
        _close_all(self._held)

    def read(self, key: str, item: Mapping[str, Any]) -> memoryview:
        """An item's bytes, which last until the next call."""
        if len(self._buffer) < item["length"]:
            self._buffer = bytearray(item["length"])
        return self._read_into(memoryview(self._buffer)[: item["length"]], key, item)

    def _read_into(self, data: memoryview, key: str, item: Mapping[str, Any]) -> memoryview:
        name = item["file"]
        with self._explaining(name) as file, ExitStack() as stack:
            stream = self._held.get(name)
            if stream is None:
                stream = stack.enter_context(self.directory.open(name))
            stream.seek(item["start"])
            count = stream.readinto(data)  # type: ignore[attr-defined]
            if count != len(data) or xxhash.xxh3_64_hexdigest(data) != item["checksum"]:
                raise CheckpointError(f"The checkpoint file {file} is damaged: the checksum of '{key}' is wrong.")
        return data

    def read_chunk(self, key: str, chunk: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
        """A chunk's values with its patches applied, which last until the next read."""
        size = math.prod(chunk["shape"]) * dtype.itemsize
        data = self.read(key, chunk)[chunk["values"] :][:size]
        for patch in chunk.get("patches", ()):
            one_row = np.dtype((np.void, size // chunk["shape"][0]))
            # A patch has the numbers of the rows that changed, and then their values.
            patch_data = self._read_into(memoryview(bytearray(patch["length"])), key, patch)
            row_numbers = np.frombuffer(patch_data, ROW_NUMBER, patch["rows"])
            np.frombuffer(data, one_row)[row_numbers] = np.frombuffer(patch_data, one_row, offset=row_numbers.nbytes)
        return torch.frombuffer(data, dtype=dtype).view(chunk["shape"])

    def load_object(self, key: str, weights_only: bool | None) -> Any:
        """For `weights_only`, None is torch's default: True, unless the environment says otherwise."""
        data = io.BytesIO(self.read(key, self.manifest["objects"][key]))
        try:
            return torch.load(data, map_location="cpu", weights_only=weights_only)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{self.directory} holds objects whose loading could run code. If you trust it, pass "
                f"weights_only=False. Before Lightning 2.6, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 to resume. {error}"
            ) from error

    def tensor(self, key: str) -> StoredTensor:
        entry = self.manifest["tensors"][key]
        dtype = vars(torch).get(entry["dtype"])
        if not isinstance(dtype, torch.dtype):
            raise CheckpointError(f"'{key}' in {self.directory} has dtype {entry['dtype']}, which this torch lacks.")
        return StoredTensor(self, key, torch.Size(entry["shape"]), dtype)

    def _items(self) -> list[tuple[str, Mapping[str, Any]]]:
        items = list(self.manifest["objects"].items())
        for key, entry in self.manifest["tensors"].items():
            for chunk in entry["chunks"]:
                items += [(key, item) for item in with_patches(chunk)]
        return items

    @property
    def item_bytes(self) -> int:
        """What `verify` reads. An incremental checkpoint's files also hold bytes that only earlier ones use."""
        return sum(item["length"] for _, item in self._items())

    def verify(self, on_item: Callable[[int], object] | None = None) -> int:
        """Read every item, and return their count. `on_item` gets each one's bytes, which add up to `item_bytes`."""
        items = self._items()
        for key, item in items:
            self.read(key, item)
            if on_item is not None:
                on_item(item["length"])
        return len(items)


def _close_all(streams: dict[str, BinaryIO]) -> None:
    while streams:
        streams.popitem()[1].close()


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still on disk. `load()` gives all of it."""

    reader: Reader
    key: str
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def load(self, out: Tensor | None = None, on_bytes: Callable[[int], object] | None = None) -> Tensor:
        """Read all of it, into `out` if that is given and the saved tensor had the usual order in memory.

        `on_bytes` is told of the bytes of each chunk, for a progress bar.
        """
        order = self.reader.manifest["tensors"][self.key].get("dim_order")
        if order is not None:
            out = torch.empty_permuted(self.shape, order, dtype=self.dtype, device="cpu")
        elif out is None:
            out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self._fill((0,) * len(self.shape), out, on_bytes)
        return out

    def load_flat(self, part: range) -> Tensor:
        """A stretch of the flattened tensor."""
        flat = torch.empty(len(part), dtype=self.dtype, device="cpu")
        for offset, box in boxes(self.shape, part.start, flat):
            self._fill(offset, box)
        return flat

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        self._fill((rows.start, cols.start)[: target.dim()], target)

    def _fill(self, offset: tuple[int, ...], target: Tensor, on_bytes: Callable[[int], object] | None = None) -> None:
        """Read the box that starts at `offset` and has the shape of `target`. Every load comes down to this."""
        wanted = _spans(offset, target.shape)
        filled = 0
        for chunk in self.reader.manifest["tensors"][self.key]["chunks"]:
            stored = _spans(chunk["offset"], chunk["shape"])
            common = [overlap(*spans) for spans in zip(stored, wanted, strict=True)]
            if not all(common):
                continue
            values = self.reader.read_chunk(self.key, chunk, self.dtype)[_within(stored, common)]
            target[_within(wanted, common)].copy_(values)
            filled += values.numel()
            if on_bytes is not None:
                on_bytes(values.nbytes)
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
        if within == 0 and len(flat) >= width:  # whole rows
            count = len(flat) - len(flat) % width
            yield (row, *[0] * len(shape[1:])), flat[:count].view(-1, *shape[1:])
        else:  # a part of one row
            count = min(len(flat), width - within)
            for offset, box in boxes(shape[1:], within, flat[:count]):
                yield (row, *offset), box.unsqueeze(0)
        start += count
        flat = flat[count:]


def _spans(offset: Sequence[int], shape: Sequence[int]) -> list[range]:
    return [range(start, start + size) for start, size in zip(offset, shape, strict=True)]


def _within(outer: list[range], inner: list[range]) -> tuple[slice, ...]:
    """The index of the box `inner` in a tensor that holds the box `outer`."""
    return tuple(
        slice(part.start - span.start, part.stop - span.start) for span, part in zip(outer, inner, strict=True)
    )
