"""One rank reads a table while the others go on to a collective of the user's."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_shard.comm import connections
from lightning_shard.comm.collective_counts import CollectiveCounter, Counts
from lightning_shard.weight.remote.requests import Reduce
from tests.models import assert_same, fit, train_plainly
from tests.ranks import SIMULATED, Hardware, Ranks, rank
from tests.whole import Recommender, batch_of, calling

ROW_WISE = {"*": {"sharding": "row_wise"}}
GLOO = Hardware()
LONG = 0.8  # seconds: more than twice what an impatient rank waits


@contextmanager
def impatient():
    with mock.patch.object(connections, "_POLL", 0.02):
        yield


def read(module):
    return float(module.item.weight.detach().norm())


def fit_with(hook):
    with impatient():
        return fit(Recommender(), ROW_WISE, 1, batch_of, callbacks=[calling(on_train_batch_end=hook)])


def is_answered(hook):
    """`hook` puts what rank 0 reads in `seen`."""
    trainer, reference = fit_with(hook), train_plainly(Recommender(), 1, batch_of)
    assert_same(trainer, reference)
    assert trainer.lightning_module.seen == ([pytest.approx(read(reference))] if rank() == 0 else [])


def reads_beside_a_pending_collective(is_own_group, pause):
    group = dist.new_group() if is_own_group else None

    def hook(module):
        if rank() == 0:
            module.seen.append(read(module))
        work = dist.all_reduce(total := torch.ones(3), group=group, async_op=True)
        time.sleep(pause * rank())
        module.trainer.strategy.barrier()
        work.wait()
        assert total.tolist() == [2, 2, 2]

    is_answered(hook)
    if is_own_group:
        dist.destroy_process_group(group)


@pytest.mark.parametrize(("is_own_group", "pause"), [(False, 0), (False, LONG), (True, LONG)])
def test_a_read_beside_a_pending_gloo_collective_is_answered(ranks, is_own_group, pause):
    ranks(2, GLOO).run(reads_beside_a_pending_collective, is_own_group, pause)


def reads_while_the_others_wait_for_each_other():
    group = dist.new_group([1, 2])

    def hook(module):
        if rank() == 0:
            module.seen.append(read(module))
        else:
            time.sleep(LONG * (rank() - 1))
            dist.barrier(group)

    is_answered(hook)
    if rank():
        dist.destroy_process_group(group)


def test_a_read_waits_for_ranks_that_are_slow_in_a_group_without_the_reader(ranks):
    ranks(3).run(reads_while_the_others_wait_for_each_other)


def is_slow_in_its_own_part():
    run = Reduce.run

    def slowly(*args):
        time.sleep(LONG * (rank() == 0))
        return run(*args)

    with mock.patch.object(Reduce, "run", slowly):
        is_answered(lambda module: rank() == 0 and module.seen.append(read(module)))


def test_a_read_may_take_long_on_the_rank_that_makes_it(ranks):
    ranks(2).run(is_slow_in_its_own_part)


def test_sends_and_collectives_around_a_meeting_put_no_rank_ahead():
    other = Counts(1, {"0": 5}, {"0": 1})
    assert Counts(1, {"0": 6, "1": 9}, {"0": 2, "1": 9}).ahead_of(other) == ["0"]
    assert Counts(1, {"0": 6}, {"0": 1}).ahead_of(other) == []
    assert Counts(1, {"0": 5}, {"0": 2}).ahead_of(other) == []


# The rest break the connections, so each has ranks of its own.


def reads_in_vain(is_own_group, wait):
    group = dist.new_group() if is_own_group else None

    def hook(module):
        if rank() == 0:
            read(module)
        work = dist.all_reduce(torch.ones(3), group=group, async_op=wait != "blocking")
        if wait == "later":
            work.wait()

    if is_own_group and wait == "never":  # as if the user's group were NCCL's
        mock.patch.object(CollectiveCounter, "stalls_device", lambda _, name: name == group.group_name).start()
    fit_with(hook)


HOPELESS = {
    "a pending NCCL collective": (SIMULATED, False, "never"),
    "a pending NCCL collective on the user's group": (GLOO, True, "never"),
    "a wait for an asynchronous collective": (GLOO, False, "later"),
    "a blocking collective on the user's group": (GLOO, True, "blocking"),
}


@pytest.fixture(scope="module")
def outcomes():
    def run(case):
        with Ranks(2, case[0]) as pool:
            return pool.outcomes(reads_in_vain, *case[1:], seconds=60)  # less than any timeout that the ranks have

    with ThreadPoolExecutor(len(HOPELESS)) as threads:
        return dict(zip(HOPELESS, threads.map(run, HOPELESS.values()), strict=True))


@pytest.mark.parametrize("case", HOPELESS)
def test_a_read_that_cannot_be_answered_raises_on_every_rank_with_its_line(outcomes, case):
    line = read.__code__.co_firstlineno + 1
    for _, text in outcomes[case]:
        assert f"Rank 0 uses a sharded table at {__file__}:{line} " in text, text
