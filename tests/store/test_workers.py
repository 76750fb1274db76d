"""A DataLoader's forked workers do not double the tables, and no forked process reads wrong values."""

import gc
import math
import multiprocessing
import pickle
import sys
import warnings
from functools import partial
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import lightning as L
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_shard import KeyedEmbedding
from lightning_shard.trainer import workers
from tests.memory import Large, ids_below, private_bytes
from tests.models import everywhere, fit, make_trainer
from tests.ranks import Ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and Linux's advice on pages")

ROWS = 100_000  # of 256 bytes


def forked_loader(dataset, **options):
    return DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork", **options)


class WorkerMemory(L.Callback):
    """Pages that only the worker holds are what it adds to the machine's use of memory."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 1):
            (worker,) = multiprocessing.active_children()
            self.bytes = psutil.Process(worker.pid).memory_full_info().uss


class Collating(Large):
    def collate(self, ids):
        return ids


def worker_bytes(rows, optimizer, storage, is_keyed):
    model, memory = Collating(rows, optimizer, count=4), WorkerMemory()
    if is_keyed:
        model.tables = torch.nn.ModuleList(KeyedEmbedding(rows, 64) for _ in range(4))
    # Each step writes to most pages. The second epoch's worker is forked when all state and a gradient exist.
    batches = [torch.arange(first, rows, 32) for first in (0, 16)] * 2
    cache = 0.01 if storage == "host" else None  # so small that the writes reach host memory
    tables = everywhere("row_wise", storage=storage, cache_load_factor=cache)
    trainer = make_trainer(tables, max_epochs=2, limit_train_batches=2, callbacks=[memory])
    trainer.fit(model, forked_loader(batches, collate_fn=model.collate))  # through which a worker has the model
    planned = trainer.strategy.plan.memory(0)
    return memory.bytes, planned.weights + planned.optimizer_state + planned.host


def growth(optimizer, storage="device", is_keyed=False):
    """What a worker holds beyond what it does beside tiny tables, and the size of the tables with their state."""
    private_bytes()  # frees what earlier tests have left
    gc.disable()  # a collection writes to the pages of all Python objects, in one fit or the other
    try:
        idle, _ = worker_bytes(1024, optimizer, storage, is_keyed)
        held, tables = worker_bytes(ROWS, optimizer, storage, is_keyed)
    finally:
        gc.enable()
    return held - idle, tables


CASES = {
    "adagrad": ("adagrad",),
    "adamw": ("adamw",),
    "host": ("adagrad", "host"),
    "keyed": ("adagrad", "device", True),
}


@pytest.mark.parametrize("case", CASES)
def test_a_worker_adds_less_than_a_fifth_of_the_tables(ranks, case):
    ((grown, tables),) = ranks(1).run(growth, *CASES[case])
    assert grown < tables / 5


class Calling(Dataset):
    def __init__(self, function, holds=None):
        self.function, self.holds = function, holds

    def __len__(self):
        return 1

    def __getitem__(self, index):
        try:
            return self.function()
        except RuntimeError as error:  # raised in the parent, it would keep the worker alive in its traceback
            return str(error)


def in_worker(function, holds=None):
    (result,) = forked_loader(Subset(Calling(function, holds), [0]))
    return result


def trained(**options):
    model = Large(2000, "adamw")
    trainer = fit(model, everywhere("row_wise", **options), 2, ids_below(2000))
    return trainer, model.tables[0]


def look_up(table):
    return table(torch.tensor([1000])).detach() + 0


@mock.patch.object(workers, "SMALLEST", 0)
def uses_a_table_in_a_worker(storage):
    trainer, table = trained(storage=storage)
    expected = look_up(table)
    uses = [
        partial(look_up, table),
        lambda: table.weight[1000].tolist(),
        lambda: table.weight.data.mul_(2).shape,
        lambda: float(table.weight.grad.sum()),
        lambda: float(trainer.optimizers[0].state[table.weight]["exp_avg"].sum()),
    ]
    for use in uses:
        assert "cannot be used in this DataLoader's worker" in in_worker(use)
    with pytest.warns(UserWarning, match="The dataset holds table 'tables.0'.*double"):
        assert torch.equal(in_worker(partial(look_up, table), holds=table), expected)
    with trainer.strategy.local_shards():
        shards = [table.weight.data]
    with pytest.warns(UserWarning, match="local_shards.*double"):
        assert torch.equal(in_worker(lambda: shards[0][1000:1001] + 0), expected)
    shards.clear()
    assert torch.equal(look_up(table), expected)


@pytest.mark.parametrize("storage", ["device", "host"])
def test_a_worker_reads_the_right_rows_or_raises(ranks, storage):
    ranks(1).run(uses_a_table_in_a_worker, storage)


@mock.patch.object(workers, "SMALLEST", 0)
def keeps_an_alias(optimizer, storage):
    model = Large(2000, optimizer)
    trainer = fit(model, everywhere("row_wise", storage=storage), 2, ids_below(2000))
    weight = model.tables[0].weight
    state, name = trainer.optimizers[0].state, {"adamw": "exp_avg", "adagrad": "sum"}[optimizer]
    aliases = [lambda: state[weight][name], lambda: state[weight][name][100:].numpy(), lambda: weight.data]
    if optimizer == "adamw":  # whose gradient is dense
        aliases += [lambda: weight.grad, lambda: weight.grad.view(-1)]
    for take in aliases:
        with trainer.strategy.local_shards():
            kept = [take()]
        with pytest.warns(UserWarning, match="local_shards.*double"):
            result = in_worker(partial(sum_of, kept))
        assert result == sum_of(kept) != 0
        kept.clear()
        with warnings.catch_warnings(action="error", category=UserWarning):  # once it has gone, all is withheld again
            assert "cannot be used" in in_worker(partial(look_up, model.tables[0]))

    for whole in (weight.detach(), state[weight][name], weight.grad.to_dense()):
        kept = [whole.numpy()]
        with warnings.catch_warnings(action="ignore"):
            assert in_worker(partial(sum_of, kept)) == sum_of(kept)

    with trainer.strategy.local_shards():
        kept = [weight.data]
    trainer.strategy.reshard(everywhere("column_wise", storage="device" if storage == "host" else "host"))
    with warnings.catch_warnings(action="ignore"):
        assert in_worker(partial(sum_of, kept)) == sum_of(kept)


def sum_of(kept):
    return math.fsum(abs(kept[0]).flatten().tolist())


@pytest.mark.parametrize(("optimizer", "storage"), [("adamw", "device"), ("adagrad", "device"), ("adamw", "host")])
def test_a_worker_can_read_a_kept_shard_of_the_state_or_the_gradient(ranks, optimizer, storage):
    ranks(1).run(keeps_an_alias, optimizer, storage)


class Reporting(Large):
    def collate(self, ids):
        uses = [partial(look_up, self.tables[0]), lambda: self.tables[0].weight[0], lambda: self.tables[0].weight.sum()]
        return [str(Calling(use)[0]) for use in uses], self.head.bias.item()


@mock.patch.object(workers, "SMALLEST", 0)
def starts_a_worker_by_pickling():
    model = Reporting(2000)
    fit(model, everywhere("row_wise"), 1, ids_below(2000))
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": model.collate}
    ((errors, bias),) = DataLoader([0], **options)
    assert all("cannot be used in this DataLoader's worker" in error for error in errors), errors
    assert bias == model.head.bias.item()
    assert pickle.loads(ForkingPickler.dumps(model)).tables[0].weight.tolist() == model.tables[0].weight.tolist()


@pytest.mark.slow  # the worker imports torch again
def test_a_spawned_worker_gets_no_gathered_table_with_the_model(ranks):
    ranks(2).run(starts_a_worker_by_pickling)


@mock.patch.object(workers, "SMALLEST", 0)
def pickles_for_a_worker():
    model = Reporting(2000)
    fit(model, everywhere("row_wise"), 1, ids_below(2000))
    with mock.patch.object(workers, "_starting_loader", lambda: DataLoader([0])):
        errors, _ = pickle.loads(ForkingPickler.dumps(model.collate))(0)
    assert all("cannot be used in this DataLoader's worker" in error for error in errors), errors


def test_a_model_that_is_pickled_for_a_worker_leaves_its_tables_behind(ranks):
    ranks(2).run(pickles_for_a_worker)


def uses_a_disk_table_in_a_worker(directory):
    model = Large(2000)
    fit(model, everywhere("row_wise", storage="disk"), 2, ids_below(2000), {"storage_dir": directory})
    with mock.patch.object(workers, "SMALLEST", 1 << 60):
        assert "storage='disk' cannot be used in a DataLoader's worker" in in_worker(partial(look_up, model.tables[0]))


def test_a_worker_never_touches_the_file_of_a_table_on_disk(ranks, tmp_path):
    ranks(1).run(uses_a_disk_table_in_a_worker, tmp_path)


@mock.patch.object(workers, "SMALLEST", 0)
def forks_a_trainer_after_a_worker():
    def train_twice(start_method):
        torch.manual_seed(0)
        model = Large(2000)
        fit(model, everywhere("row_wise", init="uniform(-1, 1)"), 2, ids_below(2000))
        in_worker(int)
        trainer = make_trainer(everywhere("row_wise"), {"start_method": start_method})
        trainer.fit(model, forked_loader([torch.arange(0, 2000, 7)]))
        return model.tables[0].weight.tolist()

    assert train_twice("fork") == train_twice("popen")


def test_a_forked_trainer_gets_the_tables_of_a_sharded_model():
    with Ranks(1) as pool:
        pool.run(forks_a_trainer_after_a_worker)
