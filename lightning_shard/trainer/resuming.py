"""Making stateful loaders resume where training stopped.

Left to Lightning, a resumed loader would repeat the first epoch's order, lose the batch that was read ahead or that
failed, and spend a whole epoch on nothing if it was saved after an epoch's last batch.
"""

from __future__ import annotations

import copy
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch

from lightning_shard.checkpoint import contents
from lightning_shard.trainer.packages import package_of


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def set_epoch(loader: Any, trainer: Any) -> None:
    _set_sampler_epoch(loader, trainer.fit_loop.epoch_progress.current.processed)


def skip_finished_epoch(trainer: Any) -> bool:
    """Returns whether it has started the loaders again."""
    loop = trainer.fit_loop
    epoch_is_over = loop.epoch_loop.restarted_on_train_batch_end and loop.epoch_loop.batch_progress.is_last_batch
    if epoch_is_over and any(map(is_stateful, loop._combined_loader.flattened)):
        for loader in loop._combined_loader.flattened:
            set_epoch(loader, trainer)
        iter(loop._data_fetcher)
        return True
    return False


def count_epoch_as_started(loop: Any) -> None:
    """Before an epoch's batches. Lightning forgets that for the one after a save at an epoch's last batch.

    A second such save would then pass for one of an epoch that is counted already, and its run would train one more.
    """
    progress = loop.epoch_progress
    if loop.restarted_mid_epoch and progress.total.started == progress.total.processed:
        progress.increment_ready()
        progress.increment_started()


class LoaderPositions:
    """Where the stateful loaders stood after the last finished batch, if a callback may save on a failure."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._epoch = trainer, -1
        self._states: list[Any] | None = None
        rescuer = package_of(trainer).get("callbacks.OnExceptionCheckpoint")
        self.is_wanted = any(
            getattr(callback, "save_on_exception", False) or isinstance(callback, rescuer)
            for callback in trainer.callbacks
        )

    def note(self) -> None:
        if self.is_wanted:
            loaders = filter(is_stateful, self._trainer.fit_loop._combined_loader.flattened)
            self._states = [copy.deepcopy(loader.state_dict()) for loader in loaders]
            self._epoch = self._trainer.current_epoch

    def rewind(self, checkpoint: dict[str, Any]) -> bool:
        """Put those positions in a checkpoint. Returns False if it needs them and they were not kept."""
        state = contents.fit_loop_state(checkpoint)
        if not state.get(contents.LOADERS):
            return True
        if self._epoch == self._trainer.current_epoch:
            state[contents.LOADERS] = self._states
        elif self.is_wanted and not self._trainer.fit_loop.epoch_loop.batch_progress.current.processed:
            del state[contents.LOADERS]  # an epoch's first batch failed, so the loaders start afresh
        return self.is_wanted
