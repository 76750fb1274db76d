"""Sharded keyed tables hold the keys and rows of the plain module in one process."""

import copy
import warnings
from dataclasses import replace
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_shard import KeyedEmbedding, Rebalance, Reshard, consolidate
from lightning_shard.plan import rebalance
from lightning_shard.plan.demand import Demand
from lightning_shard.plan.draft import DraftPlan, Job
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.placement import TablePlan
from lightning_shard.plan.planner import DoesNotFitError, make_plan
from lightning_shard.plan.specs import Cluster, TableSpec
from lightning_shard.plan.splitting import cut
from lightning_shard.reshard.relocation import check_room
from tests.keyed.models import Keyed, as_dict, crowded, keyed_batch
from tests.models import Batches, assert_same, everywhere, fit, loader, make_trainer, train_plainly
from tests.ranks import rank, world
from tests.whole import calling, named

ROW_WISE = everywhere("row_wise")
PLANS = {
    "auto": None,
    "row_wise": ROW_WISE,
    "table_wise": everywhere("table_wise"),
    "host": everywhere("row_wise", storage="host", cache_load_factor=0.2),
}
MODELS = {
    "lru": {},
    "lfu, counted, sparse": {"eviction": "lfu", "min_count": 2, "sparse": True, "optimizer": "row_wise"},
    "idle keys, dense updates": {"max_idle_steps": 2, "optimizer": "adamw", "mode": "max"},
    "overflowing": {"capacity": 32, "mode": "sum", "optimizer": "momentum"},
}


def compare(tables, steps=6, accumulate=1, before_step=None, callbacks=(), trainer=None, **model):
    with crowded():
        reference = train_plainly(Keyed(**model), steps, keyed_batch, accumulate=accumulate, before_step=before_step)
        options = {"accumulate_grad_batches": accumulate, "callbacks": list(callbacks)} | (trainer or {})
        trainer = fit(Keyed(**model), tables, steps, keyed_batch, **options)
    assert_same(trainer, reference, 5e-5)
    return trainer, reference


@pytest.mark.parametrize(
    ("size", "plans"),
    [
        (1, ["auto"]),
        (2, ["host"]),
        pytest.param(2, PLANS, marks=pytest.mark.slow),
        pytest.param(3, ["row_wise"], marks=pytest.mark.slow),
    ],
)
def test_every_plan_equals_one_process(ranks, size, plans):
    ranks(size).run(run_plans, list(plans))


def run_plans(plans):
    for number, plan in enumerate(plans):
        for index, (name, model) in enumerate(MODELS.items()):
            with named((plan, name)):
                _, reference = compare(PLANS[plan], accumulate=1 + (number + index) % 2, **model)
            assert name != "lru" or world() == 1 or reference.item.history.tally["evictions"]


def test_clipping_penalties_hooks_and_learned_weights(ranks):
    ranks(2).run(run_gradients)


def weighted(model, batch):
    factors = model.head.bias.expand(batch["item"].shape)
    return model.tags(batch["item"], per_sample_weights=factors).square().mean()


def run_gradients():
    def clip(model, _):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    compare(ROW_WISE, accumulate=2, before_step=clip, trainer={"gradient_clip_val": 0.1})
    compare(ROW_WISE, accumulate=2, extra=lambda model, _: model.item.weight.square().mean(), optimizer="sgd")
    compare(ROW_WISE, extra=weighted, mode="sum", min_count=2)
    compare(ROW_WISE, extra=lambda model, _: model.user.weight[torch.tensor([3, 70])].sum(), optimizer="sgd")
    models = Keyed(), Keyed()
    for model in models:
        model.item.weight.register_hook(lambda gradient: gradient * 0.5)
    with crowded():
        reference = train_plainly(models[0], 6, keyed_batch, accumulate=3)
        assert_same(fit(models[1], ROW_WISE, 6, keyed_batch, accumulate_grad_batches=3), reference)


@pytest.mark.parametrize(
    ("factor", "accumulate", "options"),
    [
        pytest.param(0.0, 1, {}, marks=pytest.mark.slow),
        (0.0, 3, {"min_count": 2, "sparse": True}),
        (0.25, 3, {"min_count": 2}),
        pytest.param(0.25, 2, {}, marks=pytest.mark.slow),
    ],
)
def test_hooks_see_each_part_of_a_new_keys_gradient_once(ranks, factor, accumulate, options):
    ranks(2).run(run_hooks, factor, accumulate, options)


def run_hooks(factor, accumulate, options):
    """Under SGD, a hook that scales the gradients equals a smaller learning rate."""

    def build(hook_factor, rate_factor, **options):
        model = Keyed(capacity=32, **options)
        scaled = [model.item.weight, model.tags.weight]
        others = [x for x in model.parameters() if all(x is not weight for weight in scaled)]
        groups = [{"params": scaled, "lr": 0.5 * rate_factor}, {"params": others}]
        model.make_optimizer = lambda _: torch.optim.SGD(groups, lr=0.1)
        if hook_factor is not None:
            for weight in scaled:
                weight.register_hook(lambda gradient: gradient * hook_factor)
        return model

    with crowded():
        expected = train_plainly(build(None, factor, **options), 6, keyed_batch, accumulate=accumulate)
        plain = train_plainly(build(factor, 1, **options), 6, keyed_batch, accumulate=accumulate)
        torch.testing.assert_close(plain.state_dict(), expected.state_dict())
        trainer = fit(build(factor, 1, **options), ROW_WISE, 6, keyed_batch, accumulate_grad_batches=accumulate)
        assert_same(trainer, expected)


def test_a_hook_after_accumulation_sees_new_keys_too(ranks):
    ranks(2).run(run_late_hook)


def run_late_hook():
    def cancel(weight):
        weight.grad.mul_(0)

    models = Keyed("sgd"), Keyed("sgd")
    for model in models:
        model.item.weight.register_post_accumulate_grad_hook(cancel)
    with crowded():
        reference = train_plainly(models[0], 4, keyed_batch, accumulate=2)
        assert_same(fit(models[1], ROW_WISE, 4, keyed_batch, accumulate_grad_batches=2), reference)
    keys, rows = reference.item.items()
    assert len(keys) and torch.equal(rows, Keyed().item(keys))


class TwoOptimizers(Keyed):
    """They take turns, and then both step, and then neither."""

    def __init__(self):
        super().__init__(capacity=64)
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [self.make_optimizer(self.parameters()) for _ in range(2)]

    def finish(self, optimizers, step):
        for optimizer in (optimizers[:1], optimizers[1:], optimizers, [])[step % 4]:
            optimizer.step()
        self.zero_grad(set_to_none=step % 4 != 3)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.finish(self.optimizers(), batch_idx)


def test_several_optimizers_and_a_gradient_that_is_thrown_away(ranks):
    ranks(2).run(run_two_optimizers)


def run_two_optimizers():
    reference = TwoOptimizers()
    optimizers = reference.configure_optimizers()
    with crowded():
        for step in range(10):
            (sum(reference.loss(keyed_batch(other, step)) for other in range(2)) / 2).backward()
            reference.finish(optimizers, step)
        for plan in ("row_wise", "host"):
            assert_same(fit(TwoOptimizers(), PLANS[plan], 10, keyed_batch), reference, 5e-5)


def test_a_skipped_step_leaves_no_trace(ranks):
    ranks(2).run(run_skipping)


def run_skipping():
    class Overflowing(Keyed):
        def training_step(self, batch, batch_idx):
            with torch.autocast(self.device.type, enabled=False):
                return self.loss(batch) * (torch.inf if (batch_idx, rank()) == (2, 1) else 1)

    for fused in (False, True):
        options = {"optimizer": partial(torch.optim.Adam, lr=0.02, eps=1e-3, fused=fused), "min_count": 2}
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
        plugin = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))
        with crowded():
            trainer = fit(Overflowing(**options), ROW_WISE, 5, keyed_batch, plugins=[plugin])
            reference = train_plainly(Keyed(**options), 4, lambda r, step: keyed_batch(r, step + (step >= 2)))
        assert_same(trainer, reference)


def test_moving_tables_changes_nothing(ranks, tmp_path):
    ranks(2).run(run_moves, tmp_path)


def run_moves(folder):
    moves = {2: everywhere("table_wise", ranks=[1]), 4: everywhere("row_wise", ranks=[1, 0], storage="disk")}
    compare(ROW_WISE, min_count=2, callbacks=[Reshard(moves)], trainer={"default_root_dir": folder})
    balancer = Rebalance(every_n_steps=2, horizon=10**6)
    compare(everywhere("table_wise", ranks=[0]), callbacks=[balancer])
    assert balancer.moves


def test_hooks_and_later_code_see_the_whole_table(ranks):
    ranks(2).run(run_reading)


def run_reading():
    seen = {}

    def read(model):
        if rank() == 1:
            seen.update(items=model.item.items(), state={k: v.clone().tolist() for k, v in model.state_dict().items()})
        seen["copy"] = copy.deepcopy(model.user).items()

    trainer, reference = compare(ROW_WISE, callbacks=[calling(on_train_end=read)])
    close = partial(torch.testing.assert_close, check_device=False)
    close(seen["copy"], reference.user.items())
    if rank() == 1:
        close(seen["items"], reference.item.items())
        close(seen["state"], {k: v.tolist() for k, v in reference.state_dict().items()}, atol=1e-5, rtol=0)
    model = trainer.lightning_module
    trainer.validate(model, loader(1 + rank(), keyed_batch, first=50), verbose=False)
    close(model.item.items(), reference.item.items())
    model.load_state_dict(model.state_dict())
    trainer.strategy.unshard()
    assert type(model.user) is KeyedEmbedding
    close(model(keyed_batch(0, 9)), reference(keyed_batch(0, 9)))
    with crowded():  # a trained module's keys are taken over too
        assert_same(fit(model, ROW_WISE, 2, keyed_batch), train_plainly(reference, 2, keyed_batch))


def test_tables_that_are_not_built_and_the_logged_values(ranks):
    ranks(2).run(run_deferred)


def run_deferred():
    class Late(Keyed):
        def configure_model(self):
            self.user = KeyedEmbedding(32, 6)
            self.item = KeyedEmbedding(32, 6, padding_key=-1, seed=1, device="meta")

    model = Late(capacity=32)
    model.tags.to("meta")
    with warnings.catch_warnings(record=True, action="always") as said:
        trainer = fit(model, None, 6, keyed_batch)
    with crowded():
        reference = train_plainly(Keyed(capacity=32), 6, keyed_batch)
    assert_same(trainer, reference)
    assert sum("Keyed table 'item' is too small" in str(x.message) for x in said) == (rank() == 0)
    tally = reference.item.history.tally
    expected = {name: tally[name] for name in ("admissions", "evictions", "rejections")}
    expected |= {"occupancy": 1, "hit_rate": tally["hits"] / tally["lookups"]}
    assert {name: trainer.callback_metrics[f"sharding/{name}/item"].item() for name in expected} == pytest.approx(
        expected
    )
    assert tally["rejections"] and tally["evictions"]


def test_a_checkpoint_resumes_on_any_plan_and_capacity(ranks, tmp_path):
    ranks(2).run(save, tmp_path / "a.ckpt")
    ranks(2).run(resume, tmp_path / "a.ckpt")


@pytest.mark.slow
def test_it_does_so_on_more_ranks_and_from_one_file(ranks, tmp_path):
    ranks(2).run(save, tmp_path / "a.ckpt")
    ranks(3).run(resume, tmp_path / "a.ckpt")
    consolidate(tmp_path / "a.ckpt", tmp_path / "whole.ckpt")
    ranks(2).run(resume, tmp_path / "whole.ckpt")


RESUMED = {"min_count": 2, "eviction": "lfu", "capacity": 64}


def save(path):
    with crowded():
        fit(Keyed(**RESUMED), ROW_WISE, 8, keyed_batch).save_checkpoint(path)


def resume(path):
    with crowded():
        first = train_plainly(Keyed(**RESUMED), 8, keyed_batch, sizes=[2] * 8)
    assert len(as_dict(first.item)) == 64
    for capacity, tables in ((64, PLANS["host"]), (96, ROW_WISE), (640, None), (32, ROW_WISE)):
        reference, model = (Keyed(**RESUMED | {"capacity": capacity}) for _ in range(2))
        optimizer = reference.configure_optimizers()
        reference.configure_optimizers = lambda optimizer=optimizer: optimizer
        with named(capacity), warnings.catch_warnings(record=True, action="always") as said:
            reference.load_state_dict(first.state_dict())
            optimizer.load_state_dict(copy.deepcopy(first.trained_with[0].state_dict()))
            train_plainly(reference, 8, keyed_batch, first=8)
            said.clear()
            trainer = make_trainer(tables, max_epochs=2)
            trainer.fit(model, loader(8, keyed_batch, first=8), ckpt_path=path)
            assert_same(trainer, reference, 5e-5)
        assert any("'item'" in str(x.message) and "drops 32" in str(x.message) for x in said) == (capacity == 32)


def test_a_resume_with_a_longer_idle_limit_brings_no_key_back(ranks, tmp_path):
    ranks(2).run(run_longer_limit, tmp_path / "a.ckpt")


def run_longer_limit(path):
    saved = fit(Keyed(capacity=640, max_idle_steps=1), ROW_WISE, 5, keyed_batch)
    saved.save_checkpoint(path)
    expected = as_dict(saved.lightning_module.item)
    for capacity in (640, 1280):
        model = Keyed(capacity=capacity)
        make_trainer(ROW_WISE).fit(model, loader(5, keyed_batch), ckpt_path=path)  # which has no step left to take
        torch.testing.assert_close(as_dict(model.item), expected, atol=0, rtol=0)

    with saved.strategy.local_shards():
        shards = {name: x.clone() for name, x in saved.lightning_module.state_dict().items()}
    trainer = fit(Keyed(capacity=640), ROW_WISE, 1, keyed_batch)
    with trainer.strategy.local_shards():
        trainer.lightning_module.load_state_dict(shards)
    torch.testing.assert_close(as_dict(trainer.lightning_module.item), expected, atol=0, rtol=0)

    model = Keyed(capacity=640)
    model.item = KeyedEmbedding(640, 6, seed=1)
    with pytest.raises(ValueError, match="'item' has padding_key=None and was saved with padding_key=-1"):
        make_trainer(ROW_WISE).fit(model, loader(5, keyed_batch), ckpt_path=path)


def test_a_later_run_starts_from_the_keys_alone(ranks, tmp_path):
    ranks(2).run(run_again, tmp_path / "a.ckpt")


class Sometimes(Keyed):
    """Each table sits out some steps, on some ranks or on all."""

    def loss(self, batch):
        loss = self.head.bias.sum() + self.head.weight.sum() * 0
        if (batch["rank"] + batch["step"]) % 3 == 0:
            loss = loss + self.user(batch["user"]).square().mean()
        return loss + self.item(batch["item"][:0]).sum() if batch["step"] % 2 else loss


def numbered_batch(rank, step):
    return keyed_batch(rank, step) | {"rank": rank, "step": step}


def run_again(path):
    with crowded(), named("resuming into the same model, at a step that leaves the table out"):
        model = Sometimes(capacity=32)
        fit(model, ROW_WISE, 4, numbered_batch).save_checkpoint(path)
        trainer = make_trainer(ROW_WISE, max_epochs=2)
        trainer.fit(model, loader(4, numbered_batch, first=4), ckpt_path=path)
        assert_same(trainer, train_plainly(Sometimes(capacity=32), 8, numbered_batch))

    with crowded(), named("a resume that fails leaves the table as it was"):
        model = train_plainly(Keyed(capacity=64), 2, keyed_batch)
        before = copy.deepcopy(model.user.state_dict())
        with pytest.raises(DoesNotFitError):
            make_trainer(ROW_WISE, {"memory_per_rank": 100}).fit(model, loader(1, keyed_batch), ckpt_path=path)
        torch.testing.assert_close(model.user.state_dict(), before)

    with crowded(), named("plain training is not in the logged values"):
        reference = copy.deepcopy(model)
        reference.item.history.tally.clear()
        trainer = fit(model, everywhere("table_wise", ranks=[0]), 2, keyed_batch)
        admissions = train_plainly(reference, 2, keyed_batch).item.history.tally["admissions"]
        assert trainer.callback_metrics["sharding/admissions/item"] == admissions

    with crowded(), named("frozen, in another dtype and under another plan"):
        for each in (model, reference):
            each.double().user.requires_grad_(False)
        assert model.user.items()[1].dtype == torch.float64
        assert_same(fit(model, ROW_WISE, 2, keyed_batch), train_plainly(reference, 2, keyed_batch))


def test_a_plan_has_room_for_whole_buckets():
    for buckets in range(1000, 1008):
        spec = TableSpec(name="t", rows=32 * buckets, cols=64, bookkeeping=13)
        cluster = Cluster(world_size=2, ranks_per_host=2, memory=8 << 20)
        demand = Demand(spec, cluster, None, None)
        job = Job(demand, TablePlan(rows=spec.rows, cols=64, sharding="auto", shards=()), (0, 1))
        draft = DraftPlan(cluster, 0)
        draft.used[0, 0] = (6 << 20) - 1000 * buckets % 8000  # so that rank 0 is filled to the brim
        draft.add(job, cut(draft, job, np.array([[0], [1]])))
        assert (draft.free >= 0).all()


def test_a_move_is_proposed_only_with_room_for_the_keys():
    specs = [TableSpec(name="t", rows=32_000, cols=4, bookkeeping=22)]
    cluster = Cluster(world_size=2, ranks_per_host=2)
    old, new = (make_plan(specs, cluster, {"t": TableOptions(sharding="row_wise", ranks=x)}) for x in ([0, 1], [1, 0]))
    tight = replace(cluster, memory=old.memory(0).total + 16_000 * (16 + 11))
    old, new = replace(old, cluster=tight), replace(new, cluster=tight)
    with pytest.raises(DoesNotFitError):
        check_room(old, new, ["t"])
    assert not rebalance._fits_while_moving(old, new)
    assert rebalance._move(old, new)[0] == 32_000 * (16 + 22)


def test_what_makes_no_sense_is_refused_with_the_reason(ranks):
    ranks(2).run(run_refusals)


def run_refusals():
    reasons = {"column_wise": "row must stay whole", "grid": "row must stay whole", "data_parallel": "other keys"}
    model = Keyed()
    for sharding, reason in reasons.items():
        with pytest.raises(ValueError, match=f"'user' is keyed, so it cannot be {sharding}: .*{reason}"):
            fit(model, {"user": {"sharding": sharding}}, 1, keyed_batch)
    assert model(keyed_batch(0, 0)).shape == (12,)
    with pytest.raises(ValueError, match="give `init` to its module"):
        fit(Keyed(), {"user": {"init": "zeros"}}, 1, keyed_batch)
    with pytest.raises(ValueError, match="'user' cannot be trained by Adafactor"):
        fit(Keyed(torch.optim.Adafactor), ROW_WISE, 1, keyed_batch)
    with pytest.raises(RuntimeError, match="cannot train under DDP"):
        nn.parallel.DistributedDataParallel(Keyed())(keyed_batch(0, 0))


def test_plain_lightning_trains_it_too():
    model = Keyed(min_count=2)
    trainer = L.Trainer(accelerator="cpu", devices=1, max_epochs=1, barebones=True, accumulate_grad_batches=2)
    with crowded():
        trainer.fit(model, Batches(keyed_batch(0, step) for step in range(6)))
        reference = train_plainly(Keyed(min_count=2), 6, keyed_batch, accumulate=2)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
