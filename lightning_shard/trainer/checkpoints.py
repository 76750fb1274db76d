"""What saving asks of a Trainer, and how a refused save ends."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_shard.checkpoint.destinations import destination_for, local_path
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.whole_step import PartwayError
from lightning_shard.phase import Phase
from lightning_shard.runtime import Runtime
from lightning_shard.trainer.packages import package_of


def check_setup(trainer: Any) -> None:
    """Refuse now what would otherwise fail at the first save."""
    for callback in trainer.callbacks:
        if hasattr(callback, "FILE_EXTENSION") and (folder := getattr(callback, "dirpath", None)):
            destination_for(f"{folder}/checkpoint")
    for logger in trainer.loggers if trainer.checkpoint_callbacks else ():
        if getattr(logger, "_log_model", False) or getattr(logger, "_log_model_checkpoints", False):
            rank_zero_warn(
                f"{type(logger).__name__} will upload no checkpoint, although it has `log_model` set: it takes "
                "single files, and a sharded checkpoint is a directory. Upload the directory yourself, or the "
                "file that `lightning_shard.consolidate` makes of it."
            )
    if type(plugin := trainer.strategy.checkpoint_io) is not package_of(trainer).get("plugins.TorchCheckpointIO"):
        raise ValueError(
            f"ShardedEmbeddingStrategy writes its own checkpoints and would ignore the plugin "
            f"{type(plugin).__name__}. Remove the plugin."
        )


def save_sharded(trainer: Any, runtime: Runtime, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
    """A collective."""
    failure = sys.exception() if runtime.phases.state is Phase.FAILED else None
    if storage_options is not None:
        raise TypeError("ShardedEmbeddingStrategy takes no `storage_options`.")
    if runtime.phases.torn_in is Phase.RESTORING or (runtime.attached and runtime.attached.plan is None):
        skip_save(f"Not saving {path}: the model's set-up or restore did not finish.")
    else:
        is_manual = not trainer.lightning_module.automatic_optimization
        try:
            return runtime.save(checkpoint, destination_for(path), trainer.global_step, may_follow_update=is_manual)
        except PartwayError as error:
            if failure is None:
                raise
            skip_save(str(error))
    if failure is not None and trainer.global_step:
        raise failure  # ModelCheckpoint would take a return for a save, and remove or relink the earlier checkpoint


def skip_save(message: str) -> None:
    if sys.exception() is None:
        raise CheckpointError(message)
    warnings.warn(message, stacklevel=2)  # a new error would hide the one that a callback is reacting to


def check_file_path(path: Any) -> None:
    if (local := local_path(path)) is not None and local.is_dir():
        raise CheckpointError(
            f"{local} is a directory, and a model that is not sharded is saved as one file. Choose another path."
        )
