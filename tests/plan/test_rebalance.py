from dataclasses import replace

import numpy as np
import pytest

from benchmarks.planner import ADAGRAD, busiest
from lightning_shard.plan.layout import bands, check_table
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.planner import make_plan
from lightning_shard.plan.rebalance import propose
from lightning_shard.plan.specs import Cluster, TableSpec, Traffic

ROWS = 100_000
EDGES = (0, *(2**power for power in range(13)), *range(10_000, ROWS + 1, 10_000))
FOREVER = 10**9


def start(owners, ranks=2, poolable=False, **cluster):
    """Equal tables, each whole on the given rank or else split as the given options say."""
    options = {str(at): TableOptions(ranks=[on]) if isinstance(on, int) else on for at, on in enumerate(owners)}
    specs = [TableSpec(name=name, rows=ROWS, cols=64, poolable=poolable, update=ADAGRAD) for name in options]
    return make_plan(specs, Cluster(world_size=ranks, ranks_per_host=ranks, **cluster), options)


def scattered(ids):
    return Traffic(ids=ids, bags=ids, edges=EDGES, rows=tuple(0.6 * ids * np.diff(EDGES) / ROWS))


def sorted_by_frequency(ids, bags=None, pooled=False):
    weights = np.arange(1, ROWS + 1) ** -1.05
    counts = ids * weights / weights.sum()
    rows = np.add.reduceat(counts if pooled else -np.expm1(-counts), EDGES[:-1])
    return Traffic(ids=ids, bags=bags or ids, edges=EDGES, rows=tuple(rows.tolist()))


def owners(plan):
    return [[shard.rank for shard in table.shards] for table in plan.tables.values()]


@pytest.mark.parametrize("ranks", [2, 4])
def test_busy_tables_on_one_rank_spread_out_in_one_proposal_and_idle_ones_stay(ranks):
    plan = start([0] * 4 + [1] * 4, ranks)
    traffic = {name: scattered(20_000 if int(name) < 4 else 10) for name in plan.tables}
    proposal = propose(plan, {}, traffic, 1000)
    assert proposal.imbalance > 1.3
    assert sorted(owners(proposal.plan)[:4]) == sorted([[at % ranks] for at in range(4)])
    assert owners(proposal.plan)[4:] == [[1]] * 4
    assert proposal.move_bytes == (4 - 4 // ranks) * ROWS * 512
    assert proposal.gain == pytest.approx(busiest(replace(plan, traffic=traffic)) - busiest(proposal.plan))
    assert propose(proposal.plan, {}, traffic, FOREVER).plan is None


def test_a_move_that_the_horizon_does_not_repay_is_not_made():
    proposal = propose(start([0, 0]), {}, dict.fromkeys("01", scattered(2000)), 3)
    assert proposal.plan is None
    assert 0 < proposal.gain * 3 < proposal.move_seconds
    assert "3 steps do not repay" in proposal.reason


def test_a_single_busy_table_is_split_and_keeps_part_of_its_rows_in_place():
    proposal = propose(start([1, 0]), {}, {"0": scattered(20_000)}, 1000)
    assert owners(proposal.plan) == [[1, 0], [0]]
    assert proposal.move_bytes == pytest.approx(ROWS * 512 / 2, rel=0.02)


@pytest.mark.parametrize("options", [{}, {"0": TableOptions(sharding="row_wise")}])
def test_row_boundaries_shift_towards_hot_rows(options):
    plan, traffic = start([TableOptions(sharding="row_wise")], 4), {"0": sorted_by_frequency(8000)}
    after = propose(plan, options, traffic, 10_000).plan

    def largest_share(plan):
        demand = replace(plan, traffic=traffic).demand("0")
        return max(demand.within(shard.rows)[1] for shard in plan.tables["0"].shards) / demand.distinct

    assert after.tables["0"].sharding == "row_wise"
    assert largest_share(plan) > 0.7
    assert largest_share(after) < 0.4


def test_fixed_options_and_storage_are_respected():
    plan = start([0, 0, TableOptions(ranks=[0], storage="host", cache_load_factor=0.5)])
    fixed = dict.fromkeys("01", TableOptions(ranks=[0]))
    after = propose(plan, fixed, dict.fromkeys("012", scattered(20_000)), FOREVER).plan
    assert owners(after) == [[0], [0], [1]]
    assert (after.tables["2"].storage, after.tables["2"].cache_load_factor) == ("host", 0.5)


def test_a_data_parallel_table_stays_so():
    plan = start([0, 0, TableOptions(sharding="data_parallel")])
    assert propose(plan, {}, dict.fromkeys("012", scattered(20_000)), FOREVER).plan.tables["2"] == plan.tables["2"]


def test_no_move_is_proposed_that_would_not_fit():
    traffic = dict.fromkeys("01", scattered(2000))
    assert propose(start([0, 0, 1, 1]), {}, traffic, FOREVER).plan is not None
    assert propose(start([0, 0, 1, 1], memory=int(2.1 * ROWS * 512)), {}, traffic, FOREVER).plan is None


def test_nothing_moves_without_traffic_tables_or_a_second_rank():
    assert propose(start([0, 1]), {}, {}, FOREVER).plan is None
    assert propose(start([]), {}, {}, FOREVER).plan is None
    assert propose(start([0], 1), {}, {"0": scattered(2000)}, FOREVER).plan is None


@pytest.mark.parametrize("seed", range(12))
def test_steady_traffic_with_some_noise_moves_tables_at_most_once(seed):
    rng = np.random.default_rng(seed)
    ranks, poolable = (2, 3, 4, 8)[seed % 4], seed % 3 == 0
    plan = start(rng.integers(ranks, size=rng.integers(1, 10)).tolist(), ranks, poolable)
    ids = {name: 10 ** rng.uniform(3, 4.5) for name in plan.tables}
    for check in range(6):
        traffic = {}
        for name, table in plan.tables.items():
            count, bags = ids[name] * rng.uniform(0.97, 1.03), 1000 if poolable else None
            pooled = poolable and count > 3 * bags * bands(table.shards)[0]
            traffic[name] = sorted_by_frequency(count, bags, pooled)
        if moved := propose(plan, {}, traffic, FOREVER).plan:
            assert check == 0
            plan = moved
            for name, table in plan.tables.items():
                check_table(name, table, ranks)
