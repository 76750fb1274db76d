"""Ranks with unequal data, or with work of their own, get right answers and do not hang."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchmetrics import SumMetric

from lightning_shard import RankError
from tests.fabric.loops import ending, make_fabric, set_up, train
from tests.models import Zoo, assert_same, everywhere, train_plainly, zoo_batch
from tests.ranks import rank, world

ROWS = everywhere("row_wise")


class Stream(IterableDataset):
    def __iter__(self):
        return (zoo_batch(rank(), step) for step in range(2 + 2 * rank()))


def stops_together():
    def make_batch(rank, step):
        return zoo_batch(rank, step % 2)

    for dataset in (Stream(), list(Stream())):
        fabric = make_fabric(ROWS)
        model, optimizer = set_up(fabric, Zoo())
        loader = fabric.setup_dataloaders(DataLoader(dataset, batch_size=None), use_distributed_sampler=False)
        for _ in range(2):
            for batch in loader:
                optimizer.zero_grad()
                fabric.backward(model.loss(batch))
                optimizer.step()
        assert_same(fabric, train_plainly(Zoo(), 4, make_batch))
        assert len([model(batch) for batch in loader]) == 2 + 2 * rank()  # the same loader, for evaluation


def test_training_stops_with_the_shortest_rank_and_evaluation_does_not(ranks):
    ranks(2).run(ending, stops_together)


def accumulates_to_the_last_batch():
    fabric = make_fabric(ROWS)
    model, optimizer = set_up(fabric, Zoo())
    batches = DataLoader([zoo_batch(rank(), step) for step in range(3 + rank())], batch_size=None)
    loader = fabric.setup_dataloaders(batches, use_distributed_sampler=False)
    for count, batch in enumerate(loader, 1):
        steps = count % 2 == 0 or count == len(loader)
        with fabric.no_backward_sync(model, enabled=not steps):
            fabric.backward(model.loss(batch) / 2)
        if steps:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(fabric, train_plainly(Zoo(), 3, accumulate=2))


def test_in_training_all_ranks_take_the_same_batch_for_the_last(ranks):
    ranks(2).run(ending, accumulates_to_the_last_batch)


def counts_samples():
    fabric = make_fabric(ROWS, {"find_unused_parameters": True})
    model, _ = set_up(fabric, Zoo())
    weight = Zoo().user.weight.detach()
    for samples, batch_size, workers in [(9, 2, 0), (11, 4, 0), (1, 2, 0), (13, 1, 1)]:
        options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        loader = fabric.setup_dataloaders(DataLoader(range(samples), batch_size, **options))
        assert len(loader.dataset) == samples and loader.batch_size == batch_size
        total, metric = torch.zeros(()), SumMetric()
        model.train(samples in (9, 13))  # a pass of several batches is told from training even without `eval()`
        for ids in loader:
            with torch.no_grad():
                total += model.user(ids).sum()
                metric.update(len(ids))
        dist.all_reduce(total)
        torch.testing.assert_close(total, weight[:samples].sum())
        assert metric.compute() == samples

        model.train()
        seen = []
        for ids in loader:
            seen += ids.tolist()
            fabric.backward(model.user(ids).sum())
        assert seen == list(DistributedSampler(range(samples), world(), rank(), shuffle=False))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_evaluation_counts_each_sample_once_and_training_keeps_ddps_batches(ranks, size):
    ranks(size).run(ending, counts_samples)


def collectives_in_each_batch(pad_evaluation):
    fabric = make_fabric(ROWS, {"pad_evaluation": pad_evaluation})
    set_up(fabric, Zoo())
    shorter_batch, extra_batch = fabric.setup_dataloaders(DataLoader(range(7), 2), DataLoader(range(5), 2))
    if pad_evaluation:
        assert sum(fabric.all_gather(ids).numel() for ids in shorter_batch) == 8
        return
    with pytest.raises(ValueError, match=r"one shape.*pad_evaluation=True"):
        for ids in shorter_batch:
            fabric.all_gather(ids)
    with pytest.raises(RankError, match=r"ended on ranks \[1\].*pad_evaluation=True"):
        total = sum(fabric.all_reduce(ids.sum()) for ids in extra_batch)
        fabric.all_reduce(total.long())  # rank 0's last batch would pair with this


@pytest.mark.parametrize("pad_evaluation", [False, True])
def test_a_collective_in_each_evaluation_batch_needs_padding(ranks, pad_evaluation):
    ranks(2).run(ending, collectives_in_each_batch, pad_evaluation)


def evaluates_alone():
    fabric = make_fabric(ROWS)
    model, _ = set_up(fabric, Zoo())
    loader = fabric.setup_dataloaders(DataLoader(Stream(), batch_size=None))

    def evaluate():
        if rank() == 0:
            for batch in loader:
                torch.testing.assert_close(model(batch), Zoo()(batch))

    waits = [
        (fabric.barrier, None),
        (dist.barrier, None),
        (lambda: fabric.broadcast(rank(), 1), 1),
        (lambda: fabric.all_gather(rank()).tolist(), [0, 1]),
        (lambda: fabric.all_reduce(float(rank())).item(), 0.5),
    ]
    for wait, expected in waits:
        evaluate()
        assert wait() == expected
    with fabric.rank_zero_first():
        evaluate()
    evaluate()  # while the other rank goes on to its next run


def test_ranks_that_wait_answer_one_that_evaluates_alone(ranks):
    ranks(2).run(ending, evaluates_alone)


def fails_on_rank_1():
    def loop(fabric):
        model, optimizer = set_up(fabric, Zoo())
        train(fabric, model, optimizer, 1)
        if rank() == 1:
            raise ValueError("on purpose")
        train(fabric, model, optimizer, 1)

    with pytest.raises(ValueError if rank() else RankError, match="on purpose"):
        make_fabric(ROWS).launch(loop)


def test_an_exception_in_a_launched_function_is_raised_on_all_ranks(ranks):
    ranks(2).run(ending, fails_on_rank_1)
    ranks(2).close()  # after an exception, Fabric leaves its patch of DataLoader in place
