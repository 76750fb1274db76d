"""The planner and tables that are scored."""

import pytest
import torch.nn.functional as F
from torch import nn

from lightning_shard import Rebalance, ShardingPlan, TableOptions
from lightning_shard.plan.planner import make_plan
from lightning_shard.plan.specs import Cluster, TableSpec, UpdateSpec
from tests.models import assert_same, fit, train_plainly
from tests.whole import WIDTH, Recommender, batch_of

ADAGRAD = UpdateSpec(rule="adagrad", state_per_element=1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("size", [2, 8])
def test_a_scored_table_is_cut_into_rows_and_its_gradient_and_tiles_are_counted(device, size):
    specs = [TableSpec(name=f"t{number}", rows=200_000, cols=64, update=ADAGRAD) for number in range(size)]
    cluster = Cluster(world_size=size, ranks_per_host=size, device=device)
    assert make_plan(specs, cluster, {}).tables["t0"].sharding == "table_wise"
    plan = make_plan(specs, cluster, {"t0": TableOptions(queries_per_sample=1)})
    assert (plan.tables["t0"].sharding, len(plan.tables["t0"].shards)) == ("row_wise", size)
    memory = plan.usage("t0").shards[0][1]
    assert memory.buffers > memory.weights and plan.usage("t0").request_bytes > 3 * 512 * 256 * 4
    assert ShardingPlan.from_dict(plan.to_dict()).memory(0) == plan.memory(0)


def large(model, is_tied=False):
    model.user, model.item = nn.Embedding(100_000, WIDTH), nn.Embedding(100_000, WIDTH)
    if is_tied:
        model.head = nn.Linear(WIDTH, 100_000, bias=False)
        model.head.weight = model.item.weight


def full_softmax(model, batch):
    return F.cross_entropy((model.query(batch) @ model.item.weight.T), batch["item"])


def many(rank, step):
    return {name: ids.repeat(40) for name, ids in batch_of(rank, step).items()}


def learns_that_it_is_scored():
    tied = fit(Recommender(full_softmax, lambda model: large(model, is_tied=True)), None, 1, batch_of)
    assert tied.strategy.plan.tables["item"].sharding == "row_wise"
    assert (
        fit(Recommender(full_softmax, large), None, 1, batch_of).strategy.plan.tables["item"].sharding == "table_wise"
    )
    trainer = fit(Recommender(full_softmax, large), None, 2, many, callbacks=[Rebalance(1, horizon=1000)])
    assert trainer.strategy.plan.tables["item"].sharding == "row_wise"
    assert trainer.strategy.plan.traffic["item"].queries == 180
    assert_same(trainer, train_plainly(Recommender(full_softmax, large), 2, many), 1e-4)


def test_a_tie_or_measured_traffic_tells_the_planner_too(ranks):
    ranks(2).run(learns_that_it_is_scored)
