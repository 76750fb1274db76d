"""A fit in which a failure strikes at a chosen phase, and the check of what it leaves on disk."""

import os
import pkgutil
import signal
import sys
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_shard
from lightning_shard import Reshard
from lightning_shard.checkpoint.reader import Reader
from tests.legs import assert_holds, contents
from tests.models import Zoo, everywhere, loader, make_trainer, train_plainly
from tests.ranks import Ranks, rank
from tests.trainer.helpers import MIXED

STEPS = 8
SECONDS = 45  # for a whole run on a busy machine; a wait that is not cut short takes 90 or more

# The fit saves after step 2. Its fourth batch reshards, steps and saves again, and that is where failures strike.
# A phase is the call of a hook of the module, or of a function.
PHASES = {
    "step": [
        "on_train_batch_start",
        "lightning_shard.lookup.round.route_ids",
        "lightning_shard.lookup.round.served_routes",
        "lightning_shard.lookup.messages.ServedRoute.answer",
        "on_before_backward",
        "in_backward",
        "lightning_shard.lookup.routed_ids.RoutedIds.reduce",
        "lightning_shard.lookup.backward.BackwardPass._exchange",
        "lightning_shard.lookup.backward.BackwardPass._accumulate",
        "on_before_optimizer_step",
        "lightning_shard.store.base.RowStore.sum_and_update",
        "lightning_shard.optim.partition.Partition.narrow",
        "lightning_shard.comm.wire.all_gather",
        "after_optimizer_step",
        "lr_scheduler_step",
        "on_train_batch_end",
    ],
    "reshard": [
        "lightning_shard.reshard.planning.retarget",
        "lightning_shard.reshard.relocation.build_stores",
        "lightning_shard.reshard.relocation.layout_of",
        "lightning_shard.reshard.relocation.transfer",
        "lightning_shard.reshard.transfer.exchange",
        "lightning_shard.lookup.engine.LookupEngine.reset",
    ],
    "save": [
        "on_save_checkpoint",
        "lightning_shard.checkpoint.local.LocalDirectory.prepare",
        "lightning_shard.checkpoint.writer._write_items",
        "lightning_shard.comm.channel.Channel.gather_unannounced",
        "lightning_shard.checkpoint.writer._write_metadata",
        "lightning_shard.checkpoint.local.LocalDirectory._move_into",
        "lightning_shard.checkpoint.local.LocalDirectory.clean_up",
    ],
}
ON_RANK_0 = ("prepare", "_write_metadata", "_move_into", "clean_up")
FAULTS = ["error", "KeyboardInterrupt", "SIGINT", "SIGTERM"]


@dataclass(frozen=True)
class Case:
    phase: str | int  # or the count of calls of the package's functions after which it strikes
    fault: str
    victims: tuple[int, ...]


class Struck(Zoo):
    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        loss.register_hook(lambda _: self.in_backward())
        return loss

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.after_optimizer_step()

    def in_backward(self):
        pass

    def after_optimizer_step(self):
        pass


class Injector(L.Callback):
    def __init__(self, case, stack):
        self.case, self.stack, self.struck_at = case, stack, None

    def strike(self):
        if self.struck_at is None:
            self.struck_at = time.monotonic()
            if self.case.fault.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, self.case.fault))
            else:
                raise ValueError("no luck") if self.case.fault == "error" else KeyboardInterrupt

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        phase = self.case.phase
        if batch_idx != 3 or rank() not in self.case.victims:
            return
        if isinstance(phase, int):
            self.strike_after_calls(phase)
            return
        owner, _, name = phase.rpartition(".")
        owner = pkgutil.resolve_name(owner) if owner else type(module)
        real = getattr(owner, name)
        self.stack.enter_context(mock.patch.object(owner, name, lambda *a, **k: (self.strike(), real(*a, **k))[1]))

    def strike_after_calls(self, count):
        """As a signal handler's exception would, such as that for the death of a loader's worker."""
        calls = iter(range(count, -1, -1))

        def trace(frame, *_):
            is_generator = frame.f_code.co_flags & 0x20  # which is also resumed to be closed, where errors are dropped
            if frame.f_code.co_filename.startswith(lightning_shard.__path__[0]) and not is_generator:
                return None if next(calls, 1) else self.strike()

        sys.settrace(trace)
        self.stack.callback(sys.settrace, None)


def struck_fit(case, folder):
    """What ended the fit, whether the failure struck on this rank, and whether the ranks are still connected."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for number in (signal.SIGINT, signal.SIGTERM):  # a failure inside teardown leaves Lightning's handlers behind
            stack.callback(signal.signal, number, signal.getsignal(number))
        injector = Injector(case, stack)
        saver = ModelCheckpoint(folder, every_n_train_steps=2, save_top_k=-1, save_last=True)
        if not hasattr(saver, "save_on_exception"):
            rescuer = L.pytorch.callbacks.OnExceptionCheckpoint(folder, "last")
        else:
            saver.save_on_exception, rescuer = True, L.Callback()
        callbacks = [injector, Reshard(at={3: everywhere("column_wise")}), saver, rescuer]
        trainer = make_trainer(MIXED, {"partition_optimizer": True}, callbacks=callbacks)
        try:
            trainer.fit(Struck(), loader(STEPS))
            ending = "nothing"
        except BaseException as error:
            ending = f"{type(error).__name__}: {error}"
    return ending, injector.struck_at is not None, not trainer.strategy.runtime.channel.broken


def run_case(pool: Ranks, case, folder):
    """Returns each rank's ending, and the step of each checkpoint."""
    endings, struck, connected = zip(*pool.run(struck_fit, case, folder, seconds=SECONDS), strict=True)
    if not all(connected):
        pool.close()
    assert any(struck), "the phase was never reached"
    assert "nothing" not in endings, endings
    steps = {path.name: step_of(path, pool.size) for path in folder.glob("*.ckpt")}
    assert steps["last.ckpt"] >= steps["epoch=0-step=2.ckpt"] == 2
    return endings, steps


def step_of(path, size):
    """After checking that the checkpoint is whole, and that all of it is from that step."""
    Reader(path).verify()
    saved = contents(path)
    step = saved["global_step"]
    assert_holds(path, train_plainly(Struck(), step, sizes=[size] * step))
    assert saved["lr_schedulers"][0]["last_epoch"] == step
    assert saved["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"] == step
    return step
