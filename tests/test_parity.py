"""The plan never changes the result."""

import os
from unittest import mock

import pytest

from tests.models import OPTIMIZERS, SHARDINGS, Zoo, assert_same, everywhere, fit, train_plainly
from tests.ranks import rank, world

MIXED = {
    "user": {"sharding": "row-wise"},
    "item": {"sharding": "COLUMN_WISE"},
    "bias": {"sharding": "data_parallel"},
    "bags.*": {"sharding": "table_wise", "ranks": [0]},
    "bags.history": {"sharding": "grid"},
}


def matches_plain_torch(tables, optimizer, sparse=False, **strategy):
    trainer = fit(Zoo(optimizer, sparse, seed=rank()), tables, strategy=strategy)
    assert_same(trainer, train_plainly(Zoo(optimizer)))
    return trainer.strategy.plan


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_sharding_matches_one_process(ranks, size, sharding, optimizer):
    plan = ranks(size).run(matches_plain_torch, everywhere(sharding), optimizer)[0]
    assert {table.sharding for table in plan.tables.values()} == {sharding}


@pytest.mark.parametrize("tables", [None, MIXED], ids=["auto", "mixed"])
@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adagrad", "row_wise"])
def test_sparse_modules_match_under_mixed_and_automatic_plans(ranks, tables, optimizer):
    ranks(3).run(matches_plain_torch, tables, optimizer, sparse=True)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "row_wise", "adamw"])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise", "data_parallel"])
@pytest.mark.fbgemm
def test_the_fbgemm_kernel_matches_too(ranks, sharding, optimizer):
    plan = ranks(2).run(matches_plain_torch, everywhere(sharding), optimizer, kernel="fbgemm")[0]
    takes_it = optimizer != "adamw" and (optimizer, sharding) != ("row_wise", "column_wise")
    assert plan.tables["item"].kernel == ("fbgemm" if takes_it else "torch")
    assert plan.tables["user"].kernel == "torch"  # its width is no multiple of four


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise", "data_parallel"])
def test_the_torch_kernel_matches_too(ranks, sharding):
    for optimizer in ("sgd", "adagrad", "row_wise"):
        plan = ranks(2).run(matches_plain_torch, everywhere(sharding), optimizer, kernel="torch")[0]
        assert {table.kernel for table in plan.tables.values()} == {"torch"}


def on_two_hosts(sharding):
    with mock.patch.dict(os.environ, LOCAL_RANK=str(rank() % 2), NODE_RANK=str(rank() // 2)):
        trainer = fit(Zoo("row_wise"), everywhere(sharding), devices=world() // 2, num_nodes=2)
        assert_same(trainer, train_plainly(Zoo("row_wise")))
    return trainer.strategy.plan.tables["item"].shards


def test_table_row_wise_stays_on_one_host_and_a_grid_spans_both(ranks):
    shards = ranks(4).run(on_two_hosts, "table_row_wise")[0]
    assert {shard.rank for shard in shards} in ({0, 1}, {2, 3})
    shards = ranks(4).run(on_two_hosts, "grid")[0]
    assert (len({shard.rows for shard in shards}), len({shard.cols for shard in shards})) == (2, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_every_sharding_matches_on_cuda(gpus, sharding, optimizer):
    plan = gpus.run(matches_plain_torch, everywhere(sharding), optimizer)[0]
    if any(table.kernel != "torch" for table in plan.tables.values()):
        gpus.run(matches_plain_torch, everywhere(sharding), optimizer, kernel="torch")


@pytest.mark.gpu
@pytest.mark.parametrize("storage", ["host", "disk"])
def test_offloaded_tables_match_on_cuda(gpus, storage):
    gpus.run(matches_plain_torch, everywhere("row_wise", storage=storage), "adagrad")
