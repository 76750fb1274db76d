"""What saving needs to know of a Trainer's checkpoint callbacks, loggers and plugins."""

from __future__ import annotations

import os
import re
import sys
import warnings

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from lightning_shard.checkpoint import full
from lightning_shard.checkpoint.destinations import destination_for
from lightning_shard.checkpoint.files import Location
from lightning_shard.checkpoint.format import CheckpointError, explaining_write_errors
from lightning_shard.checkpoint.listing import point_to_requeue_checkpoint
from lightning_shard.checkpoint.remote import RemoteDirectory
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer.packages import package_of

_REQUEUE_CHECKPOINT = re.compile(r"hpc_ckpt_\d+\.ckpt")  # Lightning's name for the save on SLURM's signal


def check_setup(trainer: Trainer, runtime: Runtime) -> None:
    """Refuse now what would otherwise fail at the first save."""
    if trainer.is_global_zero:
        for callback in _model_checkpoints(trainer):
            _check_can_save(callback, runtime)
    if trainer.checkpoint_callbacks and runtime.options.state_dict_type == "sharded":
        _warn_of_loggers_that_upload(trainer)
    plugin_class = type(trainer.strategy.checkpoint_io)
    if plugin_class is not package_of(trainer).get("plugins.TorchCheckpointIO"):
        raise ValueError(
            f"ShardedEmbeddingStrategy writes its own checkpoints and would ignore the plugin "
            f"{plugin_class.__name__}. Remove the plugin."
        )


def _check_can_save(callback: ModelCheckpoint, runtime: Runtime) -> None:
    saves_anything = callback.save_top_k != 0 or callback.save_last
    if not saves_anything or not callback.dirpath:
        return
    path = os.path.join(callback.dirpath, f"checkpoint{callback.FILE_EXTENSION}")
    if runtime.options.state_dict_type == "full":
        full.check_file_name(path)
    destination = destination_for(path, runtime.options.storage_options)
    if isinstance(destination, RemoteDirectory):
        with explaining_write_errors(callback.dirpath):
            destination.probe()


def _warn_of_loggers_that_upload(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if getattr(logger, "_log_model", False) or getattr(logger, "_log_model_checkpoints", False):
            rank_zero_warn(
                f"{type(logger).__name__} will upload no checkpoint, although it has `log_model` set: it takes "
                'single files, and a sharded checkpoint is a directory. Pass `state_dict_type="full"` to the '
                "strategy, or upload the file that `lightning_shard.consolidate` makes of the directory."
            )


def note_if_requeue(trainer: Trainer, runtime: Runtime, path: str) -> None:
    """After a save. If it was the one before a SLURM requeue, let this run's `ckpt_path="last"` find it."""
    if not trainer.is_global_zero or not _REQUEUE_CHECKPOINT.fullmatch(os.path.basename(path)):
        return
    for callback in _model_checkpoints(trainer):
        if callback.dirpath:
            point_to_requeue_checkpoint(callback.dirpath, path, runtime.options.storage_options)


def move_links_away(trainer: Trainer, runtime: Runtime, removed: Location) -> None:
    """Before a removal. Lightning moves the link of `save_last="link"` only afterwards, so a kill could break it."""
    for callback in _model_checkpoints(trainer):
        newest = callback._last_checkpoint_saved
        if callback.save_last == "link" and callback.last_model_path and newest:
            runtime.saver.link(callback.last_model_path, newest, only_from=os.fspath(removed))


def skip_save(message: str) -> None:
    """Raise, unless a callback is saving because of an exception, which a new error would hide."""
    if sys.exception() is None:
        raise CheckpointError(message)
    warnings.warn(message, stacklevel=2)


def _model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    callback_class: type[ModelCheckpoint] = package_of(trainer).get("callbacks.ModelCheckpoint")
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, callback_class)]
