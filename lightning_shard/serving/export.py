"""Writing a checkpoint as one file for other readers: an ordinary one, or a quantized one."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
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
from lightning_shard.serving import quantized_file
from lightning_shard.serving.packed_rows import BITS
from lightning_shard.serving.tables import weight_key
from lightning_shard.store.memory import allocate

_LEAST_MAPPED = 1 << 20  # elements. Smaller tensors stay in memory even if the checkpoint does not fit there


def consolidate(
    directory: Location,
    file: Location,
    quantize: str | None = None,
    *,
    tables: Sequence[str] | None = None,
    weights_only: bool = True,
    storage_options: StorageOptions = None,
    target_options: StorageOptions = None,
) -> None:
    """Write a checkpoint as one ordinary Lightning checkpoint, or as a file for `load_quantized`.

    It needs no process group. Both places may be fsspec URLs.

    Args:
        directory: What the strategy saved, or an ordinary checkpoint file.
        file: What to write. A name that ends in `.safetensors` gets the module's weights alone.
        quantize: int8 or int4, to write the weights alone, with the tables' rows in that many bits.
        tables: The names of the tables to quantize. Unset, all that the strategy sharded.
        weights_only: As in `torch.load`: pass False if the checkpoint holds your own classes and you trust it.
        storage_options: For the URLs' file system.
        target_options: For that of `file`, if it needs others.
    """
    bits = None if quantize is None else BITS[choice("quantize", quantize, list(BITS))]
    if tables is not None and (bits is None or isinstance(tables, str)):
        raise ValueError(f"`tables` is a list of the tables to quantize, and needs `quantize` too. It is {tables!r}.")
    if target_options is None:
        target_options = storage_options
    _check_target(directory, file, target_options)
    is_safetensors = os.fspath(file).endswith(".safetensors")

    with files.opened(directory, weights_only, storage_options) as saved:
        bits_by_table = {}
        if bits is not None:
            bits_by_table = dict.fromkeys(_tables_to_quantize(saved, tables, directory), bits)
        if is_safetensors:
            _check_only_tensors(saved.state)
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
                    _save_safetensors(result["state_dict"], result.get(files.QUANTIZED), staged)
                else:
                    torch.save(result, staged)
            except (RuntimeError, safetensors.SafetensorError) as error:  # how both libraries report a full disk
                raise CheckpointError(f"Cannot write {file}; check the free space. {error}") from error


def _check_target(source: Location, file: Location, target_options: StorageOptions) -> None:
    files.check_target(file, target_options, "model.ckpt")
    if os.fspath(file).endswith(("/", os.sep)):
        raise IsADirectoryError(f"{file} names a directory. Name a file to write, such as {file}model.ckpt.")
    if os.fspath(file).endswith(".npy"):
        raise ValueError(f"{file} would hold a whole checkpoint. For one table, use `lightning-shard export`.")
    if _resolved(source) == _resolved(file):
        raise ValueError(f"{file} is the checkpoint itself. Name another file to write.")


def _resolved(path: Location) -> Path | str:
    local = local_path(path)
    return os.fspath(path) if local is None else local.resolve()


def _check_only_tensors(state: Mapping[str, object]) -> None:
    for key, value in state.items():
        if not isinstance(value, Tensor | StoredTensor):
            raise ValueError(f"Safetensors holds only tensors, and {key} is none. Write a .ckpt instead.")


def _tables_to_quantize(saved: Saved, names: Sequence[str] | None, path: Location) -> Collection[object]:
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


def _save_safetensors(state: Mapping[str, Tensor], quantized_index: str | None, file: Path) -> None:
    tensors = {}
    addresses = set()
    for key, value in state.items():
        address = value.untyped_storage().data_ptr()
        if address in addresses:  # the format has no ties, so each name gets a copy
            value = value.clone(memory_format=torch.contiguous_format)
        tensors[key] = value.contiguous()
        addresses.add(address)
    metadata = {files.QUANTIZED: quantized_index} if quantized_index else None

    # Safetensors makes a file that only its owner can read. An empty file first shows what the umask allows.
    file.touch()
    mode = file.stat().st_mode
    safetensors.torch.save_file(tensors, file, metadata)
    with suppress(OSError):  # a mounted bucket may have no modes
        file.chmod(mode)
