"""Writes that differ between the ranks, and writes that plain torch would pass on through shared memory."""

import numpy as np
import pytest
import torch

from tests.models import assert_same, fit, train_plainly
from tests.ranks import rank, world
from tests.whole import ITEMS, LAYOUTS, WIDTH, Recommender, batch_of, calling, check, gathering, named

ROW_WISE = {"*": LAYOUTS["row_wise"]}


def in_a_hook(hook, layouts=("row_wise", "column_wise", "data_parallel")):
    """`hook` gets the table's values, and those of a plain copy."""

    def run(module):
        hook(module.item.weight.data, Recommender().item.weight.data)

    for layout in layouts:
        with named(layout), gathering(True):
            fit(Recommender(), {"*": LAYOUTS[layout]}, 1, batch_of, callbacks=[calling(on_train_start=run)])


def adds():
    def hook(weight, expected):
        ones = torch.ones(1, WIDTH)
        for table in (weight, expected):  # the same call everywhere leaves what DDP leaves in each replica
            table.index_add_(0, torch.tensor([3]), ones)
        ids = [torch.tensor([40 if other else 5]) for other in range(world())]  # three ranks' batches are equal
        weight.index_add_(0, ids[rank()], ones)
        expected.index_add_(0, torch.cat(ids), ones.expand(world(), -1))
        torch.testing.assert_close(torch.tensor(weight), expected)

    in_a_hook(hook, ["row_wise"])


def test_equal_additions_count_once_only_if_no_rank_makes_another(ranks):
    ranks(4).run(adds)


def writes_different_values():
    def hook(weight, expected):
        weight.normal_(generator=torch.Generator().manual_seed(rank()))
        expected.normal_(generator=torch.Generator().manual_seed(0))  # the replica that DDP saves
        windows = [(slice(0, 40), slice(0, 2)), (slice(20, ITEMS), slice(1, 4))]
        weight[windows[rank()]] = 7.0 + rank()
        for other in (1, 0):
            expected[windows[other]] = 7.0 + other
        assert torch.equal(torch.tensor(weight), expected)

    in_a_hook(hook)


def test_every_ranks_change_is_made_and_rank_zeros_wins_where_they_meet(ranks):
    ranks(2).run(writes_different_values)


def writes_alone_to_a_replica():
    def halve(module, waits=False):
        if rank() == 0:
            module.item.weight.data.mul_(0.5)
        if waits:
            module.trainer.strategy.barrier()

    reference = Recommender(optimizer="sgd")
    reference.item.weight.data.mul_(0.5)
    train_plainly(reference, 2, batch_of)
    replicated = {"*": LAYOUTS["data_parallel"]}
    for tables, hook in ((ROW_WISE, halve), (replicated, lambda module: halve(module, waits=True))):
        trainer = fit(Recommender(optimizer="sgd"), tables, 2, batch_of, callbacks=[calling(on_train_start=hook)])
        assert_same(trainer, reference)

    for name in ("on_train_start", "on_train_batch_start", "on_train_batch_end"):
        with named(name), pytest.raises(RuntimeError, match=r"data_parallel table 'item'.*ranks \[1\].*barrier"):
            fit(Recommender(), replicated, 2, batch_of, callbacks=[calling(**{name: halve})])


def test_no_step_uses_a_replica_that_another_ranks_write_has_outdated(ranks):
    ranks(2).run(writes_alone_to_a_replica)


def fill_after_assigning(model):
    model.item.weight.data = values = torch.zeros(ITEMS, WIDTH)
    values[3].fill_(1)


def fill_the_array_after_assigning(model):
    values = np.zeros((ITEMS, WIDTH), dtype=np.float32)
    model.item.weight.data = torch.from_numpy(values)
    values[3] = 1


def fill_after_assigning_the_gradient(model):
    model.item.weight.grad = values = torch.zeros(ITEMS, WIDTH)
    values.add_(1)


def assign_one_buffer_again(model):
    buffer = torch.zeros(ITEMS, WIDTH)
    for value in (0.1, 0.2):
        buffer.fill_(value)
        model.item.weight.data = buffer
    model.item.weight.data = buffer.clone()
    buffer.zero_()


def writes_to_what_was_assigned():
    hooks = [
        calling(on_train_start=fill_after_assigning),
        calling(on_train_start=fill_the_array_after_assigning),
        calling(on_after_backward=fill_after_assigning_the_gradient),
    ]
    for hook in hooks:
        with pytest.raises(RuntimeError, match=r"changed after it had been assigned to the `weight.* of table 'item'"):
            fit(Recommender(), ROW_WISE, 1, batch_of, callbacks=[hook])

    _, model, _ = check("row_wise", after_batch=assign_one_buffer_again, steps=2)
    fill_after_assigning(model)
    with pytest.raises(RuntimeError, match="changed after it had been assigned"):
        model.item(torch.arange(5))


def test_a_write_to_a_tensor_that_was_assigned_is_an_error_and_is_not_lost(ranks):
    ranks(2).run(writes_to_what_was_assigned)


def casts_there_and_back():
    def cast(model):
        model.item.half().float()
        model.user.bfloat16().double().float()
        model.seen += [(model.item.weight == model.item.weight.half()).all()]

    for layout in ("row_wise", "cached", "data_parallel"):
        with named(layout):
            _, model, _ = check(layout, start=cast, steps=2)
            expected = torch.tensor(model.item.weight).half().float()
            assert torch.equal(model.half().float().item(torch.arange(ITEMS)), expected)


def test_a_cast_and_a_cast_back_round_the_rows_as_in_plain_torch(ranks):
    ranks(2).run(casts_there_and_back)
