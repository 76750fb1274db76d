"""A save that is interrupted, fails or is refused loses nothing."""

import importlib
import os
import resource
import signal
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_shard import consolidate
from lightning_shard.checkpoint import renames
from lightning_shard.checkpoint.reader import Reader
from tests.checkpoint.originals import ROWS, fit_with_rescue, save
from tests.checkpoint.saves import write
from tests.legs import assert_holds, contents, error_of, leg
from tests.models import Zoo, loader, make_trainer, train_plainly
from tests.ranks import Ranks, rank


def assert_after(path, steps):
    assert contents(path)["global_step"] == steps
    assert_holds(path, train_plainly(Zoo(), steps, sizes=[2] * steps))


def killed_while_saving(source, path, victim, target, call):
    """The victim dies just before its `call`-th use of `target`."""
    trainer, (module, name) = leg(Zoo(), ROWS, source), target.rsplit(".", 1)
    real, calls = getattr(importlib.import_module(module), name), iter(range(1, 1000))

    def fatal(*args, **kwargs):
        if rank() == victim and next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, **kwargs)

    with mock.patch(target, fatal):
        return error_of(trainer.save_checkpoint, path)


def resume_last_and_save(folder):
    trainer = make_trainer(ROWS, callbacks=[ModelCheckpoint(folder, save_top_k=0)], max_epochs=3, limit_train_batches=0)
    trainer.fit(Zoo(), loader(1), ckpt_path="last")
    found = Path(trainer.ckpt_path).name, trainer.global_step
    trainer.save_checkpoint(folder / "last.ckpt")
    return found


@pytest.mark.parametrize(
    ("name", "victim", "target", "call", "steps"),
    [
        pytest.param("last.ckpt", 1, "torch.save", 3, 3, id="while-writing-shards"),
        pytest.param("last.ckpt", 0, "os.replace", 2, 3, id="while-moving-files-in"),
        pytest.param("last.ckpt", 0, "os.unlink", 3, 6, id="while-removing-old-files", marks=pytest.mark.slow),
        pytest.param("last-v1.ckpt", 0, "os.rename", 1, 3, id="before-a-new-one-appears", marks=pytest.mark.slow),
    ],
)
def test_a_killed_rank_leaves_a_whole_checkpoint(ranks, saved, name, victim, target, call, steps):
    with Ranks(2) as doomed:
        outcomes = doomed.outcomes(killed_while_saving, saved, saved.with_name(name), victim, target, call)
    assert outcomes[victim] == (False, "died")
    assert outcomes[1 - victim][1].startswith("RankError")
    assert_after(saved, steps)
    assert ranks(2).run(resume_last_and_save, saved.parent) == [("last.ckpt", steps)] * 2
    assert len(list(saved.iterdir())) == 3  # the next save has cleared what was left


def steps_seen_during_a_save(source, path):
    """What a reader would find if the process died before each change to the file system, and at the end."""
    trainer, seen = leg(Zoo(), ROWS, source), []

    def look():
        if path.is_dir():
            Reader(path).verify()
            seen.append(Reader(path).manifest["global_step"])
        else:
            seen.append(torch.load(path)["global_step"] if path.exists() else None)

    def watched(real):
        return lambda *args, **kwargs: (look(), real(*args, **kwargs))[1]

    with ExitStack() as stack:
        for name in ("rename", "replace", "unlink", "rmdir", "mkdir", "fsync") if rank() == 0 else ():
            stack.enter_context(mock.patch.object(os, name, watched(getattr(os, name))))
        trainer.save_checkpoint(path)
    look()
    return seen


@pytest.mark.parametrize("earlier", ["nothing", "directory", "file", pytest.param("link", marks=pytest.mark.slow)])
def test_at_every_moment_a_path_holds_the_old_checkpoint_or_the_new(ranks, saved, earlier):
    path = saved if earlier == "directory" else saved.with_name("other.ckpt")
    if earlier == "file":
        consolidate(saved, path)
    elif earlier == "link":
        path.symlink_to(saved)
    seen = ranks(2).run(steps_seen_during_a_save, saved, path)[0]
    change = seen.index(6)
    assert (set(seen[:change]), set(seen[change:])) == ({None if earlier == "nothing" else 3}, {6})
    assert_after(path, 6)
    assert_after(saved, 6 if earlier == "directory" else 3)
    assert set(saved.parent.iterdir()) == {saved, path}


def test_a_file_is_also_replaced_where_names_cannot_be_exchanged(tmp_path):
    (tmp_path / "old").write_text("old")
    with mock.patch.object(renames, "ctypes", mock.Mock(CDLL=lambda _: None)):
        write(tmp_path / "old", {"value": torch.tensor(1)})
    assert [(path.name, path.is_dir()) for path in tmp_path.iterdir()] == [("old", True)]


def with_a_file_size_limit(limit, function, *args):
    handler, before = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit or before[0], before[1]))
    try:
        return error_of(function, *args)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def on_a_full_disk(path, victim):
    trainer = leg(Zoo(), ROWS, path)
    error = with_a_file_size_limit(20_000 if rank() == victim else None, trainer.save_checkpoint, path)
    trainer.save_checkpoint(path.with_name("retried.ckpt"))
    return error


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_full_disk_fails_on_every_rank_and_keeps_the_previous_checkpoint(ranks, saved, victim):
    assert all(f"Cannot write {saved}" in error for error in ranks(2).run(on_a_full_disk, saved, victim))
    assert_after(saved, 3)
    assert_after(saved.with_name("retried.ckpt"), 6)
    assert sorted(path.name for path in saved.parent.iterdir()) == ["last.ckpt", "retried.ckpt"]


@pytest.mark.parametrize("name", ["whole.ckpt", "whole.safetensors"])
def test_consolidating_onto_a_full_disk_keeps_the_previous_file(ranks, saved, name):
    file = saved.with_name(name)
    file.write_text("previous")
    (error,) = ranks(1).run(with_a_file_size_limit, 10_000, consolidate, saved, file)
    assert error.startswith(f"CheckpointError: Cannot write {file}")
    assert file.read_text() == "previous"
    assert set(saved.parent.iterdir()) == {saved, file}


def save_error(path, model=Zoo):
    return error_of(save, path, model)


def test_a_directory_of_other_files_is_not_overwritten(ranks, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert all("a directory with other files" in error for error in ranks(2).run(save_error, tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


class KeepsACopy(Zoo):
    def on_save_checkpoint(self, checkpoint):
        with self.trainer.strategy.local_shards():
            checkpoint["copy"] = self.state_dict()


class DropsATable(Zoo):
    def on_save_checkpoint(self, checkpoint):
        if rank() == 0:
            del checkpoint["state_dict"]["user.weight"]


@pytest.mark.parametrize(
    ("model", "words"), [(KeepsACopy, "one rank's shard of table 'user'"), (DropsATable, "'state_dict.user.weight'")]
)
def test_a_hook_that_would_lose_shards_is_refused(ranks, saved, model, words):
    assert all(words in error for error in ranks(2).run(save_error, saved, model))
    assert_after(saved, 3)


class Failing(Zoo):
    def training_step(self, batch, batch_idx):
        if batch_idx == 2 and rank() == 1:
            raise ValueError("bad batch")
        return self.loss(batch)


def test_an_exception_on_one_rank_saves_all_ranks_shards(ranks, tmp_path):
    assert all("bad batch" in error for error in ranks(2).run(fit_with_rescue, Failing, tmp_path))
    assert_after(tmp_path / "last.ckpt", 2)


def save_unsharded(saved):
    trainer = leg(Zoo(), ROWS)
    trainer.strategy.unshard()
    trainer.save_checkpoint(saved.with_name("plain.ckpt"), weights_only=True)
    return error_of(trainer.save_checkpoint, saved, weights_only=True), error_of(trainer.save_checkpoint, saved)


def test_an_unsharded_model_saves_one_file_of_weights_and_never_into_a_directory(ranks, saved):
    for onto_directory, with_optimizer in ranks(2).run(save_unsharded, saved):
        assert "is a directory" in onto_directory
        assert "weights_only=True" in with_optimizer
    torch.testing.assert_close(torch.load(saved.with_name("plain.ckpt"))["state_dict"], contents(saved)["state_dict"])
