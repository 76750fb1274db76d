"""Signals and clocks differ by rank, and the ranks still act after the same batch."""

import os
import signal
import time
from unittest import mock

import lightning as L
import pytest
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_shard.lookup import round as rounds
from lightning_shard.trainer import signals
from tests.legs import assert_holds, contents, error_of
from tests.models import Zoo, assert_same, fit, loader, make_trainer, train_plainly
from tests.ranks import Ranks, rank, world
from tests.trainer.helpers import MIXED

SCONTROL = "lightning.pytorch.trainer.connectors.signal_connector.call"


class Validated(Zoo):
    def validation_step(self, batch, batch_idx):
        return self.loss(batch)


def sends(number, hook, step):
    def send(trainer, *_):
        if trainer.global_step == step and not sent:
            sent.append(os.kill(os.getpid(), number))

    sent = []
    return LambdaCallback(**{hook: send}) if hook else L.Callback()


def as_slurm_task():
    job = {"JOB_ID": 77, "JOB_NAME": "train", "NTASKS": world(), "NTASKS_PER_NODE": world(), "NODEID": 0}
    job |= {"PROCID": rank(), "LOCALID": rank()}
    return mock.patch.dict(os.environ, {f"SLURM_{name}": str(value) for name, value in job.items()})


def requeues(folder, hooks, accumulate):
    def trainer(*callbacks):
        options = {"default_root_dir": folder, "accumulate_grad_batches": accumulate, "callbacks": list(callbacks)}
        return make_trainer(MIXED, plugins=[SLURMEnvironment()], **options)

    with as_slurm_task(), mock.patch(SCONTROL, return_value=0) as scontrol:
        trainer(sends(signal.SIGUSR1, hooks[rank()], 1)).fit(Zoo(), loader(8))
        (saved,) = folder.glob("hpc_ckpt_*")
        done = contents(saved)["global_step"] * accumulate
        assert_holds(saved, train_plainly(Zoo(), done, accumulate=accumulate))
        requeued = trainer()
        requeued.fit(Zoo(seed=1), loader(8, first=done))  # which finds the checkpoint by itself
        assert_same(requeued, train_plainly(Zoo(), 8, accumulate=accumulate))
    return done, [call.args[0] for call in scontrol.call_args_list]


@pytest.mark.parametrize(
    ("hooks", "accumulate", "batches"),
    [
        (("on_before_backward", "on_before_optimizer_step"), 1, 2),
        (("on_train_batch_end", None), 1, 2),  # after the first batch's last header
        ((None, "on_train_batch_start"), 2, 4),
        (("on_train_batch_start",), 1, 2),
    ],
)
def test_slurms_signal_saves_at_the_next_step_boundary_and_requeues_once(ranks, tmp_path, hooks, accumulate, batches):
    results = ranks(len(hooks)).run(requeues, tmp_path, hooks, accumulate)
    assert results == [(batches, [["scontrol", "requeue", "77"]]), (batches, [])][: len(hooks)]


class Synced(Zoo):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True, on_step=True, batch_size=1)


def requeues_in_validation(folder, counts, sender):
    """Returns the validation batches that had begun when the job was requeued."""
    with as_slurm_task(), mock.patch(SCONTROL, side_effect=lambda _: seen.append(len(begun)) or 0):
        seen, begun = [], []
        signals = sends(signal.SIGUSR1, "on_validation_batch_start" if rank() == sender else None, 2)
        callbacks = [signals, LambdaCallback(on_validation_batch_start=lambda *_: begun.append(1))]
        options = {"plugins": [SLURMEnvironment()], "default_root_dir": folder}
        make_trainer(MIXED, callbacks=callbacks, **options).fit(Synced(), loader(2), loader(counts[rank()]))
        assert_holds(folder / "hpc_ckpt_1.ckpt", train_plainly(Zoo(), 2))
        requeued = make_trainer(MIXED, max_epochs=2, **options)
        requeued.fit(Synced(seed=1), loader(2, first=2), loader(counts[rank()]))
        assert_same(requeued, train_plainly(Zoo(), 4))
    return seen


@pytest.mark.parametrize(("counts", "sender"), [((9,), 0), ((9, 9), 1), ((9, 0), 0), ((9, 1, 4), 2), ((1, 1), 0)])
def test_slurms_signal_does_not_wait_for_a_validation_to_end(ranks, tmp_path, counts, sender):
    assert ranks(len(counts)).run(requeues_in_validation, tmp_path, counts, sender)[0] == [1]


def requeues_an_evaluation(folder):
    with as_slurm_task(), mock.patch(SCONTROL, return_value=0) as scontrol:
        callbacks = [sends(signal.SIGUSR1, "on_validation_batch_start", 0)]
        trainer = make_trainer(MIXED, plugins=[SLURMEnvironment()], default_root_dir=folder, callbacks=callbacks)
        trainer.validate(Validated(), loader(2), verbose=False)
    return scontrol.call_count


def test_an_evaluation_is_requeued_without_a_save(ranks, tmp_path):
    assert ranks(2).run(requeues_an_evaluation, tmp_path) == [1, 0]
    assert not list(tmp_path.iterdir())


def interrupted(folder, callback):
    trainer = make_trainer(MIXED, callbacks=[callback, OnExceptionCheckpoint(folder)], val_check_interval=2)
    with pytest.raises(SystemExit if rank() == 1 else RuntimeError):
        trainer.fit(Validated(), loader(4), loader(3))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_holds(folder / "on_exception.ckpt", train_plainly(Zoo(), 2))


def interrupted_in_validation(folder):
    interrupted(folder, sends(signal.SIGINT, "on_validation_batch_start" if rank() == 1 else None, 2))


def interrupted_while_accumulating(folder):
    callbacks = [sends(signal.SIGINT, "on_train_batch_start", 1), OnExceptionCheckpoint(folder)]
    with pytest.raises(SystemExit):
        fit(Zoo(), MIXED, 9, callbacks=callbacks, accumulate_grad_batches=3)
    assert_holds(folder / "on_exception.ckpt", train_plainly(Zoo(), 6, accumulate=3))


def test_ctrl_c_lets_an_accumulation_window_end(ranks, tmp_path):
    ranks(2).run(interrupted_while_accumulating, tmp_path)


def interrupted_while_stuck(folder, presses):
    def stick(trainer, *_):
        if trainer.global_step == 2 and rank() == 1:
            for _ in range(presses):
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(600)

    with mock.patch.object(signals, "LONGEST_HOLD", 0.1 if presses == 1 else 600):
        interrupted(folder, LambdaCallback(on_train_batch_start=stick))


def test_ctrl_c_during_validation_saves_the_step_before_it(ranks, tmp_path):
    ranks(2).run(interrupted_in_validation, tmp_path)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_ends_a_batch_that_is_stuck(ranks, tmp_path, presses):
    ranks(2).run(interrupted_while_stuck, tmp_path, presses)


def saves_from_a_handler(folder):
    trainer, real = make_trainer(MIXED), rounds.served_routes

    def signalled(*args):
        if rank() == 0 and trainer.global_step == 2:
            os.kill(os.getpid(), signal.SIGUSR2)
        return real(*args)

    signal.signal(signal.SIGUSR2, lambda *_: trainer.save_checkpoint(folder / "torn.ckpt"))
    with mock.patch.object(rounds, "served_routes", signalled):
        return error_of(trainer.fit, Zoo(), loader(4))


def test_a_save_from_the_users_own_handler_is_refused_in_the_middle_of_a_round(tmp_path):
    with Ranks(2) as pool:
        assert all("save in `on_train_batch_end`" in x for x in pool.run(saves_from_a_handler, tmp_path, seconds=60))
    assert not list(tmp_path.iterdir())


def validates_by_the_clock():
    def age(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 1 + 2 * rank():
            trainer._last_val_time -= 3600

    steps = []
    callback = LambdaCallback(on_train_batch_end=age, on_validation_start=lambda t, _: steps.append(t.global_step))
    trainer = make_trainer(MIXED, callbacks=[callback], val_check_interval="00:00:30:00")
    trainer.fit(Validated(), loader(6), loader(1))
    assert_same(trainer, train_plainly(Zoo(), 6))
    return steps


def test_all_ranks_validate_after_the_batch_at_which_one_ranks_time_is_up(ranks):
    if L.__version__.startswith("2.5."):
        pytest.skip("this Lightning takes no time for val_check_interval")
    assert ranks(2).run(validates_by_the_clock) == [[2, 4]] * 2


def keeps_the_users_handler():
    seen, before = [], signal.signal(signal.SIGINT, lambda *_: seen.append(1))
    try:
        assert fit(Zoo(), MIXED, callbacks=[sends(signal.SIGINT, "on_before_backward", 1)]).global_step == 4
    finally:
        signal.signal(signal.SIGINT, before)
    return seen


def test_a_handler_of_the_users_keeps_ctrl_c(ranks):
    assert ranks(2).run(keeps_the_users_handler) == [[1], [1]]
