"""Checkpoint directories for other readers: an ordinary file, or a summary for people."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path

import psutil
import safetensors.torch
import torch
from torch import Tensor

from lightning_shard.checkpoint import contents as checkpoint
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.local import staging_for
from lightning_shard.checkpoint.reader import Reader, StoredTensor
from lightning_shard.plan.sizes import format_size
from lightning_shard.store.memory import allocate

_LEAST_MAPPED = 1 << 20  # elements


def consolidate(directory: str | os.PathLike[str], file: str | os.PathLike[str], *, weights_only: bool = True) -> None:
    """Write a checkpoint directory as one ordinary Lightning checkpoint. Needs no process group.

    Args:
        directory: What the strategy saved.
        file: What to write. A name that ends in `.safetensors` gets the module's weights alone.
        weights_only: As in `torch.load`: pass False if the checkpoint holds your own classes and you trust it.
    """
    reader, file = Reader(directory), Path(file)
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a directory. Name a file to write, such as model.ckpt.")
    contents = checkpoint.load(reader, weights_only)
    checkpoint.add_loaders(contents, reader, 0, 1, weights_only)
    file.parent.mkdir(parents=True, exist_ok=True)
    fits = sum(reader.manifest["files"].values()) < psutil.virtual_memory().available // 2

    def read(stored: StoredTensor) -> Tensor:
        if fits or stored.shape.numel() < _LEAST_MAPPED:
            return stored.load()
        return stored.load(allocate(stored.shape, stored.dtype, "disk", torch.device("cpu"), file.parent))

    partial = staging_for(file)
    try:
        if file.suffix == ".safetensors":
            weights = contents["state_dict"]
            if others := [key for key, value in weights.items() if not isinstance(value, Tensor | StoredTensor)]:
                raise ValueError(f"Safetensors holds only tensors, and {others[0]} is none. Write a .ckpt instead.")
            tensors = checkpoint.load_tensors(weights, read)
            safetensors.torch.save_file({key: value.contiguous() for key, value in tensors.items()}, partial)
        else:
            torch.save(checkpoint.load_tensors(contents, cache(read)), partial)  # tied tables stay one tensor
        with partial.open("rb") as stream:
            os.fsync(stream.fileno())
        partial.replace(file)
    except CheckpointError:
        raise
    except (RuntimeError, safetensors.SafetensorError) as error:  # how both libraries report a full disk
        raise CheckpointError(f"Cannot write {file}; check the free space. {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def describe(directory: str | os.PathLike[str], verify: bool = False) -> str:
    reader = Reader(directory)
    manifest, plan = reader.manifest, checkpoint.saved_plan(reader)
    tables = [reader.tensor(key) for key in dict.fromkeys(manifest["tables"])]
    width = max((len(table.key) for table in tables), default=0)
    lines = [
        f"Checkpoint {reader.directory}, format {manifest['format']}",
        f"Step {manifest['global_step']}, epoch {manifest['epoch']}, world size {manifest['world_size']}",
        f"Size {format_size(sum(manifest['files'].values()))}",
        "",
        *(f"{table.key:<{width}}  {table.shape[0]:,} × {table.shape[1]:,}  {table.dtype}" for table in tables),
        "",
        "This release cannot read the saved plan. A resumed run makes a new one." if plan is None else str(plan),
    ]
    if verify:
        lines += ["", f"Verified: all {reader.verify()} items match their checksums."]
    return "\n".join(lines)
