"""One call of `fit`, `validate`, `test` or `predict`: what is installed in the Trainer for it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from lightning_shard.phase import Phase
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer import patches
from lightning_shard.trainer.drift import DriftCheck
from lightning_shard.trainer.loops import REQUEUE, joining_reductions
from lightning_shard.trainer.metrics import TrafficLogger
from lightning_shard.trainer.randomness import Randomness
from lightning_shard.trainer.resuming import LoaderPositions
from lightning_shard.trainer.signals import DeferredSignals


class Stage(ExitStack):
    """Closing it undoes every patch."""

    def __init__(self, trainer: Any, runtime: Runtime, log_traffic: bool) -> None:
        super().__init__()
        self._trainer, self._runtime = trainer, runtime
        self._was_accumulating = False
        self.signals = DeferredSignals(trainer, runtime.channel)
        self.positions = LoaderPositions(trainer)
        self.randomness = Randomness(trainer, runtime.channel, self.positions.is_wanted)
        self.traffic = TrafficLogger(runtime, log_traffic)
        self.drift = DriftCheck(runtime)

    def open(self) -> None:
        trainer, channel = self._trainer, self._runtime.channel
        self.enter_context(patches.hiding_from_compiler())
        self.enter_context(patches.passing_whole_tables())
        self.enter_context(self.signals.installed())
        self.enter_context(patches.reporting_batch_ends(trainer, self._on_batch_counted, self._on_batch_end))
        self.enter_context(patches.surviving_exception_hooks(trainer))
        self.enter_context(patches.before_train_end(trainer, lambda: self._runtime.saver.end_training(channel)))
        self.enter_context(patches.around_skipped_validation(trainer, self.randomness.keeping_states))
        self.enter_context(patches.before_epoch_batches(trainer, self.randomness.on_epoch_start))
        if channel.mesh.size > 1:
            duties = joining_reductions(channel) | {REQUEUE: self.signals.requeue_during_validation}
            self.enter_context(patches.uneven_loops(trainer, channel, duties, self._runtime.options.pad_evaluation))

    def end_after_last_hooks(self, stop: Callable[[], None]) -> None:
        """Lightning runs `on_fit_end` and `teardown` after the strategy's teardown, and they see whole tables too."""

        def end() -> None:
            self._runtime.end()
            stop()

        self._runtime.phases.move_to(Phase.ENDING)
        self.enter_context(patches.after_last_hooks(self._trainer, end))

    def rewind_after_failure(self, checkpoint: dict[str, Any]) -> None:
        """Make a checkpoint of a failed fit resume with the batch that failed, or say what it loses."""
        if not self._trainer.interrupted or self._trainer.state.fn != TrainerFn.FITTING:
            return
        if not self.positions.rewind(checkpoint):
            rank_zero_warn(
                "The loader may have given out a batch that was not trained on, which a resumed run would skip. Its "
                "earlier position is kept only for `ModelCheckpoint(save_on_exception=True)` or OnExceptionCheckpoint."
            )
        if self._was_accumulating:
            rank_zero_warn("The fit failed inside an accumulation window, whose gradients no checkpoint holds.")

    def _on_batch_counted(self) -> None:
        self._runtime.count_batch()
        self.positions.note()
        self.randomness.end_batch()
        self._was_accumulating = self._runtime.is_accumulating

    def _on_batch_end(self) -> None:
        if self._trainer.training:
            self.signals.on_train_batch_end(self._runtime.is_accumulating)
        else:
            self.signals.on_evaluation_batch_end()
