"""Offloaded tables of one width, which share a store and its cache."""

import copy
import pickle
import random
import sys
from itertools import cycle
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn

from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.kinds import KINDS
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.rules import AdagradRule
from lightning_shard.optim.table_state import TableState
from lightning_shard.phase import Phases
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.store.build import build_stores
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.table import by_store
from lightning_shard.tensors.waits import read_together
from lightning_shard.weight.showing import show_whole
from tests.models import OPTIMIZERS, assert_same, everywhere, loader, make_trainer, train_plainly
from tests.ranks import SIMULATED, rank
from tests.whole import named

RULE = AdagradRule(lr=0.5, eps=0.1)


def shared_store(heights, factor):
    channel, plans = Channel(Mesh()), {}
    sharded = ShardedModel.attach(nn.ModuleList(nn.Embedding(rows, 3) for rows in heights), KINDS, channel, Phases())
    for table, rows in zip(sharded.tables.values(), heights, strict=True):
        shards = (Shard(0, range(rows), range(3)),)
        options = {"storage": "host", "cache_load_factor": factor, "kernel": "torch"}
        plans[table] = TablePlan(rows=rows, cols=3, sharding="table_wise", shards=shards, **options)
    (store,) = build_stores(plans, channel.mesh, Path(), {})
    for table, plan in plans.items():
        show_whole(table)
        table.bind(plan, [store], channel.mesh)
        table.shard_for_write().normal_()
    return store, list(plans)


def mirrored_bytes(store):
    return sum(mirror.resident.nbytes for mirror in store._cache._mirrors)


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_a_shared_cache_behaves_as_the_tables_behind_it(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    store, tables = shared_store([generator.randint(1, 20) for _ in range(4)], generator.choice([0.1, 0.5, 1.0]))
    state, spans = (
        TableState(torch.optim.Adagrad([x.weight for x in tables])),
        {x: slice(x.start, x.stop) for x in tables},
    )
    state.pack_loose(tables)
    weights = torch.cat([table.shard_for_read() for table in tables])
    sums, reads = torch.zeros_like(weights), dict.fromkeys(tables, 0)

    for _ in range(80):
        table, action = generator.choice(tables), generator.choice(["read", "step", "staged", "edit", "state", "check"])
        span, slots = spans[table], torch.randint(len(weights), (generator.randint(1, 12),))
        if action in ("read", "staged"):
            if action == "staged":
                read_together([store.stage([slots])])
            torch.testing.assert_close(store.read_rows(slots), weights[slots])
            for other in tables:
                reads[other] += len({x for x in slots.tolist() if other.start <= x < other.stop})
        if action in ("step", "staged"):
            block, is_staged = state.blocks[table][0], store.takes_unsummed([slots])
            slots = slots[(slots >= block.span.start) & (slots < block.span.stop)].unique()
            gradients = torch.randn(len(slots), 3)
            if is_staged:
                spared = torch.arange(len(weights))[block.span][::3]  # padding rows, cached or not
                store.sum_and_update(RULE, block, RowGradients(slots, gradients), 1, spared)
                gradients[torch.isin(slots, spared)] = 0
            else:
                store.update_rows(RULE, block, slots - block.span.start, gradients, None)
            store.kernel.update(RULE, [weights, sums], slots, gradients)
        elif action == "edit":
            before = store._cache._row_in.clone()
            table.shard_for_write().add_(1)
            weights[span] += 1
            assert torch.equal(
                store._cache._row_in, before.masked_fill((before >= span.start) & (before < span.stop), -1)
            )
        elif action == "state":
            chosen = generator.sample(tables, generator.randint(1, 4))
            sums[span] = state.of(table)["sum"] = torch.rand(table.local_shape)
            state.pack({other: state.loose(other) for other in (table, *chosen)})
        elif action == "check":
            torch.testing.assert_close([table.shard_for_read(), state.of(table)["sum"]], [weights[span], sums[span]])
        assert mirrored_bytes(store) <= 2 * store._cache.capacity * 3 * 4

    torch.testing.assert_close(torch.cat([state.arrays_for_read(table)["sum"] for table in tables]), sums)
    torch.testing.assert_close(torch.cat([table.shard_for_read() for table in tables]), weights)
    assert {table: count for table, (_, count) in store.take_cache_counts().items()} == reads


def test_each_table_has_its_own_hit_rate():
    store, (first, second, third) = shared_store([10, 10, 10], 0.5)
    store.read_rows(torch.tensor([1, 2, 25]))
    read_together([store.stage([torch.tensor([2, 2, 1, 26])])])
    assert store.take_cache_counts() == {first: (2, 4), second: (0, 0), third: (0, 2)}
    assert set(store.take_cache_counts().values()) == {(0, 0)}


class Padded(L.LightningModule):
    """Its second table may be frozen, or in a group of its own."""

    def __init__(self, odd="", rows=30):
        super().__init__()
        torch.manual_seed(0)
        self.odd, self.tables = odd, nn.ModuleList(nn.Embedding(rows, 8, padding_idx=row) for row in (1, 2, 3, 4))
        self.tables[1].requires_grad_(odd != "frozen")

    def loss(self, ids):
        return torch.cat([table(own) for table, own in zip(self.tables, ids, strict=True)]).sub(1).square().mean()

    def training_step(self, ids):
        return self.loss(ids)

    def validation_step(self, ids):
        self.loss(ids)

    def configure_optimizers(self):
        groups = [{"params": [self.tables[index].weight for index in (0, 2, 3)]}]
        if self.odd == "dense":
            groups.append({"params": [self.tables[1].weight], "weight_decay": 0.1})
        elif self.odd == "apart":
            groups.append({"params": [self.tables[1].weight]})
        elif self.odd != "frozen":
            groups[0]["params"].append(self.tables[1].weight)
        return OPTIMIZERS["adagrad"](groups)


class Alternating(Padded):
    """It keeps an optimizer for each value of `odd`."""

    def __init__(self):
        super().__init__()
        self.kept = {}

    def configure_optimizers(self):
        return self.kept.setdefault(self.odd, super().configure_optimizers())


def padded_batch(rank, step):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.cat([torch.randint(size, (4, 2), generator=generator) for size in (5, 30)], 1)


def assert_caches_as_planned(trainer, count):
    stores, memory = by_store(trainer.strategy.runtime.sharded.tables.values()), trainer.strategy.plan.memory(rank())
    cached = [store for store in stores if store.kind.storage != "device"]
    assert len(cached) == count
    assert sum(store._cache.resident(store._weights).nbytes for store in cached) == memory.cache
    assert sum(map(mirrored_bytes, cached)) <= memory.cache + memory.optimizer_state


class Moving(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 2:
            tables = trainer.strategy.runtime.sharded.tables
            address = tables["tables.0"].address
            trainer.strategy.reshard({"tables.2": {"sharding": "column_wise"}})
            assert tables["tables.0"].address == address


def shared_fits(directory):
    tables, strategy = everywhere("row_wise", storage="host", cache_load_factor=0.6), {"storage_dir": directory}
    cases = [("", "", 1), ("dense", "", 2), ("frozen", "evaluated", 2), ("", "evaluated", 1), ("", "moved", 2)]
    for odd, history, caches in cases:
        with named((odd, history)):
            model, trainer = Padded(odd), make_trainer(tables, strategy, callbacks=[Moving()] * (history == "moved"))
            if history == "evaluated":
                trainer.validate(model, loader(1, padded_batch), verbose=False)
            trainer.fit(model, loader(5, padded_batch))
            assert_caches_as_planned(trainer, caches)
            assert_same(trainer, train_plainly(Padded(odd), 5, padded_batch))

    model, reference, trainers = Alternating(), Alternating(), {odd: make_trainer(tables) for odd in ("", "apart")}
    for odd in ("", "apart", ""):  # the second Trainer moves a table from under the first one's optimizer
        model.odd = reference.odd = odd
        trainers[odd].fit(model, loader(2, padded_batch))
        trainers[odd].fit_loop.max_epochs += 1
        assert_same(trainers[odd], train_plainly(reference, 2, padded_batch))


class Restarting(Padded):
    """It uses Adagrad's sums between steps."""

    def __init__(self, use):
        super().__init__()
        self.use, self.held, self.seen = use, None, []

    def configure_optimizers(self):
        self.optimizer = super().configure_optimizers()
        return self.optimizer

    def loss(self, ids):
        state = self.optimizer.state[self.tables[2].weight]
        if state["step"] > 0:
            self.held = state["sum"].data[1:] if self.held is None else self.held
            with torch.no_grad():
                self.seen.append(USES[self.use](self, state).clone())
        return super().loss(ids)


def halve(model, state):
    state["sum"] *= 0.5
    return state["sum"]


USES = {
    "read": lambda model, state: state["sum"].sum(1),
    "held view": lambda model, state: model.held.mul_(0.5),
    "assign": halve,
    "foreach": lambda model, state: torch._foreach_zero_([state["sum"]])[0],
    "with the weight": lambda model, state: (model.tables[2].weight * state["sum"]).sum(),
    "copy": lambda model, state: copy.deepcopy(state)["sum"],
    "pickle": lambda model, state: pickle.loads(pickle.dumps(state))["sum"],
}


def use_state(directory):
    for use, storage in zip(USES, cycle(["host", "disk"])):
        with named(use):
            trainer = make_trainer(everywhere("table_wise", storage=storage), {"storage_dir": directory})
            trainer.fit(model := Restarting(use), loader(5, padded_batch))
            assert_same(trainer, reference := train_plainly(Restarting(use), 5, padded_batch))
            assert len(model.seen) == 4
            torch.testing.assert_close(model.seen, reference.seen)


def test_optimizer_state_is_current_when_read_and_keeps_what_is_written(ranks, tmp_path):
    ranks(1).run(use_state, tmp_path)


def test_tables_that_are_stepped_alike_share_a_cache_of_the_planned_size(ranks, tmp_path):
    ranks(2, SIMULATED).run(shared_fits, tmp_path)


def leave_a_store(directory):
    for storage in ("host", "disk"):
        trainer = make_trainer(everywhere("table_wise", storage=storage), {"storage_dir": directory})
        trainer.fit(Padded(rows=1000), loader(2, padded_batch))
        table = trainer.strategy.runtime.sharded.tables["tables.2"]
        expected, alias = trainer.strategy.full_state_dict(), table.shard_for_read()
        block = trainer.strategy.runtime.adapters[0].state.blocks[table][0]
        gaps = [array[table.start + 200 : table.stop - 200] for array in (table.store._weights, block.arrays["sum"])]
        gaps[1].fill_(1)
        trainer.strategy.reshard({"tables.2": {"storage": "device"}})
        assert torch.equal(alias, expected["tables.2.weight"])
        del alias
        assert not any(gap.any() for gap in gaps)  # pages that were given back read as zeros
        assert_caches_as_planned(trainer, 1)
        assert_same(trainer, expected, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs madvise")
def test_a_table_that_leaves_a_store_gives_its_memory_back_once_nothing_holds_it(ranks, tmp_path):
    ranks(1).run(leave_a_store, tmp_path)
