"""What all of the strategy's hooks share."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from lightning.pytorch import LightningModule, Trainer

from lightning_shard.checkpoint.restore import Restore
from lightning_shard.runtime.dense import DenseBackend
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer.stage import Stage

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as Base
else:
    Base = object  # the public class adds its Lightning package's DDPStrategy


class StrategyBase(Base):
    runtime: Runtime
    lightning_module: LightningModule
    _restore: Restore
    _stage: Stage  # the latest; there is none before the first `setup`
    _dense: DenseBackend | None = None  # from `setup` until the run stops

    def _attached_trainer(self) -> Trainer | None:
        """The module's `trainer`, which raises if there is none."""
        return getattr(self.lightning_module, "_trainer", None)

    def _notice_failure(self) -> None:
        """Callbacks hear of an exception before the strategy does, and may save a checkpoint, which takes all ranks."""
        trainer = self._attached_trainer()
        error = sys.exception()
        if trainer is not None and trainer.interrupted and error is not None:
            self.runtime.fail(error)
