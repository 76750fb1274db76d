"""Checkpoint directories for other readers: an ordinary file, or a summary for people."""

from __future__ import annotations

import os
from pathlib import Path

import safetensors.torch
import torch

from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.sizes import format_size
from lightning_shard.state import checkpoint
from lightning_shard.state.reader import Reader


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
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    try:
        if file.suffix == ".safetensors":
            weights = checkpoint.load_tensors(contents["state_dict"])
            if others := [key for key, value in weights.items() if not isinstance(value, torch.Tensor)]:
                raise ValueError(f"Safetensors holds only tensors, and {others[0]} is none. Write a .ckpt instead.")
            safetensors.torch.save_file(dict(weights), partial)
        else:
            torch.save(checkpoint.load_tensors(contents), partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def describe(directory: str | os.PathLike[str], verify: bool = False) -> str:
    reader = Reader(directory)
    manifest = reader.manifest
    lines = [
        f"Checkpoint {reader.directory}, format {manifest['format']}",
        f"Step {manifest['global_step']}, epoch {manifest['epoch']}, saved by {manifest['world_size']} ranks",
        f"Size {format_size(sum(manifest['files'].values()))} in {len(manifest['files'])} files",
        "",
        str(ShardingPlan.from_dict(manifest["plan"])),
    ]
    if verify:
        reader.verify()
        lines += ["", f"Verified: all {len(reader.metadata.storage_data)} items match their checksums."]
    return "\n".join(lines)
