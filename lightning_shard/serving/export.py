"""Checkpoints for other readers: an ordinary file, a quantized one, or a summary for people."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch
from torch import Tensor

from lightning_shard.checkpoint import contents as checkpoint
from lightning_shard.checkpoint import files
from lightning_shard.checkpoint.destinations import local_path
from lightning_shard.checkpoint.files import Location, Saved, StorageOptions, identity
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.generators import GENERATORS
from lightning_shard.checkpoint.reader import Reader, StoredTensor
from lightning_shard.plan.options import choice
from lightning_shard.plan.sizes import format_size
from lightning_shard.serving import quantized_file as quantizing
from lightning_shard.serving.packed_rows import BITS
from lightning_shard.serving.tables import fill, size_of, weight_key
from lightning_shard.store.memory import allocate

_LEAST_MAPPED = 1 << 20  # elements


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
    target_options = storage_options if target_options is None else target_options
    files.check_target(file, target_options, "model.ckpt")
    if os.fspath(file).endswith(("/", os.sep)):
        raise IsADirectoryError(f"{file} names a directory. Name a file to write, such as {file}model.ckpt.")
    if os.fspath(file).endswith(".npy"):
        raise ValueError(f"{file} would hold a whole checkpoint. For one table, use `lightning-shard export`.")
    if _resolved(directory) == _resolved(file):
        raise ValueError(f"{file} is the checkpoint itself. Name another file to write.")
    is_safetensors = os.fspath(file).endswith(".safetensors")
    with files.opened(directory, weights_only, storage_options) as saved:
        to_pack = set() if bits is None else _to_quantize(saved, tables, directory)
        contents = {"state_dict": saved.state} if bits or is_safetensors else _all_contents(saved, weights_only)
        if is_safetensors and (
            others := [k for k, x in saved.state.items() if not isinstance(x, Tensor | StoredTensor)]
        ):
            raise ValueError(f"Safetensors holds only tensors, and {others[0]} is none. Write a .ckpt instead.")
        with files.publishing(file, target_options) as staged, files.progress(0, "Reading") as bar:
            contents = _read(contents, saved, to_pack, bits, staged.parent, bar)
            if bits is not None:
                contents = quantizing.file_contents(contents["state_dict"])
            bar.set_description("Writing", refresh=False)
            bar.update(0)
            try:
                _save_safetensors(contents, staged) if is_safetensors else torch.save(contents, staged)
            except (RuntimeError, safetensors.SafetensorError) as error:  # how both libraries report a full disk
                raise CheckpointError(f"Cannot write {file}; check the free space. {error}") from error


def _resolved(path: Location) -> Path | str:
    return os.fspath(path) if (local := local_path(path)) is None else local.resolve()


def _to_quantize(saved: Saved, names: Sequence[str] | None, path: Location) -> set[Any]:
    """The `identity` of each, so that all the names of a tied table go together."""
    keys = saved.tables if names is None else [weight_key(name, saved.state, saved.tables, path) for name in names]
    if not keys:
        raise ValueError(
            f"{path} lists no tables, and a table's weight looks like any other matrix. To name the tables to "
            "quantize, pass tables=[...]."
        )
    return {identity(saved.state[key]) for key in keys}


def _all_contents(saved: Saved, weights_only: bool) -> dict[str, Any]:
    if saved.reader is not None:
        checkpoint.add_loaders(saved.contents, saved.reader, 0, 1, weights_only)
        manifest = saved.reader.manifest
        names = [f"generators.{rank}" for rank in range(manifest["world_size"])]
        if all(name in manifest["objects"] for name in names):
            saved.contents[GENERATORS] = [saved.reader.load_object(name, weights_only) for name in names]
    return saved.contents | {files.NAMES: {"tables": saved.tables, "parameters": saved.parameters}}


def _read(contents: Any, saved: Saved, to_pack: set[Any], bits: int | None, folder: Path, bar: files.Bar) -> Any:
    """`contents` with its tensors read or packed. Tied tables stay one tensor."""
    wanted: dict[Any, tuple[str, Any]] = {}

    def note(path: checkpoint.KeyPath, value: Any) -> Any:
        if isinstance(value, StoredTensor) or identity(value) in to_pack:
            wanted.setdefault(identity(value), (path[-1], value))
        return value

    checkpoint.rebuild(contents, note)
    bar.total = sum(size_of(value) for _, value in wanted.values())
    fits = bar.total < psutil.virtual_memory().available // 2
    table_shapes = {saved.state[key].shape for key in saved.tables or ()}

    def empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if fits or shape.numel() < _LEAST_MAPPED:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return allocate(shape, dtype, "disk", torch.device("cpu"), folder)

    done: dict[Any, Any] = {}
    for key, (name, value) in wanted.items():
        if bits is not None and key in to_pack:
            done[key] = quantizing.pack_table(name, value, bits, empty, bar)
        elif value.shape in table_shapes:  # in blocks, so that the bar moves
            done[key] = fill(empty(value.shape, value.dtype), value, bar)
        else:
            done[key] = value.load(empty(value.shape, value.dtype))
            bar.update(size_of(value))
    return checkpoint.rebuild(contents, lambda _, value: done.get(identity(value), value))


def _save_safetensors(contents: dict[str, Any], file: Path) -> None:
    tensors, storages = {}, set()
    for key, value in contents["state_dict"].items():  # the format has no ties, so each name gets a copy
        is_shared = (storage := value.untyped_storage().data_ptr()) in storages
        tensors[key] = value.clone(memory_format=torch.contiguous_format) if is_shared else value.contiguous()
        storages.add(storage)
    index = {key: text for key, text in contents.items() if key == files.QUANTIZED}
    file.touch()
    mode = file.stat().st_mode  # the umask's. Safetensors puts a file in its place that only the owner can read
    safetensors.torch.save_file(tensors, file, index or None)
    with suppress(OSError):  # a mounted bucket may have no modes
        file.chmod(mode)


def describe(directory: Location, verify: bool = False, storage_options: StorageOptions = None) -> str:
    with closing(Reader(directory, storage_options=storage_options)) as reader:
        manifest, plan = reader.manifest, checkpoint.saved_plan(reader)
        # By the names that `export --table` takes.
        tables = {x.removeprefix("state_dict.").removesuffix(".weight"): reader.tensor(x) for x in manifest["tables"]}
        width = max(map(len, tables), default=0)
        lines = [
            f"Checkpoint {reader.directory}, format {manifest['format']}",
            f"Step {manifest['global_step']}, epoch {manifest['epoch']}, world size {manifest['world_size']}",
            f"Size {format_size(sum(manifest['files'].values()))}",
            "",
            *(f"{name:<{width}}  {x.shape[0]:,} × {x.shape[1]:,}  {x.dtype}" for name, x in tables.items()),
            "",
            "This release cannot read the saved plan. A resumed run makes a new one." if plan is None else str(plan),
        ]
        if verify:
            with files.progress(reader.item_bytes, "Verifying") as bar:
                lines += ["", f"Verified: all {reader.verify(bar.update)} items match their checksums."]
    return "\n".join(lines)
