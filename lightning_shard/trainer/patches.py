"""The hooks that Lightning does not give a strategy. Each patch lasts only as long as its context.

A callback would reach some of the same places. But users index `trainer.callbacks`, and Lightning's Tuner replaces the
list in the middle of a fit, so the strategy adds none.

`tests/trainer/private_names.py` lists every patch of the package, with its reason.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType

from lightning.pytorch import Trainer
from torch import nn

from lightning_shard.nn.patching import replacing
from lightning_shard.trainer.packages import package_of

SignalHandler = Callable[[int, FrameType | None], None]


def around(owner: object, name: str, wrapper: Callable[..., object]) -> AbstractContextManager[None]:
    """Calls of a module's function or of an object's method go to `wrapper(original, *args, **kwargs)`."""

    def wrap(original: Callable[..., object]) -> Callable[..., object]:
        return partial(wrapper, original)

    return replacing(owner, name, wrap)


def setting(owner: object, name: str, value: object) -> AbstractContextManager[None]:
    return replacing(owner, name, lambda _: value)


def disabling(owner: object, name: str) -> AbstractContextManager[None]:
    """The method does nothing."""
    return setting(owner, name, lambda *args, **kwargs: None)


@contextmanager
def reporting_batch_ends(
    trainer: Trainer, on_counted: Callable[[], None], on_end: Callable[[], None]
) -> Iterator[None]:
    """A strategy has no hook after a batch.

    `on_counted` is called when a training batch has been counted and its schedulers stepped, just before the
    `on_train_batch_end` hooks. `on_end` is called just after those, and after each batch of validation or testing.
    """
    epoch_loop = trainer.fit_loop.epoch_loop

    def update_schedulers(update: Callable[[str, bool], None], interval: str, update_plateau_schedulers: bool) -> None:
        update(interval, update_plateau_schedulers)
        if interval == "epoch" or not epoch_loop._num_ready_batches_reached():  # the last batch has a second call
            on_counted()

    def end_batch(end: Callable[[], None]) -> None:
        end()
        on_end()

    with (
        around(epoch_loop, "update_lr_schedulers", update_schedulers),
        around(trainer._logger_connector, "on_batch_end", end_batch),
    ):
        yield


@contextmanager
def signal_handlers(
    trainer: Trainer, interrupt: SignalHandler, terminate: SignalHandler, requeue: SignalHandler
) -> Iterator[None]:
    """Lightning's handlers save or broadcast wherever the rank happens to be.

    It registers them after the strategy's set-up, and at teardown it restores the earlier ones, for Ctrl-C too.
    """

    def register_with_ctrl_c(register: Callable[[], None]) -> None:
        register()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, interrupt)

    connector = trainer._signal_connector
    with (
        around(connector, "register_signal_handlers", register_with_ctrl_c),
        setting(connector, "_sigterm_notifier_fn", terminate),
        setting(connector, "_slurm_sigusr_handler_fn", requeue),
    ):
        yield


def surviving_exception_hooks(trainer: Trainer) -> AbstractContextManager[None]:
    """If an `on_exception` hook raises, Lightning skips the strategy's and the teardown, and other ranks would wait."""

    def interrupt(call_hooks: Callable[[Trainer, BaseException], None], failed: Trainer, error: BaseException) -> None:
        try:
            call_hooks(failed, error)
        except BaseException as second:
            if failed is not trainer:
                raise
            trainer.strategy.on_exception(second)
            for logger in trainer.loggers:
                logger.finalize("failed")
            if second is not error:  # a refused save raises the first error again, and Lightning ends that run
                trainer._teardown()
                raise

    return around(package_of(trainer).get("trainer.call"), "_interrupt", interrupt)


def after_last_hooks(trainer: Trainer, then: Callable[[], None]) -> AbstractContextManager[None]:
    """A strategy has no hook after those of `teardown`."""

    def tear_down(call_hooks: Callable[[Trainer], None], ending: Trainer) -> None:
        call_hooks(ending)
        if ending is trainer:
            then()

    return around(package_of(trainer).get("trainer.call"), "_call_teardown_hook", tear_down)


def before_train_end(trainer: Trainer, first: Callable[[], None]) -> AbstractContextManager[None]:
    """The strategy's `on_train_end` comes after the user's, which may read a checkpoint."""

    def end_run(call_hooks: Callable[[], None]) -> None:
        first()
        call_hooks()

    return around(trainer.fit_loop, "on_run_end", end_run)


def leaving_on_its_device(model: nn.Module) -> AbstractContextManager[None]:
    """Teardown moves the model to CPU, which fails on meta tables and would hide why their set-up failed."""
    return setting(model, "cpu", lambda: model)
