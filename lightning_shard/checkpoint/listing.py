"""Finding checkpoints in a folder. A whole checkpoint directory counts as one file, and a partial one as nothing."""

from __future__ import annotations

import os
import posixpath
import warnings

from lightning_shard.checkpoint import renames
from lightning_shard.checkpoint.destinations import destination_for, local_path
from lightning_shard.checkpoint.files import Location, file_system, publishing
from lightning_shard.checkpoint.format import StorageOptions, explaining_write_errors

_REQUEUE_POINTER = "requeue_checkpoint.txt"


def names_in(folder: Location, options: StorageOptions) -> list[str]:
    """Empty if the folder is missing. A refused request raises, where fsspec's `exists` would just say False."""
    store, inner_path = file_system(folder, options)
    try:
        paths = store.ls(inner_path, detail=False)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [posixpath.basename(path.rstrip("/")) for path in paths]


def commit_time(path: Location, options: StorageOptions) -> float | None:
    """None if there is no whole checkpoint at `path`. A partial one also gives a warning."""
    destination = destination_for(path, options)
    time = destination.saved_at()
    if time is None and destination.is_directory():
        warnings.warn(f"Passing over {destination}: it has no .metadata, so its save did not finish.", stacklevel=2)
    return time


def point_to_requeue_checkpoint(folder: Location, checkpoint: str, options: StorageOptions) -> None:
    """Let `newest_last_checkpoint` in a run's `folder` find the checkpoint that was saved before a SLURM requeue.

    Lightning puts that one in `default_root_dir`, where it cannot be told from those of other runs.
    """
    pointer = os.path.join(folder, _REQUEUE_POINTER)
    with explaining_write_errors(pointer), publishing(pointer, options) as staged:
        staged.write_text(checkpoint, encoding="utf-8")


def newest_last_checkpoint(folder: Location, stem: str, suffix: str, options: StorageOptions) -> str | None:
    """The newest whole checkpoint among those named `stem*suffix` in `folder` and the run's latest requeue."""
    folder = local_path(folder) or folder
    names = names_in(folder, options)
    candidates = []
    if _REQUEUE_POINTER in names:  # first, so that it wins a tie. S3's times are whole seconds
        store, pointer = file_system(os.path.join(folder, _REQUEUE_POINTER), options)
        candidates.append(store.cat_file(pointer).decode())
    for name in names:
        own_name = renames.name_before_aside(name)  # a save may have been killed between two renames
        is_replaced = own_name != name and own_name in names
        if own_name.startswith(stem) and own_name.endswith(suffix) and not is_replaced:
            candidates.append(os.path.join(folder, name))
    times = {path: time for path in candidates if (time := commit_time(path, options)) is not None}
    return max(times, key=lambda path: times[path], default=None)
