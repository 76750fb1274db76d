"""Saving and resuming with optimizers, precisions, layouts in memory and loggers that are off the usual path."""

import resource
import warnings
from functools import partial

import lightning as L
import psutil
import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_shard import consolidate
from tests.legs import STEPS, assert_holds, contents, error_of, leg
from tests.models import Batches, Zoo, assert_same, everywhere, fit, make_trainer, train_plainly, zoo_batch
from tests.ranks import rank
from tests.trainer.helpers import MIXED


def resumes_replicas(folder, make):
    replicas = everywhere("data_parallel")
    leg(Zoo(make), replicas, save=folder / "first.ckpt")
    consolidate(folder / "first.ckpt", folder / f"whole{rank()}.ckpt")
    for source in ("first.ckpt", "whole0.ckpt"):
        leg(Zoo(make, seed=1), replicas, folder / source, folder / "second.ckpt")
        assert_holds(folder / "second.ckpt", train_plainly(Zoo(make), 2 * STEPS))


def test_adafactor_resumes_on_data_parallel_tables(ranks, tmp_path):
    ranks(2).run(resumes_replicas, tmp_path, torch.optim.Adafactor)


def batch_in(dtype, other, step):
    return (batch := zoo_batch(other, step)) | {"target": batch["target"].to(dtype)}


def resumes_in_double(folder, optimizer):
    leg(Zoo(optimizer), MIXED, save=folder / "first.ckpt", precision="64-true")
    leg(Zoo(optimizer, seed=1), MIXED, folder / "first.ckpt", folder / "second.ckpt", precision="64-true")
    reference = train_plainly(Zoo(optimizer).double(), 2 * STEPS, partial(batch_in, torch.float64))
    assert_holds(folder / "second.ckpt", reference, 1e-12)


@pytest.mark.parametrize(
    "optimizer",
    ["adamw", *(pytest.param(name, marks=pytest.mark.slow) for name in ("adagrad", "row_wise", "momentum"))],
)
def test_every_optimizer_trains_and_resumes_in_double_precision(ranks, tmp_path, optimizer):
    ranks(2).run(resumes_in_double, tmp_path, optimizer)


def saves_in_bf16(path):
    leg(Zoo("adagrad"), MIXED, save=path, precision="bf16-true")


def test_state_that_is_made_before_the_first_step_takes_the_precisions_dtype(ranks, tmp_path):
    ranks(2).run(saves_in_bf16, tmp_path / "a.ckpt")
    state = contents(tmp_path / "a.ckpt")["optimizer_states"][0]["state"]
    assert {own["sum"].dtype for own in state.values()} == {torch.bfloat16}


class WithFilters(Zoo):
    def __init__(self):
        super().__init__()
        self.filters = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last).requires_grad_(False)


def saves_filters(path):
    leg(WithFilters(), save=path)


def test_a_channels_last_parameter_exports_to_safetensors(ranks, tmp_path):
    ranks(1).run(saves_filters, tmp_path / "a.ckpt")
    consolidate(tmp_path / "a.ckpt", tmp_path / "a.safetensors")
    exported = safetensors.torch.load_file(tmp_path / "a.safetensors")
    assert torch.equal(exported["filters.weight"], WithFilters().filters.weight)


class ManyTables(L.LightningModule):
    def __init__(self, count):
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleList(nn.Embedding(5, 2) for _ in range(count))

    def loss(self, ids):
        return torch.cat([table(ids) for table in self.tables], 1).square().mean()

    def training_step(self, ids):
        return self.loss(ids)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1, eps=1e-3)


def keeps_many_tables_on_disk(folder, count):
    before, ids = resource.getrlimit(resource.RLIMIT_NOFILE), torch.tensor([1, 3])
    # Too few for a descriptor for each table's weights and another for its state.
    limit = min(1024, psutil.Process().num_fds() + count)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        trainer = make_trainer(everywhere("table_wise", storage="disk"), default_root_dir=folder)
        trainer.fit(ManyTables(count), Batches([ids] * 2))
        assert not list(folder.iterdir())
        trainer.save_checkpoint(folder / "many.ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert_same(trainer, train_plainly(ManyTables(count), 2, lambda *_: ids))


@pytest.mark.parametrize("count", [50, pytest.param(600, marks=pytest.mark.slow)])
def test_tables_on_disk_keep_no_file_open(ranks, tmp_path, count):
    ranks(1).run(keeps_many_tables_on_disk, tmp_path, count)


def warnings_with_a_logger(folder, log_model):
    logger = CSVLogger(folder)
    logger._log_model = log_model  # where WandbLogger and MLFlowLogger keep the argument
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(Zoo(), steps=1, logger=logger, callbacks=[ModelCheckpoint(folder)])
    return [str(warning.message) for warning in caught if "log_model" in str(warning.message)]


@pytest.mark.parametrize("log_model", [True, "all", False])
def test_a_logger_that_would_upload_nothing_says_so_at_the_start(ranks, tmp_path, log_model):
    said = ranks(1).run(warnings_with_a_logger, tmp_path, log_model)[0]
    assert ["CSVLogger will upload no checkpoint" in message for message in said] == [True] * bool(log_model)


class BadScheduler(Zoo):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = type("Unloadable", (torch.optim.lr_scheduler.ConstantLR,), {"load_state_dict": self.refuse})
        return [optimizer], [scheduler(optimizer, 1.0)]

    def refuse(self, state):
        raise ValueError("no luck")


def fails_late_in_a_restore(folder):
    leg(BadScheduler(), MIXED, save=folder / "last.ckpt")
    before = {file: file.read_bytes() for file in (folder / "last.ckpt").iterdir()}
    rescuer = L.pytorch.callbacks.OnExceptionCheckpoint(folder, "last")
    with pytest.warns(UserWarning, match="restore did not finish"):
        assert error_of(leg, BadScheduler(), MIXED, folder / "last.ckpt", callbacks=[rescuer]) == "ValueError: no luck"
    assert {file: file.read_bytes() for file in (folder / "last.ckpt").iterdir()} == before


def test_a_restore_that_fails_at_its_last_part_saves_nothing(ranks, tmp_path):
    ranks(2).run(fails_late_in_a_restore, tmp_path)
