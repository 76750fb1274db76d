"""Writes that differ between the ranks, and writes that plain torch would pass on through shared memory."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.models import assert_same, fit, make_trainer, train_plainly
from tests.ranks import rank, world
from tests.whole import ITEMS, LAYOUTS, USERS, WIDTH, Recommender, batch_of, calling, check, gathering, named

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
    def halve(module):
        if module.global_rank == 0:
            module.item.weight.data.mul_(0.5)

    def halve_and_wait(module):
        halve(module)
        if module._trainer:
            module.trainer.strategy.barrier()

    def fit_on_exact_loader(layout, **hooks):
        """Its length is trusted, so most batches begin without a wait for the other ranks."""
        batches = DataLoader([batch_of(rank(), step) for step in range(8)], batch_size=None)
        trainer = make_trainer({"*": LAYOUTS[layout]}, callbacks=[calling(**hooks)], use_distributed_sampler=False)
        trainer.fit(Recommender(optimizer="sgd"), batches)
        return trainer

    reference = Recommender(optimizer="sgd")
    for step in range(8):
        halve(train_plainly(reference, 1, batch_of, first=step))
    assert_same(fit_on_exact_loader("row_wise", on_train_batch_end=halve), reference)
    assert_same(fit_on_exact_loader("data_parallel", on_train_batch_end=halve_and_wait), reference)
    check("data_parallel", after_batch=halve)
    for name in ("on_train_batch_start", "on_train_batch_end"):
        with named(name), pytest.raises(RuntimeError, match=r"data_parallel table 'item'.*ranks \[1\].*barrier"):
            fit_on_exact_loader("data_parallel", **{name: halve})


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


def fill_after_loading(model):
    values = torch.zeros(ITEMS, WIDTH)
    model.item.load_state_dict({"weight": values}, assign=True)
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
        calling(on_train_start=fill_after_loading),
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


def swaps_an_average_in_and_out():
    def by_data(table, average):
        table.weight.data, kept = average, table.weight.data
        yield
        table.weight.data = kept

    def by_loading(table, average):
        kept = table.state_dict()
        table.load_state_dict({"weight": average}, assign=True)
        yield
        table.load_state_dict(kept, assign=True)

    def by_data_and_a_cast(table, average):
        kept = table.weight.data.clone()
        table.weight.data = average
        yield
        table.double().float().weight.data.copy_(kept)

    for swap in (by_data, by_loading, by_data_and_a_cast):

        def evaluate_average(model, swap=swap):
            average = vars(model).setdefault("average", torch.zeros(ITEMS, WIDTH))
            average.lerp_(model.item.weight.data, 0.5)
            for _ in swap(model.item, average):
                model.seen.append(model.item(torch.arange(5)).detach().clone())

        def evaluate_at_the_start(model):  # `assign=True` gives a plain module a parameter that no optimizer has
            for _ in range(3):
                evaluate_average(model)
            model.seen.append(model.item(torch.arange(5)).detach().clone())

        with named(swap.__name__):
            check("row_wise", start=evaluate_at_the_start, steps=2)
            if swap is by_data:
                check("row_wise", after_batch=evaluate_average)


def test_an_average_can_be_swapped_in_and_out_and_then_updated(ranks):
    ranks(2).run(swaps_an_average_in_and_out)


def assigns_one_buffer_as_each_gradient():
    def halve(model):
        buffer = vars(model).setdefault("buffer", torch.empty(ITEMS, WIDTH))
        model.item.weight.grad = torch.mul(model.item.weight.grad, 0.5, out=buffer)

    check("row_wise", after_backward=halve)


def test_one_buffer_can_hold_the_gradient_of_every_step(ranks):
    ranks(2).run(assigns_one_buffer_as_each_gradient)


def assigns_parts_of_one_array():
    model = Recommender()
    fit(model, ROW_WISE, 1, batch_of)
    array = np.ones((USERS + ITEMS, WIDTH), dtype=np.float32)
    model.user.weight.data, model.item.weight.data = torch.from_numpy(array).split([USERS, ITEMS])
    reference = weakref.ref(array)
    del array
    gc.collect()
    assert torch.equal(model.item(torch.arange(2)), torch.ones(2, WIDTH))
    assert reference() is None


def test_what_was_assigned_to_several_tables_is_freed(ranks):
    ranks(2).run(assigns_parts_of_one_array)


def ties_two_tables_by_data():
    def build(model):
        model.user = torch.nn.Embedding(ITEMS, WIDTH)

    def swap(model):
        model.user.weight.data, model.item.weight.data = model.item.weight.data, model.user.weight.data

    def tie(model):
        model.user.weight.data = model.item.weight.data

    _, model, _ = check("row_wise", build=build, after_batch=swap, steps=2)
    tie(model)
    with pytest.raises(RuntimeError, match="'user' is sharded, so it cannot share its memory"):
        model.item.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="'user' is sharded, so it cannot share its memory"):
        fit(Recommender(build=build), ROW_WISE, 1, batch_of, callbacks=[calling(on_train_start=tie)])


def test_tables_can_swap_their_data_but_not_share_it(ranks):
    ranks(2).run(ties_two_tables_by_data)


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
