"""Resharding during a fit."""

import random
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist

from lightning_shard import RankError, Rebalance, Reshard
from lightning_shard.reshard import transfer
from tests.memory import Large, ids_below, private_bytes
from tests.models import SHARDINGS, Zoo, assert_same, everywhere, fit, loader, make_trainer, train_plainly
from tests.ranks import Ranks, rank, world

NAMES = ["user", "item", "bias", "bags.tags", "bags.history"]


def random_layout(generator, optimizer):
    sharding = generator.choice(SHARDINGS)
    if sharding == "data_parallel":
        return {"sharding": sharding}
    count = 1 if sharding == "table_wise" else generator.randint(1, 4)
    storage = generator.choice(["device", "device", "host", "host" if optimizer == "adamw" else "disk"])
    return {"sharding": sharding, "ranks": generator.sample(range(4), count), "storage": storage}


def random_chain(directory, optimizer, seed):
    generator = random.Random(seed)
    at = {
        step: {name: random_layout(generator, optimizer) for name in generator.sample(NAMES, generator.randint(1, 5))}
        for step in range(8)
    }
    with mock.patch.object(transfer, "BUFFER_BYTES", 3000):  # several pieces, even for these small tables
        trainer = fit(Zoo(optimizer), None, 8, strategy={"storage_dir": directory}, callbacks=[Reshard(at)])
    assert_same(trainer, train_plainly(Zoo(optimizer), 8))
    assert all(trainer.strategy.plan.tables[name].sharding == last["sharding"] for name, last in at[7].items())


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "adamw", "row_wise"])
def test_random_chains_of_layouts_equal_no_reshard(ranks, tmp_path, optimizer, seed):
    ranks(4).run(random_chain, tmp_path, optimizer, f"{optimizer}{seed}")


class Scheduled(Zoo):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Watch(L.Callback):
    def __init__(self, name):
        self.name, self.shards, self.objects = name, [], set()

    def on_train_batch_end(self, trainer, *_):
        self.shards.append([(shard.rank, len(shard.cols)) for shard in trainer.strategy.plan.tables[self.name].shards])
        self.objects.add((trainer.optimizers[0], trainer.strategy.model, trainer.lr_scheduler_configs[0].scheduler))


def columns_move():
    chain = [[0, 1], [1, 2], [0], [0, 1, 2, 3], [3, 1, 0], [2]]
    at = {step: {"bags.tags": {"ranks": ranks}} for step, ranks in enumerate(chain)}
    watch = Watch("bags.tags")
    trainer = fit(Scheduled("adamw"), everywhere("column_wise"), 6, callbacks=[Reshard(at), watch])
    assert_same(trainer, train_plainly(Scheduled("adamw"), 6))
    assert [[rank for rank, _ in shards] for shards in watch.shards] == chain
    assert [cols for _, cols in watch.shards[4]] == [3, 3, 2]
    assert len(watch.objects) == 1


def test_column_shards_change_in_number_under_one_optimizer_scheduler_and_ddp(ranks):
    ranks(4).run(columns_move)


def whole_state(trainer):
    """Every table's weight and state arrays, read straight from the shards."""
    own = {}
    for name, table in trainer.strategy.runtime.sharded.tables.items():
        with trainer.strategy.local_shards():
            arrays = {"weight": table.weight.data, **trainer.optimizers[0].state[table.weight]}
        for key, array in arrays.items():
            own[name, key] = torch.zeros(table.rows, table.cols) if array.dim() else array / world()
            if table.shard and array.dim():
                own[name, key][table.shard.rows.start : table.shard.rows.stop, table.shard.cols] = array
            dist.all_reduce(own[name, key])
    return own


def only_what_changes_owner_moves():
    trainer = fit(Zoo("adamw"), everywhere("row_wise"))
    strategy, before = trainer.strategy, whole_state(trainer)
    others = {name: table for name, table in strategy.plan.tables.items() if name != "item"}
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as calls:
        result = strategy.reshard({"item": {"sharding": "table_wise", "ranks": [0]}})
    lower_half = 26 * 64 * 4 * 3  # rows, columns, bytes, and the weight with Adam's two arrays
    assert (result.bytes_moved, result.tables, result.deferred) == (lower_half, ("item",), False)
    assert result.seconds > 0
    assert sum(call.args[1].nbytes for call in calls.call_args_list) == (lower_half if rank() else 0)
    assert others.items() <= strategy.plan.tables.items()
    assert strategy.reshard({"item": {"storage": "host"}}).bytes_moved == 0
    assert [shard.rank for shard in strategy.plan.tables["item"].shards] == [0]
    strategy.reshard(everywhere("column_wise", storage="device"))
    torch.testing.assert_close(whole_state(trainer), before, atol=0, rtol=0)


def test_state_moves_bit_for_bit_and_only_between_owners(ranks):
    ranks(2).run(only_what_changes_owner_moves)


class Asks(L.Callback):
    def __init__(self, ask):
        self.ask, self.shardings = ask, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 1:
            self.ask(trainer.strategy)

    def on_train_batch_end(self, trainer, *_):
        self.shardings.append(trainer.strategy.plan.tables["item"].sharding)


def inside_a_window():
    def ask(strategy):
        assert strategy.reshard({"item": {"sharding": "column_wise"}}).deferred

    asks = Asks(ask)
    trainer = fit(Zoo(), everywhere("row_wise"), 6, callbacks=[asks], accumulate_grad_batches=3)
    assert asks.shardings == ["row_wise"] * 3 + ["column_wise"] * 3
    assert_same(trainer, train_plainly(Zoo(), 6, accumulate=3))


def test_a_reshard_waits_for_the_end_of_an_accumulation_window(ranks):
    ranks(2).run(inside_a_window)


def refusals(directory):
    def ask(strategy):
        with pytest.raises(ValueError, match="rank 5"):
            strategy.reshard({"item": {"ranks": [5]}})
        with pytest.raises(ValueError, match="ranks differ in the new place of table 'item'"):
            strategy.reshard({"item": {"sharding": "table_wise", "ranks": [rank()]}})
        with pytest.raises((ValueError, RankError), match="matches no table"):
            strategy.reshard({"item" if rank() else "itme": {"sharding": "column_wise"}})
        with (
            mock.patch("os.posix_fallocate", side_effect=[None, OSError(28, "full") if rank() else None]),
            pytest.raises((OSError, RankError), match="Cannot reserve"),
        ):
            strategy.reshard({"item": {"storage": "disk"}})

    asks = Asks(ask)
    trainer = fit(Zoo(), everywhere("row_wise"), strategy={"storage_dir": directory}, callbacks=[asks])
    assert asks.shardings == ["row_wise"] * 4
    assert_same(trainer, train_plainly(Zoo()))

    trainer = fit(Large(100_000), everywhere("row_wise"), 1, ids_below(9), {"memory_per_rank": "40MiB"})
    with pytest.raises(ValueError, match="the old and the new shards at once"):
        trainer.strategy.reshard(everywhere("column_wise"))

    trainer = make_trainer(callbacks=[Reshard({1: everywhere("row_wise"), 900: {"item": {"ranks": [7]}}})])
    with pytest.raises(ValueError, match=r"Reshard at step 900: .*rank 7"):
        trainer.fit(Zoo(), loader(4))
    assert trainer.global_step == 0


def test_an_impossible_reshard_raises_everywhere_and_leaves_the_old_layout_training(ranks, tmp_path):
    ranks(2).run(refusals, tmp_path)


def memory_is_returned():
    trainer = fit(Large(100_000, count=4), everywhere("table_wise", ranks=[0]), 2, ids_below(9))
    before, planned = private_bytes(), trainer.strategy.plan.memory(rank()).total
    gc_is_off = mock.patch("gc.collect")
    trainer.strategy.reshard({"tables.[01]": {"sharding": "table_wise", "ranks": [1]}})
    with gc_is_off:
        change = private_bytes() - before
    expected = trainer.strategy.plan.memory(rank()).total - planned
    assert change == pytest.approx(expected, rel=0.1), (change, expected)


def test_a_rank_gives_up_the_memory_of_shards_that_left():
    with Ranks(2) as fresh:  # what earlier tests have left in a rank may be freed at any time
        fresh.run(memory_is_returned)


def resumed(directory):
    at = {1: {"item": {"sharding": "column_wise"}}, 2: everywhere("table_wise"), 3: {"user": {"ranks": [1, 0]}}}
    first = fit(Zoo(), everywhere("row_wise"), 2, callbacks=[Reshard(at)])
    first.save_checkpoint(directory / "half.ckpt")
    second = make_trainer(everywhere("row_wise"), max_epochs=2, callbacks=[Reshard(at), asks := Asks(lambda _: None)])
    with mock.patch.object(second.strategy, "reshard", wraps=second.strategy.reshard) as reshard:
        second.fit(Zoo(seed=9), loader(2, first=2), ckpt_path=directory / "half.ckpt")
    assert [list(call.args[0]) for call in reshard.call_args_list] == [["*"], ["user"]]
    assert asks.shardings == ["table_wise"] * 2
    assert_same(second, train_plainly(Zoo()))

    third = make_trainer(everywhere("row_wise"))
    third.fit(Zoo(), loader(2), ckpt_path=directory / "half.ckpt")
    assert third.strategy.plan.tables == first.strategy.plan.tables


def test_a_resumed_schedule_neither_repeats_nor_skips_an_entry(ranks, tmp_path):
    ranks(2).run(resumed, tmp_path)


class Busy(Large):
    def __init__(self, count):
        super().__init__(20_000, count=count)
        torch.manual_seed(0)
        self.head.reset_parameters()


def skewed(rank, step):
    """Ids sorted by frequency: nearly all are in the first tenth of the rows."""
    return (torch.rand(4096, generator=torch.Generator().manual_seed(10 * step + rank)) ** 4 * 6000).long()


def rebalanced(count, tables):
    results = []
    for callbacks in ([], [Rebalance(every_n_steps=3, horizon=1000)]):
        strategy = {"log_traffic": True}
        trainer = fit(Busy(count), tables, 16, skewed, strategy, callbacks=callbacks, log_every_n_steps=4)
        results.append((trainer.strategy.full_state_dict(), trainer.callback_metrics))
    (still, before), (moved, after) = results
    torch.testing.assert_close(moved, still, atol=1e-5, rtol=0)
    assert before["sharding/busiest_rank_share"] == 1
    assert after["sharding/busiest_rank_share"] < 0.6
    assert after["sharding/imbalance"] < 1.1
    assert after["sharding/rebalance_moves"] == 1


def test_rebalance_spreads_busy_tables_once(ranks):
    ranks(2).run(rebalanced, 4, everywhere("table_wise", ranks=[0]))


def test_rebalance_evens_out_ids_sorted_by_frequency(ranks):
    ranks(2).run(rebalanced, 1, everywhere("row_wise"))


def rebalance_resumed(directory):
    tables, counted = everywhere("table_wise", ranks=[0]), Rebalance(every_n_steps=4, horizon=1000)
    fit(Busy(2), tables, 3, skewed, callbacks=[counted]).save_checkpoint(directory / "counting.ckpt")
    assert counted.state_dict()["totals"]["tables.0"][0] == 3 * 2 * 4096
    again = Rebalance(every_n_steps=4, horizon=1000)
    trainer = make_trainer(tables, max_epochs=2, callbacks=[again])
    trainer.fit(Busy(2), loader(2, skewed, first=3), ckpt_path=directory / "counting.ckpt")
    assert (again.moves, again.state_dict()["last_step"]) == (1, 4)

    unrepaid = Rebalance(every_n_steps=2, horizon=1)
    fit(Busy(2), tables, 5, skewed, callbacks=[unrepaid])
    assert unrepaid.moves == 0


def test_rebalance_keeps_its_counts_across_a_resume_and_moves_only_when_repaid(ranks, tmp_path):
    ranks(2).run(rebalance_resumed, tmp_path)
