"""Signals arrive at a different moment on each rank, so during a fit they are acted on at the end of a batch.

Note [Signals wait for the batch to end]
A handler only sets a bit, which the next header carries to all ranks. All ranks see the same headers between two batch
ends, so they act after the same batch, whichever of them got the signal, and that takes no extra collective.
"""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_shard.tables.channel import Channel

_INTERRUPT, _REQUEUE = 1, 2
LONGEST_HOLD = 4.0  # seconds that Ctrl-C waits for the batch to end
_SAME_REQUEUE = 60.0  # seconds within which another SLURM signal is a late copy of the one that was handled


class DeferredSignals:
    def __init__(self, trainer: Trainer, channel: Channel) -> None:
        self._trainer, self._channel = trainer, channel
        self._connector = trainer._signal_connector
        self._save_and_requeue = self._connector._slurm_sigusr_handler_fn
        self._holding = False
        self._timer: threading.Timer | None = None
        self._requeued_at = -_SAME_REQUEUE

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Lightning registers its handlers after set-up, and restores the earlier ones at teardown."""
        register: Callable[[], None] = self._connector.register_signal_handlers

        def register_with_ours() -> None:
            register()
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, self._on_interrupt)

        with ExitStack() as stack:
            stack.callback(self._stop_holding)
            stack.enter_context(mock.patch.object(self._connector, "register_signal_handlers", register_with_ours))
            stack.enter_context(mock.patch.object(self._connector, "_slurm_sigusr_handler_fn", self._on_requeue))
            if self._channel.size > 1:
                stack.enter_context(mock.patch.object(self._connector, "_sigterm_notifier_fn", self._on_terminate))
            yield

    def _on_interrupt(self, *_: Any) -> None:
        """A second Ctrl-C, or a batch that does not end, interrupts at once and counts as any other failure."""
        if not self._holding or self._channel.own_signals & _INTERRUPT:
            self._interrupt()
        self._channel.own_signals |= _INTERRUPT
        self._timer = threading.Timer(LONGEST_HOLD, self._repeat_interrupt, [threading.get_ident()])
        self._timer.daemon = True
        self._timer.start()

    def _repeat_interrupt(self, thread: int) -> None:
        if not self._trainer.interrupted:  # or it would cut short a save on that failure
            signal.pthread_kill(thread, signal.SIGINT)

    def _on_terminate(self, signum: int, _: Any) -> None:
        """Lightning's handler without its broadcast, which would pair with any other collective.

        Lightning then raises at the end of the batch, and that reaches the other ranks as any exception does.
        """
        if not self._connector.received_sigterm and self._trainer.strategy.launcher is not None:
            self._trainer.strategy.launcher.kill(signum)
        self._connector.received_sigterm = True

    def _on_requeue(self, signum: int, frame: Any) -> None:
        if self._trainer.state.fn != TrainerFn.FITTING:  # no weight has changed, so there is nothing to save
            with mock.patch.object(self._trainer, "save_checkpoint"):
                self._save_and_requeue(signum, frame)
        elif time.monotonic() - self._requeued_at >= _SAME_REQUEUE:
            self._channel.own_signals |= _REQUEUE

    def _interrupt(self) -> None:
        self._stop_holding()
        raise KeyboardInterrupt

    def _stop_holding(self) -> None:
        self._holding = False
        self._channel.own_signals &= ~_INTERRUPT
        self._channel.shared_signals &= ~_INTERRUPT
        if self._timer is not None:
            self._timer.cancel()

    def on_train_start(self) -> None:
        self._holding = True

    def on_train_batch_end(self, is_accumulating: bool) -> None:
        channel = self._channel
        if channel.size == 1:
            channel.shared_signals |= channel.own_signals
        if channel.shared_signals & _REQUEUE and not is_accumulating:  # a checkpoint holds no gradients
            self._requeued_at = time.monotonic()
            channel.own_signals &= ~_REQUEUE
            channel.shared_signals &= ~_REQUEUE
            environment: Any = self._trainer.strategy.cluster_environment  # type: ignore[attr-defined]
            self._save_and_requeue(environment.requeue_signal, None)  # type: ignore[arg-type]
        if channel.shared_signals & _INTERRUPT:
            self._interrupt()

    def on_evaluation_batch_end(self) -> None:
        """Ranks may have different numbers of these. The weights stand still, so each rank can stop on its own."""
        if self._channel.own_signals & _INTERRUPT:
            self._interrupt()

    def on_train_end(self) -> None:
        self._holding = False
        self.on_evaluation_batch_end()
