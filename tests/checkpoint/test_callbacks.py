"""ModelCheckpoint and the checkpoint hooks work on sharded checkpoints."""

import os
import signal
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from tests.legs import STEPS, assert_holds, error_of, leg, run_leg
from tests.models import (
    Batches,
    Zoo,
    assert_same,
    everywhere,
    loader,
    make_trainer,
    train_plainly,
    zoo_batch,
)
from tests.ranks import rank, world


class Scored(Zoo):
    """The second epoch is the best, and the fifth the next best."""

    def on_train_epoch_end(self):
        self.log("score", [3.0, 1.0, 4.0, 2.0, 1.5][self.current_epoch])
        self.log("own", float(rank()))

    def test_step(self, batch, batch_idx):
        return self.loss(batch)


def by_epoch(rank, step):
    return zoo_batch(rank, 0)


def best_and_last(folder, **options):
    def trainer(epochs):
        saver = ModelCheckpoint(folder, "{epoch}-{own:.0f}", monitor="score", save_top_k=2, **options)
        return make_trainer(everywhere("row_wise"), callbacks=[saver], max_epochs=epochs)

    first, batches = trainer(4), loader(1, by_epoch)
    first.fit(Scored(), batches)
    first.test(dataloaders=batches, ckpt_path="best", verbose=False)
    assert_same(first, train_plainly(Zoo(), 2, by_epoch))
    second = trainer(5)
    second.fit(Scored(seed=1), batches, ckpt_path="last")
    assert second.ckpt_path.endswith("last.ckpt")
    assert_same(second, train_plainly(Zoo(), 5, by_epoch))


@pytest.mark.parametrize("save_last", [True, "link"])
def test_top_k_best_and_last_work_although_file_names_differ_by_rank(ranks, tmp_path, save_last):
    ranks(2).run(best_and_last, tmp_path, save_last=save_last)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["epoch=1-own=0.ckpt", "epoch=4-own=0.ckpt", "last.ckpt"]
    assert (tmp_path / "last.ckpt").is_symlink() == (save_last == "link")
    assert len(list((tmp_path / "last.ckpt").iterdir())) == 3


def is_requeued_after_the_last_checkpoint(root):
    def trainer(run, *callbacks, **options):
        # The job outlives its signal here, and Lightning 2.5 would then save a newer "last" at the epoch's end.
        saver = ModelCheckpoint(f"{root}/{run}", save_last=True, every_n_train_steps=2, save_on_train_epoch_end=False)
        options |= {"default_root_dir": root, "plugins": [SLURMEnvironment()], "callbacks": [saver, *callbacks]}
        return make_trainer(everywhere("row_wise"), **options)

    def send_signal(trainer, module, batch, index):
        if index == 2:
            os.kill(os.getpid(), signal.SIGUSR1)

    job = {"JOB_ID": 77, "JOB_NAME": "train", "NTASKS": world(), "NTASKS_PER_NODE": world(), "NODEID": 0}
    job |= {"PROCID": rank(), "LOCALID": rank()}
    with (
        mock.patch.dict(os.environ, {f"SLURM_{name}": str(value) for name, value in job.items()}),
        mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0),
    ):
        trainer("ours", LambdaCallback(on_train_batch_start=send_signal), max_steps=3).fit(Zoo(), loader(6))
        requeued = trainer("ours")
        requeued.fit(Zoo(seed=1), loader(6, first=3), ckpt_path="last")
        assert requeued.ckpt_path == f"{root}/hpc_ckpt_1.ckpt"
        assert_same(requeued, train_plainly(Zoo(), 6))
        for run, expected in [("ours", f"{root}/ours/last.ckpt"), ("another", None)]:
            later = trainer(run, limit_train_batches=0)
            later.fit(Zoo(), loader(1), ckpt_path="last")
            assert later.ckpt_path == expected


@pytest.mark.parametrize(("size", "protocol"), [(2, ""), (1, "memory://")])
def test_last_is_the_save_before_a_requeue_if_that_is_newer_and_of_the_same_run(ranks, tmp_path, size, protocol):
    ranks(size).run(is_requeued_after_the_last_checkpoint, f"{protocol}{tmp_path}")


def weights_alone(path):
    leg(Zoo(), everywhere("row_wise")).save_checkpoint(path, weights_only=True)
    trainer = make_trainer(everywhere("column_wise"))
    trainer.test(Scored(seed=1), Batches([zoo_batch(0, 0)]), ckpt_path=path, verbose=False)
    assert_same(trainer, train_plainly(Zoo(), STEPS))
    return error_of(leg, Zoo(), None, path)


def test_a_checkpoint_of_weights_alone_serves_evaluation_but_not_fitting(ranks, tmp_path):
    assert all("contains only the model" in error for error in ranks(2).run(weights_alone, tmp_path / "a"))


class Hooked(Zoo):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"old.{key}": value for key, value in checkpoint["state_dict"].items()}
        checkpoint["extra"] = (checkpoint["state_dict"]["old.user.weight"], torch.arange(3))

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key[4:]: value for key, value in checkpoint["state_dict"].items()}
        assert isinstance(checkpoint["state_dict"]["head.0.bias"], torch.Tensor)
        assert not isinstance(checkpoint["state_dict"]["user.weight"], torch.Tensor)
        assert checkpoint["extra"][0].load().shape == (37, 10)
        assert checkpoint["extra"][1].tolist() == [0, 1, 2]


def through_hooks(path):
    leg(Hooked(), everywhere("row_wise"), save=path)
    assert_same(leg(Hooked(seed=1), everywhere("column_wise"), path), train_plainly(Zoo(), 6))


def test_hooks_can_rename_and_add_entries(ranks, tmp_path):
    ranks(2).run(through_hooks, tmp_path / "a")


class SavesInItsStep(Zoo):
    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            self.trainer.save_checkpoint(self.trainer.default_root_dir + "/a")
        return self.loss(batch)


def test_saving_inside_a_training_step_works(ranks, tmp_path):
    options = {"default_root_dir": tmp_path, "strategy": {"partition_optimizer": True}}
    ranks(2).run(run_leg, SavesInItsStep, everywhere("row_wise"), **options)
    assert_holds(tmp_path / "a", train_plainly(Zoo(), 2, sizes=[2] * 2))
