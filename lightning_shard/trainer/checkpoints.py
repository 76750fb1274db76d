"""What saving asks of a Trainer, and how a refused save ends."""

from __future__ import annotations

import os
import shutil
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from fsspec.core import split_protocol
from lightning.pytorch.utilities import rank_zero_warn

from lightning_shard.checkpoint import files, local
from lightning_shard.checkpoint.destinations import destination_for, local_path
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.remote import RemoteDirectory
from lightning_shard.checkpoint.whole_step import PartwayError
from lightning_shard.checkpoint.writer import naming
from lightning_shard.phase import Phase
from lightning_shard.runtime import saving
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer.packages import package_of


def check_setup(trainer: Any, runtime: Runtime) -> None:
    """Refuse now what would otherwise fail at the first save."""
    for callback in trainer.callbacks if trainer.is_global_zero else ():
        saves = getattr(callback, "save_top_k", 1) != 0 or getattr(callback, "save_last", False)
        if saves and hasattr(callback, "FILE_EXTENSION") and (folder := getattr(callback, "dirpath", None)):
            place = destination_for(os.path.join(folder, "checkpoint"), runtime.options.storage_options)
            if isinstance(place, RemoteDirectory):
                with naming(folder):
                    place.probe()
    saves_directories = trainer.checkpoint_callbacks and runtime.options.state_dict_type == "sharded"
    for logger in trainer.loggers if saves_directories else ():
        if getattr(logger, "_log_model", False) or getattr(logger, "_log_model_checkpoints", False):
            rank_zero_warn(
                f"{type(logger).__name__} will upload no checkpoint, although it has `log_model` set: it takes "
                'single files, and a sharded checkpoint is a directory. Pass `state_dict_type="full"` to the '
                "strategy, or upload the file that `lightning_shard.consolidate` makes of the directory."
            )
    if type(plugin := trainer.strategy.checkpoint_io) is not package_of(trainer).get("plugins.TorchCheckpointIO"):
        raise ValueError(
            f"ShardedEmbeddingStrategy writes its own checkpoints and would ignore the plugin "
            f"{type(plugin).__name__}. Remove the plugin."
        )


def save_sharded(trainer: Any, runtime: Runtime, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
    """A collective."""
    failure = sys.exception() if runtime.phases.state is Phase.FAILED else None
    if runtime.phases.torn_in is Phase.RESTORING or (runtime.attached and runtime.attached.plan is None):
        skip_save(f"Not saving {path}: the model's set-up or restore did not finish.")
    else:
        is_manual = not trainer.lightning_module.automatic_optimization
        place = destination_for(path, _options(runtime, storage_options))
        try:
            return saving.save(runtime, checkpoint, place, trainer.global_step, may_follow_update=is_manual)
        except PartwayError as error:
            if failure is None:
                raise
            skip_save(str(error))
    if failure is not None and trainer.global_step:
        raise failure  # ModelCheckpoint would take a return for a save, and remove or relink the earlier checkpoint


def _options(runtime: Runtime, given: Any) -> dict[str, Any]:
    """Those of one `save_checkpoint` call, over the strategy's."""
    return {**(runtime.options.storage_options or {}), **(given or {})}


def may_remove(path: str, folder: Any, keep: Iterable[Any]) -> bool:
    """Whether a callback that saves in `folder` may remove the URL `path`. Lightning checks a local path itself."""
    protocol = split_protocol(path)[0]
    if protocol is None:
        return True
    if protocol != split_protocol(os.fspath(folder))[0]:
        return False
    name = _without_protocol(path)
    kept = [_without_protocol(other) for other in keep if other is not None]  # s3:// and s3a:// are one store
    return _without_protocol(folder) in name.parents and name not in kept


def _without_protocol(url: Any) -> PurePosixPath:
    return PurePosixPath(split_protocol(os.fspath(url))[1])


def remove(runtime: Runtime, path: Any) -> None:
    place = destination_for(path, runtime.options.storage_options)
    runtime.saver.after_saves(place.remove, place, leaves_it=False)


def link(runtime: Runtime, target: str, path: str, only_from: str | None = None) -> None:
    """On rank 0. With `only_from`, a link is moved only if it names that checkpoint."""

    def work() -> None:
        if only_from is None or (os.path.islink(path) and os.path.realpath(path) == os.path.realpath(only_from)):
            with naming(path):
                _link_or_copy(Path(target), Path(path))

    runtime.saver.after_saves(work, destination_for(path), leaves_it=True)


def _link_or_copy(target: Path, path: Path) -> None:
    try:
        local.link(target, path)
    except NotADirectoryError:  # the file system has no links, and `local.link` copies only a directory
        with files.publishing(path, None) as staged:
            shutil.copyfile(target, staged)


def upload_file(runtime: Runtime, checkpoint: dict[str, Any], url: Any, storage_options: Any, is_writer: bool) -> None:
    """An ordinary checkpoint, of a model that is not sharded. Lightning's own upload takes no `storage_options`."""
    options = _options(runtime, storage_options)
    with naming(url):
        if destination_for(url, options).is_directory():
            raise _not_a_file(url)
        if is_writer:
            with files.publishing(url, options) as staged:
                torch.save(checkpoint, staged)


def skip_save(message: str) -> None:
    if sys.exception() is None:
        raise CheckpointError(message)
    warnings.warn(message, stacklevel=2)  # a new error would hide the one that a callback is reacting to


def check_file_path(path: Any) -> None:
    if (file := local_path(path)) is not None and file.is_dir():
        raise _not_a_file(file)


def _not_a_file(path: Any) -> CheckpointError:
    return CheckpointError(
        f"{path} is a directory, and a model that is not sharded is saved as one file. Choose another path."
    )
