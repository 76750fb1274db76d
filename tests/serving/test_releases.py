"""What users stored with a release opens in every later one. The fixtures are never written again.

Each archive was made by that release. One rank trained `Stored` for four steps, with `Reshard` and `Rebalance`, and
with the package's public classes, functions and values among its hyperparameters. It holds:

    run.ckpt, whole.ckpt   the checkpoint directory, and its consolidated file
    config.yaml            what LightningCLI saved for the strategy, the callbacks, an optimizer and a keyed table
    values.json            the values that the release itself read back

That of 0.2.0 also has, from `torch.save`: the keyed table during the run, a quantized module, and its state dict.
The files in `quantized_format_1` are that release's exports of the same run.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn

import lightning_shard
from lightning_shard import KeyedEmbedding, load_from_checkpoint, load_quantized, read_table
from tests.models import Batches, make_trainer

HERE = Path(__file__).parent
BY_NAME = {  # hyperparameters that are classes or functions
    "optimizer": "RowWiseAdagrad",
    "clip": "clip_grad_norm_",
    "table_class": "KeyedEmbeddingBag",
    "loss": "cross_entropy",
    "best": "top_k",
    "combined": "CombinedOptimizer",
    "dense": "dense_parameters",
}
both_releases = pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])


def unpack(version, folder):
    shutil.unpack_archive(HERE / f"release_{version}.tar.gz", folder)
    return json.loads((folder / "values.json").read_text())


def keyed_users():
    return KeyedEmbedding(32, 4, max_idle_steps=1, init=lambda rows: rows.fill_(0.5))


class Stored(L.LightningModule):
    def __init__(self, optimizer, **others):
        super().__init__()
        self.save_hyperparameters()
        self.item, self.user = nn.Embedding(5, 4), keyed_users() if "table" in others else None

    def training_step(self, ids):
        rows = self.item(ids % 5)
        if self.user is not None:
            rows = rows * self.user(ids * 7919)
        return (rows - 1).square().mean()

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters(), lr=0.1)


@both_releases
@pytest.mark.parametrize("name", ["run.ckpt", "whole.ckpt"])
def test_a_checkpoint_opens_with_the_packages_objects_among_its_hyperparameters(tmp_path, version, name):
    values = unpack(version, tmp_path)
    model = load_from_checkpoint(Stored, tmp_path / name, weights_only=False)
    hparams = model.hparams
    assert model.item.weight.tolist() == values["item"]
    for key in BY_NAME if version == "0.2.0" else ["optimizer", "clip"]:
        assert hparams[key] is getattr(lightning_shard, BY_NAME[key])
    assert hparams.options == lightning_shard.TableOptions(sharding="row_wise", ranks=[0])
    assert hparams.moved == lightning_shard.ReshardResult(3, 0.5, ("item",))
    assert hparams.plan.to_dict()["tables"]["item"]["shards"] == values["plan"]["item"]["shards"]
    assert "row_wise" in str(hparams.plan)
    if version == "0.2.0":
        assert [x.tolist() for x in model.user.items()] == [values["keys"], values["rows"]]
        assert hparams.table.min_count == 2 and hparams.table(torch.tensor([7])).tolist() == [[0.5] * 4]


def test_lightnings_own_loader_opens_a_consolidated_file(tmp_path):
    values = unpack("0.2.0", tmp_path)
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        assert Stored.load_from_checkpoint(tmp_path / "whole.ckpt").item.weight.tolist() == values["item"]


def resume(path, version):
    callbacks = [lightning_shard.Reshard(at={1: {"item": {"sharding": "table_wise"}}}), lightning_shard.Rebalance(2)]
    others = {}
    if version == "0.2.0":
        callbacks.append(lightning_shard.TableStats())
        others["table"] = None
    trainer = make_trainer(max_epochs=2, callbacks=callbacks)
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        trainer.fit(Stored(lightning_shard.RowWiseAdagrad, **others), Batches([torch.arange(2)] * 4), ckpt_path=path)
    return trainer.global_step


@both_releases
def test_a_checkpoint_resumes_with_its_callbacks_state(ranks, tmp_path, version):
    unpack(version, tmp_path)
    assert ranks(1).run(resume, tmp_path / "run.ckpt", version) == [8]


@both_releases
def test_the_class_paths_in_a_saved_config_lead_to_the_public_classes(tmp_path, version):
    unpack(version, tmp_path)
    paths = re.findall(r"class_path: (lightning_shard\S*)\.(\w+)", (tmp_path / "config.yaml").read_text())
    assert len(paths) == {"0.1.0": 4, "0.2.0": 7}[version]
    for module, name in [*paths, ("lightning_shard.plan.options", "TableOptions")]:
        assert getattr(import_module(module), name) is getattr(lightning_shard, name)


def test_modules_and_state_dicts_open_with_torch_load(tmp_path):
    values = unpack("0.2.0", tmp_path)
    keyed = torch.load(tmp_path / "keyed.pt", weights_only=False)
    assert [x.tolist() for x in keyed.items()] == [values["keys"], values["rows"]]
    served = torch.load(tmp_path / "served.pt", weights_only=False)
    assert served["item"](torch.arange(5)).tolist() == values["served"]
    assert torch.load(tmp_path / "served_state.pt", weights_only=True)["item.weight"].tolist() == values["served"]


@pytest.mark.slow
def test_a_pickle_opens_in_a_program_that_has_not_imported_the_package(tmp_path):
    values = unpack("0.2.0", tmp_path)
    program = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False).items()[0].tolist())"
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "keyed.pt"], text=True)
    assert json.loads(output) == values["keys"]


def test_a_keyed_table_of_0_2_0_is_read_only_with_its_max_idle_steps(tmp_path):
    values = unpack("0.2.0", tmp_path)
    with pytest.raises(ValueError, match="saved without its `max_idle_steps`"):
        read_table(tmp_path / "run.ckpt", "user")
    keys, rows = read_table(tmp_path / "run.ckpt", "user", max_idle_steps=1)
    assert [keys.tolist(), rows.tolist()] == [values["keys"], values["rows"]]


@pytest.mark.parametrize("name", ["int8.ckpt", "int4.safetensors"])
def test_quantized_format_1_gives_the_recorded_values(name):
    values = json.loads((HERE / "quantized_format_1.json").read_text())[name]
    model = nn.ModuleDict({"item": nn.Embedding(5, 4), "user": keyed_users()})
    served = load_quantized(model, HERE / "quantized_format_1" / name)
    keys, rows = served["user"].items()
    assert keys.tolist() == values["keys"]
    torch.testing.assert_close(rows, torch.tensor(values["rows"]))
    torch.testing.assert_close(served["item"](torch.arange(5)), torch.tensor(values["item"]))
