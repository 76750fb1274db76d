"""Accumulation, clipping, precision, schedulers and freezing give the one-process result."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import lightning_shard
from tests.models import (
    OPTIMIZERS,
    Zoo,
    assert_same,
    everywhere,
    fit,
    loader,
    make_trainer,
    train_plainly,
    zoo_batch,
)
from tests.ranks import rank, world
from tests.trainer.helpers import MIXED, mean_loss


def accumulates(optimizer, sparse):
    trainer = fit(Zoo(optimizer, sparse), MIXED, steps=5, accumulate_grad_batches=2)
    assert trainer.global_step == 3
    assert_same(trainer, train_plainly(Zoo(optimizer), steps=5, accumulate=2))


@pytest.mark.parametrize(("optimizer", "sparse"), [("adagrad", True), ("adamw", False), ("row_wise", False)])
def test_accumulation_steps_once_a_window_and_after_a_short_last_one(ranks, optimizer, sparse):
    ranks(2).run(accumulates, optimizer, sparse)


def double_batch(other, step):
    first, second = zoo_batch(other, 2 * step), zoo_batch(other, 2 * step + 1)
    second["offsets"] += len(first["tags"])
    return {key: torch.cat([first[key], second[key]]) for key in first}


def accumulates_like_a_double_batch():
    assert_same(fit(Zoo(), MIXED, accumulate_grad_batches=2), train_plainly(Zoo(), 2, double_batch))


def test_two_accumulated_batches_equal_one_double_batch(ranks):
    ranks(2).run(accumulates_like_a_double_batch)


def clip_plainly(model, step, algorithm="norm", limit=0.05):
    if algorithm == "norm":
        assert nn.utils.clip_grad_norm_(model.parameters(), limit) > limit
    else:
        assert model.user.weight.grad.abs().max() > limit
        nn.utils.clip_grad_value_(model.parameters(), limit)


def clips(algorithm, optimizer, sparse, **strategy):
    limit = {"norm": 0.05, "value": 0.001}[algorithm]
    options = {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
    trainer = fit(Zoo(optimizer, sparse), MIXED, strategy=strategy, **options)
    clip = partial(clip_plainly, algorithm=algorithm, limit=limit)
    assert_same(trainer, train_plainly(Zoo(optimizer), accumulate=2, before_step=clip))


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize(("size", "optimizer", "sparse"), [(3, "adagrad", True), (2, "adamw", False), (1, "sgd", True)])
def test_tables_are_clipped_with_the_rest(ranks, size, algorithm, optimizer, sparse):
    ranks(size).run(clips, algorithm, optimizer, sparse)


class ClipsByHand(Zoo):
    def __init__(self, order):
        super().__init__(sparse=True)
        self.automatic_optimization, self.order, self.norms = False, order, []

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.norms.append(lightning_shard.clip_grad_norm_(self.parameters(), 0.05, self.order).cpu())
        self.optimizers().step()


def clips_by_hand(order):
    norms, model = [], ClipsByHand(order)
    reference = train_plainly(
        Zoo(), before_step=lambda plain, _: norms.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.05, order))
    )
    assert_same(fit(model, MIXED), reference)
    torch.testing.assert_close(model.norms, norms)


@pytest.mark.parametrize("order", [1, 2, float("inf")])
def test_clip_grad_norm_returns_and_uses_the_whole_norm(ranks, order):
    ranks(2).run(clips_by_hand, order)


class Autocast(Zoo):
    def loss(self, batch):
        with torch.autocast("cpu", self.low):
            return super().loss(batch)


def trains_in(precision):
    start = Zoo("sgd").state_dict()
    trainer = fit(Zoo("sgd"), MIXED, precision=precision)
    if precision == "64-true":
        reference = train_plainly(Zoo("sgd").double(), make_batch=partial(cast_batch, torch.float64))
        assert_same(trainer, reference, 1e-12)
    elif precision == "bf16-true":
        reference = train_plainly(Zoo("sgd").bfloat16(), make_batch=partial(cast_batch, torch.bfloat16))
        assert_same(trainer, reference, 2**-6)  # one unit in the last place of the largest weights
        assert not torch.equal(trainer.strategy.full_state_dict()["user.weight"], start["user.weight"].bfloat16())
    else:
        reference = Autocast("sgd")
        reference.low = torch.bfloat16
        assert_same(trainer, train_plainly(reference), 1e-5)


def cast_batch(dtype, other, step):
    batch = zoo_batch(other, step)
    return batch | {"target": batch["target"].to(dtype)}


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_each_precision_matches_plain_torch_in_that_precision(ranks, precision):
    ranks(2).run(trains_in, precision)


class Overflows(Zoo):
    """In step 1, one gradient that only rank 1 holds is infinite."""

    def forward(self, batch):
        with torch.autocast(self.device.type, enabled=False):  # so that only the scaler differs from the reference
            return super().forward(batch)

    def training_step(self, batch, batch_idx):
        rows = self.user(batch["user"])
        if batch_idx == 1 and rank() == 0:
            rows.register_hook(lambda gradient: gradient + float("inf"))
        return self.loss(batch) + 0 * rows.sum()


def skips_together(optimizer, sparse=False, fused=False, clip=None, **strategy):
    make = partial(OPTIMIZERS[optimizer], fused=True) if fused else OPTIMIZERS[optimizer]
    device = make_trainer().strategy.root_device.type
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    tables = MIXED | {"user": {"sharding": "table_wise", "ranks": [world() - 1]}}
    plugin = MixedPrecision("16-mixed", device, scaler)
    trainer = fit(Overflows(make, sparse), tables, strategy=strategy, plugins=[plugin], gradient_clip_val=clip)
    assert scaler.get_scale() == 512

    def without_step_1(other, step):
        return zoo_batch(other, step + (step > 0))

    reference = train_plainly(Zoo(optimizer), 3, without_step_1, before_step=clip and clip_plainly)
    assert_same(trainer, reference)


@pytest.mark.parametrize(
    "case",
    [
        {"optimizer": "adagrad", "sparse": True},
        {"optimizer": "adamw", "clip": 0.05},
        {"optimizer": "row_wise", "clip": 0.05},
        {"optimizer": "sgd", "fused": True},
        {"optimizer": "adagrad", "fused": True},
        {"optimizer": "adamw", "fused": True},
        {"optimizer": "adamw", "fused": True, "partition_optimizer": True},
    ],
    ids=lambda case: "-".join([case["optimizer"], *list(case)[1:]]),
)
def test_updates_are_unscaled_and_one_ranks_overflow_skips_the_step_on_all(ranks, case):
    ranks(2).run(skips_together, **case)


class Scheduled(Zoo):
    def configure_optimizers(self):
        groups = [
            {"params": [self.user.weight, *self.head.parameters()]},
            {"params": [self.item.weight, self.bias.weight], "lr": 0.3, "weight_decay": 0.1},
            {"params": [self.bags["tags"].weight], "lr": 0.01},  # and `history` is in no group
        ]
        optimizer = self.make_optimizer(groups)
        steps = self.trainer.estimated_stepping_batches if self._trainer else 4
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def follows_schedule(optimizer):
    trainer = make_trainer(MIXED)
    trainer.fit(Scheduled(optimizer), loader(4 + rank()))
    assert_same(trainer, train_plainly(Scheduled(optimizer)))


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "adamw"])
def test_tables_follow_their_groups_and_the_scheduler_without_lag(ranks, optimizer):
    ranks(2).run(follows_schedule, optimizer)


class TwoOptimizers(Zoo):
    """The tables step on one batch, then the head on two."""

    def __init__(self):
        super().__init__(sparse=True)
        self.automatic_optimization = False

    def configure_optimizers(self):
        tables = [parameter for name, parameter in self.named_parameters() if not name.startswith("head")]
        return torch.optim.SparseAdam(tables, lr=0.05, eps=1e-3), OPTIMIZERS["adamw"](self.head.parameters())

    def training_step(self, batch, batch_idx):
        for optimizer, passes in zip(self.optimizers(), (1, 2), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                for _ in range(passes):
                    self.manual_backward(self.loss(batch))
                optimizer.step()


def steps_by_hand():
    reference = TwoOptimizers()
    optimizers = reference.configure_optimizers()
    for step in range(4):
        for optimizer, passes in zip(optimizers, (1, 2), strict=True):
            optimizer.zero_grad()
            (passes * mean_loss(reference, step)).backward()
            with torch.sparse.check_sparse_tensor_invariants(False):
                optimizer.step()
    assert_same(fit(TwoOptimizers(), MIXED), reference)


def test_manual_optimization_with_two_optimizers_and_several_backward_passes(ranks):
    ranks(2).run(steps_by_hand)


FROZEN = [("user", "bias", "head.0"), ("head",), ("item", "bags"), ()]


def freeze(model, step):
    model.requires_grad_(True)
    for name in FROZEN[step % len(FROZEN)]:
        model.get_submodule(name).requires_grad_(False)


def freezes(optimizer):
    model, reference = Zoo(optimizer), Zoo(optimizer)
    freeze(model, 0)
    freeze(reference, 0)
    callback = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: freeze(module, index))
    trainer = fit(model, MIXED, steps=5, callbacks=[callback])
    assert_same(trainer, train_plainly(reference, 5, before_step=lambda plain, step: freeze(plain, step + 1)))


@pytest.mark.parametrize("optimizer", ["adagrad", "adamw"])
def test_tables_and_dense_layers_can_freeze_and_thaw_during_a_fit(ranks, optimizer):
    ranks(2).run(freezes, optimizer)


class HeadFirst(Zoo):
    def configure_optimizers(self):
        self.requires_grad_(False)
        self.optimizer = self.make_optimizer(self.head.requires_grad_().parameters())
        return self.optimizer

    def thaw(self, step):
        if step == 2:
            tables = [p.requires_grad_() for p in self.parameters() if not p.requires_grad]
            self.optimizer.add_param_group({"params": tables, "lr": 0.05})

    def on_train_batch_start(self, batch, batch_idx):
        self.thaw(batch_idx)


def adds_a_group(optimizer):
    reference = train_plainly(HeadFirst(optimizer), before_step=lambda plain, step: plain.thaw(step + 1))
    assert_same(fit(HeadFirst(optimizer), MIXED), reference)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "row_wise"])
def test_tables_can_join_the_optimizer_during_a_fit(ranks, optimizer):
    ranks(2).run(adds_a_group, optimizer)


class SwitchesOptimizer(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 2:
            module.make_optimizer = OPTIMIZERS["row_wise"]
            trainer.strategy.setup_optimizers(trainer)


def switches(folder):
    trainer = fit(Zoo("adamw"), everywhere("column_wise"), callbacks=[SwitchesOptimizer()])
    reference = train_plainly(Zoo("adamw"), 2)
    reference.make_optimizer = OPTIMIZERS["row_wise"]
    assert_same(trainer, train_plainly(reference, 2, first=2))
    trainer.save_checkpoint(folder / "switched.ckpt")


def test_an_optimizer_that_replaces_another_during_a_fit_takes_over_the_tables(ranks, tmp_path):
    ranks(2).run(switches, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "check",
    [
        partial(accumulates, "adagrad", True),
        partial(clips, "norm", "adagrad", True),
        partial(clips, "value", "adamw", False),
        partial(clips_by_hand, 2),
        partial(skips_together, "adagrad", sparse=True),
        partial(skips_together, "adamw", fused=True),
        steps_by_hand,
        partial(freezes, "adagrad"),
    ],
    ids=lambda check: getattr(check, "func", check).__name__,
)
def test_optimization_on_cuda(gpus, check):
    gpus.run(check)
