"""One table of a checkpoint, read without the rest: in memory, or as NumPy files."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_shard.checkpoint import files
from lightning_shard.checkpoint.contents import load_tensors
from lightning_shard.checkpoint.destinations import destination_for
from lightning_shard.checkpoint.files import Location, StorageOptions, blocks
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.reader import Reader
from lightning_shard.keyed.policy import Policy
from lightning_shard.keyed.resizing import SETTINGS, read_rows
from lightning_shard.keyed.settings import Settings
from lightning_shard.plan.placement import Shard
from lightning_shard.plan.plan_file import whole_number
from lightning_shard.store.table import read_shard


def size_of(tensor: Any) -> int:
    return tensor.shape.numel() * tensor.dtype.itemsize


def fill(target: Tensor, matrix: Any, bar: files.Bar) -> Tensor:
    """Read a whole matrix into `target`."""
    for rows in blocks(matrix, bar):
        read_shard(matrix, target[rows.start : rows.stop], Shard(0, rows, range(matrix.shape[1])))
    return target


def weight_key(name: str, state: Mapping[str, Any], tables: list[str] | None, path: Location) -> str:
    """The key in the state dict of the table that a user names, by its module or by its weight."""
    for key in (f"{name}.weight", name):
        if len(getattr(state.get(key), "shape", ())) == 2:
            return key
    keys = tables or [key for key, value in state.items() if len(getattr(value, "shape", ())) == 2]
    nearest = difflib.get_close_matches(name, [key.removesuffix(".weight") for key in keys], n=10, cutoff=0)
    raise ValueError(f"{path} has no table {name!r}. The nearest names are {', '.join(map(repr, nearest)) or 'none'}.")


@dataclass(frozen=True)
class _Table:
    weight: Any
    keys: Tensor | None = None  # those that a keyed table holds
    is_held: Tensor | None = None  # for each of its slots

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0] if self.keys is None else len(self.keys), self.weight.shape[1]

    def rows(self, bar: files.Bar) -> Iterator[Tensor]:
        for span in blocks(self.weight, bar):
            values = read_rows(self.weight, span)
            yield values if self.is_held is None else values[self.is_held[span.start : span.stop]]


@contextmanager
def _opened_table(
    path: Location, name: str, max_idle_steps: int | None, weights_only: bool, storage_options: StorageOptions
) -> Iterator[_Table]:
    idle = None if max_idle_steps is None else whole_number("max_idle_steps", max_idle_steps, 1)
    with ExitStack() as stack:
        if not files.is_directory(path, storage_options):
            saved = stack.enter_context(files.opened(path, weights_only, storage_options))
        else:
            reader = stack.enter_context(closing(Reader(path, storage_options=storage_options)))
            stored = [key for key in reader.manifest["tensors"] if key.startswith("state_dict.")]
            saved = files.Saved({"state_dict": {key.partition(".")[2]: reader.tensor(key) for key in stored}})
            if saved.state.keys().isdisjoint([f"{name}.weight", name]):  # a tied table has only its first name there
                saved = files.from_reader(reader, weights_only)
        state, key = saved.state, weight_key(name, saved.state, saved.tables, path)
        prefix = key.removesuffix("weight")
        if f"{prefix}slot_keys" not in state:
            if idle is not None:
                raise ValueError(f"`max_idle_steps` is for keyed tables, and '{name}' is not one.")
            yield _Table(state[key])
            return
        if idle is None and prefix + SETTINGS in state:
            idle = Settings.from_entry(load_tensors(state[prefix + SETTINGS])).max_idle_steps
        slots, clock = range(state[key].shape[0]), int(load_tensors(state[f"{prefix}clock"]))
        oldest = Policy(1, "lru", idle).oldest(clock)
        is_held = read_rows(state[f"{prefix}last_used"], slots) >= oldest
        yield _Table(state[key], read_rows(state[f"{prefix}slot_keys"], slots)[is_held], is_held)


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
        max_idle_steps: Replaces a keyed table's saved setting. A checkpoint of release 0.2.0 does not hold it, and
            without it gives forgotten keys too.
        weights_only: As in `torch.load`: pass False if the checkpoint holds your own classes and you trust it.
        storage_options: For the URL's file system.
    """
    with (
        _opened_table(path, name, max_idle_steps, weights_only, storage_options) as table,
        files.progress(size_of(table.weight), f"Reading {name}") as bar,
    ):
        rows, start = torch.empty(table.shape, dtype=table.weight.dtype, device="cpu"), 0
        if table.keys is None:
            return fill(rows, table.weight, bar)
        for block in table.rows(bar):
            rows[start : start + len(block)], start = block, start + len(block)
        return table.keys, rows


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
    file, target_options = os.fspath(file), storage_options if target_options is None else target_options
    files.check_target(file, target_options, f"{name}.npy")
    if not file.endswith(".npy"):
        raise ValueError(f"A table is exported as a NumPy file, so its name must end in .npy, unlike {file}.")
    written, keys_file = [file], f"{file.removesuffix('.npy')}.keys.npy"
    with (
        _opened_table(path, name, max_idle_steps, weights_only, storage_options) as table,
        ExitStack() as stack,  # neither file is published before both are whole
        files.progress(size_of(table.weight), f"Exporting {name}") as bar,
    ):
        if table.keys is None and destination_for(keys_file, target_options).saved_at() is not None:
            raise FileExistsError(
                f"{keys_file} holds another table's keys, which would pass for this one's. Remove it."
            )
        dtype = torch.float32 if table.weight.dtype == torch.bfloat16 else table.weight.dtype  # which NumPy lacks
        header = {"descr": torch.empty(0, dtype=dtype, device="cpu").numpy().dtype.str, "fortran_order": False}
        try:
            with stack.enter_context(files.publishing(file, target_options)).open("wb") as stream:
                np.lib.format.write_array_header_1_0(stream, header | {"shape": table.shape})
                for block in table.rows(bar):
                    stream.write(block.to(dtype).numpy().data)
            if table.keys is not None:
                written.append(keys_file)
                with stack.enter_context(files.publishing(keys_file, target_options)).open("wb") as stream:
                    np.save(stream, table.keys.numpy())
        except OSError as error:
            raise CheckpointError(f"Cannot export table '{name}' of {path} to {file}: {error}") from error
    return written
