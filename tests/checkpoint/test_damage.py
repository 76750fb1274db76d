"""What is damaged or unsafe is refused on every rank."""

import inspect
import os
import pickle
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch import nn

from lightning_shard import CheckpointError, consolidate
from lightning_shard.checkpoint.format import seal
from lightning_shard.checkpoint.reader import Reader
from tests.checkpoint.originals import ROWS, fit_with_rescue
from tests.legs import STEPS, assert_identical, contents, error_of, leg
from tests.models import Zoo, assert_same, loader, make_trainer, train_plainly


def resume_error(path, model=Zoo, **options):
    return error_of(leg, model(), ROWS, path, **options)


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
