"""The strategy's checkpoint hooks."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fsspec.core import split_protocol, url_to_fs
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.optim.driver import Driver
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.ranks import MeetingStrategy
from lightning_shard.state import checkpoint as stored
from lightning_shard.state.reader import Reader
from lightning_shard.state.sharded_model import ShardedModel
from lightning_shard.state.writer import remove


def local_path(path: str | os.PathLike[str]) -> Path | None:
    """None for a remote URL."""
    protocol, rest = split_protocol(os.fspath(path))
    return Path(rest).expanduser().absolute() if protocol in (None, "file", "local") else None


def _writable_path(path: str | os.PathLike[str]) -> Path:
    local = local_path(path)
    if local is None:
        raise ValueError(
            f"Cannot save a sharded checkpoint to {os.fspath(path)}: an atomic save needs a local or mounted file "
            "system. Save to one that all hosts share, and upload the directory afterwards."
        )
    return local


class CheckpointingStrategy(MeetingStrategy):
    drivers: tuple[Driver, ...] = ()
    _saved_plan: tuple[ShardingPlan, str] | None = None  # from the checkpoint that is being restored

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
        return sharded.state_dict(
            {table: stored.table_part(table, table.weight.data) for table in sharded.tables.values()}
        )

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        driver = self._driver(optimizer)
        if driver is None:
            raise RuntimeError(
                "The optimizer's state was left behind by `unshard()`. Save before you unshard, or save the weights "
                "alone with `weights_only=True`."
            )
        return stored.optimizer_state(driver)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        sharded = ShardedModel.of(self.lightning_module)
        if sharded is None or sharded.plan is None:
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        if storage_options is not None:
            raise TypeError("ShardedEmbeddingStrategy takes no `storage_options`.")
        name_of = {parameter: name for name, parameter in sharded.model.named_parameters()}
        names = []
        for driver in self.drivers:
            parameters = [parameter for group in driver.optimizer.param_groups for parameter in group["params"]]
            names.append([name_of.get(parameter, f"#{index}") for index, parameter in enumerate(parameters)])
        summary = {"plan": sharded.plan.to_dict(), "fingerprint": sharded.fingerprint}
        stored.save(checkpoint, _writable_path(filepath), self.channel, names, summary)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            remove(_writable_path(filepath))

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        path, safe = local_path(checkpoint_path), weights_only is not False
        with self.channel.together("the other ranks to open the checkpoint"):
            if path is None or not path.is_dir():
                return self._load_ordinary(checkpoint_path, path, safe)
            reader = Reader(path)
            checkpoint = stored.load(reader, safe)
            stored.load_own_loaders(checkpoint, reader, self.channel, safe)
            self._saved_plan = ShardingPlan.from_dict(reader.manifest["plan"]), reader.manifest["fingerprint"]
            # Hooks get real tensors, except for tables and optimizer state, which may not fit.
            tables = {f"{name}.weight" for name in self._saved_plan[0].tables}
            for key, value in checkpoint["state_dict"].items():
                if getattr(value, "key", "").removeprefix("state_dict.") not in tables:
                    checkpoint["state_dict"][key] = stored.load_tensors(value)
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
            state, tables = checkpoint["state_dict"], {key for table in sharded.tables.values() for key in table.keys}
            state.update({key: stored.load_tensors(value) for key, value in state.items() if key not in tables})
            self.lightning_module.load_state_dict(state, strict=strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        with self.channel.together("the other ranks to load their optimizer state"):
            for driver, saved in zip(self.drivers, checkpoint["optimizer_states"], strict=False):
                stored.load_optimizer_state(driver, saved)
