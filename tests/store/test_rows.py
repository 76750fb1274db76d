"""Seeded properties of grouping, routing, the kernels and the cache."""

import random
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_shard.comm.mesh import Mesh
from lightning_shard.optim.rules import RULES
from lightning_shard.plan.placement import TablePlan, grid
from lightning_shard.store.build import build_stores
from lightning_shard.store.cache import RowCache
from lightning_shard.store.kernels import KERNELS
from lightning_shard.store.table import Table


def random_bands(generator, size, most):
    cuts = generator.sample(range(1, size), min(size, generator.randint(1, most)) - 1)
    return [range(start, stop) for start, stop in pairwise([0, *sorted(cuts), size])]


@pytest.mark.parametrize("seed", range(30))
def test_every_id_is_routed_to_the_slot_that_holds_it(seed):
    generator, plans = random.Random(seed), {}
    mesh = Mesh(size=12)  # laying stores out needs no other rank
    for number in range(5):
        rows, cols = generator.randint(1, 40), generator.randint(1, 6)
        shards = grid(
            random_bands(generator, rows, 4), random_bands(generator, cols, 3), generator.sample(range(12), 12)
        )
        table = Table({str(number): nn.Embedding(rows, cols)})
        plans[table] = TablePlan(rows=rows, cols=cols, sharding="grid", shards=shards)
    routed = 0
    for store in build_stores(plans, mesh, Path(), {}):
        seen = []
        for table in store.layout.bands:
            for band in store.layout.bands[table]:
                for row, key in enumerate(store.layout.keys(band.base + torch.arange(table.rows)).tolist()):
                    owner, slot = divmod(key, store.layout.stride)
                    shard = plans[table].shard_on(owner)
                    assert (shard.cols, shard.rows[slot - store.layout.starts[table, owner]]) == (band.cols, row)
                    seen.append(key)
        assert len(set(seen)) == len(seen) == sum(store.layout.sizes)
        routed += len(seen) * store.kind.width
    assert routed == sum(table.rows * table.cols for table in plans)


RULE_NAMED = {rule.name: rule for rule in RULES}


@pytest.mark.parametrize(("name", "state"), [("sgd", []), ("adagrad", [(3000, 64)]), ("row_wise_adagrad", [(3000,)])])
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.fbgemm
def test_the_kernels_agree(name, state, maximize):
    results = []
    for kernel in (kind() for kind in KERNELS.values()):
        torch.manual_seed(0)
        arrays = [torch.randn(3000, 64), *(torch.rand(shape) for shape in state)]
        for step in range(3):
            rule = RULE_NAMED[name](lr=0.1 / (step + 1), eps=1e-3, maximize=maximize)
            kernel.update(rule, arrays, torch.randperm(3000)[:1500], torch.randn(1500, 64))
        slots, starts = torch.randint(3000, (50,)), torch.tensor([0, 0, 7, 50])
        with torch.inference_mode():
            reads = [kernel.read(arrays[0], slots), kernel.read(arrays[0], slots, starts, torch.rand(50))]
        results.append(arrays + reads)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("width", [1, 10, 64])
@pytest.mark.parametrize(
    ("name", "state"), [("sgd", []), ("adagrad", [2]), ("row_wise_adagrad", [1]), ("adam", [2, 2])]
)
def test_every_rule_steps_every_dtype_as_it_steps_doubles(name, state, width, dtype):
    torch.manual_seed(0)
    adams = {"betas": (0.5, 0.75), "step": 2} if name == "adam" else {}
    shape, rule = (3000, width), RULE_NAMED[name](lr=0.5, eps=1e-3, **adams)
    arrays = [(torch.rand(shape[:dimensions]) + 1).to(dtype) for dimensions in (2, *state)]
    doubles = [array.double() for array in arrays]
    slots, gradients = torch.randperm(3000)[:1500], torch.rand(1500, width).to(dtype)
    KERNELS["torch"]().update(rule, arrays, slots, gradients)
    KERNELS["torch"]().update(rule, doubles, slots, gradients.double())
    torch.testing.assert_close([x.double() for x in arrays], doubles, atol=4 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("capacity", [1, 5, 40, 100])
def test_a_cache_behaves_as_the_array_behind_it(capacity):
    torch.manual_seed(capacity)
    backing = torch.randn(100, 3)
    expected, cache = backing.clone(), RowCache(100, capacity, torch.device("cpu"))
    resident = cache.resident(backing)
    for step in range(60):
        rows = torch.randperm(100)[: torch.randint(60, ())]
        for part, slots in cache.visit(rows, write=step % 2 == 0):
            assert torch.equal(resident[slots], expected[rows[part]])
            if step % 2 == 0:
                resident[slots] += step
                expected[rows[part]] += step
        if step % 25 == 0:
            cache.clear()
    cache.write_back()
    assert torch.equal(backing, expected)


def test_a_cache_keeps_hot_rows_while_cold_ones_pass_through():
    cache, hot = RowCache(10_000, 200, torch.device("cpu")), torch.arange(100)
    for step in range(50):
        list(cache.visit(torch.cat([hot, torch.arange(20) + 100 + 20 * step]), write=False))
    assert cache.take_counts() == [(49 * 100, 50 * 120)]
