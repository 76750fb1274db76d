"""Making a checkpoint that is saved partway through a step resume at that step's first batch.

Note [A checkpoint resumes at the start of its step]
A checkpoint holds no gradients. One that is saved inside an accumulation window, or after a batch has failed, has the
weights of the last optimizer step, while the loop, the loaders and the generators have moved on. Lightning would go on
from there, and never train on the batches in between. So their state is kept from before each step's first batch is
fetched, and such a checkpoint gets that state instead. The resumed fit repeats those batches.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_shard import compat
from lightning_shard.checkpoint.contents import LOADERS
from lightning_shard.trainer.packages import callbacks_of, package_of
from lightning_shard.trainer.randomness import Randomness
from lightning_shard.trainer.resuming import RESUME_POINT, ResumePoint, loader_states

_LARGEST_BUFFER = 1 << 20  # bytes. Larger ones are taken for constant data, which is too costly to copy at every step
_COUNTERS = ("ready", "started", "processed", "completed")


@dataclass(frozen=True)
class _StepStart:
    global_step: int
    batches_in_fit: int
    batches_in_epoch: int
    loaders: list[object]  # the states of the stateful ones
    buffers: dict[str, Tensor]  # such as BatchNorm's statistics, which every forward pass updates
    callbacks: dict[str, object]  # the states of those that count validations, by `state_key`


class Rewinder:
    def __init__(self, trainer: Trainer, randomness: Randomness) -> None:
        self._trainer = trainer
        self._randomness = randomness
        self._start: _StepStart | None = None  # while a step is under way
        self._is_window_open = False

    @cached_property
    def _may_save_on_failure(self) -> bool:
        rescuer = package_of(self._trainer).get("callbacks.OnExceptionCheckpoint")
        return any(
            isinstance(callback, rescuer) or getattr(callback, "save_on_exception", False)
            for callback in callbacks_of(self._trainer)
        )

    @cached_property
    def _steps_in_backward(self) -> bool:
        """Such parameters have already been trained on a window's earlier batches."""
        return compat.any_in_backward_optimizers(list(self._trainer.lightning_module.parameters()))

    def before_batch(self) -> None:
        """Before the batch is fetched."""
        if self._start is not None:
            return
        trainer = self._trainer
        loaders = loader_states(trainer)
        accumulates = trainer.accumulate_grad_batches > 1
        if not (accumulates or loaders or self._may_save_on_failure):
            return
        progress = trainer.fit_loop.epoch_loop.batch_progress
        self._start = _StepStart(
            global_step=trainer.global_step,
            batches_in_fit=progress.total.completed,
            batches_in_epoch=progress.current.completed,
            loaders=loaders,
            buffers=self._copy_buffers() if accumulates or self._may_save_on_failure else {},
            callbacks={callback.state_key: callback.state_dict() for callback in trainer.early_stopping_callbacks},
        )
        self._randomness.mark()

    def _copy_buffers(self) -> dict[str, Tensor]:
        copies = {}
        for name, buffer in self._trainer.lightning_module.named_buffers():
            is_ordinary = type(buffer) is Tensor and buffer.layout == torch.strided  # a keyed table's are not
            if is_ordinary and buffer.nbytes <= _LARGEST_BUFFER:
                copies[name] = buffer.detach().clone()
        return copies

    def after_batch(self, is_accumulating: bool) -> None:
        self._is_window_open = is_accumulating
        if not is_accumulating or self._steps_in_backward:
            self.forget()

    def forget(self) -> None:
        """The step has ended, or the loop has left it."""
        if self._start is not None:
            self._start = None
            self._randomness.unmark()

    def rewind(self, checkpoint: dict[str, Any]) -> bool:
        """Put the start of the step that is under way into a checkpoint. Returns False if no step is."""
        if self._is_window_open and self._steps_in_backward:
            rank_zero_warn(
                "This checkpoint is saved inside an accumulation window, and does not hold its gradients. A resumed "
                "fit cannot repeat the window, since the optimizers that step in backward have already trained on it."
            )
        if self._start is not None and self._start.global_step != self._trainer.global_step:
            self.forget()  # the module has stepped an optimizer by hand in this batch
        start = self._start
        if start is None:
            return False

        fit_loop = checkpoint["loops"]["fit_loop"]
        fit_loop["epoch_loop.batch_progress"] = {
            "total": dict.fromkeys(_COUNTERS, start.batches_in_fit),
            "current": dict.fromkeys(_COUNTERS, start.batches_in_epoch),
            "is_last_batch": False,
        }
        if LOADERS in fit_loop["state_dict"]:
            fit_loop["state_dict"][LOADERS] = start.loaders
        # The state dict keeps the present buffers, which are those that a validation has just scored.
        buffers = {name: buffer.cpu() for name, buffer in start.buffers.items()}
        fit_loop["state_dict"][RESUME_POINT] = ResumePoint(at="batch_start", buffers=buffers, metrics={})
        if "callbacks" in checkpoint:
            checkpoint["callbacks"].update(start.callbacks)
        return True
