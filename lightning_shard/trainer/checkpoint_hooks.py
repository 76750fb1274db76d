"""The hooks of DDPStrategy that save, remove and load checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.checkpoint.contents import noting_entries
from lightning_shard.checkpoint.destinations import local_path
from lightning_shard.checkpoint.generators import GENERATORS
from lightning_shard.checkpoint.optimizers import state_of
from lightning_shard.nn.patching import recording_initializers
from lightning_shard.phase import Phase
from lightning_shard.plan import progress
from lightning_shard.runtime import saving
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
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if getattr(self._launcher, "lost_ranks", False):
            checkpoints.skip_save(
                f"Not saving {filepath}: the ranks failed, and this process has only the weights that it gave them."
            )
        elif self.runtime.attached or self.runtime.phases.torn_in is Phase.RESTORING:
            if hasattr(self, "_stage"):
                self._stage.rewind_after_failure(checkpoint)
                if "optimizer_states" in checkpoint:  # no fit resumes from the weights alone
                    checkpoint = checkpoint | {GENERATORS: self._stage.randomness.for_checkpoint()}
            checkpoints.save_sharded(self.lightning_module.trainer, self.runtime, checkpoint, filepath, storage_options)
        elif local_path(filepath) is None:
            checkpoints.upload_file(self.runtime, checkpoint, filepath, storage_options, self.is_global_zero)
        else:
            checkpoints.check_file_path(filepath)
            super().save_checkpoint(checkpoint, filepath, storage_options)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            checkpoints.remove(self.runtime, filepath)

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        fitting = self.lightning_module.trainer.state.fn == TrainerFn.FITTING
        channel, options = self.runtime.channel, self.runtime.options.storage_options
        self.runtime.saver.wait(channel)
        self.runtime.begin_restore()
        self._restore.close()
        return self._restore.open(checkpoint_path, channel, weights_only, fitting, options)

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
