"""What a failed run leaves behind: in the model, for the next run, and in the checkpoint that it saved."""

import copy
import json
import os
import signal
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.distributed.optim import _apply_optimizer_in_backward

from lightning_shard import CheckpointError, consolidate
from lightning_shard.comm import connections
from tests.legs import STEPS, assert_holds, error_of, leg
from tests.models import Zoo, assert_same, fit, loader, make_trainer, train_plainly, zoo_batch
from tests.ranks import Ranks, rank
from tests.trainer.helpers import MIXED, failing_as_rank_0_steps


class Validated(Zoo):
    def validation_step(self, batch, batch_idx):
        return self.loss(batch)


def fails_at(hook, step, victim=1):
    def fail(trainer, *_):
        if (trainer.global_step, rank()) == (step, victim):
            raise ValueError("no luck")

    return LambdaCallback(**{hook: fail})


def stays_torn(folder):
    leg(Validated(), MIXED, save=folder / "good.ckpt")
    model, other = Validated(), make_trainer(MIXED)
    with failing_as_rank_0_steps(2):
        assert "no luck" in error_of(fit, model, MIXED)
    other.validate(model, loader(1), verbose=False)
    with pytest.raises(CheckpointError, match=r"ranks \[0\] are partway"):
        other.save_checkpoint(folder / "torn.ckpt")
    with pytest.warns(UserWarning, match="one step ahead"):
        other.strategy.full_state_dict()
    other.validate(model, loader(1), verbose=False, ckpt_path=folder / "good.ckpt")
    other.save_checkpoint(folder / "reloaded.ckpt", weights_only=True)


def test_no_later_trainer_saves_weights_of_two_steps_until_they_are_restored(ranks, tmp_path):
    ranks(2).run(stays_torn, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["good.ckpt", "reloaded.ckpt"]


class RunsOut(torch.optim.Adagrad):
    def step(self, closure=None):
        super().step(closure)
        if closure is not None:
            raise MemoryError


def keeps_the_first_error(folder):
    logger = CSVLogger(folder / "logs")
    with (
        mock.patch.object(logger, "finalize") as finalize,
        pytest.warns(UserWarning, match="partway through an optimizer step"),
        pytest.raises(MemoryError),
    ):
        fit(Zoo(RunsOut), MIXED, logger=logger, callbacks=[OnExceptionCheckpoint(folder)])
    finalize.assert_called_once_with("failed")


def test_a_refused_save_leaves_the_error_that_the_user_may_be_catching(ranks, tmp_path):
    ranks(2).run(keeps_the_first_error, tmp_path)
    assert not list(tmp_path.glob("*.ckpt"))


class Cursor:
    """A stateful loader of three batches an epoch."""

    def __init__(self):
        self.epoch, self.position, self.sampler = 0, 0, self

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 3

    def __iter__(self):
        self.position, self.resumed = getattr(self, "resumed", 0) % 3, 0
        return self

    def __next__(self):
        if self.position == 3:
            raise StopIteration
        self.position += 1
        return zoo_batch(rank(), 3 * self.epoch + self.position - 1)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.resumed = state["position"]


def repeats_the_failed_batch(folder, step):
    callbacks = [fails_at("on_before_backward", step, 0), OnExceptionCheckpoint(folder)]
    assert "no luck" in error_of(make_trainer(MIXED, max_epochs=2, callbacks=callbacks).fit, Zoo(), Cursor())
    trainer = make_trainer(MIXED, max_epochs=2)
    trainer.fit(Zoo(seed=1), Cursor(), ckpt_path=folder / "on_exception.ckpt")
    assert_same(trainer, train_plainly(Zoo(), 6))


@pytest.mark.parametrize("step", [0, 1, 2, 3, 4])
@pytest.mark.parametrize("size", [1, 2])
def test_a_stateful_loader_resumes_with_the_batch_that_failed(ranks, tmp_path, size, step):
    ranks(size).run(repeats_the_failed_batch, tmp_path, step)


def saves_after_the_fit_has_failed(folder, hook, accumulate):
    trainer = make_trainer(MIXED, accumulate_grad_batches=accumulate, callbacks=[fails_at(hook, 1, 0)])
    assert "no luck" in error_of(trainer.fit, Zoo(), Cursor())
    trainer.save_checkpoint(folder / "late.ckpt")
    resumed = make_trainer(MIXED, accumulate_grad_batches=accumulate)
    resumed.fit(Zoo(seed=1), Cursor(), ckpt_path=folder / "late.ckpt")
    assert_same(resumed, train_plainly(Zoo(), 3, accumulate=accumulate))


@pytest.mark.parametrize(("hook", "accumulate"), [("on_before_backward", 1), ("on_train_batch_start", 2)])
def test_a_save_in_an_except_block_loses_no_batch(ranks, tmp_path, hook, accumulate):
    ranks(1).run(saves_after_the_fit_has_failed, tmp_path, hook, accumulate)


def saves_a_window_that_has_trained(folder):
    model = Zoo()
    _apply_optimizer_in_backward(torch.optim.SGD, model.user.parameters(), {"lr": 0.1})
    model.configure_optimizers = lambda: torch.optim.SGD(model.head.parameters())
    saver = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.save_checkpoint(folder / "a.ckpt"))
    with pytest.warns(UserWarning, match="cannot repeat the window"):
        fit(model, MIXED, 2, accumulate_grad_batches=2, callbacks=[saver])


def test_a_save_says_if_its_window_cannot_be_repeated(ranks, tmp_path):
    ranks(1).run(saves_a_window_that_has_trained, tmp_path)


def restarts():
    """As under torchrun, whose store outlives the ranks, and whose next attempt names its groups alike."""
    fit(Zoo(), MIXED, steps=1)
    first = connections.Connections._current
    first.store.append(first._key, json.dumps(["Rank 1 failed in the first attempt", 0, True]) + "\n")
    dist.barrier()
    groups = [first.control, dist.new_group(backend="gloo")]
    with (
        mock.patch.object(dist, "new_group", side_effect=groups),
        mock.patch.object(connections, "_POLL", 0),
    ):
        connections.Connections._current = None
        assert_same(fit(Zoo(), MIXED), train_plainly(Zoo()))


def test_a_restarted_job_ignores_the_failure_of_its_first_attempt():
    with Ranks(2) as pool:
        pool.run(restarts)


class CannotSave(Zoo):
    def on_save_checkpoint(self, checkpoint):
        if rank() == 1:
            raise OSError("cannot save")


def fails_twice(folder):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    callbacks = [fails_at("on_train_batch_end", 2), OnExceptionCheckpoint(folder)]
    assert "cannot save" in error_of(fit, CannotSave(), MIXED, callbacks=callbacks)
    assert handlers == {number: signal.getsignal(number) for number in handlers}
    assert_same(fit(Zoo(), MIXED), train_plainly(Zoo()))


def test_a_second_failure_in_on_exception_reaches_all_ranks_and_leaves_them_usable(ranks, tmp_path):
    ranks(2).run(fails_twice, tmp_path, seconds=60)


class Copies(Zoo):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = copy.deepcopy(checkpoint["state_dict"])


def resumes_from_a_copy_and_a_server(folder):
    leg(Zoo(), MIXED, save=folder / "a.ckpt")
    leg(Copies(seed=1), MIXED, folder / "a.ckpt", folder / "b.ckpt")
    assert_holds(folder / "b.ckpt", train_plainly(Zoo(), 2 * STEPS))
    consolidate(folder / "a.ckpt", folder / "whole.ckpt")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server,
        mock.patch.dict(os.environ, no_proxy="127.0.0.1"),
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        trainer = leg(Zoo(seed=1), MIXED, f"http://127.0.0.1:{server.server_port}/whole.ckpt")
        assert_same(trainer, train_plainly(Zoo(), 2 * STEPS))
        consolidate(folder / "b.ckpt", folder / "whole.ckpt")
        trainer = leg(Zoo(seed=1), MIXED, f"http://127.0.0.1:{server.server_port}/whole.ckpt", number=3)
        server.shutdown()
    assert_same(trainer, train_plainly(Zoo(), 3 * STEPS))


def test_a_hook_may_copy_a_checkpoint_and_a_plain_web_server_may_serve_one(ranks, tmp_path):
    ranks(1).run(resumes_from_a_copy_and_a_server, tmp_path)
