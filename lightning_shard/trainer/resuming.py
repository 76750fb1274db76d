"""Making a resumed fit go on from the point at which it was saved.

Note [A resumed fit finishes its batch]
`every_n_train_steps` and the signals save from `on_train_batch_end`. Lightning would resume such a checkpoint with the
next batch, and drop the validation that was due, and at an epoch's last batch also the next `on_train_epoch_start`.
Here the loop is entered at the end of the saved batch instead. Only `on_train_epoch_end` is still left out after an
epoch's last batch, because it commonly reduces outputs of the epoch, of which this process has none.

Lightning also goes back into an epoch that has ended: always with `max_steps`, and after a save in
`on_train_epoch_start`. It then trains a batch too many or skips an epoch, and gives the samplers the wrong epoch.
Here that epoch is counted as running again, so it ends once, after any batches that `max_steps` had cut off.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Literal, Protocol, TypedDict, TypeGuard

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_shard.checkpoint.contents import LOADERS
from lightning_shard.trainer import patches

RESUME_POINT = "lightning_shard.resume_point"  # a key in the fit loop's state, which Lightning ignores


class ResumePoint(TypedDict):
    # "batch_start": see Note [A checkpoint resumes at the start of its step]. "batch_end": see the Note above.
    # "epoch_end": nothing is left of the epoch, not even a validation.
    at: Literal["batch_start", "batch_end", "epoch_end"]
    buffers: dict[str, Tensor]  # as they were at that point, if that is not when the state dict was taken
    metrics: dict[str, float]  # `callback_metrics`, which callbacks and schedulers may monitor before the next batch


class _Fetcher(Protocol):
    fetched: int


class Stateful(Protocol):
    def state_dict(self) -> object: ...

    def load_state_dict(self, state: object, /) -> None: ...


def is_stateful(loader: object) -> TypeGuard[Stateful]:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def loader_states(trainer: Trainer) -> list[object]:
    """Copies, for the training loaders that are stateful."""
    combined = trainer.fit_loop._combined_loader
    if combined is None:
        return []
    return [copy.deepcopy(loader.state_dict()) for loader in combined.flattened if is_stateful(loader)]


def _has_one_shot_loader(trainer: Trainer) -> bool:
    """Whether a training loader is an iterator, such as a generator, which cannot start over."""
    combined = trainer.fit_loop._combined_loader
    assert combined is not None
    if any(map(is_stateful, combined.flattened)):  # its position is the epoch's end, so it must start over
        return False
    return any(hasattr(loader, "__next__") for loader in combined.flattened)  # which an `EvenLoader` passes on


def set_epoch(loader: object, trainer: Trainer) -> None:
    """Lightning starts a resumed fit's loaders before it tells their samplers the epoch."""
    _set_sampler_epoch(loader, trainer.fit_loop.epoch_progress.state_dict()["current"]["processed"])


class Resumer:
    def __init__(self, trainer: Trainer, cleanup: ExitStack) -> None:
        """`cleanup` is closed when the fit ends."""
        self._trainer = trainer
        self._cleanup = cleanup
        self._point: ResumePoint | None = None  # from the restore until the loop gets there
        self._final_loaders: list[object] = []
        self._running_loops = 0  # the Tuner can run one, and restore a checkpoint, from a hook of another

    def on_train_start(self) -> None:
        self._running_loops += 1

    def on_train_end(self) -> None:
        """Teardown drops a DataLoader's iterator, and a checkpoint that is saved after it would have no position."""
        self._final_loaders = loader_states(self._trainer)
        self._running_loops -= 1

    def _is_at_batch_end(self) -> bool:
        counts = self._trainer.fit_loop.epoch_loop.batch_progress.state_dict()["current"]
        return counts["ready"] == counts["started"] == counts["processed"] == counts["completed"] + 1

    def save(self, checkpoint: dict[str, Any]) -> None:
        """For a checkpoint that has not been rewound."""
        loop_state = checkpoint["loops"]["fit_loop"]["state_dict"]
        if self._final_loaders and LOADERS in loop_state:
            loop_state[LOADERS] = self._final_loaders
        if self._point is not None:  # the fit has not moved since it was resumed
            loop_state[RESUME_POINT] = self._point
        elif self._is_at_batch_end():
            logged = self._trainer.callback_metrics.items()
            metrics = {name: float(value) for name, value in logged if torch.is_tensor(value) and value.numel() == 1}
            loop_state[RESUME_POINT] = ResumePoint(at="batch_end", buffers={}, metrics=metrics)

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        """Once Lightning has restored the model and the loops."""
        fit_loop = self._trainer.fit_loop
        progress = fit_loop.epoch_loop.batch_progress
        self._point = None
        self._final_loaders = []  # of a trial of the Tuner's
        if "loops" not in checkpoint or not fit_loop.restarting:  # the fit goes on with a new epoch
            return
        point = checkpoint["loops"]["fit_loop"].get("state_dict", {}).get(RESUME_POINT)
        if point is None:
            is_after_batch = self._is_at_batch_end() or self._reopen_ended_epoch()
            if not (is_after_batch and progress.is_last_batch):
                return
            point = ResumePoint(at="epoch_end", buffers={}, metrics={})
        self._point = point
        fit_loop.epoch_loop.val_loop._has_run = False  # or a Trainer that is used again would leave the epoch at once
        if self._is_at_batch_end():
            progress.increment_completed()  # which keeps Lightning from skipping ahead by itself
        if progress.current.completed == 0:
            # The loaders start afresh. Until its first batch, a loader may still report the last epoch's end.
            fit_loop.on_load_checkpoint({})
        for name, buffer in self._trainer.lightning_module.named_buffers():
            saved = point["buffers"].get(name)
            if saved is not None and saved.shape == buffer.shape:
                buffer.detach().copy_(saved)

    def _reopen_ended_epoch(self) -> bool:
        """Returns False if the checkpoint is from inside an epoch, or the loop is not about to start."""
        fit_loop = self._trainer.fit_loop
        epochs = fit_loop.epoch_progress.state_dict()
        current = epochs["current"]
        if not 0 < current["started"] == current["processed"] or self._running_loops or fit_loop.done:
            return False
        if current["ready"] > current["started"]:  # the next was about to start
            fit_loop.epoch_loop.batch_progress.is_last_batch = True
        for counts in epochs.values():
            started = counts["started"]
            counts.update(ready=started, processed=started - 1, completed=started - 1)
        fit_loop.epoch_progress.load_state_dict(epochs)
        return True

    def skips_batch(self) -> bool:
        """Before a batch is fetched. If it returns True, the loop must go on with what follows a batch.

        Raises StopIteration, as Lightning's loop does, if nothing is left of the epoch.
        """
        point = self._point
        self._point = None
        epoch_loop = self._trainer.fit_loop.epoch_loop
        if point is None or not epoch_loop.restarting:
            return False
        epoch_loop.restarting = False  # or it would skip or shorten a validation
        if point["at"] == "batch_start":
            return False

        if epoch_loop.batch_progress.is_last_batch:
            self._end_epoch_without_hooks()
        if point["at"] == "epoch_end":
            raise StopIteration
        metrics = {name: torch.tensor(value, device="cpu") for name, value in point["metrics"].items()}
        self._trainer.callback_metrics.update(metrics)
        return True

    def _end_epoch_without_hooks(self) -> None:
        fit_loop = self._trainer.fit_loop
        patch = self._cleanup.enter_context(ExitStack())

        def end_epoch(_: Callable[[], None]) -> None:
            patch.close()  # later epochs end as usual
            fit_loop.epoch_progress.increment_processed()
            fit_loop.epoch_progress.increment_completed()
            if _has_one_shot_loader(self._trainer):
                self._keep_loaders_running()

        patch.enter_context(patches.around(fit_loop, "on_advance_end", end_epoch))

    def _keep_loaders_running(self) -> None:
        """At the next epoch's start. Lightning has read a batch ahead, and would drop it if it started them again."""
        epoch_loop = self._trainer.fit_loop.epoch_loop
        batches_in_ended_epoch = epoch_loop.batch_progress.current.ready  # which Lightning has counted as fetched
        patch = self._cleanup.enter_context(ExitStack())

        def start_epoch(start: Callable[[_Fetcher], None], data_fetcher: _Fetcher) -> None:
            patch.close()
            data_fetcher.fetched -= batches_in_ended_epoch
            epoch_loop.restarting = True
            start(data_fetcher)
            epoch_loop.restarting = False

        patch.enter_context(patches.around(epoch_loop, "on_run_start", start_epoch))
