"""Making a resumed fit draw the random numbers that the unbroken one would.

Note [Starting a loader draws a seed]
An `iter()` of a DataLoader takes a seed from torch's generator, unless its persistent workers are running already. A
resumed fit starts its training loaders at once, wherever it stopped, which the unbroken one did not. So the generators
are set once the loaders stand as they did at the save. If an epoch begins there, its loaders are then started again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_shard.checkpoint import generators
from lightning_shard.comm.channel import Channel


class SavedRandomness(TypedDict):
    """One rank's entry in a checkpoint."""

    states: generators.States
    is_in_batch: bool  # they are from the start of a step that the resumed fit repeats, with its loaders running
    has_validation_workers: bool  # persistent ones, which were running


class Randomness:
    def __init__(self, trainer: Trainer, channel: Channel) -> None:
        self._trainer = trainer
        self._channel = channel
        self._marked: SavedRandomness | None = None
        self._resumed: Mapping[str, Any] | None = None  # from the restore until training starts
        self._restarts_loaders = False

    def _current_states(self) -> generators.States:
        return generators.current_states(self._channel.mesh.device)

    def _validation_loaders(self) -> list[DataLoader]:
        combined = self._trainer.fit_loop.epoch_loop.val_loop._combined_loader
        if combined is None:
            return []
        loaders = [loader for loader in combined.flattened if isinstance(loader, DataLoader)]
        return [loader for loader in loaders if hasattr(loader, "_iterator")]  # some subclasses skip torch's set-up

    # Saving

    def mark(self) -> None:
        """Until `unmark`, checkpoints get the states of this moment."""
        self._marked = self._now(is_in_batch=True)

    def unmark(self) -> None:
        self._marked = None

    def for_checkpoint(self) -> SavedRandomness:
        return self._marked or self._now(is_in_batch=False)

    def _now(self, is_in_batch: bool) -> SavedRandomness:
        return SavedRandomness(
            states=self._current_states(),
            is_in_batch=is_in_batch,
            has_validation_workers=any(loader._iterator is not None for loader in self._validation_loaders()),
        )

    # Resuming, in the order of the calls

    def resume(self, saved: Mapping[str, Any]) -> None:
        """At the end of the restore. `saved` is what `for_checkpoint` gave."""
        self._resumed = saved
        generators.set_states(saved["states"], self._channel.mesh.device)

    def on_train_start(self) -> None:
        """A collective in a resumed fit. See Note [Starting a loader draws a seed]."""
        saved = self._resumed
        if saved is None:
            return
        self._resumed = None
        has_drawn = self._current_states() != saved["states"]
        self._restarts_loaders = self._on_any_rank(has_drawn and not saved["is_in_batch"])
        if self._on_any_rank(saved["has_validation_workers"]):
            self._set_up_validation()
        for loader in self._validation_loaders():
            if saved["has_validation_workers"] and loader.persistent_workers:
                iter(loader)
        generators.set_states(saved["states"], self._channel.mesh.device)

    def _on_any_rank(self, flag: bool) -> bool:
        """Setting up or starting a loader may be a collective, so the ranks decide together."""
        return any(self._channel.all_gather_int("the generators to be restored", flag))

    def _set_up_validation(self) -> None:
        """Lightning has done so only if the resumed epoch has a validation."""
        val_loop = self._trainer.fit_loop.epoch_loop.val_loop
        if val_loop._combined_loader is None and self._trainer.enable_validation:
            self._trainer.validating = True
            val_loop.setup_data()
            self._trainer.training = True

    def before_batch(self, data_fetcher: Iterable[object]) -> None:
        """The first call comes after the `on_train_epoch_start` hooks, where the unbroken fit starts its loaders."""
        if not self._restarts_loaders:
            return
        self._restarts_loaders = False
        fit_loop = self._trainer.fit_loop
        is_new_epoch = self._trainer.current_epoch > 0 and not fit_loop.epoch_loop.batch_progress.current.ready
        # Otherwise Lightning has started them again by itself. Its older releases have no `is_resuming`.
        keeps_iterators = fit_loop.epoch_loop.restarting or getattr(fit_loop, "is_resuming", False)
        if is_new_epoch and keeps_iterators:
            iter(data_fetcher)
