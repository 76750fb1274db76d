"""The strategy's checkpoint hooks."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec
import torch
from fsspec.core import split_protocol, url_to_fs
from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import DoublePrecision, TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.loaders import is_stateful, stop_together
from lightning_shard.optim.driver import Driver
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.ranks import MeetingStrategy
from lightning_shard.state import checkpoint as stored
from lightning_shard.state import commit
from lightning_shard.state.reader import CheckpointError, Reader
from lightning_shard.state.sharded_model import ShardedModel
from lightning_shard.tables.guard import weights_as
from lightning_shard.whole_step import refuse_mid_exchange, require_whole_step

END_OF_RESTORE = "_CheckpointConnector.resume_end"  # the name of a barrier of Lightning's


def local_path(path: str | os.PathLike[str]) -> Path | None:
    """None for a remote URL."""
    protocol, rest = split_protocol(os.fspath(path))
    return Path(os.path.abspath(os.path.expanduser(rest))) if protocol in (None, "file", "local") else None


def _writable_path(path: str | os.PathLike[str]) -> Path:
    local = local_path(path)
    if local is None:
        raise ValueError(
            f"Cannot save a sharded checkpoint to {os.fspath(path)}: an atomic save needs a local or mounted file "
            "system. Save to one that all hosts share, and upload the directory afterwards."
        )
    return local


def _set_epoch(loader: Any, trainer: Trainer) -> None:
    _set_sampler_epoch(loader, trainer.fit_loop.epoch_progress.current.processed)  # type: ignore[attr-defined]


class CheckpointingStrategy(MeetingStrategy):
    drivers: tuple[Driver, ...] = ()
    _saved_plan: tuple[ShardingPlan, str] | None = None  # from the checkpoint that is being restored
    _saved_names: Sequence[Sequence[str]] = ()  # of each optimizer's parameters, from the same checkpoint
    _restoring = False
    _reader: Reader | None = None
    _steps_before_batch: int | None = None  # `_steps_applied` when the batch began; None once it has been counted
    lost_spawned_ranks = False

    def check_checkpointing(self, trainer: Trainer) -> None:
        """Refuse now what would otherwise fail at the first save."""
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if hasattr(callback, "FILE_EXTENSION") and (folder := getattr(callback, "dirpath", None)):
                _writable_path(folder)
        for logger in trainer.loggers if trainer.checkpoint_callbacks else ():
            if getattr(logger, "_log_model", False) or getattr(logger, "_log_model_checkpoints", False):
                rank_zero_warn(
                    f"{type(logger).__name__} will upload no checkpoint, although it has `log_model` set: it takes "
                    "single files, and a sharded checkpoint is a directory. Upload the directory yourself, or the "
                    "file that `lightning_shard.consolidate` makes of it."
                )
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            raise ValueError(
                f"ShardedEmbeddingStrategy writes its own checkpoints and would ignore the plugin "
                f"{type(self.checkpoint_io).__name__}. Remove the plugin."
            )

    def _driver(self, optimizer: Optimizer) -> Driver | None:
        raw = getattr(optimizer, "optimizer", optimizer)
        return next((driver for driver in self.drivers if driver.optimizer in (optimizer, raw)), None)

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        self.announce_early()
        sharded = ShardedModel.of(self.lightning_module)
        if sharded is None:
            return super().lightning_module_state_dict()
        refuse_mid_exchange(sharded)
        for driver in self.drivers:
            driver.partition.widen()  # an exception may have cut a step short
        tables = sharded.tables.values()
        with weights_as(nn.Parameter, tables):
            return sharded.state_dict({table: stored.table_part(table, table.weight.data) for table in tables})

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        driver = self._driver(optimizer)
        if driver is None:
            raise RuntimeError(
                "The optimizer's state was left behind by `unshard()`, or by another Trainer that moved the tables. "
                "Save before that, or save the weights alone with `weights_only=True`."
            )
        with weights_as(nn.Parameter, driver.groups()):
            return stored.optimizer_state(driver)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        sharded, path = ShardedModel.of(self.lightning_module), local_path(filepath)
        if obstacle := self._unfinished(sharded):
            self._refuse(f"Not saving {os.fspath(filepath)}: {obstacle}.")
        elif sharded is None:
            if path is not None and path.is_dir():
                raise CheckpointError(
                    f"{path} is a directory, and a model that is not sharded is saved as one file. Choose another path."
                )
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif storage_options is not None:
            raise TypeError("ShardedEmbeddingStrategy takes no `storage_options`.")
        else:
            require_whole_step(sharded, self.drivers, self._trainer.global_step, self._has_uncounted_step)
            with weights_as(nn.Parameter, sharded.tables.values()):
                stored.save(checkpoint, _writable_path(filepath), sharded, self.drivers)

    def _unfinished(self, sharded: ShardedModel | None) -> str | None:
        """Why the model in this process is not the one that the run has trained, if it is not."""
        if self.lost_spawned_ranks:
            return "the ranks failed, and this process has only the weights that it gave them"
        was_cut_short = self._restoring and self._interrupted and self._trainer.ckpt_path
        if was_cut_short or (sharded is not None and sharded.plan is None):
            return "the model's set-up or restore did not finish"
        return None

    def _refuse(self, message: str) -> None:
        if (error := sys.exception()) is None:
            raise CheckpointError(message)
        warnings.warn(message, stacklevel=3)  # a new error would hide the one that a callback is reacting to
        if self._interrupted and self._trainer.global_step:
            raise error  # or ModelCheckpoint would take the save for done, and remove or relink the earlier one

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _has_uncounted_step(self) -> bool:
        """See Note [A checkpoint holds one whole step]. Under manual optimization a module may save after a step."""
        assert self.lightning_module is not None
        if self._steps_before_batch in (None, self._steps_applied):
            return False
        return self.lightning_module.automatic_optimization or self._interrupted or not self._fitting

    @property
    def _steps_applied(self) -> int:
        return sum(driver.steps_applied for driver in self.drivers)

    @property
    def _fitting(self) -> bool:
        return self.lightning_module is not None and self.lightning_module.trainer.state.fn == TrainerFn.FITTING

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            commit.remove(_writable_path(filepath))

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._restoring, self._saved_plan, self._saved_names = True, None, ()
        # A name with a metric in it can differ by rank, and rank 0's was written.
        given = os.fspath(checkpoint_path)
        is_directory = self.is_global_zero and (path := local_path(given)) is not None and path.is_dir()
        given, is_directory = self.channel.broadcast("the checkpoint's path", (given, is_directory))
        path = local_path(given)
        self._reader = Reader(path, self.channel) if path and is_directory else None
        with self.channel.together("the other ranks to read the checkpoint"):
            if self._reader is None:
                return self._load_ordinary(given, path, weights_only)
            return self._load_directory(self._reader, weights_only)

    @override
    @torch.compiler.disable
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        super().barrier(*args, **kwargs)
        if args == (END_OF_RESTORE,):  # the only sign that the loops and schedulers have been restored too
            if self._reader is not None:
                self._reader.close()
            self._restoring, self._reader = False, None

    def _load_directory(self, reader: Reader, weights_only: bool | None) -> dict[str, Any]:
        checkpoint, manifest = stored.load(reader, weights_only), reader.manifest
        rank, size = self.channel.rank, self.channel.size
        if self._fitting and not stored.add_loaders(checkpoint, reader, rank, size, weights_only) and rank == 0:
            warnings.warn(
                f"The loaders' positions were saved for {manifest['world_size']} ranks and cannot be shared among "
                f"{size}. The loaders start afresh, so part of this epoch's data may be seen twice.",
                stacklevel=2,
            )
        if plan := stored.saved_plan(reader):
            self._saved_plan = plan, manifest["fingerprint"]
        self._saved_names, tables = manifest["parameters"], set(manifest["tables"])
        # Hooks get real tensors, except for tables and optimizer state, which may not fit.
        checkpoint["state_dict"] = stored.load_tensors(
            checkpoint["state_dict"], lambda tensor: tensor if tensor.key in tables else tensor.load()
        )
        return checkpoint

    def _load_ordinary(self, given: Any, path: Path | None, weights_only: bool | None) -> dict[str, Any]:
        if path is not None and path.is_file():
            return stored.load_ordinary(path, weights_only)
        if path is None and split_protocol(given)[0] not in ("http", "https") and url_to_fs(given)[0].isdir(given):
            raise ValueError(f"Cannot read the checkpoint directory {given} remotely. Copy it to a local file system.")
        with fsspec.open(given) as stream:
            return torch.load(stream, map_location="cpu", weights_only=weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        with self.channel.together("the other ranks to load their shards"):
            sharded = ShardedModel.attach(self.lightning_module, self.channel)
            if isinstance(self.precision_plugin, DoublePrecision):  # Lightning converts later, which would round
                self.precision_plugin.convert_module(self.lightning_module)
            state = checkpoint["state_dict"]
            tables = {key: table for table in sharded.tables.values() for key in table.keys}
            for key, value in list(state.items()):
                if (table := tables.get(key)) is None:
                    state[key] = stored.load_tensors(value)
                else:  # the module would also take its own shard's shape
                    table.check_shape(value.shape)
            self.lightning_module.load_state_dict(state, strict=strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.lightning_module is not None
        with self.channel.together("the other ranks to load their optimizer state"):
            for index, (driver, saved) in enumerate(zip(self.drivers, checkpoint["optimizer_states"], strict=False)):
                if index < len(self._saved_names):
                    names = stored.parameter_names(self.lightning_module, driver)
                    saved = stored.in_order(saved, self._saved_names[index], names)
                stored.load_optimizer_state(driver, saved)

    # Left to Lightning, a resumed loader would repeat the first epoch's order, lose the batch that was read ahead, and
    # spend a whole epoch on nothing if it was saved after an epoch's last batch.

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if not trainer.training:
            return dataloader
        _set_epoch(dataloader, trainer)
        if self.world_size == 1 and is_stateful(dataloader) and sized_len(dataloader) is None:
            return stop_together(dataloader, self.channel, set())  # whose state leaves out the batch read ahead
        return dataloader

    @override
    def on_train_start(self) -> None:
        assert self.lightning_module is not None
        loop = self.lightning_module.trainer.fit_loop
        assert loop._combined_loader is not None and loop._data_fetcher is not None
        loaders = loop._combined_loader.flattened
        epoch_is_over = loop.epoch_loop.restarted_on_train_batch_end and loop.epoch_loop.batch_progress.is_last_batch
        if epoch_is_over and any(map(is_stateful, loaders)):
            for loader in loaders:
                _set_epoch(loader, self.lightning_module.trainer)
            iter(loop._data_fetcher)
