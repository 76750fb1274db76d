"""Nothing is lost: saves are atomic, and what is damaged or unsafe is refused on every rank."""

import importlib
import inspect
import os
import pickle
import resource
import shutil
import signal
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch import nn

from lightning_shard import CheckpointError, consolidate
from lightning_shard.checkpoint import local
from lightning_shard.checkpoint.format import seal
from lightning_shard.checkpoint.reader import Reader
from tests.legs import STEPS, assert_holds, assert_identical, contents, error_of, leg
from tests.models import Zoo, assert_same, everywhere, loader, make_trainer, train_plainly
from tests.ranks import Ranks, rank

ROWS = everywhere("row_wise")


def save(path, model=Zoo):
    leg(model(), ROWS, save=path)


def resume_error(path, model=Zoo, **options):
    return error_of(leg, model(), ROWS, path, **options)


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "last.ckpt"
    ranks(2).run(save, path)
    return path


@pytest.fixture
def saved(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "last.ckpt"))


def assert_after(path, steps):
    assert contents(path)["global_step"] == steps
    assert_holds(path, train_plainly(Zoo(), steps, sizes=[2] * steps))


# Interrupted saves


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
        pytest.param("last.ckpt", 0, "os.unlink", 3, 6, id="while-removing-old-files"),
        pytest.param("last-v1.ckpt", 0, "os.rename", 1, 3, id="before-a-new-one-appears"),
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


@pytest.mark.parametrize("earlier", ["nothing", "directory", "file", "link"])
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
    (tmp_path / "new").mkdir()
    (tmp_path / "old").write_text("old")
    with mock.patch("ctypes.CDLL", return_value=None):
        local.commit(tmp_path / "new", tmp_path / "old")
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


@pytest.mark.parametrize("victim", [0, 1])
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


def fit_with_rescue(model, folder, load=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return error_of(leg, model(), ROWS, load, callbacks=[OnExceptionCheckpoint(folder, "last")])


def test_an_exception_on_one_rank_saves_all_ranks_shards(ranks, tmp_path):
    assert all("bad batch" in error for error in ranks(2).run(fit_with_rescue, Failing, tmp_path))
    assert_after(tmp_path / "last.ckpt", 2)


# Damaged checkpoints


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 4
    file.write_bytes(data)


def flip_values(saved, key):
    chunk = Reader(saved).manifest["tensors"][key]["chunks"][-1]
    flip(saved / chunk["file"], chunk["start"] + chunk["values"] + 1)
    return saved / chunk["file"]


DAMAGE = {
    "missing": Path.unlink,
    "emptied": lambda file: file.write_bytes(b""),
    "truncated": lambda file: os.truncate(file, file.stat().st_size - 1),
    "flipped": lambda file: flip(file, 100),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", [".metadata", "__0_*", "__1_*"])
def test_a_damaged_file_is_named_on_every_rank(ranks, saved, pattern, damage):
    (file,) = saved.glob(pattern)
    DAMAGE[damage](file)
    assert all(str(file) in error for error in ranks(2).run(resume_error, saved))
    with pytest.raises(CheckpointError, match=file.name):
        consolidate(saved, saved.with_name("whole.ckpt"))


@pytest.mark.parametrize(
    "key", ["state_dict.item.weight", "state_dict.head.0.bias", "optimizer_states.0.state.item.weight.sum"]
)
def test_a_flipped_value_fails_the_restore_and_no_rescue_overwrites_the_rest(ranks, saved, key):
    file = flip_values(saved, key)
    before = {path: path.read_bytes() for path in saved.iterdir()}
    assert all(str(file) in error and key in error for error in ranks(2).run(fit_with_rescue, Zoo, saved.parent, saved))
    assert {path: path.read_bytes() for path in saved.iterdir()} == before


class Wider(Zoo):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(38, 10)


@pytest.mark.parametrize("ordinary", [False, True])
def test_a_table_of_another_shape_is_named(ranks, saved, ordinary):
    if ordinary:
        consolidate(saved, saved := saved.with_name("whole.ckpt"))
    for error in ranks(2).run(resume_error, saved, Wider):
        assert "Table 'user' has shape (38, 10) in the model and (37, 10) in the checkpoint" in error


def test_a_truncated_ordinary_checkpoint_and_a_wrong_path_are_named(ranks, saved):
    file = saved.with_name("whole.ckpt")
    assert all(str(file) in error for error in ranks(2).run(resume_error, file))
    consolidate(saved, file)
    os.truncate(file, 5000)
    assert all(str(file) in error for error in ranks(2).run(resume_error, file))


def test_a_file_of_weights_alone_is_not_taken_for_a_run(ranks, saved):
    consolidate(saved, file := saved.with_name("model.safetensors"))
    assert "holds only weights" in ranks(1).run(resume_error, file)[0]


def rewrite_metadata(saved, index=b"", **changes):
    (saved / ".metadata").write_bytes(seal(index, Reader(saved).manifest | changes))


def test_a_newer_format_is_refused(ranks, saved):
    rewrite_metadata(saved, format=3)
    assert all(f"{saved}/.metadata has format version 3" in error for error in ranks(2).run(resume_error, saved))


def resume(path, weights_only=None, model=Zoo):
    trainer = make_trainer(ROWS, max_epochs=2)
    options, environment = {"weights_only": weights_only}, {}
    if "weights_only" not in inspect.signature(trainer.fit).parameters:  # before Lightning 2.6
        options, environment = {}, {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": str(int(weights_only is False))}
    with mock.patch.dict(os.environ, environment):
        trainer.fit(model(seed=1), loader(STEPS, first=STEPS), ckpt_path=path, **options)
    assert_same(trainer, train_plainly(Zoo(), 6))


def test_a_plan_that_this_release_cannot_read_costs_only_the_layout(ranks, saved, original):
    rewrite_metadata(saved, plan=Reader(saved).manifest["plan"] | {"format": 99, "racks": 4}, added_later=True)
    ranks(2).run(resume, saved)
    assert_identical(saved, original)


# Code in checkpoints


class Marker:
    """Unpickling it makes a directory."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path), 0o777, True)


class Marked(Zoo):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = Marker(self.trainer.default_root_dir + "/ran")


def save_marked(path):
    leg(Marked(), ROWS, save=path, default_root_dir=path.parent)


def test_code_in_a_checkpoint_runs_only_when_it_is_trusted(ranks, saved):
    file = saved.with_name("whole.ckpt")
    torch.save(contents(saved) | {"extra": Marker(saved.with_name("ran"))}, file)
    ranks(2).run(save_marked, saved)
    for path in (saved, file):
        assert all("weights_only" in error for error in ranks(2).run(resume_error, path))
    with pytest.raises(CheckpointError, match="weights_only=False"):
        consolidate(saved, file)
    assert not saved.with_name("ran").exists()
    ranks(2).run(resume, saved, weights_only=False)
    assert saved.with_name("ran").exists()


def test_the_pickle_in_metadata_is_never_loaded(ranks, saved):
    rewrite_metadata(saved, pickle.dumps(Marker(saved.with_name("ran"))))
    ranks(2).run(resume, saved)
    (saved / ".metadata").write_bytes(pickle.dumps(Marker(saved.with_name("ran"))))
    assert all(".metadata" in error for error in ranks(2).run(resume_error, saved))
    assert not saved.with_name("ran").exists()


# Remote paths and plugins


class Untouched(Zoo):
    def training_step(self, batch, batch_idx):
        raise AssertionError("Training began.")


def resume_remotely(file):
    fsspec.filesystem("memory").put(str(file), "/runs/whole.ckpt")
    resume("memory://runs/whole.ckpt")


def test_a_remote_ordinary_checkpoint_and_a_file_url_resume(ranks, saved):
    consolidate(saved, saved.with_name("whole.ckpt"))
    ranks(2).run(resume_remotely, saved.with_name("whole.ckpt"))
    ranks(2).run(resume, f"file://{saved}")


def plugin_error():
    return error_of(leg, Untouched(), plugins=[AsyncCheckpointIO()])


def test_a_checkpoint_plugin_is_refused_rather_than_ignored(ranks):
    assert "AsyncCheckpointIO" in ranks(1).run(plugin_error)[0]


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
