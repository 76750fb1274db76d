"""Keyed modules in one process, against an `nn.Embedding` behind a dictionary and against the rules written out."""

import copy
import inspect
import pickle
import random
import sys
import warnings
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.reduction import ForkingPickler

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_shard import KeyedEmbedding, KeyedEmbeddingBag, RowWiseAdagrad, cross_entropy
from lightning_shard.keyed.hashing import GOLDEN, SortedPairs, first_slots
from tests.keyed.models import SPECIAL, as_dict, hashed

pytestmark = pytest.mark.filterwarnings("ignore:.*too small for its keys")
OPTIMIZERS = {
    "sgd": (partial(torch.optim.SGD, lr=0.1), False),
    "momentum": (partial(torch.optim.SGD, lr=0.1, momentum=0.9), False),
    "sparse momentum": (partial(torch.optim.SGD, lr=0.1, momentum=0.9), True),
    "adagrad": (partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.5), True),
    "adam": (partial(torch.optim.Adam, lr=0.1), False),
    "sparse adam": (partial(torch.optim.SparseAdam, lr=0.1), True),
    "row-wise": (partial(RowWiseAdagrad, lr=0.1), True),
    "rprop": (partial(torch.optim.Rprop, lr=0.1), False),
}


@pytest.fixture(autouse=True)
def one_thread():
    """These tensors are tiny, and threads that wait for a busy core make each step many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def step(table, optimizer, *batches):
    optimizer.zero_grad()
    for keys in batches:
        table(torch.as_tensor(keys)).square().sum().backward()
    with torch.sparse.check_sparse_tensor_invariants(False):
        optimizer.step()


def trained(*steps, capacity=32, **options):
    table = KeyedEmbedding(capacity, 4, **options)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    for keys in steps:
        step(table, optimizer, keys)
    return table


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_with_room_it_equals_an_embedding_behind_a_dictionary(name):
    (make, sparse), keys, generator = OPTIMIZERS[name], hashed(torch.arange(60)), torch.Generator().manual_seed(0)
    table = KeyedEmbedding(1000, 5, sparse=sparse)
    plain = nn.Embedding.from_pretrained(table(keys).detach(), freeze=False, sparse=sparse)
    optimizers = make(table.parameters()), make(plain.parameters())
    for _ in range(6):
        ids = torch.randint(60, (2, 3, 4), generator=generator)
        step(table, optimizers[0], *keys[ids])
        step(plain, optimizers[1], *ids)
    torch.testing.assert_close(table(keys), plain.weight)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("has_end", [False, True])
def test_bags_are_called_like_their_namesake(mode, has_end):
    keys, ids = hashed(torch.arange(9)), torch.tensor([3, 2, 2, 8, 0, 1, 2, 5])
    table = KeyedEmbeddingBag(64, 3, mode=mode, padding_key=-1, include_last_offset=has_end)
    weight, offsets = table(keys[:, None]).detach(), torch.tensor([0, 3, 3, 8][: 3 + has_end])
    factors = torch.linspace(0, 1, 8) if mode == "sum" else None
    options = {"mode": mode, "padding_idx": 2, "per_sample_weights": factors, "include_last_offset": has_end}
    torch.testing.assert_close(table(keys[ids], offsets, factors), F.embedding_bag(ids, weight, offsets, **options))
    assert not weight[2].any()
    assert table(keys[:0], offsets[:2] * 0).shape == (2 - has_end, 3)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_evicted_keys_state_does_not_reach_its_successor(name):
    (make, sparse), results = OPTIMIZERS[name], []
    for earlier in (range(32), range(100, 132)):
        table = KeyedEmbedding(32, 4, sparse=sparse)
        optimizer = make(table.parameters())
        for keys in (list(earlier), list(earlier), [777], [777]):
            step(table, optimizer, keys)
        results.append(as_dict(table)[777])
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Rules:
    """What the manual says, one bucket and one key at a time."""

    def __init__(self, buckets, min_count, eviction, max_idle_steps):
        self.min_count, self.is_lfu, self.idle, self.clock = min_count, eviction == "lfu", max_idle_steps or 10**9, 0
        self.slots, self.waiting = [[None] * 32 for _ in range(buckets)], [{} for _ in range(buckets)]

    def step(self, keys):
        counts, self.clock = Counter(keys), self.clock + 1
        buckets = (first_slots(torch.tensor(list(counts)), [len(self.slots)]) // 32).tolist()
        for bucket, slots in enumerate(self.slots):
            own = {key: count for (key, count), at in zip(counts.items(), buckets, strict=True) if at == bucket}
            free = [i for i, slot in enumerate(slots) if not slot or slot[0] not in own]
            free.sort(key=lambda i: (min(slots[i][2], 255) * self.is_lfu, slots[i][1]) if slots[i] else (0, 0))
            for i, slot in enumerate(slots):
                if slot and slot[0] in own:
                    slots[i] = slot[0], self.clock, slot[2] + own.pop(slot[0])
            totals, left = {key: count + self.waiting[bucket].pop(key, 0) for key, count in own.items()}, {}
            for key in sorted(totals, key=lambda key: (-totals[key], int(torch.tensor(key) * GOLDEN))):
                if totals[key] >= self.min_count and free:
                    slots[free.pop(0)] = key, self.clock, totals[key]
                elif self.min_count > 1:
                    left[key] = totals[key]
            self.waiting[bucket] = dict(list((left | self.waiting[bucket]).items())[:32])
            slots[:] = [slot if slot and self.clock - slot[1] <= self.idle else None for slot in slots]

    def keys(self):
        return [slot[0] for slots in self.slots for slot in slots if slot]


@pytest.mark.parametrize("seed", range(12))
def test_it_holds_the_keys_that_the_rules_say(seed):
    draw = random.Random(seed)
    options = {"min_count": 1 + seed % 3, "eviction": ("lru", "lfu")[seed % 2], "max_idle_steps": [None, 2][seed > 5]}
    table, rules = KeyedEmbedding(96, 2, sparse=seed % 4 > 1, **options), Rules(3, **options)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    for number in range(15):
        sizes = [draw.choice([1, 10, 40, 150]) for _ in range(draw.randint(1, 3))]
        batches = [hashed(torch.tensor([draw.randrange(200) + 10 * number for _ in range(n)])) for n in sizes]
        step(table, optimizer, *batches)
        rules.step(torch.cat(batches).tolist())
        assert table.items()[0].tolist() == rules.keys()


@pytest.mark.parametrize("sparse", [False, True])
def test_accumulating_equals_one_large_batch(sparse):
    tables = [KeyedEmbedding(64, 3, min_count=2, sparse=sparse) for _ in range(2)]
    optimizers = [torch.optim.Adagrad(table.parameters(), lr=0.1) for table in tables]
    for keys in torch.randint(150, (8, 4, 25), generator=torch.Generator().manual_seed(0)):
        step(tables[0], optimizers[0], *keys)
        step(tables[1], optimizers[1], keys)
    torch.testing.assert_close(tables[0].state_dict(), tables[1].state_dict())
    assert tables[0].history.tally["evictions"] > 0


def test_a_flood_of_rare_keys_admits_none():
    table = trained(*torch.arange(20_000).view(20, -1), [-5, -5], [-5, -6, -6], min_count=3, capacity=64)
    assert table.items()[0].tolist() == [-5]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_only_a_step_changes_the_table(set_to_none):
    table = trained([1, 2], min_count=1)
    before, optimizer = copy.deepcopy(table.state_dict()), torch.optim.SGD(table.parameters(), lr=0.1)
    with torch.inference_mode():
        table(SPECIAL)
    table(SPECIAL).sum().backward()
    optimizer.zero_grad(set_to_none)
    torch.autograd.grad(table(SPECIAL).sum(), table.weight)
    optimizer.step()
    torch.testing.assert_close(table.state_dict(), before, rtol=0, atol=0)
    step(table, optimizer, [9])
    assert set(as_dict(table)) == {1, 2, 9}


def test_a_closure_admits_too():
    table = KeyedEmbedding(32, 2)
    torch.optim.SGD(table.parameters(), lr=1).step(lambda: table(SPECIAL).sum().backward())
    torch.testing.assert_close(table(SPECIAL), KeyedEmbedding(32, 2)(SPECIAL) - 1)


def test_a_step_keeps_the_arguments_after_its_closure():
    class Scaled(torch.optim.Optimizer):
        def step(self, closure, scale=1):
            closure()
            table.weight.data -= scale * table.weight.grad

    table = KeyedEmbedding(32, 2)
    Scaled(table.parameters(), {}).step(lambda: table(SPECIAL).sum().backward(), 3)
    torch.testing.assert_close(table(SPECIAL), KeyedEmbedding(32, 2)(SPECIAL) - 3)


@pytest.mark.parametrize("stride", [1, 2**40, 2**32, -(2**20), 1000, 0x9E3779B9])
def test_keys_with_structure_spread_evenly(stride):
    loads = torch.bincount(first_slots(torch.arange(64_000) * stride, [1000]) // 32, minlength=1000).float()
    assert 7 < loads.std() < 9  # Poisson's is 8


def test_initial_rows_follow_the_key_the_seed_and_init():
    keys, state = torch.arange(5000) << 40, torch.get_rng_state()
    rows = KeyedEmbedding(32, 10, init="normal(std=0.01)")(keys)
    assert len(rows.unique(dim=0)) == len(keys) and rows.std().item() == pytest.approx(0.01, rel=0.03)
    assert torch.equal(KeyedEmbedding(999, 10, init=partial(nn.init.normal_, std=0.01))(keys.flip(0)), rows.flip(0))
    assert (KeyedEmbedding(32, 10, init="normal(std=0.01)", seed=1)(keys) != rows).float().mean() > 0.99
    assert torch.equal(torch.get_rng_state(), state)


def test_keys_that_share_a_fingerprint_stay_apart():
    keys = torch.tensor([1, 2, 1, 2, 1]) * (pow(GOLDEN, -1, 2**64) - 2**64)  # they scramble to 1 and 2
    groups = SortedPairs(torch.zeros_like(keys), keys, 32)
    assert groups.inverse.tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("capacities", [(352, 384), (640, 700, 1500), (3200,)])
def test_a_larger_capacity_keeps_every_key_of_a_full_table(capacities):
    table = trained(torch.arange(3000), capacity=320)
    expected = as_dict(table)
    for capacity in capacities:
        table, saved = KeyedEmbedding(capacity, 4), table.state_dict()
        table.load_state_dict(saved)
        torch.testing.assert_close(as_dict(table), expected, rtol=0, atol=0)
        assert torch.equal(table(torch.tensor(list(expected))), torch.stack(list(expected.values())))
    assert len(expected) == 320


def test_a_smaller_capacity_keeps_the_best_and_says_how_many_went():
    smaller = KeyedEmbedding(64, 4)
    with pytest.warns(UserWarning, match="keeps 64 keys and drops 136, the least recently"):
        smaller.load_state_dict(trained(torch.arange(200), torch.arange(20), capacity=640).state_dict())
    assert set(range(20)) < set(as_dict(smaller))


def test_optimizer_state_and_candidates_follow_a_new_capacity():
    tables = [KeyedEmbedding(capacity, 4, min_count=2) for capacity in (320, 500)]
    optimizers = [torch.optim.Adam(table.parameters()) for table in tables]
    step(tables[0], optimizers[0], [*range(50), *range(30)])
    tables[1].load_state_dict(tables[0].state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    for table, optimizer in zip(tables, optimizers, strict=True):
        step(table, optimizer, list(range(60)))
    torch.testing.assert_close(as_dict(tables[1]), as_dict(tables[0]))
    assert set(as_dict(tables[1])) == set(range(50))


def test_a_second_optimizer_follows_a_new_capacity_too():
    tables = [KeyedEmbedding(capacity, 4, sparse=True) for capacity in (320, 640)]
    optimizers = [[torch.optim.Adagrad(table.parameters(), lr=0.1) for _ in range(2)] for table in tables]
    for optimizer in optimizers[0]:
        step(tables[0], optimizer, range(50))
    tables[1].load_state_dict(tables[0].state_dict())
    for saved, optimizer in zip(*optimizers, strict=True):
        optimizer.load_state_dict(copy.deepcopy(saved.state_dict()))
    for table, own in zip(tables, optimizers, strict=True):
        for optimizer in own:
            step(table, optimizer, range(60))
    torch.testing.assert_close(as_dict(tables[1]), as_dict(tables[0]))


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "sgd"])
@pytest.mark.filterwarnings("ignore:.*has a capacity of")
def test_an_optimizer_that_was_saved_before_it_followed_a_new_capacity_is_refused(name):
    make, sparse = OPTIMIZERS[name]
    table = KeyedEmbedding(640, 4, sparse=sparse)
    optimizer = make(table.parameters())
    step(table, optimizer, range(20))
    for _ in range(2):  # the first resume takes no step before it saves
        saved = table.state_dict(), optimizer.state_dict()
        table = KeyedEmbedding(320, 4, sparse=sparse)
        optimizer = make(table.parameters())
        table.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    with pytest.raises(ValueError, match="capacity of 320, and its optimizer has state for 640 slots"):
        step(table, optimizer, range(20))


@pytest.mark.parametrize("capacity", [32, 64])
@pytest.mark.parametrize("limit", [3, None])
def test_a_longer_idle_limit_brings_no_forgotten_key_back(capacity, limit):
    saved = trained([1], [2], [3], [3], max_idle_steps=2)
    assert set(as_dict(saved)) == {2, 3}
    table = KeyedEmbedding(capacity, 4, max_idle_steps=limit)
    table.load_state_dict(saved.state_dict())
    torch.testing.assert_close(as_dict(table), as_dict(saved), rtol=0, atol=0)
    step(table, torch.optim.SGD(table.parameters()), [3])
    assert set(as_dict(table)) == {2, 3}  # the earlier limit would have forgotten 2 by now


REFUSED_ON_LOADING = {"embedding_dim": 5, "padding_key": 2, "init": "normal(std=2)", "seed": 1}
FREE_ON_LOADING = {
    "capacity": 64,
    "min_count": 2,
    "eviction": "lfu",
    "max_idle_steps": 50,
    "sparse": True,
    "device": "cpu",
    "dtype": torch.float64,
}


@pytest.mark.parametrize("argument", inspect.signature(KeyedEmbedding).parameters)
def test_loading_under_another_argument_is_refused_or_reads_the_same_rows(argument):
    saved, keys = trained([1], [2], [3], [3], max_idle_steps=2), torch.arange(5)
    value = (REFUSED_ON_LOADING | FREE_ON_LOADING)[argument]
    table = KeyedEmbedding(**{"capacity": 32, "embedding_dim": 4, "max_idle_steps": 2, argument: value})
    if argument in REFUSED_ON_LOADING:
        with pytest.raises(ValueError, match=f"{argument}|width"):
            table.load_state_dict(saved.state_dict())
        assert not as_dict(table)
    else:
        table.load_state_dict(saved.state_dict())
        torch.testing.assert_close(table(keys).float(), saved(keys))


@pytest.mark.parametrize(("saved", "own"), [(0, None), (None, 0), (-1, 7)])
def test_another_padding_key_is_refused_if_the_file_records_one(saved, own):
    state, table = trained([1], padding_key=saved).state_dict(), trained(padding_key=own)
    with pytest.raises(ValueError, match=f"has padding_key={own} and was saved with padding_key={saved}"):
        table.load_state_dict(state)
    table.load_state_dict(state | {"settings": state["settings"][:18]})
    assert set(as_dict(table)) == {1}


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_an_optimizer_that_mixes_rows_is_refused_unless_the_table_is_frozen(name):
    table = trained()
    optimizer = getattr(torch.optim, name)(table.parameters())
    with pytest.raises(ValueError, match=f"cannot be trained by {name}, which mixes rows"):
        step(table, optimizer, [1])
    assert not as_dict(table)
    table.requires_grad_(False).zero_grad()
    optimizer.step()


def test_weight_averaging_is_refused():
    with pytest.raises(ValueError, match="Keyed table 'item' cannot be averaged over time"):
        torch.optim.swa_utils.AveragedModel(nn.ModuleDict({"item": trained()}))
    torch.optim.swa_utils.AveragedModel(nn.Embedding(2, 2))


def test_copies_train_on_their_own():
    table = trained([1, 2])
    for twin in (copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        step(twin, torch.optim.SGD(twin.parameters(), lr=0.1), [3])
        assert (set(as_dict(twin)), set(as_dict(table))) == ({1, 2, 3}, {1, 2})


def test_a_meta_module_takes_a_state_dict_by_assignment():
    table, empty = trained([1, 2]), KeyedEmbedding(32, 4, device="meta")
    empty.load_state_dict(table.state_dict(), assign=True)
    assert torch.equal(empty(SPECIAL), table(SPECIAL))


@pytest.mark.parametrize(
    ("sparse", "change", "cancels"),
    [
        (False, lambda weight: nn.utils.clip_grad_norm_(weight, 1), False),
        (False, lambda weight: nn.utils.clip_grad_value_(weight, 1), False),
        (False, lambda weight: weight.grad.zero_(), True),
        (True, lambda weight: weight.grad.div_(2), False),
        (True, lambda weight: weight.grad.mul_(torch.tensor(0.5)), False),
        (True, lambda weight: setattr(weight, "grad", weight.grad.coalesce()), False),
        (True, lambda weight: weight.grad.zero_(), True),
    ],
)
def test_waiting_keys_are_counted_unless_the_gradient_is_zeroed(sparse, change, cancels):
    table = KeyedEmbedding(32, 4, min_count=2, sparse=sparse)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    table(torch.tensor([1])).sum().backward()
    change(table.weight)
    optimizer.step()
    assert not sparse or not len(table.weight.grad.coalesce().values())  # or SparseAdam would move that row
    step(table, optimizer, [1])
    assert set(as_dict(table)) == (set() if cancels else {1})


def test_a_backward_pass_that_fails_leaves_no_trace():
    table, factor = trained(), torch.ones(1, requires_grad=True).clone()
    factor.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (table(torch.tensor([1, 5])) * factor).sum().backward()
    step(table, torch.optim.SGD(table.parameters(), lr=0.1), [1])
    torch.testing.assert_close(as_dict(table), as_dict(trained([1])))


def test_a_closure_that_runs_many_times_is_one_step():
    table = KeyedEmbedding(32, 4, min_count=2)
    optimizer = torch.optim.LBFGS(table.parameters(), lr=0.1)

    def closure():
        optimizer.zero_grad()
        (loss := table(torch.tensor([1, 1, 2])).square().sum()).backward()
        return loss

    optimizer.step(closure)
    assert (set(as_dict(table)), table.history.clock, int(table.weight.any(1).sum())) == ({1}, 1, 1)


def test_a_sparse_table_trains_in_float16():
    assert set(as_dict(trained([1, 2], [2, 3], sparse=True, dtype=torch.float16))) == {1, 2, 3}


def test_two_modules_may_not_share_a_weight():
    table, bag = trained(), KeyedEmbeddingBag(32, 4)
    bag.weight = table.weight
    with pytest.raises(RuntimeError, match="share a weight"):
        step(table, torch.optim.SGD(table.parameters()), [1])


def test_a_thread_may_copy_and_serve_a_table_while_another_trains():
    served, interval = [trained() for _ in range(200)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as threads:
            training = threads.submit(trained, *torch.arange(30).view(-1, 1))
            while not training.done():
                served.append(copy.copy(served[0]))
                with torch.inference_mode():
                    served[-1](SPECIAL)
    finally:
        sys.setswitchinterval(interval)
    assert len(as_dict(training.result())) == 30


def test_initial_rows_survive_lightnings_empty_init():
    with L.Fabric(accelerator="cpu").init_module(empty_init=True):
        table = KeyedEmbedding(32, 4, init="constant(0.625)")
    assert (table(SPECIAL) == 0.625).all()


def test_a_cast_of_every_tensor_keeps_the_keys():
    assert set(as_dict(trained(SPECIAL).type(torch.float16))) == set(SPECIAL.tolist())


def test_loading_runs_the_users_hooks_first():
    def rename(module, state, *_):
        state.update({name.removeprefix("old_"): state.pop(name) for name in list(state)})

    table = trained()
    table.register_load_state_dict_pre_hook(rename)
    table.load_state_dict({f"old_{name}": x for name, x in trained([1]).state_dict().items()})
    assert set(as_dict(table)) == {1}


def test_a_resized_table_lets_go_of_the_state_dict():
    table, state = trained(capacity=64), trained([1]).state_dict()
    saved = [weakref.ref(x) for x in state.values()]
    table.load_state_dict(state)
    del state
    assert all(x() is None for x in saved)


def test_loading_into_a_meta_module_warns():
    with pytest.warns(UserWarning, match="assign=True"):
        KeyedEmbedding(32, 4, device="meta").load_state_dict(trained().state_dict())


def test_the_padding_key_may_be_unsigned():
    assert not KeyedEmbedding(32, 4, padding_key=2**64 - 1)(torch.tensor([2**64 - 1], dtype=torch.uint64)).any()


@pytest.mark.parametrize("kind", [KeyedEmbedding, KeyedEmbeddingBag])
def test_a_table_that_leaves_the_meta_device_is_empty(kind, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", torch.ones_like)
    assert not as_dict(nn.utils.skip_init(kind, 32, 4))


@pytest.mark.parametrize("kind", [KeyedEmbedding, KeyedEmbeddingBag])
def test_the_gaps_of_a_nested_tensor_hold_no_keys(kind):
    table, starts, lengths = kind(32, 4), torch.tensor([0, 1]), torch.tensor([2, 1])
    rows = table(torch.nested.narrow(torch.arange(6).view(2, 3), 1, starts, lengths, layout=torch.jagged))
    (rows.values() if rows.is_nested else rows).sum().backward()
    torch.optim.SGD(table.parameters()).step()
    assert set(as_dict(table)) == {0, 1, 4}


def test_a_table_that_is_too_small_says_so_once():
    with warnings.catch_warnings(record=True, action="always") as said:
        trained(*torch.arange(400).view(-1, 1))  # each key lives for 32 steps
        assert not said
        trained(*torch.arange(400).view(-1, 20))
    assert ["Raise its `capacity` from 32" in str(warning.message) for warning in said] == [True]


def test_bookkeeping_takes_at_most_24_bytes_a_slot():
    state = KeyedEmbedding(3200, 1, min_count=5).state_dict()
    assert sum(value.nbytes for name, value in state.items() if name != "weight") <= 24 * 3200


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KeyedEmbedding(0, 4), "capacity must be a whole number from 1"),
        (lambda: KeyedEmbedding(1e6, 4), "capacity must be a whole number"),
        (lambda: KeyedEmbedding(8, 4, min_count=256), "min_count must be a whole number from 1 to 255"),
        (lambda: KeyedEmbedding(8, 4, eviction="fifo"), "Choose from: lru, lfu"),
        (lambda: KeyedEmbedding(8, 4, max_idle_steps=0), "max_idle_steps must be a whole number of at least 1"),
        (lambda: KeyedEmbeddingBag(8, 4, mode="min"), "Choose from: sum, mean, max"),
        (lambda: KeyedEmbedding(8, 4)(torch.ones(2)), "int64, int32 or uint64 tensor, not torch.float32"),
        (lambda: KeyedEmbedding(32, 5).load_state_dict(trained().state_dict()), "width must stay"),
        (lambda: trained().load_state_dict(nn.Embedding(32, 4).state_dict()), "no 'slot_keys'"),
        (lambda: KeyedEmbedding(8, 4, device="meta")(SPECIAL), "on the meta device"),
        (lambda: nn.utils.parametrizations.weight_norm(trained())(SPECIAL), "parametrized or pruned"),
        (lambda: trained().load_state_dict({k: v.half() for k, v in trained().state_dict().items()}), "as integers"),
        (lambda: KeyedEmbeddingBag(8, 4)(SPECIAL, torch.tensor([0.5])), "1D Tensor of integers"),
        (lambda: KeyedEmbeddingBag(8, 4, mode="sum")(SPECIAL, SPECIAL[:0], torch.ones(9)), "same shape"),
        (lambda: cross_entropy(torch.ones(1, 4), trained(), torch.tensor([0])), r"items\(\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()


def test_a_copy_or_a_spawned_rank_has_a_clock_of_its_own():
    table = KeyedEmbedding(32, 2)
    copies = [pickle.loads(ForkingPickler.dumps(table.history)), copy.deepcopy(table.share_memory()).history]
    table.set_items(torch.tensor([1]), torch.ones(1, 2))
    assert [history.clock for history in (table.history, *copies)] == [1, 0, 0]
