"""One call of `fit`, `validate`, `test` or `predict`: what is installed in the Trainer for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_shard.phase import Phase
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer import loops, patches, torch_patches
from lightning_shard.trainer.metrics import TrafficLogger
from lightning_shard.trainer.padding import Padding
from lightning_shard.trainer.randomness import Randomness
from lightning_shard.trainer.reductions import REQUEUE, joining_reductions
from lightning_shard.trainer.resuming import Resumer
from lightning_shard.trainer.rewinding import Rewinder
from lightning_shard.trainer.signals import DeferredSignals


class Stage(ExitStack):
    """Closing it undoes every patch."""

    def __init__(self, trainer: Trainer, runtime: Runtime, log_traffic: bool) -> None:
        super().__init__()
        self._trainer = trainer
        self._runtime = runtime
        self.signals = DeferredSignals(trainer, runtime)
        self.traffic = TrafficLogger(runtime, log_traffic)
        self.randomness = Randomness(trainer, runtime.channel)
        self._rewinder = Rewinder(trainer, self.randomness)
        self._resumer = Resumer(trainer, cleanup=self)

    def open(self, padding: Padding) -> None:
        trainer = self._trainer
        self.enter_context(torch_patches.hiding_from_compiler())
        self.enter_context(torch_patches.passing_whole_tables())
        self.enter_context(self.signals.installed())
        self.enter_context(patches.around(trainer.fit_loop.epoch_loop, "advance", self._run_batch))
        self.enter_context(patches.reporting_batch_ends(trainer, self._on_batch_counted, self._on_batch_end))
        self.enter_context(patches.surviving_exception_hooks(trainer))
        self.enter_context(patches.before_train_end(trainer, self._before_train_end))
        if self._runtime.mesh.size > 1:
            duties = joining_reductions(self._runtime.channel) | {REQUEUE: self.signals.requeue_during_validation}
            self.enter_context(loops.allowing_uneven_data(trainer, self._runtime, duties))
            self.enter_context(padding.applied_to_new_samplers(trainer))

    def end_after_last_hooks(self, stop: Callable[[], None]) -> None:
        """Lightning runs `on_fit_end` and `teardown` after the strategy's teardown, and they see whole tables too."""

        def end() -> None:
            self._runtime.exchange_headers("the end of the run")
            stop()

        self._runtime.phases.move_to(Phase.ENDING)
        self.enter_context(patches.after_last_hooks(self._trainer, end))

    # Checkpoints

    def save_resume_point(self, checkpoint: dict[str, Any]) -> None:
        """Write into a checkpoint where a resumed fit must go on. Call it before `randomness.for_checkpoint`."""
        has_loop = "state_dict" in checkpoint.get("loops", {}).get("fit_loop", {})
        can_resume = has_loop and "optimizer_states" in checkpoint and self._trainer.state.fn == TrainerFn.FITTING
        if can_resume and not self._rewinder.rewind(checkpoint):
            self._resumer.save(checkpoint)

    def load_resume_point(self, checkpoint: Mapping[str, Any]) -> None:
        self._rewinder.forget()
        self._resumer.load(checkpoint)

    def on_train_start(self) -> None:
        self._resumer.on_train_start()
        self.randomness.on_train_start()
        self.signals.on_train_start()
        self._runtime.saver.begin_training()

    def _before_train_end(self) -> None:
        self._resumer.on_train_end()
        self._runtime.saver.end_training(self._runtime.channel)

    # A batch

    def _run_batch(self, run: Callable[[Iterable[object]], None], data_fetcher: Iterable[object]) -> None:
        """Around a training batch, from its fetch to its `on_train_batch_end` hooks."""
        self.randomness.before_batch(data_fetcher)
        if self._resumer.skips_batch():
            return
        self._rewinder.before_batch()
        try:
            run(data_fetcher)
        except StopIteration:  # the epoch has ended
            self._rewinder.forget()
            raise
        if not self._runtime.is_accumulating:  # Lightning's first call after a resume may run no batch
            self._rewinder.forget()

    def _on_batch_counted(self) -> None:
        self._runtime.count_batch()
        self._rewinder.after_batch(self._runtime.is_accumulating)

    def _on_batch_end(self) -> None:
        if self._trainer.training:
            self.signals.on_train_batch_end(self._runtime.is_accumulating)
        else:
            self.signals.on_evaluation_batch_end()
