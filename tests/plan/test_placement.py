import random

import numpy as np
import pytest

from lightning_shard.plan.layout import check_table, even_shards
from lightning_shard.plan.placement import TablePlan, overlap, pools_on_owner, split_evenly


def test_even_splits_cover_every_item_once_and_differ_by_at_most_one():
    for size in range(1, 40):
        for parts in range(1, 12):
            pieces = split_evenly(size, parts)
            assert [item for piece in pieces for item in piece] == list(range(size))
            assert len(pieces) == min(size, parts)
            assert max(map(len, pieces)) - min(map(len, pieces)) <= 1


def test_the_overlap_of_two_ranges_is_their_intersection():
    rng = random.Random(0)
    for _ in range(500):
        first, second = (range(*sorted(rng.choices(range(12), k=2))) for _ in range(2))
        assert list(overlap(first, second)) == sorted(set(first) & set(second))


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise", "table_row_wise", "grid"])
def test_every_even_layout_holds_each_element_once(sharding):
    rng = random.Random(sharding)
    for _ in range(200):
        rows, cols, ranks = rng.randint(1, 20), rng.randint(1, 9), rng.sample(range(12), rng.randint(1, 12))
        shards = even_shards(rows, cols, sharding, ranks)
        check_table("table", TablePlan(rows=rows, cols=cols, sharding=sharding, shards=shards), 12)
        held = np.zeros((rows, cols))
        for shard in shards:
            held[np.ix_(shard.rows, shard.cols)] += 1
        assert (held == 1).all()
        assert [shard.rank for shard in shards] == ranks[: len(shards)]


@pytest.mark.parametrize(
    ("ids", "rows", "row_bands", "pooled"),
    [
        (100, 10_000, 1, False),
        (200, 10_000, 1, True),
        (2000, 300, 1, False),  # a small table has few distinct rows to fetch
        (600, 10_000, 2, False),
        (700, 10_000, 2, True),
    ],
)
def test_owners_pool_a_hundred_bags_when_that_sends_clearly_fewer_rows(ids, rows, row_bands, pooled):
    assert pools_on_owner(ids, 100, rows, row_bands) == pooled
