"""A table's many shards are packed into an array, which nothing that uses them can tell."""

import pickle
import random
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_shard import Reshard, ShardingPlan
from lightning_shard.comm.mesh import Mesh
from lightning_shard.plan import placement
from lightning_shard.plan.placement import PackedShards, Shard, TablePlan, grid, split_evenly
from lightning_shard.store.build import build_stores
from lightning_shard.store.table import Table
from tests.models import Zoo, assert_same, everywhere, fit, train_plainly
from tests.ranks import rank
from tests.trainer.helpers import MIXED


def drawn_grid(draw, rows, cols):
    """As `grid` makes it, and as a tuple."""
    row_bands, col_bands = split_evenly(rows, draw.randint(33, 40)), split_evenly(cols, draw.randint(1, 3))
    ranks = draw.sample(range(120), 120)
    plain = tuple(Shard(rank, *cell) for rank, cell in zip(ranks, product(row_bands, col_bands), strict=False))
    return grid(row_bands, col_bands, ranks), plain


@pytest.mark.parametrize("seed", range(5))
def test_they_act_as_their_tuple(seed):
    packed, plain = drawn_grid(random.Random(seed), 10**13, 7)
    assert isinstance(packed, PackedShards)
    assert packed == plain and plain == packed and packed != plain[1:]
    assert (len(packed), hash(packed), repr(packed)) == (len(plain), hash(plain), repr(plain))
    for index in (0, -1, slice(1), slice(1, None), slice(None, None, -1)):
        assert packed[index] == plain[index]
    plan = TablePlan(rows=10**13, cols=7, sharding="grid", shards=plain)
    assert isinstance(plan.shards, PackedShards) and pickle.loads(pickle.dumps(plan)).shards == packed
    by_rank = {shard.rank: shard for shard in plain}
    assert [plan.shard_on(rank) for rank in range(121)] == [by_rank.get(rank) for rank in range(121)]


@pytest.mark.parametrize("seed", range(5))
def test_on_many_ranks_every_row_has_a_slot_of_its_own_on_its_owner(seed):
    draw, plans = random.Random(seed), {}
    for number in range(4):
        rows, cols = draw.randint(40, 90), draw.randint(1, 5)
        shards, _ = drawn_grid(draw, rows, cols)
        table = Table({str(number): nn.Embedding(rows, cols)})
        plans[table] = TablePlan(rows=rows, cols=cols, sharding="grid", shards=shards)
    for store in build_stores(plans, Mesh(size=120), Path(), {}):
        layout, seen = store.layout, []
        for table, bands in layout.bands.items():
            for band in bands:
                keys = layout.keys(band.base + torch.arange(table.rows)).tolist()
                for shard, first_key in zip(band.shards, band.first_keys, strict=True):
                    assert shard == plans[table].shard_on(shard.rank) and shard.cols == band.cols
                    assert divmod(first_key, layout.stride) == (shard.rank, layout.starts[table, shard.rank])
                    assert [keys[row] for row in shard.rows] == list(range(first_key, first_key + len(shard.rows)))
                seen += keys
        assert len(set(seen)) == len(seen) == sum(layout.sizes)


def trains_with_all_packed(folder):
    with mock.patch.object(placement, "MOST_UNPACKED", 0):
        trainer = fit(Zoo("row_wise"), MIXED, callbacks=[Reshard(at={2: everywhere("column_wise")})])
        assert_same(trainer, train_plainly(Zoo("row_wise")))
        plan = trainer.strategy.plan
        assert all(isinstance(table.shards, PackedShards) for table in plan.tables.values())
        trainer.save_checkpoint(folder / "saved.ckpt")
        plan.save(folder / f"{rank()}.json")
    assert ShardingPlan.read(folder / f"{rank()}.json").tables == plan.tables


def test_real_ranks_train_move_and_save_with_them(ranks, tmp_path):
    ranks(3).run(trains_with_all_packed, tmp_path)
