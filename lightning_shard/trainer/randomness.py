"""Making a resumed fit draw the random numbers that the unbroken one would.

Note [Loaders draw too]
An `iter()` of a DataLoader takes a seed from torch's generator, unless its persistent workers are running already. A
resumed fit does not make the calls that the unbroken one made: it starts its training loaders at once, wherever it
stopped, and skips a validation that was due right after the save. So the generators are set once the loaders stand as
they did at the save, and the calls that the unbroken fit would have made next are then made up for.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

from torch.utils.data import DataLoader

from lightning_shard.checkpoint import generators
from lightning_shard.comm.channel import Channel


class SavedRandomness(TypedDict):
    """One rank's entry in a checkpoint."""

    states: generators.States
    is_in_batch: bool  # they are from the start of a batch that failed, which the resumed fit repeats
    validates_next: bool  # a validation was due after the batch that had just ended
    has_validation_workers: bool  # persistent ones, which were running


class Randomness:
    def __init__(self, trainer: Any, channel: Channel, may_save_on_failure: bool) -> None:
        self._trainer, self._channel = trainer, channel
        self._may_save_on_failure = may_save_on_failure
        self._before_batch: generators.States | None = None  # while a batch may still fail
        self._resumed: SavedRandomness | None = None  # from the restore until training starts
        self._is_resumed = False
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

    def begin_batch(self) -> None:
        if self._may_save_on_failure:
            self._before_batch = self._current_states()

    def end_batch(self) -> None:
        self._before_batch = None

    def for_checkpoint(self) -> SavedRandomness:
        before_batch = self._before_batch if self._trainer.interrupted else None
        return SavedRandomness(
            states=before_batch or self._current_states(),
            is_in_batch=before_batch is not None,
            validates_next=self._validates_next(),
            has_validation_workers=any(loader._iterator is not None for loader in self._validation_loaders()),
        )

    def _validates_next(self) -> bool:
        fit_loop = self._trainer.fit_loop
        loop = fit_loop.epoch_loop
        is_at_batch_end = loop.batch_progress.total.processed > loop.batch_progress.total.completed
        if not (self._trainer.training and is_at_batch_end and fit_loop._data_fetcher is not None):
            return False
        # The class's method, since the loop's own may have been patched into a collective.
        return bool(type(loop)._should_check_val_fx(loop, fit_loop._data_fetcher))

    # Resuming, in the order of the calls

    def resume(self, saved: Any) -> None:
        """At the end of the restore. `saved` is what `for_checkpoint` gave."""
        self._resumed, self._is_resumed = saved, True
        generators.set_states(saved["states"], self._channel.mesh.device)

    def on_train_start(self) -> None:
        """A collective in a resumed fit. See Note [Loaders draw too]."""
        saved, self._resumed = self._resumed, None
        if saved is None:
            return
        has_drawn = self._current_states() != saved["states"]
        self._restarts_loaders = self._on_any_rank(has_drawn and not saved["is_in_batch"])
        if self._on_any_rank(saved["validates_next"] or saved["has_validation_workers"]):
            self._set_up_validation()
        for loader in self._validation_loaders():
            if saved["has_validation_workers"] and loader.persistent_workers:
                iter(loader)
        generators.set_states(saved["states"], self._channel.mesh.device)
        if saved["validates_next"] and self._trainer.fit_loop.epoch_loop.restarted_on_train_batch_end:
            for loader in self._validation_loaders():
                iter(loader)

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

    def note_restarted_loaders(self) -> None:
        self._restarts_loaders = False

    def on_epoch_start(self, data_fetcher: Any) -> None:
        """After the `on_train_epoch_start` hooks, where the unbroken fit starts the loaders of a later epoch."""
        restarts, self._restarts_loaders = self._restarts_loaders, False
        fit_loop = self._trainer.fit_loop
        is_new_epoch = self._trainer.current_epoch > 0 and not fit_loop.epoch_loop.batch_progress.current.ready
        # Otherwise Lightning starts them again by itself. Its older releases have no `is_resuming`.
        keeps_iterators = fit_loop.epoch_loop.restarting or getattr(fit_loop, "is_resuming", False)
        if restarts and is_new_epoch and keeps_iterators:
            iter(data_fetcher)

    @contextmanager
    def keeping_states(self) -> Iterator[None]:
        """Around draws that only a resumed fit makes."""
        states = self._current_states()
        yield
        if self._is_resumed:
            generators.set_states(states, self._channel.mesh.device)
