import numpy as np
import pytest

from lightning_shard.plan.demand import distinct_rows
from lightning_shard.plan.memory import cache_rows
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.planner import make_plan
from lightning_shard.plan.specs import Cluster, TableSpec, UpdateSpec

ADAGRAD = UpdateSpec(rule="adagrad", state_per_element=1)
HALF = 500_000 * 256  # the bytes of each rank's shard


def plan(update=ADAGRAD, sharding="row_wise", rows=1_000_000, poolable=False, machines=None, **options):
    spec = TableSpec(name="user", rows=rows, cols=64, poolable=poolable, update=update)
    cluster = Cluster(**{"world_size": 2, "ranks_per_host": 2} | (machines or {}))
    return make_plan([spec], cluster, {"user": TableOptions(sharding=sharding, **options)})


@pytest.mark.parametrize(
    ("options", "slots"),
    [
        ({}, 100_000),
        ({"cache_load_factor": 0.07, "rows": 200}, 7),
        ({"cache_load_factor": 0.5, "rows": 14}, 4),
        ({"max_l1_cache_size": 1}, 4096),
        ({"max_l1_cache_size": 1000}, 100_000),
        ({"max_l1_cache_size": 0.001}, 4),
    ],
)
def test_a_cache_holds_its_share_of_the_shard_within_the_cap(options, slots):
    placed = plan(storage="disk", **options)
    table = placed.tables["user"]
    assert cache_rows(table, table.shards[0], 4) == slots
    assert placed.memory(0).cache == slots * 256


def test_a_device_shard_takes_its_weights_its_state_and_small_buffers():
    memory = plan().memory(0)
    assert (memory.weights, memory.optimizer_state, memory.cache, memory.host, memory.disk) == (HALF, HALF, 0, 0, 0)
    assert memory.buffers == pytest.approx(4 * distinct_rows(1024, 1_000_000) * 256, abs=2)


def test_an_optimizer_that_steps_every_row_also_holds_a_dense_gradient():
    memory = plan(UpdateSpec(rule="dense", state_per_element=2)).memory(0)
    assert (memory.optimizer_state, memory.buffers) == (2 * HALF, HALF + plan().memory(0).buffers)


def test_row_wise_state_is_repeated_on_every_column_shard():
    placed = plan(UpdateSpec(rule="row_wise_adagrad", state_per_row=1), "column_wise")
    assert [placed.memory(rank).optimizer_state for rank in (0, 1)] == [4_000_000] * 2


def test_a_shard_on_disk_leaves_its_cache_and_index_in_memory():
    memory = plan(storage="disk").memory(0)
    assert (memory.weights, memory.optimizer_state, memory.cache, memory.disk) == (0, HALF // 5, HALF // 5, 2 * HALF)
    assert memory.buffers - plan().memory(0).buffers == 4 * 500_000 + 17 * 100_000


def test_host_storage_saves_memory_beside_a_gpu_but_not_on_cpu():
    gpu = plan(storage="host", machines={"device": "cuda"}).memory(0)
    assert (gpu.weights, gpu.host) == (0, 2 * HALF)
    assert plan(storage="host").memory(0).total == gpu.total + gpu.host


def test_the_dense_model_counts_on_every_rank():
    dense = {"dense_weights": 1, "dense_optimizer_state": 20, "dense_buffers": 300}
    assert plan(machines=dense).memory(1).total - plan().memory(1).total == 321


@pytest.mark.parametrize(("ids", "rows"), [(2048, 10), (2048, 5000), (2048, 1_000_000), (100_000, 500_000)])
def test_the_distinct_row_estimate_matches_zipf_draws(ids, rows):
    weights = np.arange(1, rows + 1) ** -1.05
    draws = np.random.default_rng(0).choice(rows, (5, ids), p=weights / weights.sum())
    assert distinct_rows(ids, rows) == pytest.approx(np.mean([len(np.unique(step)) for step in draws]), rel=0.03)


def test_each_harder_case_is_modelled_as_slower():
    easy = plan().load(0)
    assert plan(UpdateSpec()).load(0) < easy
    assert plan(sharding="column_wise").load(0) > easy
    assert plan(sharding="data_parallel").load(0) > easy
    assert plan(machines={"ranks_per_host": 1}).load(0) > easy
    assert plan(storage="disk").load(0) > plan(storage="host").load(0) > easy
    assert plan(UpdateSpec(rule="dense")).load(0) > 10 * easy
    assert plan(ids_per_sample=20).load(0) > plan(ids_per_sample=20, poolable=True).load(0) > easy
