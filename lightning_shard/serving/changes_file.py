"""Writing and reading what differs between two checkpoints. docs/files.md describes the file, which is stored data."""

from __future__ import annotations

import json
import os
import pickle
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_shard.checkpoint import contents, files
from lightning_shard.checkpoint.files import Location, StorageOptions, identity
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.mismatches import listed
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.checkpoint.saved_table import is_bookkeeping
from lightning_shard.keyed.entries import SETTINGS
from lightning_shard.serving.export import bits_for, check_file_target, tables_to_quantize
from lightning_shard.serving.fingerprints import Fingerprints
from lightning_shard.serving.packed_rows import packed_width
from lightning_shard.serving.quantized_file import checksum, pack_rows
from lightning_shard.serving.safetensors_writer import (
    BLOCK_BYTES,
    bytes_of,
    check_storable,
    flat_bytes,
    read_block,
    write_safetensors,
)

FORMAT = 1
IDS, ROWS = ":ids", ":rows"  # the ends of the stored tensors' names

_Array = Tensor | StoredTensor
_FULL_FILE = "Publish a full file with `consolidate` instead."


def export_changes(
    before: Location,
    after: Location,
    file: Location,
    quantize: str | None = None,
    *,
    tables: Sequence[str] | None = None,
    weights_only: bool = True,
    storage_options: StorageOptions = None,
    target_options: StorageOptions = None,
) -> None:
    """Write the file with which `apply_changes` takes a module from the weights of `before` to those of `after`.

    It needs no process group, and holds a block of each tensor at a time. All three places may be fsspec URLs.

    Args:
        before: The checkpoint whose weights the server has: a directory, a .ckpt or a .safetensors.
        after: A later checkpoint, with the same names and shapes.
        file: What to write. Its name ends in `.safetensors`.
        quantize: int8 or int4, for a module from `load_quantized`.
        tables: The names of the tables to quantize, as they were given to `consolidate`.
        weights_only: As in `torch.load`: pass False if the checkpoints hold your own classes and you trust them.
        storage_options: For the URLs' file system.
        target_options: For that of `file`, if it needs others.
    """
    bits = bits_for(quantize, tables)
    if target_options is None:
        target_options = storage_options
    if not os.fspath(file).endswith(".safetensors"):
        raise ValueError(f"Changes are written as safetensors, so the name must end in .safetensors, unlike {file}.")
    for source in (before, after):
        check_file_target(source, file, target_options)

    with (
        files.opened(before, weights_only, storage_options) as old,
        files.opened(after, weights_only, storage_options) as new,
        files.publishing(file, target_options) as staged,
        tempfile.TemporaryDirectory(dir=staged.parent) as folder,
    ):
        pairs = _comparable(old.state, new.state, f"{before} and {after}")
        quantized = () if bits is None else tables_to_quantize(new, tables, after)
        settings = {key: contents.load_tensors(new.state[key]).tolist() for key in settings_keys(new.state)}
        try:
            entries, stored = _compare_all(pairs, dict.fromkeys(quantized, bits), Path(folder))
            index = {"format": FORMAT, "tensors": entries, "settings": settings}
            index["checksum"] = checksum(stored, index)
            write_safetensors(stored, {files.CHANGES: json.dumps(index)}, staged)
        except OSError as error:
            raise CheckpointError(f"Cannot write {file}; check the free space. {error}") from error


def read_changes(file: Location, storage_options: StorageOptions) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The index and the tensors, checked against their checksum."""
    loaded = {} if files.is_directory(file, storage_options) else files.load_file(file, True, storage_options)
    if files.CHANGES not in loaded:
        raise ValueError(f"{file} holds no changes. Make a file that does with `export_changes`.")
    with files.naming_errors(f"read the index of {file}"):
        index = json.loads(loaded[files.CHANGES])
        if index["format"] > FORMAT:
            raise CheckpointError(
                f"{file} has format version {index['format']}, and this lightning-shard reads up to {FORMAT}. "
                "Upgrade it."
            )
        if index.pop("checksum") != checksum(loaded["state_dict"], index):
            raise CheckpointError(f"{file} is damaged: its checksum is wrong.")
    return index, loaded["state_dict"]


def settings_keys(state: Mapping[str, object]) -> list[str]:
    """Those of keyed tables. They are compared by their meaning, since their bits can vary by processor."""
    return [key for key in state if key.rpartition(".")[2] == SETTINGS and is_bookkeeping(key, state)]


def _comparable(old: Mapping[str, Any], new: Mapping[str, Any], label: str) -> dict[str, tuple[_Array, _Array]]:
    """Both states' tensors, by key. Raises unless changing their values would turn one state into the other."""
    left_out = {*settings_keys(old), *settings_keys(new)}
    if lone := sorted((old.keys() ^ new.keys()) - left_out):
        raise ValueError(f"{label} are of different models: only one has {listed(lone)}. {_FULL_FILE}")
    pairs = {}
    for key, later in new.items():
        if key in left_out:
            continue
        earlier = old[key]
        if not isinstance(earlier, _Array) or not isinstance(later, _Array):
            if pickle.dumps(contents.load_tensors(earlier)) != pickle.dumps(contents.load_tensors(later)):
                raise ValueError(f"{label} differ in '{key}', which is no tensor. {_FULL_FILE}")
            continue
        if earlier.shape != later.shape:
            shapes = f"{tuple(earlier.shape)} and {tuple(later.shape)}"
            raise ValueError(f"{label} have '{key}' in the shapes {shapes}, and a module cannot grow. {_FULL_FILE}")
        if earlier.dtype != later.dtype and not (earlier.dtype.is_floating_point and later.dtype.is_floating_point):
            raise ValueError(f"{label} have '{key}' as {earlier.dtype} and as {later.dtype}. {_FULL_FILE}")
        check_storable({key: later})
        pairs[key] = earlier, later
    return pairs


def _compare_all(
    pairs: Mapping[str, tuple[_Array, _Array]], bits_by_table: Mapping[object, int | None], folder: Path
) -> tuple[dict[str, dict[str, Any]], dict[str, Tensor]]:
    """The index's entry for each key, and the tensors to store, which are mapped from files in `folder`."""
    entries: dict[str, dict[str, Any]] = {}
    stored: dict[str, Tensor] = {}
    first_keys: dict[object, str] = {}  # tied weights are compared and stored once
    with files.progress(sum(later.nbytes for _, later in pairs.values()), "Comparing") as bar:
        for key, (earlier, later) in pairs.items():
            first_key = first_keys.setdefault((identity(earlier), identity(later)), key)
            if first_key != key:
                entries[key] = entries[first_key]
                continue
            bits = bits_by_table.get(identity(later))
            changes = _Changes(later, bits, folder / str(len(entries)))
            changes.compare(key, _with_rows(earlier), _with_rows(later), bar)
            entries[key] = {
                "shape": list(later.shape),
                "bits": bits,
                "before": changes.before.by_form(),
                "after": changes.after.by_form(),
                "stored_as": key if changes.count else None,
            }
            stored |= changes.tensors(key)
    return entries, stored


def _with_rows(tensor: _Array) -> _Array:
    """A scalar counts as one row."""
    return tensor if tensor.shape else contents.load_tensors(tensor).reshape(1)


class _Changes:
    """One tensor's changed rows and their ids. They wait in files, since every row may have changed."""

    def __init__(self, tensor: _Array, bits: int | None, stem: Path) -> None:
        self.count = 0
        self._bits = bits
        self._height = tensor.shape[0] if tensor.shape else 1
        self._row_shape = tuple(tensor.shape[1:]) if bits is None else (packed_width(tensor.shape[1], bits),)
        self._dtype = tensor.dtype if bits is None else torch.uint8
        self._id_dtype = torch.int32 if self._height < 2**31 else torch.int64
        self._ids_file = stem.with_suffix(".ids")
        self._rows_file = stem.with_suffix(".rows")
        self.before = Fingerprints(self._dtype)
        self.after = Fingerprints(self._dtype)

    def compare(self, key: str, earlier: _Array, later: _Array, bar: files.Bar) -> None:
        with self._ids_file.open("wb") as ids_stream, self._rows_file.open("wb") as rows_stream:
            for span in files.blocks(later, bar, BLOCK_BYTES):
                old = read_block(earlier, span)
                new = read_block(later, span)
                if self._bits is not None:
                    old = pack_rows(key, old, self._bits, span.start)
                    new = pack_rows(key, new, self._bits, span.start)
                self.before.update(old)
                self.after.update(new)
                changed = _differing_rows(old, new)
                self.count += len(changed)
                ids_stream.write(bytes_of((changed + span.start).to(self._id_dtype)))
                rows_stream.write(bytes_of(new[changed]))

    def tensors(self, key: str) -> dict[str, Tensor]:
        if not self.count:
            return {}
        tensors = {key + ROWS: _mapped(self._rows_file, self._dtype).view(self.count, *self._row_shape)}
        if self.count < self._height:
            tensors[key + IDS] = _mapped(self._ids_file, self._id_dtype)
        return tensors


def _differing_rows(old: Tensor, new: Tensor) -> Tensor:
    """By their bits, so that a NaN equals itself and the sign of a zero counts."""
    dtype = torch.promote_types(old.dtype, new.dtype) if old.dtype != new.dtype else new.dtype
    shape = (len(new), new.shape[1:].numel() * dtype.itemsize)
    first, second = (flat_bytes(block.to(dtype)).view(shape) for block in (old, new))
    return (first != second).any(1).nonzero().squeeze(1)


def _mapped(file: Path, dtype: torch.dtype) -> Tensor:
    return torch.from_file(str(file), size=file.stat().st_size // dtype.itemsize, dtype=dtype, device="cpu")
