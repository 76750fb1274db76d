"""Wherever a failure strikes, every rank ends soon, and every checkpoint on disk is whole and of one step."""

import os
import random
import zlib

import pytest

from tests.ranks import Ranks
from tests.trainer.helpers import quick_and_slow
from tests.trainer.injection import FAULTS, ON_RANK_0, PHASES, Case, run_case

SEED = int(os.environ.get("INJECTION_SEED", 0))


@pytest.fixture(scope="module")
def pool():
    """Of its own, since many cases close the connections."""
    with Ranks(2) as ranks:
        yield ranks


def drawn_case(phase, everyone):
    draw = random.Random(zlib.crc32(f"{SEED} {phase} {everyone}".encode()))
    victims = (0, 1) if everyone else (0,) if phase.endswith(ON_RANK_0) else (draw.randrange(2),)
    return Case(phase, draw.choices(FAULTS, weights=[3, 3, 1, 1])[0], victims)


def sweep():
    """Every fourth phase is a quick case, on one rank and on all in turn."""
    phases = [phase for own in PHASES.values() for phase in own]
    for index, phase in enumerate(phases):
        for everyone, ranks in ((False, "one rank"), (True, "all ranks")):
            is_quick = index % 8 == (5 if everyone else 1)
            yield pytest.param(phase, everyone, id=f"{phase}-{ranks}", marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("phase", "everyone"), list(sweep()))
def test_a_failure_at_any_phase_of_a_step_a_reshard_or_a_save(pool, tmp_path, phase, everyone):
    run_case(pool, drawn_case(phase, everyone), tmp_path)


@pytest.mark.parametrize("number", quick_and_slow(range(12), [1, 2]))
def test_an_exception_at_any_call_at_all(pool, tmp_path, number):
    draw = random.Random(1000 * SEED + number)
    run_case(pool, Case(draw.randrange(CALLS), draw.choice(FAULTS[:2]), draw.choice([(0,), (1,), (0, 1)])), tmp_path)


CALLS = 6000  # of the package's functions, about as many as the fourth batch makes


@pytest.mark.parametrize("victims", [(0,), (1,), (0, 1)])
def test_ctrl_c_during_backward_lets_the_batch_end_and_saves_it(pool, tmp_path, victims):
    endings, steps = run_case(pool, Case("in_backward", "SIGINT", victims), tmp_path)
    assert (endings, steps["last.ckpt"]) == (("SystemExit: 1",) * 2, 4)


def test_a_reshard_that_fails_on_all_ranks_is_undone_and_the_step_before_it_is_saved(pool, tmp_path):
    endings, steps = run_case(pool, Case("lightning_shard.reshard.transfer.exchange", "error", (0, 1)), tmp_path)
    assert (endings, steps["last.ckpt"]) == (("ValueError: no luck",) * 2, 3)


@pytest.mark.parametrize("phase", ["lightning_shard.store.base.RowStore.sum_and_update", "lr_scheduler_step"])
def test_ranks_that_all_fail_partway_through_a_step_save_nothing(pool, tmp_path, phase):
    endings, steps = run_case(pool, Case(phase, "error", (0, 1)), tmp_path)
    assert endings == ("ValueError: no luck",) * 2
    assert set(steps.values()) == {2}


@pytest.mark.parametrize(
    "phase", ["lightning_shard.optim.partition.Partition.narrow", "lightning_shard.reshard.transfer.count_turns"]
)
def test_one_rank_alone_is_held_to_the_same(tmp_path, phase):
    with Ranks(1) as alone:
        _, steps = run_case(alone, Case(phase, "KeyboardInterrupt", (0,)), tmp_path)
    assert steps["last.ckpt"] == (2 if phase.endswith("narrow") else 3)


def test_ranks_that_wait_for_each_other_are_freed_as_well(tmp_path):
    with Ranks(4) as four:
        endings, _ = run_case(four, Case("in_backward", "error", (2,)), tmp_path)
    assert all("Rank 2 failed with ValueError: no luck" in ending for ending in endings), endings


@pytest.mark.gpu
@pytest.mark.parametrize(
    "phase",
    [
        "in_backward",
        "lightning_shard.lookup.messages.ServedRoute.answer",
        "on_before_optimizer_step",
        "lightning_shard.reshard.transfer.count_turns",
    ],
)
def test_a_failure_on_cuda(gpus, tmp_path, phase):
    endings, _ = run_case(gpus, Case(phase, "error", (gpus.size - 1,)), tmp_path)
    assert all("no luck" in ending or "out of step" in ending for ending in endings), endings
