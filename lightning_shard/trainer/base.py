"""What all of the strategy's hooks share."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from lightning_shard.checkpoint.restore import Restore
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer.stage import Stage

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as Base
else:
    Base = object  # the public class adds its Lightning package's DDPStrategy


class StrategyBase(Base):
    runtime: Runtime
    lightning_module: Any
    _restore: Restore
    _stage: Stage  # the latest; there is none before the first `setup`

    def _notice_failure(self) -> None:
        """Callbacks hear of an exception before the strategy does, and may save a checkpoint, which takes all ranks."""
        trainer = getattr(self.lightning_module, "_trainer", None)
        if trainer is not None and trainer.interrupted and (error := sys.exception()):
            self.runtime.fail(error)
