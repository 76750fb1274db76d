"""How long planning takes, and how close its plans come to a lower bound on the modelled step."""

import random
import statistics
import time
from dataclasses import replace

import numpy as np

from lightning_shard.plan.cost import replica_seconds, request_seconds, serve_seconds
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.placement import Shard
from lightning_shard.plan.planner import make_plan
from lightning_shard.plan.specs import Cluster, TableSpec, UpdateSpec

ADAGRAD = UpdateSpec(rule="adagrad", state_per_element=1)


def random_model(seed, tables, ranks, **cluster):
    """Tables of 100 to 30 million rows and 16 to 256 columns. A third are bags of 2 to 100 ids."""
    rng = random.Random(seed)
    specs, options = [], {}
    for index in range(tables):
        name, bag = f"table{index}", rng.random() < 1 / 3
        rows, cols = int(10 ** rng.uniform(2, 7.5)), rng.choice([16, 32, 64, 128, 256])
        specs.append(TableSpec(name=name, rows=rows, cols=cols, poolable=bag, update=ADAGRAD))
        if bag:
            options[name] = TableOptions(ids_per_sample=round(10 ** rng.uniform(0.3, 2)))
    return specs, Cluster(world_size=ranks, ranks_per_host=min(ranks, 8), **cluster), options


def busiest(plan):
    return max(plan.load(rank) for rank in range(plan.cluster.world_size))


def lower_bound(plan):
    """A step time that no placement of these tables beats under the model, whatever its memory.

    Every rank pays for all requests, and the busiest owner serves for some time S. Each table must then take a layout
    whose mean shard takes at most S; give it whichever of those (any grid, or replication) makes the least work in
    all, and share that work perfectly. The step is at least that, and at least S plus the cheapest requests. The bound
    is the least such figure over S.
    """
    tables, requests = [], 0.0
    for name in plan.specs:
        layouts = _layouts(plan.demand(name))
        shard, request, work = layouts[:, layouts[0].argsort()]
        tables.append((shard, np.minimum.accumulate(work)))
        requests += request.min()
    levels = np.unique(np.concatenate([shard for shard, _ in tables]))
    shared = sum(work[np.searchsorted(shard, levels, side="right") - 1] for shard, work in tables)
    return float(np.maximum(shared, levels + requests).min())


def _layouts(demand):
    """[3, layouts]: the seconds of the mean shard, of a rank's requests, and of all work shared over the ranks."""
    spec, ranks = demand.spec, demand.cluster.world_size
    last_pooled = sum(map(demand.pooled, range(1, ranks + 1)))
    found = [np.array([[0.0], [replica_seconds(demand)], [replica_seconds(demand)]])]
    for col_bands in range(1, min(ranks, spec.cols) + 1):
        most, width = min(ranks // col_bands, spec.rows), spec.cols / col_bands
        # Costs are linear in the number of row bands between these.
        corners = sorted({count for count in (1, 2, last_pooled, last_pooled + 1, most) if 1 <= count <= most})
        served = [
            serve_seconds(demand, range(spec.rows), width, count, "device")
            + (count - 1) * serve_seconds(demand, range(0), width, count, "device")
            for count in corners
        ]
        counts = np.arange(1, most + 1)
        band = np.interp(counts, corners, served)
        request = np.interp(counts, corners, [request_seconds(demand, count, col_bands) for count in corners])
        found.append(np.array([band / counts, request, request + band * col_bands / ranks]))
    return np.hstack(found)


def greedy(plan, weight):
    """Whole tables, the heaviest first, each on the rank with the least weight so far."""
    totals, tables = [0.0] * plan.cluster.world_size, {}
    for name in sorted(plan.tables, key=weight, reverse=True):
        rank, table = totals.index(min(totals)), plan.tables[name]
        totals[rank] += weight(name)
        whole = Shard(rank, range(table.rows), range(table.cols))
        tables[name] = replace(table, sharding="table_wise", shards=(whole,))
    return replace(plan, tables=tables)


def greedy_by_size(plan):
    return greedy(plan, lambda name: plan.specs[name].rows * plan.specs[name].cols)


def greedy_by_lookups(plan):
    return greedy(plan, lambda name: plan.ids_per_sample.get(name, 1))


def run() -> None:
    specs, cluster, options = random_model(0, 1000, 128)
    needed = sum(spec.rows * spec.cols * 8 for spec in specs) // 128
    for label, memory in (("no memory limit", None), ("memory 1.5 x the tables and their state", needed * 3 // 2)):
        start = time.perf_counter()
        make_plan(specs, replace(cluster, memory=memory), options)
        print(f"Planning 1,000 tables on 128 ranks, {label}: {time.perf_counter() - start:.2f} s (target 2.9 s)")

    print("\nBusiest rank's modelled step over the lower bound")
    print("tables  ranks  planner  greedy by size  greedy by lookups")
    ratios = []
    for tables in (20, 100, 1000):
        for ranks in (2, 8, 32, 128):
            plan = make_plan(*random_model(tables + ranks, tables, ranks))
            bound = lower_bound(plan)
            ours, size, lookups = (busiest(p) / bound for p in (plan, greedy_by_size(plan), greedy_by_lookups(plan)))
            print(f"{tables:6}  {ranks:5}  {ours:7.3f}  {size:14.3f}  {lookups:17.3f}")
            ratios.append(ours)
    print(f"Median {statistics.median(ratios):.3f} (target 1.05), worst {max(ratios):.3f}")


if __name__ == "__main__":
    run()
