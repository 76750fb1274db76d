"""Tables beyond device memory, and the plan's memory figures against what a rank really holds."""

import gc
import math
import resource
import shutil
from unittest import mock

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_shard.store.cached import CachedStore
from lightning_shard.store.table import by_store
from tests.memory import Large, ids_below, private_bytes
from tests.models import Zoo, assert_same, everywhere, fit, loader, make_trainer, train_plainly
from tests.ranks import Ranks, rank, world


def cached(directory, sharding, optimizer, kernel="auto", **options):
    strategy = {"storage_dir": directory, "kernel": kernel}
    trainer = fit(Zoo(optimizer), everywhere(sharding, **options), 6, strategy=strategy, accumulate_grad_batches=2)
    assert_same(trainer, train_plainly(Zoo(optimizer), 6, accumulate=2))
    stores = by_store(trainer.strategy.runtime.sharded.tables.values())
    held = [store._cache.resident(store._weights) for store in stores]
    assert sum(tensor.nbytes for tensor in held) == trainer.strategy.plan.memory(rank()).cache
    return trainer.strategy.plan


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("optimizer", [slow("sgd"), "adagrad", "row_wise"])
@pytest.mark.parametrize("sharding", [slow("table_wise"), "row_wise", "column_wise"])
@pytest.mark.parametrize(("storage", "factor"), [("host", 0.5), ("disk", 0.03)])
def test_offloaded_tables_match_also_when_a_step_outgrows_the_cache(
    ranks, tmp_path, storage, factor, sharding, optimizer
):
    ranks(2).run(cached, tmp_path, sharding, optimizer, storage=storage, cache_load_factor=factor)
    assert not list(tmp_path.iterdir())


@pytest.mark.fbgemm
def test_the_cache_works_under_fbgemm_and_under_dense_optimizers(ranks, tmp_path):
    ranks(2).run(cached, tmp_path, "row_wise", "adagrad", "fbgemm", storage="disk")
    ranks(2).run(cached, tmp_path, "row_wise", "adamw", storage="host")


def test_a_cache_is_the_smaller_of_its_cap_and_its_share(ranks, tmp_path):
    plan = ranks(1).run(cached, tmp_path, "table_wise", "sgd", storage="disk", max_l1_cache_size=1000 / 2**20)[0]
    shapes = [(37, 10), (53, 64), (2, 1), (41, 8), (211, 8)]
    assert plan.memory(0).cache == sum(
        min(1000 // (4 * cols), math.ceil(rows * 0.2)) * 4 * cols for rows, cols in shapes
    )


def hit_rates(directory):
    tables = {"user": {"storage": "host", "cache_load_factor": 1.0, "ranks": [1]}}
    batch = loader(1).batches[0]
    fit(Zoo(), tables, 4, lambda *_: batch, logger=CSVLogger(directory, name="", version=""), log_every_n_steps=2)


def test_hit_rates_reach_the_logger(ranks, tmp_path):
    ranks(2).run(hit_rates, tmp_path)
    assert (tmp_path / "metrics.csv").read_text().split() == ["sharding/cache_hit_rate/user,step", "0.5,2", "1.0,4"]


def too_little_disk(directory):
    rows = shutil.disk_usage(directory).total // 100
    with pytest.raises(ValueError, match="disk"):
        fit(Large(rows), everywhere("row_wise", storage="disk"), 1, ids_below(9), {"storage_dir": directory})
    with (
        mock.patch("os.posix_fallocate", side_effect=OSError(28, "No space left on device")),
        pytest.raises(OSError, match=r"Cannot reserve .* bytes under .*storage_dir"),
    ):
        fit(Large(99), everywhere("row_wise", storage="disk"), 1, ids_below(9), {"storage_dir": directory})


def test_too_little_disk_is_an_error_before_training(ranks, tmp_path):
    ranks(2).run(too_little_disk, tmp_path)


class Holding(L.Callback):
    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == 1:
            for table in trainer.strategy.runtime.sharded.tables.values():
                if isinstance(table.store, CachedStore):  # a long run would have filled the cache
                    list(table.store._cache.visit(torch.arange(table.store._cache.capacity), write=False))
            self.bytes = private_bytes()


def held_over_estimate(directory, sharding, optimizer, storage):
    tables = everywhere(sharding, storage=storage, cache_load_factor=0.8 if storage == "disk" else None)
    strategy = {"storage_dir": directory, "batch_size": 256}
    fit(Large(1000, optimizer, 2), tables, 2, ids_below(1000), strategy)  # loads whatever is loaded on first use
    rows = {"sgd": 800_000, "row_wise": 800_000, "adagrad": 400_000}.get(optimizer, 250_000)
    rows //= world() if sharding == "data_parallel" else 1
    holding, before = Holding(), private_bytes()
    trainer = fit(Large(rows, optimizer, 2), tables, 2, ids_below(rows), strategy, callbacks=[holding])
    return holding.bytes - before, trainer.strategy.plan.memory(rank()).total


@pytest.mark.parametrize(
    ("sharding", "optimizer", "storage"),
    [
        slow("table_wise", "sgd", "device"),
        ("row_wise", "adagrad", "device"),
        slow("column_wise", "row_wise", "device"),
        slow("table_row_wise", "momentum", "device"),
        slow("grid", "adamw", "device"),
        ("data_parallel", "adagrad", "device"),
        slow("data_parallel", "adamw", "device"),
        slow("table_wise", "adamw", "host"),
        ("column_wise", "adagrad", "host"),
        ("row_wise", "adagrad", "disk"),
    ],
)
def test_the_estimate_is_within_five_percent_of_what_a_rank_holds(tmp_path, sharding, optimizer, storage):
    with Ranks(2) as fresh:  # what earlier tests have left in a rank may be freed at any time
        results = fresh.run(held_over_estimate, tmp_path, sharding, optimizer, storage)
    for held, estimate in results:
        assert estimate > 150 * 2**20
        assert held == pytest.approx(estimate, rel=0.05)


def under_a_cap(directory):
    fit(Large(1000), everywhere("row_wise", storage="disk"), 1, ids_below(9), {"storage_dir": directory})
    cap = torch.tensor(psutil.Process().memory_info().data + 160 * 2**20)
    torch.distributed.all_reduce(cap, torch.distributed.ReduceOp.MAX)
    cap = int(cap)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with pytest.raises(RuntimeError, match="allocate"):
        torch.empty(cap, dtype=torch.uint8)
    resumes_on_disk(directory, rows=math.ceil(4 * cap / (2 * 64 * 4)))


def resumes_on_disk(directory, rows):
    tables = everywhere("row_wise", storage="disk", max_l1_cache_size=8, init="constant(0.5)")
    probe = torch.cat([ids_below(rows)(other, step) for other in range(world()) for step in range(4)])

    def train(steps, first=0, **options):
        model, trainer = Large(rows), make_trainer(tables, {"storage_dir": directory}, max_epochs=1 + bool(first))
        nn.init.constant_(model.head.weight, 0.1)
        nn.init.zeros_(model.head.bias)
        trainer.fit(model, loader(steps, ids_below(rows), first), **options)
        return trainer, model.tables[0](probe).detach()

    trainer, halfway = train(2)
    trainer.save_checkpoint(directory / "large.ckpt")
    del trainer
    gc.collect()
    _, resumed = train(2, first=2, ckpt_path=directory / "large.ckpt")
    gc.collect()
    _, straight = train(4)
    assert torch.equal(resumed, straight)
    assert not torch.equal(resumed, halfway)


def test_a_table_on_disk_trains_saves_and_resumes(ranks, tmp_path):
    ranks(2).run(resumes_on_disk, tmp_path, rows=10_000)


@pytest.mark.slow
def test_a_table_four_times_the_memory_cap_trains_saves_and_resumes(tmp_path):
    try:
        with Ranks(2) as capped:
            capped.run(under_a_cap, tmp_path, seconds=280)
    finally:
        shutil.rmtree(tmp_path)
