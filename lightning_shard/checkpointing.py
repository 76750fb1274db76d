"""The strategy's checkpoint hooks."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fsspec.core import split_protocol, url_to_fs
from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.loaders import is_stateful, stop_together
from lightning_shard.optim.driver import Driver
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.ranks import MeetingStrategy
from lightning_shard.state import checkpoint as stored
from lightning_shard.state.reader import CheckpointError, Reader
from lightning_shard.state.sharded_model import ShardedModel
from lightning_shard.state.writer import remove
from lightning_shard.tables.guard import weights_as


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

    def check_checkpointing(self, trainer: Trainer) -> None:
        """Refuse now what would otherwise fail at the first save."""
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if hasattr(callback, "FILE_EXTENSION") and (folder := getattr(callback, "dirpath", None)):
                _writable_path(folder)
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
        if self._was_cut_short() or (sharded is not None and sharded.plan is None):
            message = f"Not saving {os.fspath(filepath)}: the model's set-up or restore did not finish."
            if sys.exception() is None:
                raise CheckpointError(message)
            warnings.warn(message, stacklevel=2)  # an error would hide the one that a callback is reacting to
        elif sharded is None:
            if path is not None and path.is_dir():
                raise CheckpointError(
                    f"{path} is a directory, and a model that is not sharded is saved as one file. Choose another path."
                )
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif storage_options is not None:
            raise TypeError("ShardedEmbeddingStrategy takes no `storage_options`.")
        else:
            with weights_as(nn.Parameter, sharded.tables.values()):
                stored.save(checkpoint, _writable_path(filepath), sharded, self.drivers)

    def _was_cut_short(self) -> bool:
        """Whether a restore failed. Saving on that exception would replace the checkpoint with half of itself."""
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        return self._restoring and bool(trainer.ckpt_path) and trainer.state.status == TrainerStatus.INTERRUPTED

    @property
    def _fitting(self) -> bool:
        return self.lightning_module is not None and self.lightning_module.trainer.state.fn == TrainerFn.FITTING

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            remove(_writable_path(filepath))

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._restoring, self._saved_plan, self._saved_names = True, None, ()
        # A name with a metric in it can differ by rank, and rank 0's was written.
        given = self.channel.share("the checkpoint's path", os.fspath(checkpoint_path))[0]
        path, safe = local_path(given), weights_only is not False
        with self.channel.together("the other ranks to open the checkpoint"):
            if path is None or not path.is_dir():
                return self._load_ordinary(given, path, safe)
            return self._load_directory(Reader(path), safe)

    def _load_directory(self, reader: Reader, safe: bool) -> dict[str, Any]:
        checkpoint, manifest = stored.load(reader, safe), reader.manifest
        rank, size = self.channel.rank, self.channel.size
        if self._fitting and not stored.add_loaders(checkpoint, reader, rank, size, safe) and rank == 0:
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

    def _load_ordinary(self, given: Any, path: Path | None, safe: bool) -> dict[str, Any]:
        if path is not None and path.is_file():
            return stored.load_ordinary(path, safe)
        if path is None and split_protocol(given)[0] not in ("http", "https") and url_to_fs(given)[0].isdir(given):
            raise ValueError(f"Cannot read the checkpoint directory {given} remotely. Copy it to a local file system.")
        return super().load_checkpoint(given, weights_only=safe)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        with self.channel.together("the other ranks to load their shards"):
            sharded = ShardedModel.attach(self.lightning_module, self.channel)
            state = checkpoint["state_dict"]
            tables = {key: table for table in sharded.tables.values() for key in table.keys}
            for key, value in list(state.items()):
                if (table := tables.get(key)) is None:
                    state[key] = stored.load_tensors(value)
                else:  # the module would also take its own shard's shape
                    table.check_shape(value.shape)
            self.lightning_module.load_state_dict(state, strict=strict)
        self._restoring = self._restoring and self._fitting

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.lightning_module is not None
        with self.channel.together("the other ranks to load their optimizer state"):
            for index, (driver, saved) in enumerate(zip(self.drivers, checkpoint["optimizer_states"], strict=False)):
                if index < len(self._saved_names):
                    names = stored.parameter_names(self.lightning_module, driver)
                    saved = stored.in_order(saved, self._saved_names[index], names)
                stored.load_optimizer_state(driver, saved)
        self._restoring = False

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
