"""The tensor arithmetic agrees with torch's plain operators."""

from functools import partial

import pytest
import torch

from lightning_shard.tensors.arrays import join
from lightning_shard.tensors.grouping import SortedKeys
from lightning_shard.tensors.scratch import scratch


@pytest.mark.parametrize("limit", [1, 7, 1000, 2**62])
@pytest.mark.parametrize("count", [0, 1, 256, 300])
def test_groups_agree_with_unique_and_index_add(count, limit):
    torch.manual_seed(count)
    keys, rows = torch.randint(limit, (count,)), torch.randn(count, 3)
    groups = SortedKeys(keys, limit)
    unique, inverse = keys.unique(return_inverse=True)
    assert torch.equal(groups.keys, unique)
    assert torch.equal(groups.inverse, inverse)
    assert torch.equal(groups.order, keys.argsort(stable=True))
    torch.testing.assert_close(
        groups.sum(rows), torch.zeros(len(unique), 3).index_add_(0, inverse, rows), atol=1e-4, rtol=0
    )


def test_join_copies_only_pieces_that_are_not_neighbours():
    whole = torch.arange(24.0).view(8, 3)
    first, second, empty, third = whole.split([2, 3, 0, 3])
    assert join([second, empty, third]).data_ptr() == second.data_ptr()
    for pieces in ([second, empty, third], [first, third], [third, first], [first[:, :2], second[:, :2]], [empty]):
        assert torch.equal(join(pieces), torch.cat(pieces))


def test_a_scratch_buffer_is_reused_only_when_nothing_holds_it():
    take = partial(scratch, "test", (1 << 17,), torch.float32, torch.device("cpu"))
    kept = take().fill_(1)[5:]
    address = take().fill_(2).data_ptr()
    assert kept.eq(1).all()
    assert take().data_ptr() == address
