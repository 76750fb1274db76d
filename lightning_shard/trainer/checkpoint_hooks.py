"""The hooks of DDPStrategy that save, remove and load checkpoints."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.checkpoint import full
from lightning_shard.checkpoint.destinations import Destination, destination_for, local_path
from lightning_shard.checkpoint.format import CheckpointError, StorageOptions, explaining_write_errors
from lightning_shard.checkpoint.generators import GENERATORS
from lightning_shard.checkpoint.optimizers import state_of
from lightning_shard.checkpoint.payload import noting_entries
from lightning_shard.checkpoint.whole_step import PartwayError
from lightning_shard.nn.patching import recording_initializers
from lightning_shard.phase import Phase
from lightning_shard.plan import progress
from lightning_shard.runtime import saving
from lightning_shard.store.saved_noise import NOISE, noise_entry, resume_noise
from lightning_shard.trainer import averaging, checkpoints
from lightning_shard.trainer.base import StrategyBase
from lightning_shard.trainer.packages import package_of


class CheckpointHooks(StrategyBase):
    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._notice_failure()
        saving.begin_checkpoint(self.runtime)
        return noting_entries(super().lightning_module_state_dict())

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        self.runtime.follow_optimizers(self.optimizers)
        return noting_entries(state_of(optimizer, self.runtime.adapters))

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: StorageOptions = None
    ) -> None:
        if getattr(self._launcher, "lost_ranks", False):
            checkpoints.skip_save(
                f"Not saving {filepath}: the ranks failed, and this process has only the weights that it gave them."
            )
            return
        options = {**(self.runtime.options.storage_options or {}), **(storage_options or {})}
        destination = destination_for(filepath, options)
        if self.runtime.attached or self.runtime.phases.torn_in is Phase.RESTORING:
            self._save_sharded(checkpoint, destination)
            return

        # The model is not sharded, as after `unshard()`, so the checkpoint is Lightning's ordinary file.
        full.check_file_name(str(destination))
        with explaining_write_errors(destination):
            if destination.is_directory():
                raise CheckpointError(
                    f"{destination} is a directory, and a model that is not sharded is saved as one file. "
                    "Choose another path."
                )
        if local_path(filepath) is not None:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif self.is_global_zero:  # Lightning's own upload takes no `storage_options`
            full.publish(destination, checkpoint)

    def _save_sharded(self, checkpoint: dict[str, Any], destination: Destination) -> None:
        """A collective."""
        runtime = self.runtime
        trainer = self.lightning_module.trainer
        if hasattr(self, "_stage"):
            self._stage.save_resume_point(checkpoint)
            if "optimizer_states" in checkpoint:  # no fit resumes from the weights alone
                checkpoint = checkpoint | {GENERATORS: self._stage.randomness.for_checkpoint()}
                if self.runtime.attached is not None:
                    checkpoint |= noise_entry(self.runtime.attached.tables)
        failure = sys.exception() if runtime.phases.state is Phase.FAILED else None

        sharded = runtime.attached
        if runtime.phases.torn_in is Phase.RESTORING or sharded is None or sharded.plan is None:
            checkpoints.skip_save(f"Not saving {destination}: the model's set-up or restore did not finish.")
        else:
            is_manual = not self.lightning_module.automatic_optimization
            try:
                saving.save(runtime, checkpoint, destination, trainer.global_step, may_follow_update=is_manual)
            except PartwayError as error:
                if failure is None:
                    raise
                checkpoints.skip_save(str(error))
            else:
                checkpoints.note_if_requeue(trainer, runtime, str(destination))
                return
        # The save was skipped. If this returned, ModelCheckpoint would remove or relink the earlier checkpoint.
        if failure is not None and trainer.global_step:
            raise failure

    @override
    def remove_checkpoint(self, filepath: str | Path) -> None:
        if not self.is_global_zero:
            return
        trainer = self._attached_trainer()
        if trainer is not None:
            checkpoints.move_links_away(trainer, self.runtime, filepath)
        self.runtime.saver.remove(destination_for(filepath, self.runtime.options.storage_options))

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        fitting = self.lightning_module.trainer.state.fn == TrainerFn.FITTING
        channel, options = self.runtime.channel, self.runtime.options.storage_options
        self.runtime.saver.wait(channel)
        self.runtime.begin_restore()
        self._restore.close()
        return self._restore.open(checkpoint_path, channel, weights_only, fitting, options, self.runtime.shards_dense)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with self.runtime.channel.raising_on_all("the other ranks to load their shards"):
            with recording_initializers():
                sharded = self.runtime.attach()
            if isinstance(self.precision_plugin, package_of(self).get("plugins.DoublePrecision")):
                # Lightning converts later, which would round.
                self.precision_plugin.convert_module(self.lightning_module)
            self._restore.load_model(sharded, checkpoint["state_dict"], strict)
            averaging.defer_loading(self.lightning_module.trainer, sharded)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        with (
            self.runtime.channel.raising_on_all("the other ranks to load their optimizer state"),
            progress.hidden(self.lightning_module.trainer.progress_bar_callback is None),
        ):
            self._restore.load_optimizers(self.runtime.sharded, self.optimizers, self.runtime.adapters, checkpoint)
            resume_noise(self.runtime.sharded.tables, checkpoint.get(NOISE, {}))
