"""The numba and fbgemm kernels against the torch kernel, on seeded gradients that have not been summed."""

import errno
import multiprocessing
import random
import sys
from functools import partial
from unittest import mock

import pytest
import torch

from lightning_shard.keyed.compiled import CompiledIndex
from lightning_shard.keyed.hashing import SortedPairs, first_slots
from lightning_shard.keyed.index import KeyIndex, Member, SeenKeys
from lightning_shard.keyed.policy import History, Policy
from lightning_shard.optim.rules import AdagradRule, AdamRule, RowWiseAdagradRule, SgdRule
from lightning_shard.plan.placement import BUCKET
from lightning_shard.store.kernels import KERNELS, compiled
from lightning_shard.store.kernels.gradients import RowGradients
from tests.models import Zoo, assert_same, fit, train_plainly
from tests.ranks import CPU, Ranks

ADAM = partial(AdamRule, betas=(0.8, 0.9), step=3, weight_decay=0.1)
RULES = [SgdRule, AdagradRule, RowWiseAdagradRule, ADAM, partial(ADAM, decoupled=True, amsgrad=True)]


def work(kernel, seed, widths=(1, 5, 16, 37, 64, 127), dtypes=(torch.float32, torch.float64)):
    draw, kernel = random.Random(seed), KERNELS[kernel]()
    torch.manual_seed(seed)
    width, dtype, count, bags = (
        draw.choice(widths),
        draw.choice(dtypes),
        draw.choice([1, 30, 9000]),
        draw.choice([1, 50]),
    )
    rule, origin = RULES[seed % len(RULES)](lr=0.1, eps=1e-2, maximize=seed % 3 == 0), draw.choice([0, 5_000_000])
    arrays = [torch.rand((3000, width)[:dims], dtype=dtype) for dims in (2, *rule.state_layout.values())]
    slots, sources = (torch.rand(count) ** 4 * 3000).long(), torch.randint(bags, (count,)).sort().values
    weights, rows = torch.rand(count, dtype=dtype) if seed % 2 else None, torch.randn(bags, width, dtype=dtype) / 30
    kernel.sum_and_update(rule, arrays, origin, RowGradients(slots + origin, rows, sources, weights), 0.5)
    groups = kernel.group(kernel.sort(slots + origin, 3000 + origin))
    reads = [kernel.read(arrays[0], slots), kernel.read(arrays[0], slots, torch.tensor([0, 0, count // 2]), weights)]
    sums = kernel.sum(groups, rows, sources, weights, 0.25)
    marks, order = torch.zeros(3000, dtype=torch.uint8), kernel.sort(slots, 3000)
    kernel.mark(marks, RowGradients(slots, rows, sources, None, order if seed % 4 else None), 2)
    ids = torch.tensor([0, 4, draw.choice([0, 6, 7, -1, -(2**63), 2**63 - 1]), 6])
    keys = kernel.shift_ids(ids, ((2, 0, 2), (5, 1, 7), (origin, 0, 20)))
    assert (keys.tolist() == [origin, origin + 4, ids[2] + 20, 26]) if 0 <= ids[2] < 7 else keys is None
    squares = kernel.sum_squares(arrays[0])
    return [*arrays, *reads, marks, squares, sums, groups.keys, groups.order, groups.offsets, groups.inverse]


def agree(kernel, seeds, threads=1, **options):
    torch.set_num_threads(threads)
    with mock.patch.object(compiled, "_VALUES_A_THREAD", 8):
        for seed in seeds:
            torch.testing.assert_close(
                work(kernel, seed, **options), work("torch", seed, **options), rtol=2e-4, atol=2e-5
            )
    torch.set_num_threads(1)


@pytest.mark.numba
@pytest.mark.parametrize("threads", [1, 3])
def test_numba_agrees_with_torch(ranks, threads):
    ranks(1, CPU).run(agree, "numba", range(60), threads)


@pytest.mark.fbgemm
def test_fbgemm_agrees_with_torch(ranks):
    ranks(1).run(agree, "fbgemm", range(30), widths=(4, 64), dtypes=(torch.float32,))


def steps_of_an_index(kind, seed):
    """Two crowded tables of two buckets each, whose clocks differ."""
    draw, results = random.Random(seed), []
    torch.manual_seed(seed)
    policy = Policy(draw.choice([1, 3]), draw.choice(["lru", "lfu"]), draw.choice([None, 2]))
    arrays = {name: torch.zeros(4 * BUCKET, dtype=dtype) for name, dtype in policy.layout.items()}
    members = [Member(0, 5, History((2,))), Member(2 * BUCKET, -7, History((2,), clock=9))]
    index, width = kind(arrays, policy, members, torch.randn(8, 4, 2)), draw.choice([1, 5, 8])
    for _ in range(10):
        count = draw.choice([0, 1, 60, 900])
        keys = torch.randint(-150, 150, (count,)) * draw.choice([1, 1, 1 << 55])
        pairs = SortedPairs(first_slots(keys, (2,)) + torch.randint(2, (count,)) * 2 * BUCKET, keys, 4 * BUCKET)
        firsts, keys = pairs.keys, pairs.raw
        seen = SeenKeys(firsts, keys, torch.randint(1, 4, keys.shape), index.find(firsts, keys))
        targets, rows = index.assign(seen), torch.zeros(len(keys), width)
        index.write_initial_rows(rows, torch.randperm(len(keys)), firsts, keys)
        index.record(seen, targets)
        for member in members:
            member.history.clock += 1
        results.append([seen.slots, targets, rows])
    return results, arrays


def indexes_agree():
    for seed in range(30):
        torch.testing.assert_close(*(steps_of_an_index(x, seed) for x in (CompiledIndex, KeyIndex)), rtol=0, atol=0)


@pytest.mark.numba
def test_the_compiled_index_agrees_with_torchs(ranks):
    ranks(1, CPU).run(indexes_agree)


def in_threads():
    out = torch.zeros(64)
    with mock.patch.object(torch, "get_num_threads", lambda: 2):
        compiled.run(lambda first, stop: out.numpy()[first:stop].fill(1), 64, 1 << 20)
    assert out.all()


def after_a_fork():
    in_threads()
    child = multiprocessing.get_context("fork").Process(target=in_threads)
    child.start()
    child.join(20)
    child.kill()
    return child.exitcode


@pytest.mark.numba
def test_its_threads_work_after_a_fork(ranks):
    assert ranks(1, CPU).run(after_a_fork) == [0]


@pytest.mark.numba
def test_it_compiles_where_no_cache_can_be_written():
    def without_a_file(value):
        return value + 1

    without_a_file.__code__ = without_a_file.__code__.replace(co_filename="/nowhere/loops.py")
    assert compiled.loops().compiled(without_a_file)(1) == 2


def add_one(value):
    return value + 1


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives `add_one` as a new process would have it, with its cache in `tmp_path`."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    return partial(compiled.loops().compiled, add_one)


def is_cached(start):
    loop = start()
    assert (loop(1), loop(0.5)) == (2, 1.5)
    return not loop.stats.cache_misses


@pytest.mark.numba
def test_it_compiles_on_a_full_disk(start):
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert not is_cached(start)


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.numba
def test_a_damaged_cache_is_replaced(start, tmp_path, files):
    assert not is_cached(start)
    for path in tmp_path.rglob(files):
        path.write_bytes(b"")
    assert [is_cached(start), is_cached(start)] == [False, True]


@pytest.mark.numba
def test_cached_code_for_other_types_is_not_run(start, tmp_path):
    assert not is_cached(start)
    for_integers, for_floats = sorted(tmp_path.rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())  # as when two ranks take the same name
    assert [is_cached(start), is_cached(start)] == [False, True]


@pytest.mark.numba
def test_cached_code_of_other_sources_is_not_run(start):
    with mock.patch("lightning_shard.store.kernels.caching._version", lambda folder: "earlier"):
        assert not is_cached(start)
    assert [is_cached(start), is_cached(start)] == [False, True]


@pytest.mark.numba
def test_numba_is_not_used_with_its_compiler_off(monkeypatch):
    assert compiled.numba_problem() is None
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    assert "NUMBA_DISABLE_JIT" in compiled.numba_problem.__wrapped__()


def without_numba():
    sys.modules["numba"] = None
    sys.modules.pop(compiled.loops().__name__)
    compiled.loops.cache_clear()
    compiled.numba_problem.cache_clear()
    trainer = fit(Zoo())
    assert_same(trainer, train_plainly(Zoo()))
    with pytest.raises(RuntimeError, match=r"kernel='numba' cannot be used.*pip install numba"):
        fit(Zoo(), strategy={"kernel": "numba"})
    return {table.kernel for table in trainer.strategy.plan.tables.values()}


def kernels_chosen():
    return {table.kernel for table in fit(Zoo(), steps=1).strategy.plan.tables.values()}


@pytest.mark.numba
def test_auto_takes_numba_if_it_is_installed(ranks):
    assert ranks(1, CPU).run(kernels_chosen) == [{"numba"}]
    with Ranks(1, CPU) as fresh:
        assert fresh.run(without_numba) == [{"torch"}]
