"""Stateful loaders continue with the same samples on each rank."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder, ModelCheckpoint
from torch.utils.data import DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.legs import contents
from tests.models import (
    Zoo,
    loader,
    make_trainer,
    zoo_batch,
)
from tests.ranks import rank, world
from tests.trainer.helpers import quick_and_slow


class Recorder(Zoo):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch.tolist()))
        return self.loss(zoo_batch(rank(), batch_idx))

    def validation_step(self, batch, batch_idx):
        return self.loss(batch)


class Cursor:
    """Each rank's state names its own samples, so another rank's state would show."""

    def __init__(self):
        self.next = 100 * rank()

    def __iter__(self):
        return self

    def __next__(self):
        if self.next >= 102 * rank() + 8:
            raise StopIteration
        self.next += 1
        return self.next - 1

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Stream(IterableDataset):
    def __iter__(self):
        return Cursor()


def make_loader(kind):
    if kind == "unsized":
        return StatefulDataLoader(Stream(), batch_size=2)
    if kind == "uneven":
        return StatefulDataLoader(range(100 * rank(), 100 * rank() + 8 + 4 * rank()), batch_size=2)
    data = range(8 * world())
    return StatefulDataLoader(data, batch_size=2, sampler=DistributedSampler(data, world(), rank()))


def samples(kind, ckpt_path=None, validate=False, **saving):
    model, callbacks = Recorder(), [ModelCheckpoint(filename="{step}", save_top_k=-1, **saving)] if saving else []
    trainer = make_trainer(callbacks=callbacks, max_epochs=3, use_distributed_sampler=False)
    trainer.fit(model, make_loader(kind), loader(1) if validate else None, ckpt_path=ckpt_path)
    return model.seen


def samples_after(kind, folder, step, saving):
    validate = "save_on_train_epoch_end" in saving
    straight = samples(kind, None, validate, dirpath=folder, **saving)
    assert len(straight) == 12
    assert samples(kind, folder / f"step={step}.ckpt", validate) == straight[step:]


SAVES = {
    "mid-epoch": (6, {"every_n_train_steps": 6}),
    "last-batch": (4, {"every_n_train_steps": 4}),
    "epoch-end": (4, {"every_n_epochs": 1}),
    "validation-end": (4, {"save_on_train_epoch_end": False}),
}
CASES = [f"{size} {kind} {save}" for size in (1, 2) for kind in ("shuffled", "uneven", "unsized") for save in SAVES]
QUICK = [
    "1 unsized mid-epoch",
    "2 shuffled mid-epoch",
    "2 uneven last-batch",
    "2 unsized epoch-end",
    "2 shuffled validation-end",
]


@pytest.mark.parametrize("case", quick_and_slow(CASES, QUICK))
def test_the_same_samples_follow_on_each_rank(ranks, tmp_path, case):
    size, kind, save = case.split()
    ranks(int(size)).run(samples_after, kind, tmp_path, *SAVES[save])


def samples_and_warnings(ckpt_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return samples("unsized", ckpt_path), " ".join(str(warning.message) for warning in caught)


def test_on_another_world_size_the_loaders_start_afresh_with_a_warning(ranks, tmp_path):
    ranks(2).run(samples, "unsized", dirpath=tmp_path, every_n_train_steps=6)
    results = ranks(3).run(samples_and_warnings, tmp_path / "step=6.ckpt")
    assert [seen[0] for seen, _ in results] == [(1, [0, 1]), (1, [100, 101]), (1, [200, 201])]
    assert "saved for 2 ranks" in results[0][1]
    assert "combined_loader" not in contents(tmp_path / "step=6.ckpt")["loops"]["fit_loop"]["state_dict"]


def resumes_again_and_again(kind, folder, steps):
    saving = {"dirpath": folder, "every_n_train_steps": 2, "enable_version_counter": False}
    straight = samples(kind, **saving)
    for step in steps:  # each from a checkpoint that the run before has written
        assert samples(kind, folder / f"step={step}.ckpt", **saving) == straight[step:]


@pytest.mark.parametrize(
    ("kind", "steps"), [pytest.param("shuffled", [4, 8, 12], marks=pytest.mark.slow), ("unsized", [4, 6, 8, 12])]
)
def test_a_run_that_is_resumed_twice_at_an_epochs_last_batch_trains_no_extra_epoch(ranks, tmp_path, kind, steps):
    ranks(1).run(resumes_again_and_again, kind, tmp_path, steps)


def resumes_between_epochs(kind, folder, hook, step):
    def fit(max_steps, ckpt_path=None, callbacks=()):
        options = {"max_steps": max_steps, "max_epochs": 3, "use_distributed_sampler": False}
        trainer = make_trainer(callbacks=list(callbacks), **options)
        trainer.fit(Recorder(), make_loader(kind), ckpt_path=ckpt_path)
        return trainer

    def save(trainer, _):
        if trainer.global_step == step:
            trainer.save_checkpoint(folder / "saved")

    if hook == "after the fit":
        save(fit(step), None)
    else:
        fit(step + (hook == "on_train_epoch_start"), callbacks=[LambdaCallback(**{hook: save})])
    assert fit(11, folder / "saved").lightning_module.seen == fit(11).lightning_module.seen[step:]


@pytest.mark.parametrize(
    ("kind", "hook", "step"),
    [
        ("shuffled", "on_train_epoch_end", 4),
        ("shuffled", "on_train_epoch_end", 6),
        ("shuffled", "after the fit", 6),
        ("unsized", "on_train_end", 4),
        ("uneven", "on_train_epoch_start", 4),
    ],
)
def test_a_save_between_epochs_resumes_with_the_next_batch_under_max_steps(ranks, tmp_path, kind, hook, step):
    ranks(2).run(resumes_between_epochs, kind, tmp_path, hook, step)


def resumes_a_generator(folder, limit):
    def fit(batches, ckpt_path=None):
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=4, save_top_k=-1)
        trainer = make_trainer(callbacks=[saver], max_epochs=3, limit_train_batches=limit)
        trainer.fit(Recorder(), (torch.tensor([number]) for number in batches), ckpt_path=ckpt_path)
        return trainer.lightning_module.seen

    fit(range(4))
    seen = fit(range(4, 100 if limit else 9), folder / "step=4.ckpt")
    assert seen[0] == (1, [4])
    assert [epoch for epoch, _ in seen] == ([1] * 4 + [2] * 4 if limit else [1] * 5)


@pytest.mark.parametrize(("size", "limit"), [(1, 4), (2, 4), (2, None)])
def test_a_generator_that_is_resumed_at_an_epochs_end_loses_no_batch(ranks, tmp_path, size, limit):
    ranks(size).run(resumes_a_generator, tmp_path, limit)


class LateFinder(LearningRateFinder):
    is_due = True

    def on_fit_start(self, trainer, module):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1 and self.is_due:
            self.is_due = False
            self.lr_find(trainer, module)
            module.seen.clear()


def epochs_after_a_late_search(folder):
    model, finder = Recorder(), LateFinder(num_training_steps=2, update_attr=False)
    make_trainer(callbacks=[finder], max_epochs=3, default_root_dir=folder).fit(model, make_loader("shuffled"))
    return {epoch for epoch, _ in model.seen}


def test_the_tuners_restore_at_an_epochs_start_adds_no_epoch(ranks, tmp_path):
    assert ranks(1).run(epochs_after_a_late_search, tmp_path) == [{1, 2}]


def save_one_file(folder):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2)
    trainer = make_trainer(strategy={"state_dict_type": "full"}, callbacks=[saver], max_steps=2)
    trainer.fit(Recorder(), make_loader("unsized"))


def test_a_full_checkpoint_keeps_each_ranks_position_for_the_same_world_size(ranks, tmp_path):
    ranks(2).run(save_one_file, tmp_path)
    path = tmp_path / "step=2.ckpt"
    assert [seen[0] for seen in ranks(2).run(samples, "unsized", path)] == [(0, [4, 5]), (0, [104, 105])]
    ((seen, said),) = ranks(1).run(samples_and_warnings, path)
    assert seen[0] == (0, [0, 1])
    assert "saved for 2 ranks" in said
