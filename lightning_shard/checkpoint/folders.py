"""The errors for a folder that is no checkpoint, but holds some, or holds weights that cannot be read."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from fnmatch import fnmatchcase

from fsspec.core import url_to_fs

from lightning_shard.checkpoint.destinations import local_path
from lightning_shard.checkpoint.format import METADATA, CheckpointError
from lightning_shard.checkpoint.mismatches import listed

_SUFFIXES = (".ckpt", ".safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json")


def refuse_folder_of_checkpoints(path: str | os.PathLike[str], storage_options: Mapping[str, object] | None) -> None:
    try:
        names = _checkpoints_in(path, storage_options)
    except Exception:  # a back end has classes of its own, and the caller has an error to report in any case
        return
    if any(fnmatchcase(name, "model*-of-*.safetensors") for name in names):
        raise CheckpointError(
            f"{path} has pieces of a Hugging Face model, but no model.safetensors.index.json. Download it again."
        ) from None
    if any(name.startswith("pytorch_model.bin") for name in names):
        raise CheckpointError(
            f"{path} has a Hugging Face model without safetensors. Load it with `from_pretrained`, and write it with "
            "`save_pretrained`."
        ) from None
    if names:
        raise CheckpointError(
            f"{path} is not a checkpoint directory, but a folder of checkpoints. Name one of them: {listed(names)}."
        ) from None


def _checkpoints_in(path: str | os.PathLike[str], storage_options: Mapping[str, object] | None) -> list[str]:
    local = local_path(path)
    store, folder = url_to_fs(str(local)) if local else url_to_fs(os.fspath(path), **(storage_options or {}))
    store.invalidate_cache()
    if not store.isdir(folder):
        return []
    names = []
    for entry in store.ls(folder, detail=True):
        inner_path = entry["name"].rstrip("/")
        name = posixpath.basename(inner_path)
        if name.startswith("."):  # a save that is under way
            continue
        if name.endswith(_SUFFIXES) or (entry["type"] == "directory" and store.isfile(f"{inner_path}/{METADATA}")):
            names.append(name)
    return sorted(names)
