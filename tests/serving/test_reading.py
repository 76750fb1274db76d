"""A module or one table comes out of a directory or a file, with no process group."""

import os
import shutil
from functools import partial
from unittest import mock

import fsspec
import lightning as L
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shard import CheckpointError, cli, consolidate, load_from_checkpoint, read_table
from lightning_shard.checkpoint import files
from lightning_shard.pytorch_lightning import ShardedEmbeddingStrategy
from lightning_shard.serving import tables
from tests.examples import as_a_program
from tests.models import Batches, loader, make_trainer
from tests.serving.catalog import Catalog, catalog_batch
from tests.serving.damage import RunsCode, flip_a_bit


@pytest.fixture(params=["directory", "consolidated", "ordinary"])
def source(request, saved, trained, tmp_path):
    if request.param == "consolidated":
        consolidate(saved, tmp_path / "source.ckpt")
    elif request.param == "ordinary":
        torch.save({"state_dict": trained.state_dict()}, tmp_path / "source.ckpt")
    with mock.patch.object(files, "_BLOCK_BYTES", 300):
        yield saved if request.param == "directory" else tmp_path / "source.ckpt"


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("how", ["plainly", "meta", "late"])
def test_the_plain_module_loads_however_it_builds_its_tables(source, trained, how):
    model = load_from_checkpoint(Catalog, source, how=how)
    assert type(model) is Catalog and type(model.tags) is nn.EmbeddingBag and model.out.weight is model.item.weight
    assert model.hparams == {"how": how, "capacity": 128, "films": 50}
    assert_equal(dict(model.state_dict()), dict(trained.state_dict()))
    assert "on_load_checkpoint" not in vars(Catalog)


@pytest.mark.parametrize("map_location", [None, "cpu", {"cuda:0": "cpu"}, lambda storage, _: storage, "meta"])
def test_lightnings_own_method_opens_a_directory(saved, trained, map_location):
    model = Catalog.load_from_checkpoint(saved, map_location=map_location, strict=True, how="meta")
    assert model.hparams.how == "meta" and model.item.weight.is_meta == (map_location == "meta")
    if map_location != "meta":
        assert_equal(dict(model.state_dict()), dict(trained.state_dict()))


def test_lightnings_own_method_opens_a_url_and_refuses_other_paths(saved, trained, tmp_path):
    fsspec.filesystem("memory").put(str(saved), url := f"memory://{tmp_path.name}/a.ckpt", recursive=True)
    assert_equal(Catalog.load_from_checkpoint(url).item.weight, trained.item.weight)
    with pytest.raises(CheckpointError, match="is not a checkpoint directory"):
        Catalog.load_from_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError):
        Catalog.load_from_checkpoint(tmp_path / "absent.ckpt")


def test_a_folder_of_checkpoints_is_named_with_what_it_holds(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "monday")
    (tmp_path / "best.ckpt").touch()
    (tmp_path / "logs").mkdir()
    fsspec.filesystem("memory").put(str(tmp_path), url := f"memory://{tmp_path.name}", recursive=True)
    for folder in (tmp_path, url):
        for attempt in (
            Catalog.load_from_checkpoint,
            partial(load_from_checkpoint, Catalog),
            partial(read_table, name="item"),
        ):
            with pytest.raises(CheckpointError, match=r"folder of checkpoints\. .*: 'best\.ckpt', 'monday'\.$"):
                attempt(folder)


class Films(L.LightningDataModule):
    def __init__(self, count):
        super().__init__()
        self.save_hyperparameters()
        self.seen = torch.zeros(count)

    def train_dataloader(self):
        self.seen += 1
        return loader(1, catalog_batch)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def loads_its_data_module(path):
    trainer = make_trainer()
    trainer.fit(Catalog(), Films(3))
    trainer.save_checkpoint(path)
    assert Films.load_from_checkpoint(path).seen.tolist() == [1, 1, 1]


def test_a_data_module_loads_from_a_directory(ranks, tmp_path):
    ranks(1).run(loads_its_data_module, tmp_path / "a.ckpt")


class Standalone(pl.LightningModule):
    def __init__(self, films):
        super().__init__()
        self.film = nn.Embedding(films, 8)

    def on_load_checkpoint(self, checkpoint):
        self.saved_step = checkpoint["global_step"]
        checkpoint["state_dict"] = {"film.weight": checkpoint["state_dict"]["item.weight"] * 2}


def test_the_modules_hook_sees_real_weights_in_the_standalone_package_too(saved, trained):
    model = load_from_checkpoint(Standalone, saved, map_location="cpu")
    assert model.saved_step == 6
    ShardedEmbeddingStrategy()  # this file imports the standalone package after ours
    assert Standalone.load_from_checkpoint(saved).saved_step == 6
    assert_equal(model.film.weight, trained.item.weight * 2)
    with pytest.raises(RuntimeError, match=r"size mismatch for item\.weight"):
        load_from_checkpoint(Catalog, saved, films=51)
    with pytest.raises(TypeError, match="class first"):
        load_from_checkpoint(saved, Catalog)


class Injected(L.LightningModule):
    def __init__(self, activation: nn.Module):
        super().__init__()
        self.save_hyperparameters()
        self.item, self.activation = nn.Embedding(5, 2), activation

    def training_step(self, ids):
        return self.activation(self.item(ids)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def loads_what_the_cli_built(folder):
    with as_a_program(folder):
        flags = ["--trainer.strategy=sharded_embedding", "--trainer.barebones=true", "--trainer.max_steps=1"]
        built = LightningCLI(
            Injected,
            run=False,
            args=["--model.activation=torch.nn.Tanh", *flags, "--trainer.devices=1"],
            save_config_callback=None,
        )
        built.trainer.fit(built.model, Batches([torch.arange(5)]))
        built.trainer.save_checkpoint("a.ckpt")
    model = load_from_checkpoint(Injected, folder / "a.ckpt")
    assert type(model.activation) is nn.Tanh
    assert_equal(model.item.weight, built.trainer.strategy.full_state_dict()["item.weight"])


def test_a_module_that_lightning_cli_built_gets_its_submodules(ranks, tmp_path):
    ranks(1).run(loads_what_the_cli_built, tmp_path)


def test_a_table_is_read_by_any_of_its_names_and_a_keyed_one_with_its_keys(source, trained):
    for name in ("item", "item.weight", "out"):
        assert_equal(read_table(source, name), trained.item.weight)
    assert_equal(read_table(source, "words"), trained.words.items())
    assert_equal(read_table(source, "user"), trained.user.items())
    assert set(read_table(source, "user", max_idle_steps=100)[0].tolist()) > set(trained.user.items()[0].tolist())
    with pytest.raises(ValueError, match=r"no table 'itme'\. The nearest names are 'item'"):
        read_table(source, "itme")


def test_the_command_exports_rows_and_keys(source, trained, tmp_path, capsys):
    cli.main(["export", str(source), "--table", "tags", str(tmp_path / "out/tags.npy")])
    cli.main(["export", str(source), "--table", "user", str(tmp_path / "out/user.npy")])
    arrays = {file.name: torch.from_numpy(np.load(file)) for file in (tmp_path / "out").iterdir()}
    keys, rows = trained.user.items()
    assert_equal(arrays, {"tags.npy": trained.tags.weight, "user.npy": rows, "user.keys.npy": keys})
    assert "user.keys.npy" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"must end in \.npy"):
        cli.main(["export", str(source), "--table", "tags", str(tmp_path / "tags.csv")])
    with pytest.raises(SystemExit, match="holds another table's keys"):
        cli.main(["export", str(source), "--table", "tags", str(tmp_path / "out/user.npy")])
    with pytest.raises(ValueError, match="is for keyed tables"):
        read_table(source, "tags", max_idle_steps=2)


def test_bfloat16_rows_and_a_keyed_table_without_keys_are_exported(tmp_path):
    model = Catalog().bfloat16()
    torch.save({"state_dict": model.state_dict()}, tmp_path / "a.ckpt")
    for name in ("item", "user"):
        tables.export_table(tmp_path / "a.ckpt", name, tmp_path / f"{name}.npy")
    assert_equal(torch.from_numpy(np.load(tmp_path / "item.npy")), model.item.weight.float())
    assert (np.load(tmp_path / "user.npy").shape, np.load(tmp_path / "user.keys.npy").shape) == ((0, 7), (0,))


@pytest.mark.parametrize("failing", ["user.npy", "user.keys.npy"])
def test_a_failed_export_never_leaves_keys_beside_other_keys_rows(saved, tmp_path, failing):
    def replace(source, target, **options):
        if os.path.basename(target) == failing:
            raise OSError("Input/output error")
        stock(source, target, **options)

    stock, file = os.replace, tmp_path / "user.npy"
    tables.export_table(saved, "user", file, max_idle_steps=100)
    with mock.patch("os.replace", replace), pytest.raises(CheckpointError, match="Input/output error"):
        tables.export_table(saved, "user", file)
    assert list(tmp_path.iterdir()) == [file]
    tables.export_table(saved, "user", file)
    assert len(np.load(file)) == len(np.load(tmp_path / "user.keys.npy"))


def test_damage_stops_only_what_reads_it_and_keeps_the_earlier_export(saved, trained, tmp_path):
    path, file = shutil.copytree(saved, tmp_path / "a"), tmp_path / "item.npy"
    flip_a_bit(path, "optimizer_states.0.state.item.weight.sum")
    assert_equal(load_from_checkpoint(Catalog, path).item.weight, trained.item.weight)
    flip_a_bit(path, "state_dict.item.weight")
    assert_equal(read_table(path, "tags"), trained.tags.weight)
    file.write_text("earlier")
    (whole := tmp_path / "model.ckpt").write_text("earlier")
    for attempt in (
        lambda: read_table(path, "item"),
        lambda: load_from_checkpoint(Catalog, path),
        lambda: tables.export_table(path, "item", file),
        lambda: consolidate(path, whole, "int8"),
    ):
        with pytest.raises(CheckpointError, match="is damaged"):
            attempt()
    assert file.read_text() == whole.read_text() == "earlier" and set(tmp_path.iterdir()) == {path, file, whole}


def test_code_in_a_checkpoint_runs_only_when_it_is_trusted(trained, tmp_path):
    path, marker = tmp_path / "a.ckpt", tmp_path / "ran"
    torch.save({"state_dict": trained.state_dict(), "extra": RunsCode(marker)}, path)
    for attempt in (
        lambda **options: read_table(path, "item", **options),
        lambda **options: load_from_checkpoint(Catalog, path, **options),
        lambda **options: consolidate(path, tmp_path / "b.ckpt", "int8", tables=["item"], **options),
    ):
        with pytest.raises(CheckpointError, match="weights_only=False"):
            attempt()
        assert not marker.exists()
        attempt(weights_only=False)
        marker.unlink()
    with pytest.raises(SystemExit, match="pass --trust"):
        cli.main(["export", str(path), "--table=item", str(tmp_path / "item.npy")])
    torch.save({"state_dict": {}, "hyper_parameters": {"_instantiator": "builtins.print"}}, path)
    with pytest.raises(CheckpointError, match=r"asks to run 'builtins\.print'"):
        load_from_checkpoint(Catalog, path)


@pytest.mark.parametrize("text", ["", "hello\n", "epoch: 3\n", "version https://git-lfs.github.com/spec/v1\n"])
@pytest.mark.parametrize("weights_only", [True, False])
def test_a_text_file_is_called_no_checkpoint(tmp_path, text, weights_only):
    (tmp_path / "a.ckpt").write_text(text)
    with pytest.raises(CheckpointError, match=r"a\.ckpt is no checkpoint: it (starts with|is empty)"):
        read_table(tmp_path / "a.ckpt", "item", weights_only=weights_only)


def test_a_file_in_torchs_older_format_opens(tmp_path):
    state = {"item.weight": torch.rand(3, 2)}
    torch.save({"state_dict": state}, tmp_path / "a.ckpt", _use_new_zipfile_serialization=False)
    assert_equal(read_table(tmp_path / "a.ckpt", "item"), state["item.weight"])


def test_only_long_work_shows_a_bar(saved, tmp_path, capsys):
    commands = {
        "Verifying": ["inspect", str(saved), "--verify"],
        "Reading": ["consolidate", str(saved), str(tmp_path / "a.ckpt")],
        "Exporting item": ["export", str(saved), "--table=item", str(tmp_path / "a.npy")],
    }
    for label, command in commands.items():
        with mock.patch.dict(files._BAR, delay=3600):
            cli.main(command)
        assert capsys.readouterr().err == ""
        with mock.patch.dict(files._BAR, delay=0, mininterval=0, miniters=1):
            cli.main(command)
        assert f"{label}: 100%" in capsys.readouterr().err
