"""`state_dict_type="full"` writes one ordinary file."""

import os
import shutil
import warnings
import zipfile
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from torch.distributed.optim import _apply_optimizer_in_backward

from lightning_shard import CheckpointError, Reshard, ShardedEmbeddingStrategy, dense_parameters, table_parameters
from lightning_shard.checkpoint import files, full, listing, renames, writer
from lightning_shard.checkpoint.destinations import destination_for
from lightning_shard.comm.mesh import Mesh
from tests.checkpoint.saves import read, write
from tests.examples import as_a_program
from tests.keyed.models import Keyed, crowded, keyed_batch
from tests.legs import STEPS, assert_holds, contents, error_of, leg, run_leg
from tests.models import Zoo, assert_same, everywhere, loader, make_trainer, train_plainly
from tests.ranks import rank, world
from tests.trainer.helpers import MIXED

FULL = {"state_dict_type": "full"}


def saves_in_small_rounds(path):
    allocate = mock.Mock(side_effect=full._allocate)
    with (
        mock.patch.object(full, "_allocate", allocate),
        mock.patch.object(full, "CHUNK_BYTES", 4096),
        mock.patch.object(writer, "CHUNK_BYTES", 4096),
    ):
        leg(Zoo("adamw"), MIXED, save=path, strategy=FULL | {"partition_optimizer": True})
    return allocate.call_count


def test_the_file_has_whole_weights_and_state_and_resumes_under_any_plan(ranks, tmp_path):
    first, second = tmp_path / "first.ckpt", tmp_path / "second.ckpt"
    assert ranks(3).run(saves_in_small_rounds, first) == [1, 0, 0]
    assert list(tmp_path.iterdir()) == [first]
    reference, saved = train_plainly(Zoo("adamw"), 3, sizes=[3] * 3), torch.load(first, weights_only=True)
    close = partial(torch.testing.assert_close, atol=1e-5, rtol=0)
    close(saved["optimizer_states"][0]["state"], reference.trained_with[0].state_dict()["state"])
    close(Zoo.load_from_checkpoint(first, map_location="cpu", seed=1).state_dict(), reference.state_dict())

    ranks(2).run(run_leg, partial(Zoo, "adamw", seed=1), everywhere("column_wise"), first, second, strategy=FULL)
    assert_holds(second, train_plainly(Zoo("adamw"), 6, sizes=[3] * 3 + [2] * 3))


class InBackward(Zoo):
    def __init__(self):
        super().__init__()
        self.friend = torch.nn.Embedding(37, 10)
        self.friend.weight = self.user.weight
        _apply_optimizer_in_backward(torch.optim.Adagrad, table_parameters(self), {"lr": 0.1})

    def configure_optimizers(self):
        return self.make_optimizer(dense_parameters(self))


KINDS = {
    "in backward": (InBackward, {"tables": everywhere("row_wise")}),
    "keyed": (Keyed, {"make_batch": keyed_batch}),
    "half size": (partial(Zoo, "row_wise"), {"tables": everywhere("column_wise", dtype="bf16")}),
}


def saves_both_ways(folder, kind):
    make_model, options = KINDS[kind]
    with crowded():
        for name in ("sharded", "full"):
            run = partial(leg, strategy={"state_dict_type": name}, **options)
            run(make_model(), save=folder / f"first-{name}")
            run(make_model(), load=folder / f"first-{name}", save=folder / name)


def tensors_in(value, path=()):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: x for name, inner in items for key, x in tensors_in(inner, (*path, str(name))).items()}
    return {path: value} if isinstance(value, torch.Tensor) else {}


@pytest.mark.parametrize("kind", ["in backward", "keyed", pytest.param("half size", marks=pytest.mark.slow)])
def test_a_run_through_files_equals_one_through_directories(ranks, tmp_path, kind):
    ranks(2).run(saves_both_ways, tmp_path, kind)
    saved, expected = torch.load(tmp_path / "full", weights_only=True), contents(tmp_path / "sharded")
    torch.testing.assert_close(tensors_in(saved), tensors_in(expected), atol=0, rtol=0)
    assert saved["lightning_shard.names"] == expected["lightning_shard.names"]
    if kind == "in backward":
        assert saved["in_backward_optimizer_states"]["item"][0]["state"][0]["sum"].shape == (53, 64)
        assert saved["state_dict"]["user.weight"].data_ptr() == saved["state_dict"]["friend.weight"].data_ptr()


def keeps_its_plan(path):
    moved = Reshard(at={1: {"item": {"sharding": "column_wise", "ranks": [1, 0]}}})
    saved = leg(Zoo(), everywhere("row_wise"), save=path, strategy=FULL, callbacks=[moved]).strategy.plan
    assert run_leg(Zoo, everywhere("row_wise"), path).tables == saved.tables


def test_the_saved_plan_is_kept(ranks, tmp_path):
    ranks(2).run(keeps_its_plan, tmp_path / "a.ckpt")


class Falling(Zoo):
    def on_train_epoch_end(self):
        self.log("score", -float(self.current_epoch))

    def validation_step(self, batch, batch_idx):
        pass


class Uploader(CSVLogger):
    _log_model = True  # where WandbLogger and MLFlowLogger keep the argument

    def after_save_checkpoint(self, callback):
        self.found_a_file = callback._fs.isfile(callback.best_model_path)


def keeps_the_best_and_the_last(folder, logs, save_last=True, storage_options=None):
    for epochs in (2, 3):
        saver, logger = ModelCheckpoint(folder, "{epoch}", monitor="score", save_last=save_last), Uploader(logs)
        strategy = FULL | {"storage_options": storage_options}
        trainer = make_trainer(MIXED, strategy, callbacks=[saver], max_epochs=epochs, logger=logger)
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.fit(Falling(), loader(1), ckpt_path="last")
        assert not [warning for warning in caught if "log_model" in str(warning.message)]
        assert rank() or logger.found_a_file
    assert "last.ckpt" in trainer.ckpt_path
    weights = trainer.strategy.full_state_dict()
    trainer.validate(Falling(seed=1), loader(1), ckpt_path="best", verbose=False)
    assert_same(trainer, weights, tolerance=0)


def without_links(*args):
    with mock.patch.object(os, "symlink", side_effect=OSError("no links here")):
        keeps_the_best_and_the_last(*args)


@pytest.mark.parametrize(
    ("function", "save_last"),
    [(keeps_the_best_and_the_last, True), (keeps_the_best_and_the_last, "link"), (without_links, "link")],
)
def test_top_k_last_best_and_log_model(ranks, tmp_path, function, save_last):
    ranks(2).run(function, tmp_path / "run", tmp_path / "logs", save_last)
    names = {path.name: path.is_file() for path in (tmp_path / "run").iterdir()}
    assert names == {"epoch=2.ckpt": True, "last.ckpt": True}


def in_a_bucket(s3, folder, logs):
    keeps_the_best_and_the_last(folder, logs, storage_options=s3.options)


def test_top_k_last_and_best_at_a_url(ranks, s3, tmp_path):
    folder = s3.new_folder()
    ranks(2).run(s3.call, in_a_bucket, folder, tmp_path)
    assert s3.names(folder) == ["epoch=2.ckpt", "last.ckpt"]


def fails_to_save(folder):
    def fill_the_disk(_, file):
        file.write_bytes(b"half")
        raise RuntimeError("unexpected pos")

    trainer = leg(Zoo(), MIXED, save=folder / "a.ckpt", strategy=FULL)
    before = (folder / "a.ckpt").read_bytes()
    with mock.patch.object(full, "torch", mock.Mock(wraps=torch, save=fill_the_disk)):
        assert "Check the free space" in error_of(trainer.save_checkpoint, folder / "a.ckpt")
    with mock.patch.object(full.psutil, "virtual_memory", return_value=mock.Mock(available=100)):
        assert 'Use "sharded"' in error_of(trainer.save_checkpoint, folder / "a.ckpt")
    assert "a directory with other files" in error_of(trainer.save_checkpoint, folder)
    assert "ends in .ckpt" in error_of(trainer.save_checkpoint, folder / "a.safetensors")
    trainer.strategy.unshard()
    assert "ends in .ckpt" in error_of(trainer.save_checkpoint, folder / "a.safetensors", weights_only=True)
    assert (folder / "a.ckpt").read_bytes() == before


def test_a_failed_save_raises_on_all_ranks_and_leaves_the_old_file(ranks, tmp_path):
    ranks(2).run(fails_to_save, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["a.ckpt"]


def test_a_file_replaces_the_directory_of_an_earlier_run(ranks, tmp_path):
    path = tmp_path / "last.ckpt"
    ranks(2).run(run_leg, Zoo, MIXED, None, path)
    ranks(2).run(run_leg, Zoo, MIXED, path, path, strategy=FULL)
    assert torch.load(path, weights_only=True)["global_step"] == 2 * STEPS
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("earlier", ["whole", "partial"])
def test_nothing_that_a_killed_save_left_blocks_a_file(tmp_path, can_exchange, earlier):
    path = tmp_path / "last.ckpt"
    write(path, {"value": torch.tensor(1)})
    shutil.copytree(path, tmp_path / ".last.ckpt.replaced")
    if earlier == "partial":
        (path / ".metadata").unlink()
    with mock.patch.object(renames, "exchange", renames.exchange if can_exchange else lambda *_: False):
        full.publish(destination_for(path), {"value": 2})
    assert torch.load(path) == {"value": 2} and list(tmp_path.iterdir()) == [path]


def test_last_finds_a_checkpoint_whose_replacement_was_killed_between_two_renames(tmp_path):
    path, aside = tmp_path / "last.ckpt", tmp_path / ".last.ckpt.replaced"
    write(path, {"value": torch.tensor(1)})
    path.rename(aside)
    assert read(listing.newest_last_checkpoint(tmp_path, "last", ".ckpt", None))["value"] == 1
    full.publish(destination_for(path), {"value": 2})
    assert list(tmp_path.iterdir()) == [path]


def flip_a_bit_of(values, file):
    data = bytearray(file.read_bytes())
    data[data.index(values.numpy().tobytes()) + 5] ^= 1
    file.write_bytes(data)


def resumes_from_a_damaged_file(path):
    trainer = leg(Zoo(), MIXED, save=path, strategy=FULL)
    if rank() == 0:
        flip_a_bit_of(torch.load(path)["state_dict"]["item.weight"], path)
    trainer.strategy.barrier()
    return error_of(leg, Zoo(), MIXED, path)


def test_a_flipped_bit_in_a_file_is_named_on_every_rank(ranks, tmp_path):
    path = tmp_path / "a.ckpt"
    assert all(f"{path} is damaged" in error for error in ranks(2).run(resumes_from_a_damaged_file, path))
    with pytest.raises(CheckpointError, match="is damaged"):
        contents(path)


@pytest.mark.parametrize("damaged", range(3))
def test_exactly_one_rank_checks_each_tensor_of_a_file(tmp_path, damaged):
    tensors, file, errors = [torch.randn(100) for _ in range(3)], tmp_path / "a.ckpt", []
    torch.save(tensors, file)
    flip_a_bit_of(tensors[damaged], file)
    for own in range(2):
        try:
            files.check_zip_checksums(file, "a.ckpt", Mesh(rank=own, size=2))
        except CheckpointError as error:
            errors.append(error)
    assert len(errors) == 1


def test_a_file_that_was_compressed_afterwards_still_loads(tmp_path):
    state = {"weight": torch.arange(5000.0), "bias": torch.zeros(5000)}
    torch.save({"state_dict": state}, tmp_path / "a.ckpt")
    with zipfile.ZipFile(tmp_path / "a.ckpt") as plain, zipfile.ZipFile(tmp_path / "b.ckpt", "w") as compressed:
        for name in plain.namelist():
            compressed.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    torch.testing.assert_close(files.load_file(tmp_path / "b.ckpt", True, None)["state_dict"], state)


def test_a_file_in_torchs_old_format_loads_although_its_values_end_like_an_archive(tmp_path):
    state = {"codes": torch.tensor([*b"PK\x05\x06", *bytes(18)], dtype=torch.uint8)}
    torch.save({"state_dict": state}, tmp_path / "a.ckpt", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(files.load_file(tmp_path / "a.ckpt", True, None)["state_dict"], state)


def test_a_file_that_was_saved_without_checksums_still_loads(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"state_dict": {"weight": torch.ones(100)}}, tmp_path / "a.ckpt")
    assert files.load_file(tmp_path / "a.ckpt", True, None)["state_dict"]["weight"].sum() == 100


@pytest.mark.parametrize("option", ["async_checkpoints", "incremental_checkpoints"])
def test_background_and_incremental_saves_are_refused(option):
    with pytest.raises(ValueError, match=f"cannot be combined with.*{option}"):
        ShardedEmbeddingStrategy(**FULL, **{option: True})


def test_an_unknown_type_is_refused():
    with pytest.raises(ValueError, match=r"Unknown state_dict_type 'whole'\. Choose from: sharded, full"):
        ShardedEmbeddingStrategy(state_dict_type="whole")


class Program(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.user = torch.nn.Embedding(7, 2)

    def training_step(self, ids):
        return self.user(ids).sum()

    def validation_step(self, ids):
        self.log("samples", float(self.all_gather(ids).numel()))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(7), 4)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def runs_from_flags(folder):
    flags = ["strategy=lightning_shard.ShardedEmbeddingStrategy", "strategy.state_dict_type=full"]
    flags += ["strategy.pad_evaluation=true", "accelerator=cpu", f"devices={world()}", "max_epochs=1"]
    with as_a_program(folder):
        trainer = LightningCLI(Program, args=["fit", *(f"--trainer.{flag}" for flag in flags)]).trainer
        assert os.path.isfile(trainer.checkpoint_callback.best_model_path)
    assert trainer.callback_metrics["samples"] == 8


def test_full_checkpoints_and_padding_can_be_set_from_lightning_cli(ranks, tmp_path):
    ranks(2).run(runs_from_flags, tmp_path)
