"""A resumed fit draws the random numbers of the unbroken one, on each rank."""

import os
import random
import signal
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_shard import RankError, consolidate
from tests.keyed.models import Keyed, crowded, keyed_batch
from tests.legs import error_of
from tests.models import Zoo, loader, make_trainer
from tests.ranks import rank, world
from tests.trainer.helpers import quick_and_slow, rescuer


def seed(number):
    torch.manual_seed(number + rank())
    random.seed(number + rank())
    np.random.seed(number + rank())


def draw():
    return torch.rand(()).item(), random.gauss(0, 1), np.random.standard_normal()


class Drawing(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return int(torch.randint(30, ())) + random.randrange(5)


class Noisy(Zoo):
    """Three batches an epoch. It records each step's samples and random numbers."""

    def __init__(self, data="stateful", draws_each_epoch=False, fails_at=None):
        super().__init__()
        self.data, self.draws_each_epoch, self.fails_at, self.steps = data, draws_each_epoch, fails_at, []

    def train_dataloader(self):
        ids = range(6 * world())
        if self.data == "stateful":
            from torchdata.stateful_dataloader import StatefulDataLoader  # which a GPU machine may lack

            return StatefulDataLoader(ids, 2, sampler=DistributedSampler(ids, world(), rank()))
        if self.data == "drawn in workers":
            return DataLoader(Drawing(), 2, num_workers=1, multiprocessing_context="fork")
        return DataLoader(range(6), 2, shuffle=True, **self.workers())

    def val_dataloader(self):
        return DataLoader(range(2), **self.workers())

    def workers(self):
        if self.data != "persistent":
            return {}
        return {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}

    def on_train_start(self):
        draw()

    def on_train_epoch_start(self):
        if self.draws_each_epoch:
            draw()

    def training_step(self, ids, batch_idx):
        self.steps.append((ids.tolist(), draw()))
        if self.global_step == self.fails_at:
            raise ValueError("no luck")
        return nn.functional.dropout(self.user(ids)).square().mean() + self.head[2].bias.sum()

    def validation_step(self, ids, batch_idx):
        draw()
        self.user(ids)

    def configure_optimizers(self):
        self.head[0].requires_grad_(False)
        self.head[2].weight.requires_grad_(False)
        return super().configure_optimizers()


def run(model, ckpt_path=None, **options):
    seed(10 if ckpt_path is None else 20)
    trainer = make_trainer(**({"max_epochs": 3, "use_distributed_sampler": False} | options))
    trainer.fit(model, ckpt_path=ckpt_path)
    return model.steps, trainer.strategy.full_state_dict()


def resumes_exactly(folder, step, model, saving, options):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    steps, weights = run(Noisy(**model), callbacks=[saver], **options)
    resumed_steps, resumed_weights = run(Noisy(**model), folder / f"step={step}.ckpt", **options)
    assert resumed_steps == steps[step:]
    torch.testing.assert_close(resumed_weights, weights, atol=0, rtol=0)


EACH_STEP = {"every_n_train_steps": 1}
SHUFFLED = {"data": "shuffled", "draws_each_epoch": True}
CASES = {
    "mid-epoch": (4, {}, EACH_STEP, {}),
    "mid-epoch, in one file": (4, {}, EACH_STEP, {"strategy": {"state_dict_type": "full"}}),
    "before a validation": (2, {}, EACH_STEP, {"val_check_interval": 2}),
    "after a validation": (2, {}, {}, {"val_check_interval": 2}),
    "last batch": (3, {}, EACH_STEP, {}),
    "last batch, shuffled": (6, SHUFFLED, EACH_STEP, {"check_val_every_n_epoch": 2}),
    "last batch, no validation": (3, SHUFFLED, EACH_STEP, {"check_val_every_n_epoch": 2}),
    "last batch, persistent workers": (3, {"data": "persistent"}, EACH_STEP, {}),
    "last batch, by steps": (3, SHUFFLED, EACH_STEP, {"max_steps": 8, "max_epochs": -1}),
    "epoch end": (3, SHUFFLED, {}, {"num_sanity_val_steps": 1}),
    "epoch end, by steps": (3, SHUFFLED, {}, {"max_steps": 8, "max_epochs": -1}),
    "epoch end, new loaders": (3, SHUFFLED, {}, {"reload_dataloaders_every_n_epochs": 1}),
    "epoch end, persistent workers": (3, {"data": "persistent"}, {}, {}),
    "epoch end, workers that draw": (3, {"data": "drawn in workers"}, {}, {}),
    "last batch, workers that draw": (3, {"data": "drawn in workers"}, EACH_STEP, {}),
    "validation end": (3, SHUFFLED, {"save_on_train_epoch_end": False}, {}),
}


QUICK = ["mid-epoch", "before a validation", "last batch", "last batch, shuffled", "epoch end, persistent workers"]


@pytest.mark.parametrize("case", quick_and_slow(CASES, QUICK))
def test_a_resumed_run_with_dropout_equals_the_unbroken_one(ranks, tmp_path, case):
    ranks(2).run(resumes_exactly, tmp_path, *CASES[case])


def test_one_rank_resumes_exactly_too(ranks, tmp_path):
    ranks(1).run(resumes_exactly, tmp_path, *CASES["epoch end"])


@pytest.mark.gpu
def test_dropout_on_cuda_resumes_exactly(gpus, tmp_path):
    case = "mid-epoch" if find_spec("torchdata") else "last batch, shuffled"
    gpus.run(resumes_exactly, tmp_path, *CASES[case])


def repeats_a_failed_batch(folder):
    steps, _ = run(Noisy())
    assert "no luck" in error_of(run, Noisy(fails_at=4), callbacks=[rescuer(folder)])
    assert run(Noisy(), max(folder.glob("rescued*"), key=lambda x: x.stat().st_mtime))[0] == steps[4:]


def test_a_failed_batch_is_repeated_with_the_same_numbers(ranks, tmp_path):
    ranks(2).run(repeats_a_failed_batch, tmp_path)


class Normalized(Noisy):
    """Its buffers change in every training batch, and it monitors a value that only training logs."""

    def __init__(self, **options):
        super().__init__(**options)
        self.norm = nn.BatchNorm1d(10, affine=False)
        self.validations = []

    def on_train_batch_start(self, ids, batch_idx):
        draw()

    def training_step(self, ids, batch_idx):
        self.norm(self.user(ids).detach())
        self.log("constant", 1.0)
        return super().training_step(ids, batch_idx)

    def on_validation_start(self):
        self.validations.append((self.current_epoch, self.trainer.fit_loop.total_batch_idx))


def at_batch(hook, index, action):
    """On the last rank."""

    def call(trainer, *_):
        if trainer.fit_loop.total_batch_idx == index and rank() == world() - 1:
            action()

    return LambdaCallback(**{hook: call})


def fail():
    raise ValueError("no luck")


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def accumulating_run(ckpt_path=None, callbacks=(), **options):
    """Each epoch is one window of three batches, with a validation after its second."""
    model = Normalized()
    stopper = EarlyStopping("constant", patience=100, check_on_train_epoch_end=False)
    options = {"accumulate_grad_batches": 3, "val_check_interval": 2, "callbacks": [stopper, *callbacks]} | options
    steps, weights = run(model, ckpt_path, **options)
    return steps, weights, stopper.wait_count


def repeats_the_window(folder, cause):
    steps, weights, waits = accumulating_run()
    if cause == "validation":
        accumulating_run(callbacks=[ModelCheckpoint(folder, "rescued", save_top_k=1)], max_steps=2)
    else:
        hook, index, action = cause
        with pytest.raises((ValueError, RankError, SystemExit)):
            accumulating_run(callbacks=[at_batch(hook, index, action), rescuer(folder)])
    resumed = accumulating_run(max(folder.glob("rescued*"), key=lambda x: x.stat().st_mtime))
    assert (resumed[0], resumed[2]) == (steps[3:], waits)
    if rank() == 0:  # whose buffers a checkpoint has
        torch.testing.assert_close(resumed[1], weights, atol=0, rtol=0)


INSIDE_A_WINDOW = {
    "a validation": "validation",
    "SIGTERM": ("on_train_batch_start", 3, terminate),
    "a failure in its last batch": ("on_train_batch_start", 5, fail),
    "a failure after a backward pass": ("on_after_backward", 4, fail),
    "a failure in a validation": ("on_validation_batch_start", 4, fail),
}


@pytest.mark.parametrize("cause", quick_and_slow(INSIDE_A_WINDOW, ["a validation", "SIGTERM"]))
def test_a_save_inside_an_accumulation_window_resumes_at_its_first_batch(ranks, tmp_path, cause):
    ranks(2).run(repeats_the_window, tmp_path, INSIDE_A_WINDOW[cause])


def repeats_a_window_of_keys(folder):
    def fit(first, ckpt_path=None, callbacks=()):
        trainer = make_trainer(accumulate_grad_batches=2, val_check_interval=3, callbacks=list(callbacks))
        trainer.fit(Keyed(min_count=2), loader(6, keyed_batch, first), loader(1, keyed_batch), ckpt_path=ckpt_path)
        return trainer.strategy.full_state_dict()

    with crowded():
        unbroken = fit(0, callbacks=[ModelCheckpoint(folder, "{step}", save_top_k=-1)])
        torch.testing.assert_close(fit(2, folder / "step=1.ckpt"), unbroken, atol=0, rtol=0)


def test_keys_that_a_repeated_window_has_seen_count_once(ranks, tmp_path):
    ranks(2).run(repeats_a_window_of_keys, tmp_path)


def validations_after_a_resume(folder, step):
    def validations(ckpt_path=None, callbacks=()):
        model, stopper = Normalized(), EarlyStopping("constant", patience=100, check_on_train_epoch_end=False)
        options = {"max_epochs": 2, "val_check_interval": 1, "use_distributed_sampler": False}
        make_trainer(callbacks=[stopper, *callbacks], **options).fit(model, ckpt_path=ckpt_path)
        return model.validations

    unbroken = validations(callbacks=[ModelCheckpoint(folder, "{step}", save_top_k=-1, **EACH_STEP)])
    assert validations(folder / f"step={step}.ckpt") == unbroken[step - 1 :]


@pytest.mark.parametrize("step", [2, 3], ids=["mid-epoch", "last batch"])
def test_the_validation_that_was_due_at_a_save_runs_and_its_callbacks_find_their_monitor(ranks, tmp_path, step):
    ranks(1).run(validations_after_a_resume, tmp_path, step)


def save_first_epoch(path):
    model, trainer = Noisy("shuffled"), make_trainer(use_distributed_sampler=False)
    seed(10)
    trainer.fit(model)
    trainer.save_checkpoint(path)
    return run(Noisy("shuffled"), max_epochs=2)[0][3:]


def second_epoch(path):
    return run(Noisy("shuffled"), path, max_epochs=2)[0]


def first_python_number(path):
    seed(20)
    draw()  # as `on_train_start` does
    expected = draw()[1]
    assert second_epoch(path)[0][1][1] == expected


def evaluates(path):
    seed(30)
    expected = draw()[1:]
    model = Noisy()
    model.validation_step = lambda ids, batch_idx: model.user(ids)
    seed(30)
    make_trainer().validate(model, ckpt_path=path, verbose=False)
    assert draw()[1:] == expected


@pytest.fixture(scope="module")
def first_epoch(ranks, tmp_path_factory):
    """A checkpoint that was saved after `fit`, and the ranks' second epochs in an unbroken run."""
    path = tmp_path_factory.mktemp("generators") / "a"
    expected = ranks(2).run(save_first_epoch, path)
    consolidate(path, path.with_suffix(".ckpt"))
    return path, expected


@pytest.mark.parametrize("suffix", ["", ".ckpt"], ids=["directory", "consolidated"])
def test_generators_are_restored_only_for_a_fit_on_as_many_ranks(ranks, first_epoch, suffix):
    path, expected = Path(f"{first_epoch[0]}{suffix}"), first_epoch[1]
    assert expected[0] != expected[1]
    assert ranks(2).run(second_epoch, path) == expected
    ranks(1).run(first_python_number, path)
    ranks(2).run(evaluates, path)
