"""`CombinedOptimizer` equals its two optimizers stepped one after the other, with the strategy and without."""

import copy
import pickle
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from lightning_shard import CombinedOptimizer, Reshard, consolidate, dense_parameters, table_parameters
from lightning_shard.optim import row_wise_adagrad
from tests.keyed.models import Keyed, crowded, keyed_batch
from tests.models import (
    LAYOUTS,
    OPTIMIZERS,
    Batches,
    Zoo,
    assert_same,
    everywhere,
    fit,
    loader,
    make_trainer,
    zoo_batch,
)
from tests.ranks import rank, world

RATES = [lambda step: 1 / (1 + step), lambda step: 0.5**step]
FUSED = {name: partial(OPTIMIZERS[name], fused=True) for name in ("adagrad", "adamw")}


class Combining:
    makers = OPTIMIZERS["row_wise"], OPTIMIZERS["adamw"]
    order, calls = 1, 0

    def configure_optimizers(self):
        halves = table_parameters(self)[:: self.order], dense_parameters(self)[:: self.order]
        optimizer = CombinedOptimizer(*(make(own) for make, own in zip(self.makers, halves, strict=True)))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": LambdaLR(optimizer, RATES), "interval": "step"}}

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return self.loss(batch)


class Both(Combining, Zoo):
    pass


class BothKeyed(Combining, Keyed):
    pass


def by_hand(model, steps=4, make_batch=zoo_batch, size=None, clip=None, accumulate=1, skip=None):
    """The oracle: two plain optimizers, with no wrapper."""
    dense = list(model.head.parameters())
    tables = [parameter for parameter in model.parameters() if all(parameter is not other for other in dense)]
    optimizers = [make(own) for make, own in zip(model.makers, (tables, dense), strict=True)]
    rates, size = [optimizer.param_groups[0]["lr"] for optimizer in optimizers], size or world()
    for step in range(steps):
        model.zero_grad()
        for index in range(step * accumulate, (step + 1) * accumulate):
            (sum(model.loss(make_batch(other, index)) for other in range(size)) / size / accumulate).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer, rate, factor in zip(optimizers, rates, RATES, strict=True):
            optimizer.param_groups[0]["lr"] = rate * factor(step)
            if step != skip:
                optimizer.step()
    return model


def plain_trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(accelerator="cpu", devices=1, **{"max_epochs": 1} | quiet | options)


def test_tied_and_keyed_weights_are_tables_and_each_parameter_is_listed_once():
    model = Keyed()
    model.output = nn.Linear(6, 7)
    model.output.weight, model.again = model.country.weight, model.user
    model.country.scale = nn.Parameter(torch.ones(1))
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert [names[x] for x in table_parameters(model)] == [f"{x}.weight" for x in ("user", "item", "tags", "country")]
    assert [names[x] for x in dense_parameters(model)] == ["country.scale", "head.weight", "head.bias", "output.bias"]


def trains():
    reference = by_hand(Both(), 3, clip=0.3, accumulate=2)
    for index, layout in enumerate([*LAYOUTS, {"sharding": "data_parallel"}]):
        model, moves = Both(), Reshard({2: {"item": {"sharding": "table_wise"}, "user": {"sharding": "grid"}}})
        options = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2, "callbacks": [moves]}
        assert_same(
            fit(model, {"*": layout}, 6, strategy={"partition_optimizer": index % 2 == 0}, **options), reference
        )
        assert model.calls == 6
    with crowded():
        trainer = fit(BothKeyed(), everywhere("row_wise"), 5, keyed_batch)
        assert_same(trainer, by_hand(BothKeyed(), 5, keyed_batch))


def test_it_trains_with_a_scheduler_clipping_accumulation_partitioning_and_resharding(ranks):
    ranks(2).run(trains)


def resumes(folder):
    whole = by_hand(Both())
    trainer = fit(Both(), everywhere("column_wise"), 2, strategy={"partition_optimizer": True})
    trainer.save_checkpoint(folder / "half.ckpt")
    reordered = Both(seed=1)
    reordered.order = -1
    resumed = make_trainer({"*": LAYOUTS[2]}, max_epochs=2)
    resumed.fit(reordered, loader(2, first=2), ckpt_path=folder / "half.ckpt")
    assert_same(resumed, whole)
    consolidate(folder / "half.ckpt", file := folder / f"{rank()}.ckpt")
    resumed = make_trainer(everywhere("row_wise"), {"partition_optimizer": True}, max_epochs=2)
    resumed.fit(Both(seed=1), loader(2, first=2), ckpt_path=file)
    assert_same(resumed, whole)
    return whole.state_dict()


def test_it_resumes_under_another_plan_in_another_order_and_without_the_strategy(ranks, tmp_path):
    expected, _ = ranks(2).run(resumes, tmp_path)
    pairs = Batches([zoo_batch(0, step), zoo_batch(1, step)] for step in (2, 3))
    model = Both(seed=1)
    model.loss = lambda pair: sum(Zoo.loss(model, batch) for batch in pair) / 2
    plain_trainer(max_epochs=2).fit(model, pairs, ckpt_path=tmp_path / "0.ckpt")
    torch.testing.assert_close(model.state_dict(), expected)


class Overflows(Both):
    """In step 1, only one parameter's gradient is infinite, and only on the last rank."""

    def training_step(self, batch, batch_idx):
        with torch.autocast(self.device.type, enabled=False):
            extra = self.user(batch["user"]) if self.in_table else self.head[2].bias * 1
            if batch_idx == 1 and rank() == world() - 1:
                extra.register_hook(lambda gradient: gradient + float("inf"))
            return self.loss(batch) + 0 * extra.sum()


def skips_both(is_sharded):
    for makers in ((FUSED["adagrad"], FUSED["adamw"]), (OPTIMIZERS["row_wise"], FUSED["adamw"]), Both.makers):
        for in_table in (True, False):
            model, reference, scaler = Overflows(), Both(), torch.amp.GradScaler("cpu", init_scale=1024)
            model.makers, reference.makers, model.in_table = makers, makers, in_table
            options = {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "gradient_clip_val": 0.3}
            trainer = make_trainer(everywhere("row_wise"), **options) if is_sharded else plain_trainer(**options)
            trainer.fit(model, loader(3))
            assert scaler.get_scale() == 512
            state = trainer.strategy.full_state_dict() if is_sharded else model.state_dict()
            torch.testing.assert_close(state, by_hand(reference, 3, clip=0.3, skip=1).state_dict())


@pytest.mark.parametrize("size", [1, 2])
def test_an_overflow_in_either_half_skips_both_even_if_they_are_fused(ranks, size):
    ranks(size).run(skips_both, size > 1)


def test_plain_keyed_tables_train_under_it_and_a_monitor_sees_both_rates(tmp_path):
    trainer = plain_trainer(callbacks=[LearningRateMonitor()], logger=CSVLogger(tmp_path), log_every_n_steps=1)
    with crowded():
        trainer.fit(model := BothKeyed(), loader(6, keyed_batch))
        torch.testing.assert_close(model.state_dict(), by_hand(BothKeyed(), 6, keyed_batch).state_dict())
    assert model.user.history.clock == 6
    rates = [float(trainer.callback_metrics[f"lr-CombinedOptimizer/pg{index}"]) for index in (1, 2)]
    assert rates == pytest.approx([0.1 / 6, 0.02 / 32])


def test_a_monitor_of_weight_decay_finds_none_for_row_wise_adagrad_even_from_an_old_checkpoint(tmp_path):
    optimizer = row_wise_adagrad.RowWiseAdagrad(Zoo().parameters())
    saved = optimizer.state_dict()
    del saved["param_groups"][0]["weight_decay"]
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["weight_decay"] == 0
    monitor = LearningRateMonitor(log_weight_decay=True)
    trainer = plain_trainer(callbacks=[monitor], logger=CSVLogger(tmp_path), log_every_n_steps=1)
    trainer.fit(Zoo(row_wise_adagrad.RowWiseAdagrad), loader(1))
    assert trainer.callback_metrics["lr-RowWiseAdagrad-weight_decay"] == 0


def stepped(model, make=OPTIMIZERS["adamw"]):
    optimizer = CombinedOptimizer(make(table_parameters(model)), OPTIMIZERS["adamw"](dense_parameters(model)))
    loss = optimizer.step(lambda: (model.loss(zoo_batch(0, 0)).backward(), 7)[1])
    assert loss == 7
    return optimizer


def test_its_groups_and_state_are_the_inner_optimizers_own_also_after_a_load_or_a_copy():
    optimizer = stepped(model := Zoo())
    OneCycleLR(optimizer, [0.1, 0.2], total_steps=5)
    optimizer.load_state_dict(saved := copy.deepcopy(optimizer.state_dict()))
    optimizer.param_groups[0]["lr"] = 3
    assert optimizer.table_optimizer.param_groups[0]["lr"] == 3
    assert optimizer.state[model.user.weight] is optimizer.table_optimizer.state[model.user.weight]
    assert list(optimizer.state) == list(model.parameters())
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        torch.testing.assert_close(twin.state_dict()["state"], saved["state"])
    optimizer.add_param_group({"params": (extra := nn.Parameter(torch.ones(1)))})
    optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
    assert [len(inner.param_groups) for inner in optimizer.optimizers] == [1, 2]
    assert optimizer.state.get(extra) is None and extra not in optimizer.state


class Counting(torch.optim.SGD):
    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1


def test_state_in_a_form_of_an_optimizers_own_is_kept():
    first, second = stepped(Zoo(), Counting), stepped(Zoo(), Counting)
    first.step()
    second.load_state_dict(first.state_dict())
    assert second.table_optimizer.state["count"] == 2
    assert [float(state["step"]) for state in second.dense_optimizer.state.values()] == [2] * 4


def test_mistakes_are_refused_with_their_fix():
    model, make = Zoo(), OPTIMIZERS["sgd"]
    tables = make(table_parameters(model))
    with pytest.raises(ValueError, match=r"\(37, 10\) is in both.*dense_parameters"):
        CombinedOptimizer(tables, make(model.parameters()))
    with pytest.raises(TypeError, match="dense_optimizer must be an optimizer, not list"):
        CombinedOptimizer(tables, dense_parameters(model))
    with pytest.raises(ValueError, match="LBFGS evaluates the loss again"):
        CombinedOptimizer(tables, torch.optim.LBFGS(dense_parameters(model)))
    with pytest.raises(TypeError, match="Expected a module"):
        table_parameters(model.parameters())
    optimizer = stepped(model)
    with pytest.raises(ValueError, match="in both"):
        optimizer.add_param_group({"params": model.user.parameters()})
    with pytest.raises(ValueError, match=r"groups of \[9\] parameters, and this CombinedOptimizer of \[5, 4\]"):
        optimizer.load_state_dict(make(model.parameters()).state_dict())
    with pytest.raises(TypeError, match="table_optimizer"):
        optimizer.register_state_dict_post_hook(print)


def test_row_wise_adagrad_says_that_it_ignores_weight_decay():
    with pytest.warns(UserWarning, match="ignores weight_decay=0.1"):
        row_wise_adagrad.RowWiseAdagrad([{"params": nn.Embedding(3, 2).weight, "weight_decay": 0.1}])
