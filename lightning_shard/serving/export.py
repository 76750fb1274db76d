"""Writing a checkpoint for other readers: as an ordinary file, a quantized one, or a Hugging Face folder."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from lightning_shard.checkpoint import contents, files
from lightning_shard.checkpoint.destinations import local_path
from lightning_shard.checkpoint.files import Location, Saved, StorageOptions, identity
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.generators import GENERATORS
from lightning_shard.checkpoint.rank_states import RankStates, add_to_file
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.plan.options import choice
from lightning_shard.plan.sizes import parse_size
from lightning_shard.serving import quantized_file
from lightning_shard.serving.packed_rows import BITS
from lightning_shard.serving.pretrained_folder import write_folder
from lightning_shard.serving.safetensors_writer import check_storable, write_safetensors
from lightning_shard.serving.tables import weight_key
from lightning_shard.store.memory import allocate

_LEAST_MAPPED = 1 << 20  # elements. Smaller tensors stay in memory even if the checkpoint does not fit there


def consolidate(
    directory: Location,
    file: Location,
    quantize: str | None = None,
    *,
    tables: Sequence[str] | None = None,
    max_shard_size: int | str | None = None,
    module: str | None = None,
    weights_only: bool = True,
    storage_options: StorageOptions = None,
    target_options: StorageOptions = None,
) -> None:
    """Write a checkpoint as one ordinary Lightning checkpoint, a file for `load_quantized`, or a Hugging Face folder.

    It needs no process group. Both places may be fsspec URLs.

    Args:
        directory: What the strategy saved, or an ordinary checkpoint file.
        file: What to write. A name that ends in `.safetensors` gets the module's weights alone.
        quantize: int8 or int4, to write the weights alone, with the tables' rows in that many bits.
        tables: The names of the tables to quantize. Unset, all that the strategy sharded.
        max_shard_size: Such as "5GB". `file` is then a folder, which gets the weights in pieces of at most that size.
        module: The name of the module whose weights the folder gets. Unset, the transformers model, or else the whole.
        weights_only: As in `torch.load`: pass False if the checkpoint holds your own classes and you trust it.
        storage_options: For the URLs' file system.
        target_options: For that of `file`, if it needs others.
    """
    bits = bits_for(quantize, tables)
    if target_options is None:
        target_options = storage_options
    if max_shard_size is not None:
        piece_bytes = parse_size(max_shard_size)
        _check_folder(directory, file, quantize)
        with files.opened(directory, weights_only, storage_options) as saved:
            write_folder(saved, file, piece_bytes, module, target_options)
        return
    if module is not None:
        raise ValueError("`module` chooses what a folder gets. To write one, pass max_shard_size='5GB' too.")
    check_file_target(directory, file, target_options)
    is_safetensors = os.fspath(file).endswith(".safetensors")

    with files.opened(directory, weights_only, storage_options) as saved:
        bits_by_table = {}
        if bits is not None:
            bits_by_table = dict.fromkeys(tables_to_quantize(saved, tables, directory), bits)
        if is_safetensors:
            check_storable(saved.state)
        if bits is not None or is_safetensors:
            checkpoint = {"state_dict": saved.state}
        else:
            checkpoint = _whole_checkpoint(saved, weights_only)

        with files.publishing(file, target_options) as staged, files.progress(0, "Reading") as bar:
            result = _read_tensors(checkpoint, bits_by_table, staged.parent, bar)
            if bits is not None:
                result = quantized_file.file_contents(result["state_dict"])
            bar.set_description("Writing", refresh=False)
            bar.update(0)
            try:
                if is_safetensors:
                    state = result.pop("state_dict")  # what remains is a quantized file's index
                    write_safetensors(state, result, staged)
                else:
                    torch.save(result, staged)
            except (RuntimeError, OSError) as error:  # torch reports a full disk as the first
                raise CheckpointError(f"Cannot write {file}; check the free space. {error}") from error


def bits_for(quantize: str | None, tables: Sequence[str] | None) -> int | None:
    bits = None if quantize is None else BITS[choice("quantize", quantize, list(BITS))]
    if tables is not None and (bits is None or isinstance(tables, str)):
        raise ValueError(f"`tables` is a list of the tables to quantize, and needs `quantize` too. It is {tables!r}.")
    return bits


def check_file_target(source: Location, file: Location, target_options: StorageOptions) -> None:
    if os.fspath(file).endswith(("/", os.sep)) or files.is_directory(file, target_options):
        raise IsADirectoryError(
            f"{file} is a directory. Name a file to write, such as model.ckpt. For a Hugging Face folder, pass "
            "max_shard_size='5GB'."
        )
    files.check_target(file, target_options, "model.ckpt")
    if os.fspath(file).endswith(".npy"):
        raise ValueError(f"{file} would hold a whole checkpoint. For one table, use `lightning-shard export`.")
    if _resolved(source) == _resolved(file):
        raise ValueError(f"{file} is the checkpoint itself. Name another file to write.")


def _check_folder(source: Location, folder: Location, quantize: str | None) -> None:
    if quantize is not None:
        raise ValueError("Quantized tables are written as one file. Leave out `quantize` or `max_shard_size`.")
    if os.fspath(folder).endswith((".ckpt", ".safetensors", ".json")):
        raise ValueError(f"`max_shard_size` writes a folder, and {folder} is named as a file. Name the folder.")
    if _resolved(source) == _resolved(folder):
        raise ValueError(f"{folder} is the checkpoint itself. Name another folder to write.")


def _resolved(path: Location) -> Path | str:
    local = local_path(path)
    return os.fspath(path) if local is None else local.resolve()


def tables_to_quantize(saved: Saved, names: Sequence[str] | None, path: Location) -> Collection[object]:
    """The `identity` of each, so that all the keys of a tied table go together."""
    keys = saved.tables if names is None else [weight_key(saved, name, path) for name in names]
    if not keys:
        raise ValueError(
            f"{path} lists no tables, and a table's weight looks like any other matrix. To name the tables to "
            "quantize, pass tables=[...]."
        )
    return {identity(saved.state[key]) for key in keys}


def _whole_checkpoint(saved: Saved, weights_only: bool) -> dict[str, Any]:
    """Lightning's checkpoint dict, with what the strategy needs for a resume under keys that Lightning ignores."""
    loaders = RankStates(saved, files.LOADERS_BY_RANK, weights_only).of_all_ranks()
    generators = RankStates(saved, GENERATORS, weights_only).of_all_ranks()
    checkpoint = saved.contents | {files.NAMES: {"tables": saved.tables, "parameters": saved.parameters}}
    add_to_file(checkpoint, loaders, generators)
    return checkpoint


def _read_tensors(
    checkpoint: Mapping[str, object], bits_by_table: Mapping[object, int], folder: Path, bar: files.Bar
) -> dict[str, Any]:
    """`checkpoint` with its tensors read or packed. If they would crowd the memory, they go to files in `folder`."""
    sources: dict[object, tuple[str, Tensor | StoredTensor]] = {}  # by identity, so that tied tables stay one tensor

    def collect(path: contents.KeyPath, value: Any) -> object:
        if isinstance(value, StoredTensor) or identity(value) in bits_by_table:
            sources.setdefault(identity(value), (path[-1], value))
        return value

    contents.rebuild(checkpoint, collect)
    bar.total = sum(source.nbytes for _, source in sources.values())
    fits_in_memory = bar.total < psutil.virtual_memory().available // 2

    def empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if fits_in_memory or shape.numel() < _LEAST_MAPPED:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return allocate(shape, dtype, "disk", torch.device("cpu"), folder)

    results: dict[object, object] = {}
    for own_identity, (key, source) in sources.items():
        if own_identity in bits_by_table:
            results[own_identity] = quantized_file.pack_table(key, source, bits_by_table[own_identity], empty, bar)
        elif isinstance(source, StoredTensor):
            results[own_identity] = source.load(empty(source.shape, source.dtype), bar.update)
    return contents.rebuild(checkpoint, lambda _, value: results.get(identity(value), value))
