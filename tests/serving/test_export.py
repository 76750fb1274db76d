"""Checkpoint directories open without the strategy: consolidated, inspected, or read by stock torch."""

import io
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import lightning as L
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from lightning_shard import (
    CheckpointError,
    WarmStart,
    cli,
    consolidate,
    load_from_checkpoint,
    load_quantized,
    read_table,
)
from lightning_shard.checkpoint import writer
from lightning_shard.checkpoint.contents import saved_plan
from lightning_shard.checkpoint.format import seal
from lightning_shard.checkpoint.reader import Reader, boxes
from lightning_shard.serving import export, summary, tables
from tests.legs import assert_holds, assert_identical, contents, leg
from tests.models import Batches, Zoo, assert_same, everywhere, make_trainer, train_plainly, zoo_batch
from tests.ranks import rank

TABLES = everywhere("row_wise") | {"item": {"sharding": "column_wise"}, "bias": {"sharding": "data_parallel"}}
FIXTURE = Path(__file__).parents[1] / "checkpoint" / "format_1"


class Described(Zoo):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.save_hyperparameters()


def save(path, chunk_bytes=writer.CHUNK_BYTES):
    with mock.patch.object(writer, "CHUNK_BYTES", chunk_bytes):
        leg(Described("adamw"), TABLES, save=path, strategy={"partition_optimizer": True})


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "run.ckpt"
    ranks(3).run(save, path)
    return path


@pytest.fixture(scope="module")
def reference():
    return train_plainly(Zoo("adamw"), 3, sizes=[3] * 3)


def test_each_rank_writes_its_own_shards(saved):
    chunks = Reader(saved).manifest["tensors"]["state_dict.item.weight"]["chunks"]
    shards = saved_plan(Reader(saved)).tables["item"].shards
    assert len(shards) == 3
    assert {chunk["file"][2]: chunk["offset"] for chunk in chunks} == {str(s.rank): [0, s.cols.start] for s in shards}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_stock_torch_reads_weights_and_state_under_the_plain_names(saved, reference):
    state = {name: reference.trained_with[0].state[parameter] for name, parameter in reference.named_parameters()}
    expected = {"state_dict": dict(reference.state_dict()), "optimizer_states": {"0": {"state": state}}}
    loaded = torch.utils._pytree.tree_map(torch.zeros_like, expected)
    dcp.load(loaded, checkpoint_id=saved)
    torch.testing.assert_close(loaded, expected, atol=1e-5, rtol=0)


def resume(path):
    trainer = leg(Zoo("adamw", seed=1), everywhere("grid"), path, strategy={"partition_optimizer": True})
    assert_same(trainer, train_plainly(Zoo("adamw"), 6, sizes=[3] * 3 + [2] * 3))


def test_shards_of_many_chunks_load_under_another_plan(ranks, saved, tmp_path):
    ranks(3).run(save, tmp_path / "a", 400)
    assert Reader(tmp_path / "a").verify() > Reader(saved).verify() + 100
    assert_identical(tmp_path / "a", saved)
    ranks(2).run(resume, tmp_path / "a")


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 1, 3, 2)])
def test_any_stretch_of_a_flattened_tensor_is_a_few_of_its_boxes(shape):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    for stop in range(whole.numel() + 1):
        for start in range(stop + 1):
            pieces = list(boxes(shape, start, whole.flatten()[start:stop]))
            assert len(pieces) <= max(1, 2 * len(shape) - 1)
            assert [value for _, box in pieces for value in box.flatten().tolist()] == list(range(start, stop))
            for offset, box in pieces:
                assert torch.equal(whole[tuple(slice(o, o + n) for o, n in zip(offset, box.shape, strict=True))], box)


def test_the_command_consolidates_with_no_process_group(saved, reference, tmp_path, capsys):
    assert not torch.distributed.is_initialized()
    cli.main(["consolidate", str(saved), str(tmp_path / "new" / "model.ckpt")])
    cli.main(["consolidate", str(saved), str(tmp_path / "model.safetensors")])
    assert "Wrote" in capsys.readouterr().out
    model = Described.load_from_checkpoint(tmp_path / "new" / "model.ckpt", strict=True)
    assert model.hparams == {"optimizer": "adamw"}
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))
    assert_holds(saved, reference)


@pytest.mark.parametrize("name", ["model.ckpt", "model.safetensors"])
def test_a_model_larger_than_memory_is_consolidated_through_files(saved, tmp_path, name):
    with (
        mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=0)),
        mock.patch.object(export, "_LEAST_MAPPED", 100),
        mock.patch.object(export, "allocate", wraps=export.allocate) as allocate,
    ):
        consolidate(saved, tmp_path / name)
    assert allocate.called
    weights = safetensors.torch.load_file if name.endswith("safetensors") else lambda f: torch.load(f)["state_dict"]
    torch.testing.assert_close(dict(weights(tmp_path / name)), dict(contents(saved)["state_dict"]), atol=0, rtol=0)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_inspect_prints_tables_shapes_plan_step_and_size(saved, capsys):
    cli.main(["inspect", str(saved), "--verify"])
    text = capsys.readouterr().out
    for words in ("format 1", "Step 3", "world size 3", "KiB", "bags.history", "211 × 8", "column_wise", "Verified"):
        assert words in text


def test_only_verifying_reads_the_data_and_errors_are_one_line(ranks, tmp_path, capsys):
    ranks(1).run(save, path := tmp_path / "a")
    (path / ".metadata").write_bytes(seal(b"", Reader(path).manifest | {"plan": {"format": 99}}))
    (file,) = path.glob("*.distcp")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    cli.main(["inspect", str(path)])
    assert "211 × 8" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=f"{file.name} is damaged"):
        cli.main(["inspect", str(path), "--verify"])
    with pytest.raises(SystemExit, match="is not a checkpoint directory"):
        cli.main(["inspect", str(tmp_path)])
    with pytest.raises(SystemExit, match="is a directory"):
        cli.main(["consolidate", str(path), str(tmp_path)])


def save_increments(s3, url):
    strategy = {"storage_options": s3.options, "incremental_checkpoints": True}
    callback = L.pytorch.callbacks.ModelCheckpoint(url, "run", every_n_train_steps=1, enable_version_counter=False)
    leg(Described("adamw"), TABLES, strategy=strategy, callbacks=[callback])


def start_warm(s3, sources):
    for source, own, strategys in zip(sources, (None, s3.options), (s3.options, None), strict=True):
        callbacks, strategy = [WarmStart(source, storage_options=own)], {"storage_options": strategys}
        trainer = leg(Zoo("adamw", seed=1), everywhere("row_wise"), callbacks=callbacks, strategy=strategy)
        assert_same(trainer, train_plainly(Zoo("adamw"), 6, lambda rank, step: zoo_batch(rank, step % 3)))


def test_every_way_out_works_in_a_bucket(ranks, s3, tmp_path, capsys):
    folder, options = s3.new_folder(), {"storage_options": s3.options}
    ranks(2).run(s3.call, save_increments, folder)
    source, flag = f"{folder}/run.ckpt", f"--storage-options={json.dumps(s3.options)}"
    expected = train_plainly(Zoo("adamw"), 3, sizes=[2] * 3)
    cli.main(["inspect", source, "--verify", flag])
    assert "Verified" in capsys.readouterr().out

    cli.main(["consolidate", source, f"{folder}/whole.ckpt", flag])
    for path in (source, f"{folder}/whole.ckpt"):
        model = load_from_checkpoint(Described, path, **options)
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)
    ranks(2).run(s3.call, start_warm, [source, f"{folder}/whole.ckpt"])

    s3.requests()
    assert torch.equal(read_table(source, "user", **options), model.user.weight)
    ranges = [asked.removeprefix("bytes=").split("-") for _, _, asked in s3.requests() if asked]
    assert 0 < sum(int(last) - int(first) for first, last in ranges) < model.item.weight.nbytes
    cli.main(["export", source, "--table=item", f"{folder}/item.npy", flag])
    assert np.array_equal(np.load(io.BytesIO(s3.store.cat_file(f"{folder}/item.npy"))), model.item.weight.detach())

    consolidate(source, tmp_path / "whole.ckpt", **options)
    consolidate(tmp_path / "whole.ckpt", f"{folder}/int8.safetensors", "int8", target_options=s3.options)
    served = load_quantized(Zoo(), f"{folder}/int8.safetensors", **options)
    torch.testing.assert_close(served(zoo_batch(0, 0)), model(zoo_batch(0, 0)), atol=0.02, rtol=0)


def test_a_refused_request_is_named_and_keeps_the_earlier_export(s3, saved):
    s3.store.pipe_file(target := f"{s3.new_folder()}/model.ckpt", b"earlier")
    s3.refuse("PUT ")
    with pytest.raises(CheckpointError, match=f"Cannot write {target}.*Refused by the test"):
        consolidate(saved, target, storage_options=s3.options)
    assert s3.store.cat_file(target) == b"earlier"
    with pytest.raises(SystemExit, match=f"Cannot read {target}"):  # without the options
        cli.main(["export", target, "--table=item", "item.npy"])
    with pytest.raises(CheckpointError, match="FileNotFoundError"):
        read_table(f"{target}.typo", "item", storage_options=s3.options)


@pytest.mark.slow
def test_a_keyed_tables_files_are_replaced_in_a_bucket(s3, run):
    target, options = f"{s3.new_folder()}/user", {"target_options": s3.options}
    tables.export_table(run[0], "user", f"{target}.npy", max_idle_steps=100, **options)
    tables.export_table(run[0], "user", f"{target}.npy", **options)
    for suffix, expected in zip((".keys.npy", ".npy"), read_table(run[0], "user"), strict=True):
        assert np.array_equal(np.load(io.BytesIO(s3.store.cat_file(target + suffix))), expected)


def test_a_store_that_can_rename_gets_only_whole_files(saved, tmp_path):
    target = f"dir://exports/model.ckpt::file://{tmp_path}"
    consolidate(saved, target)
    with mock.patch("shutil.move", side_effect=OSError("gone")), pytest.raises(CheckpointError, match="gone"):
        consolidate(saved, target, "int4")
    assert [file.name for file in (tmp_path / "exports").iterdir()] == ["model.ckpt"]
    assert torch.equal(read_table(target, "item"), read_table(saved, "item"))


class Positioned(Batches):
    """A loader that saves which rank it is on."""

    loaded = None

    def state_dict(self):
        return {"rank": rank()}

    def load_state_dict(self, state):
        self.loaded = state


def resumes_loaders(folder):
    callback = L.pytorch.callbacks.ModelCheckpoint(folder, "run", every_n_train_steps=1)
    trainer = make_trainer(TABLES, callbacks=[callback], max_steps=1)
    trainer.fit(Zoo(), Positioned([zoo_batch(rank(), 0)] * 3))
    if trainer.is_global_zero:
        consolidate(folder / "run.ckpt", folder / "a.ckpt")
    trainer.strategy.barrier()
    batches = Positioned([zoo_batch(rank(), 0)] * 3)
    make_trainer(TABLES, max_steps=2).fit(Zoo(), batches, ckpt_path=folder / "a.ckpt")
    return batches.loaded


def test_a_consolidated_checkpoint_keeps_each_ranks_loader_position(ranks, tmp_path):
    assert ranks(2).run(resumes_loaders, tmp_path) == [{"rank": 0}, {"rank": 1}]


# The committed checkpoint. Two ranks trained `Pair` for three steps, with `rows` row-wise, `columns` column-wise and
# partitioned state. Every later release must load it, so it is never written again.


class Pair(L.LightningModule):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()
        self.rows = nn.Embedding(5, width)
        self.columns = nn.EmbeddingBag(3, 8)
        self.head = nn.Linear(width + 8, 2)

    def loss(self, ids):
        return self.head(torch.cat([self.rows(ids), self.columns(ids[:, None] % 3)], 1)).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1, eps=1e-3)


def pair_batch(rank, step):
    return torch.tensor([rank + step, 2 * step + 1]) % 5


def recorded():
    values = json.loads(FIXTURE.with_suffix(".json").read_text())
    weights = {key: torch.tensor(value) for key, value in values["state_dict"].items()}
    return weights, {i: {name: torch.tensor(v) for name, v in own.items()} for i, own in enumerate(values["state"])}


def test_format_1_gives_the_recorded_values():
    saved, (weights, state) = contents(FIXTURE), recorded()
    torch.testing.assert_close(dict(saved["state_dict"]), weights, atol=0, rtol=0)
    torch.testing.assert_close(saved["optimizer_states"][0]["state"], state, atol=0, rtol=0)
    assert (saved["global_step"], saved["hyper_parameters"]) == (3, {"width": 3})
    assert "Verified" in summary.describe(FIXTURE, verify=True)


class Recorded(Pair):
    def configure_optimizers(self):
        (weights, state), optimizer = recorded(), super().configure_optimizers()
        self.load_state_dict(weights)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return optimizer


def resume_the_fixture():
    trainer = leg(Pair(), load=FIXTURE, make_batch=pair_batch, strategy={"partition_optimizer": True})
    assert trainer.global_step == 6
    assert_same(trainer, train_plainly(Recorded(), 3, pair_batch, first=3))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_format_1_resumes(ranks, size):
    ranks(size).run(resume_the_fixture)


WITHOUT_THE_PACKAGE = """
import sys

sys.modules["lightning_shard"] = None
import lightning as L
from torch import nn

class Pair(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.rows, self.columns, self.head = nn.Embedding(5, width), nn.EmbeddingBag(3, 8), nn.Linear(width + 8, 2)

print(Pair.load_from_checkpoint(sys.argv[1], strict=True, weights_only=False).columns.weight.tolist())
"""


def save_a_pair(path):
    trainer = leg(Pair(), everywhere("column_wise"), save=path, make_batch=pair_batch)
    return trainer.strategy.full_state_dict()["columns.weight"].tolist()


def test_a_consolidated_checkpoint_names_nothing_of_the_package(saved, tmp_path):
    consolidate(saved, tmp_path / "a.ckpt")
    assert not torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "a.ckpt")


@pytest.mark.slow
def test_a_consolidated_checkpoint_opens_with_the_package_uninstalled(ranks, tmp_path):
    expected = ranks(2).run(save_a_pair, tmp_path / "a")[0]
    consolidate(tmp_path / "a", tmp_path / "a.ckpt")
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_PACKAGE, tmp_path / "a.ckpt"], text=True)
    assert json.loads(output) == expected
