"""One table of a checkpoint, read without the rest: in memory, or as NumPy files."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_shard.checkpoint import files
from lightning_shard.checkpoint.destinations import destination_for
from lightning_shard.checkpoint.files import Location, Saved, StorageOptions, blocks
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.mismatches import shape_of
from lightning_shard.checkpoint.reader import Reader, StoredTensor
from lightning_shard.checkpoint.saved_table import SavedTable
from lightning_shard.keyed.entries import SETTINGS
from lightning_shard.keyed.policy import Policy
from lightning_shard.keyed.settings import Settings
from lightning_shard.plan.typed_values import whole_number
from lightning_shard.store.source import read_rows


def weight_key(saved: Saved, name: str, path: Location) -> str:
    """The key in the state dict of the table that a user names, by its module or by its weight."""
    matrices = [key for key, value in saved.state.items() if len(shape_of(value)) == 2]
    for key in (f"{name}.weight", name):
        if key in matrices:
            return key
    names = [key.removesuffix(".weight") for key in saved.tables or matrices]
    nearest = difflib.get_close_matches(name, names, n=10, cutoff=0)
    raise ValueError(f"{path} has no table {name!r}. The nearest names are {', '.join(map(repr, nearest)) or 'none'}.")


@dataclass(frozen=True)
class _Rows:
    """The rows to give out: all those of an ordinary table, or those of the keys that a keyed table holds."""

    weight: Tensor | StoredTensor
    keys: Tensor | None = None  # [held keys]
    is_held: Tensor | None = None  # [slots]

    @property
    def shape(self) -> tuple[int, int]:
        count, width = self.weight.shape
        return (count if self.keys is None else len(self.keys)), width

    def in_blocks(self, bar: files.Bar) -> Iterator[Tensor]:
        for span in blocks(self.weight, bar):
            block = read_rows(self.weight, span)
            if self.is_held is not None:
                block = block[self.is_held[span.start : span.stop]]
            yield block

    def read(self, bar: files.Bar) -> Tensor:
        if self.keys is None and isinstance(self.weight, StoredTensor):
            return self.weight.load(on_bytes=bar.update).contiguous()
        rows = torch.empty(self.shape, dtype=self.weight.dtype, device="cpu")
        start = 0
        for block in self.in_blocks(bar):
            rows[start : start + len(block)] = block
            start += len(block)
        return rows


@contextmanager
def _opened_rows(
    path: Location, name: str, max_idle_steps: int | None, weights_only: bool, storage_options: StorageOptions
) -> Iterator[_Rows]:
    if max_idle_steps is not None:
        max_idle_steps = whole_number("max_idle_steps", max_idle_steps, 1)
    with ExitStack() as stack:
        if files.is_directory(path, storage_options) and files.safetensors_entry(path, storage_options) is None:
            reader = stack.enter_context(closing(Reader(path, storage_options=storage_options)))
            saved = _tensors_in(reader)
            if saved.state.keys().isdisjoint([f"{name}.weight", name]):  # a tied table has only its first key there
                saved = files.from_reader(reader, weights_only)
        else:
            saved = stack.enter_context(files.opened(path, weights_only, storage_options))
        table = SavedTable(saved.state, weight_key(saved, name, path))
        if table.is_keyed:
            yield _held_rows(table, name, max_idle_steps)
        elif max_idle_steps is None:
            yield _Rows(table.weight)
        else:
            raise ValueError(f"`max_idle_steps` is for keyed tables, and '{name}' is not one.")


def _tensors_in(reader: Reader) -> Saved:
    """The state dict as far as the manifest shows it. The pickled rest of the checkpoint is not read."""
    state = {}
    for key in reader.manifest["tensors"]:
        if key.startswith("state_dict."):
            state[key.removeprefix("state_dict.")] = reader.tensor(key)
    return Saved({"state_dict": state})


def _held_rows(table: SavedTable, name: str, max_idle_steps: int | None) -> _Rows:
    """A forgotten key stays in its slot until another takes it. Only `max_idle_steps` tells it from a held one."""
    entries = table.bookkeeping()
    slots = range(table.weight.shape[0])
    clock = int(entries["clock"])
    last_used = read_rows(entries["last_used"], slots)

    def is_held(limit: int | None) -> Tensor:
        return last_used >= Policy(min_count=1, eviction="lru", max_idle_steps=limit).oldest(clock)

    if max_idle_steps is None:
        if SETTINGS in entries:
            max_idle_steps = Settings.from_entry(entries[SETTINGS]).max_idle_steps
        elif not torch.equal(is_held(1), is_held(None)):
            raise ValueError(
                f"Table '{name}' was saved without its `max_idle_steps`, as release 0.2.0 did, so its keys cannot be "
                "told from those that it has forgotten. Pass the table's value as `max_idle_steps`, or as "
                f"--max-idle-steps. If it had none, pass {clock}, which keeps every key."
            )
    held = is_held(max_idle_steps)
    return _Rows(table.weight, read_rows(entries["slot_keys"], slots)[held], held)


def read_table(
    path: Location,
    name: str,
    *,
    max_idle_steps: int | None = None,
    weights_only: bool = True,
    storage_options: StorageOptions = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """One table's rows, on CPU. A keyed table gives its keys and their rows, as `items()` does.

    Args:
        path: A checkpoint directory or file, at a path or an fsspec URL. Of a directory, nothing else is read.
        name: The table's name in `named_modules()`.
        max_idle_steps: Replaces a keyed table's saved setting. A checkpoint of release 0.2.0 has none, and needs this.
        weights_only: As in `torch.load`: pass False if the checkpoint holds your own classes and you trust it.
        storage_options: For the URL's file system.
    """
    with (
        _opened_rows(path, name, max_idle_steps, weights_only, storage_options) as rows,
        files.progress(rows.weight.nbytes, f"Reading {name}") as bar,
    ):
        if rows.keys is None:
            return rows.read(bar)
        return rows.keys, rows.read(bar)


def export_table(
    path: Location,
    name: str,
    file: Location,
    *,
    max_idle_steps: int | None = None,
    weights_only: bool = True,
    storage_options: StorageOptions = None,
    target_options: StorageOptions = None,
) -> list[str]:
    """Write a table as X.npy, a block at a time, and a keyed table's keys as X.keys.npy. Returns the files' names."""
    file = os.fspath(file)
    if target_options is None:
        target_options = storage_options
    files.check_target(file, target_options, f"{name}.npy")
    if not file.endswith(".npy"):
        raise ValueError(f"A table is exported as a NumPy file, so its name must end in .npy, unlike {file}.")
    keys_file = f"{file.removesuffix('.npy')}.keys.npy"
    files.check_target(keys_file, target_options, f"{name}.npy")
    earlier_keys = destination_for(keys_file, target_options)

    with (
        _opened_rows(path, name, max_idle_steps, weights_only, storage_options) as rows,
        files.progress(rows.weight.nbytes, f"Exporting {name}") as bar,
    ):
        has_earlier_keys = earlier_keys.saved_at() is not None
        if rows.keys is None and has_earlier_keys:
            raise FileExistsError(
                f"{keys_file} holds another table's keys, which would pass for this one's. Remove it."
            )
        try:
            if rows.keys is None:
                with files.publishing(file, target_options) as staged_rows:
                    _write_rows(rows, staged_rows, bar)
                return [file]
            # Two files cannot be replaced in one step. So once both are written, the earlier keys are removed, then the
            # rows are replaced, and the new keys come last. Wherever that stops, no keys lie beside other keys' rows.
            with files.publishing(keys_file, target_options) as staged_keys:
                with staged_keys.open("wb") as stream:
                    np.save(stream, rows.keys.numpy())
                with files.publishing(file, target_options) as staged_rows:
                    _write_rows(rows, staged_rows, bar)
                    if has_earlier_keys:
                        earlier_keys.remove()
            return [file, keys_file]
        except OSError as error:
            raise CheckpointError(f"Cannot export table '{name}' of {path} to {file}: {error}") from error


def _write_rows(rows: _Rows, file: Path, bar: files.Bar) -> None:
    dtype = torch.float32 if rows.weight.dtype == torch.bfloat16 else rows.weight.dtype  # NumPy has no bf16
    numpy_dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    header = {"descr": numpy_dtype.str, "fortran_order": False, "shape": rows.shape}
    with file.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        for block in rows.in_blocks(bar):
            stream.write(block.to(dtype).numpy().data)
