"""Signals arrive at a different moment on each rank, so during a fit they are acted on at the end of a batch.

Note [Signals wait for the batch to end]
A handler only sets a bit, which the next header carries to all ranks. All ranks see the same headers between the ends
of two training batches, so they act after the same batch, whichever of them got the signal, with no extra collective.
"""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_shard.reshard.planning import log
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer import patches
from lightning_shard.trainer.reductions import END_OF_LOADER, REQUEUE, joining_reductions

# The bits in `Channel.own_signals` and `shared_signals`
_INTERRUPT = 1
_REQUEUE = 2

LONGEST_HOLD = 4.0  # seconds that Ctrl-C waits for the batch to end
_SAME_REQUEUE = 60.0  # seconds within which another SLURM signal is a late copy of the one that was handled


class DeferredSignals:
    def __init__(self, trainer: Trainer, runtime: Runtime) -> None:
        self._trainer = trainer
        self._channel = runtime.channel
        self._saver = runtime.saver
        self._save_and_requeue: Callable[..., None] = trainer._signal_connector._slurm_sigusr_handler_fn
        self._holding = False  # whether Ctrl-C waits for the batch to end
        self._timer: threading.Timer | None = None
        self._requeued_at = -_SAME_REQUEUE

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with patches.signal_handlers(self._trainer, self._on_interrupt, self._on_terminate, self._on_requeue):
                yield
        finally:
            self._stop_holding()

    def _on_interrupt(self, signum: int, frame: FrameType | None) -> None:
        """A second Ctrl-C, or a batch that does not end, interrupts at once and counts as any other failure."""
        is_second = self._channel.own_signals & _INTERRUPT
        if is_second or not self._holding or self._trainer.interrupted:
            self._interrupt()
        self._channel.own_signals |= _INTERRUPT
        if self._channel.mesh.rank == 0:
            # Not `print`, which is not reentrant.
            os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop at once.\n")
        self._timer = threading.Timer(LONGEST_HOLD, self._repeat_interrupt, [threading.get_ident()])
        self._timer.daemon = True
        self._timer.start()

    def _repeat_interrupt(self, thread: int) -> None:
        if not self._trainer.interrupted:  # or it would cut short a save on that failure
            signal.pthread_kill(thread, signal.SIGINT)

    def _on_terminate(self, signum: int, frame: FrameType | None) -> None:
        """Lightning's handler without its broadcast. Lightning raises at the end of the batch, as a failure."""
        connector = self._trainer._signal_connector
        launcher = self._trainer.strategy.launcher
        log.info(f"Rank {self._channel.mesh.rank} received SIGTERM, and stops after this batch.")
        if not connector.received_sigterm and launcher is not None:
            launcher.kill(signum)
        connector.received_sigterm = True

    def _on_requeue(self, signum: int, frame: FrameType | None) -> None:
        if self._trainer.state.fn != TrainerFn.FITTING:  # no weight has changed, so there is nothing to save
            with patches.disabling(self._trainer, "save_checkpoint"):  # Lightning cannot requeue without a save
                self._save_and_requeue(signum, frame)
        elif time.monotonic() - self._requeued_at >= _SAME_REQUEUE:
            self._channel.own_signals |= _REQUEUE

    def _is_shared(self, bit: int) -> bool:
        """Whether all ranks know of it."""
        if self._channel.mesh.size == 1:
            return bool(self._channel.own_signals & bit)
        return bool(self._channel.shared_signals & bit)

    def _clear(self, bit: int) -> None:
        self._channel.own_signals &= ~bit
        self._channel.shared_signals &= ~bit

    def _interrupt(self) -> None:
        self._stop_holding()
        raise KeyboardInterrupt

    def _stop_holding(self) -> None:
        self._holding = False
        self._clear(_INTERRUPT)
        if self._timer is not None:
            self._timer.cancel()

    def requeue_if_asked(self) -> None:
        """Call it where all ranks are at the same point."""
        if self._is_shared(_REQUEUE):
            self._requeued_at = time.monotonic()
            self._clear(_REQUEUE)
            with self._saver.in_foreground():  # SLURM kills the job as soon as it is requeued
                self._save_and_requeue(self._requeue_signal(), None)

    def _requeue_signal(self) -> int:
        environment = getattr(self._trainer.strategy, "cluster_environment", None)
        return getattr(environment, "requeue_signal", signal.SIGUSR1)

    def requeue_during_validation(self) -> None:
        """Serve the others until each has ended its own batch, or its loader, and come here."""
        duties = joining_reductions(self._channel) | {END_OF_LOADER: lambda: None}
        self._channel.exchange_headers(REQUEUE, join_meanwhile=duties)
        self.requeue_if_asked()

    def on_train_start(self) -> None:
        self._holding = True

    def on_train_batch_end(self, is_accumulating: bool) -> None:
        if is_accumulating:  # a resumed fit would have to repeat the window
            return
        self.requeue_if_asked()
        if self._is_shared(_INTERRUPT):
            self._interrupt()

    def on_evaluation_batch_end(self) -> None:
        """Ranks may have different numbers of these. The weights stand still, so each rank can stop on its own."""
        if self._channel.own_signals & _INTERRUPT:
            self._interrupt()
        if self._is_shared(_REQUEUE):
            self.requeue_during_validation()

    def on_train_end(self) -> None:
        self._holding = False
        if self._channel.own_signals & _INTERRUPT:
            self._interrupt()
