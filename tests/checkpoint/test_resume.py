"""State belongs to the model: a checkpoint resumes under any plan and world size."""

from functools import partial
from importlib.util import find_spec

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_shard import Reshard, consolidate
from tests.legs import STEPS, assert_holds, assert_identical, contents, leg, run_leg
from tests.models import (
    SHARDINGS,
    Zoo,
    everywhere,
    loader,
    make_trainer,
    train_plainly,
)
from tests.ranks import world

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def under_each_sharding(saved_as, folder):
    leg(Zoo("adamw"), everywhere(saved_as), save=folder / "first")
    for sharding in SHARDINGS:
        trainer = leg(Zoo("adamw", seed=1), everywhere(sharding), folder / "first", folder / sharding)
        assert {table.sharding for table in trainer.strategy.plan.tables.values()} == {sharding}


@pytest.mark.parametrize("saved_as", [name if name == "grid" else slow(name) for name in SHARDINGS])
def test_saved_under_one_sharding_and_resumed_under_each(ranks, tmp_path, saved_as):
    ranks(2).run(under_each_sharding, saved_as, tmp_path)
    reference = train_plainly(Zoo("adamw"), 6, sizes=[2] * 6)
    for sharding in SHARDINGS:
        assert_holds(tmp_path / sharding, reference)


class Scheduled(Zoo):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4, 7], 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@pytest.mark.parametrize("optimizer", [slow("sgd"), slow("momentum"), "adagrad", "adamw", slow("row_wise")])
def test_two_then_three_then_one_rank_equal_one_process(ranks, tmp_path, optimizer):
    a, b, c = (tmp_path / name for name in "abc")
    model, other = partial(Scheduled, optimizer), partial(Scheduled, optimizer, seed=1)
    ranks(2).run(
        run_leg,
        model,
        everywhere("row_wise"),
        None,
        a,
        strategy={"kernel": "fbgemm" if find_spec("fbgemm_gpu") else "torch"},
    )
    ranks(3).run(run_leg, other, everywhere("column_wise"), a, b, strategy={"partition_optimizer": True})
    ranks(1).run(run_leg, other, everywhere("table_wise"), b, c, number=3, strategy={"kernel": "torch"})
    assert_holds(c, train_plainly(model(), 9, sizes=[2] * 3 + [3] * 3 + [1] * 3))
    assert contents(c)["global_step"] == 9


def test_row_wise_state_crosses_column_shards_and_replicas(ranks, tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    model = partial(Zoo, "row_wise")
    ranks(3).run(run_leg, model, everywhere("column_wise", ranks=[2, 0, 1]), None, a)
    assert_holds(a, train_plainly(model(), 3, sizes=[3] * 3))
    ranks(2).run(run_leg, model, everywhere("data_parallel"), a, b)
    ranks(2).run(run_leg, model, everywhere("column_wise"), b, c, number=3)
    assert_holds(c, train_plainly(model(), 9, sizes=[3] * 3 + [2] * 6))


def stopped_and_not(folder, optimizer, tables, strategy, options):
    def fit(seed, name, ckpt_path=None, first=0, callbacks=()):
        trainer = make_trainer(tables, strategy, callbacks=list(callbacks), max_steps=6, **options)
        trainer.fit(Scheduled(optimizer, seed=seed), loader(8, first=first), ckpt_path=ckpt_path)
        trainer.save_checkpoint(folder / name)

    fit(0, "straight", callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)])
    fit(1, "resumed", folder / "step=3.ckpt", first=3)


ADAM = partial(torch.optim.Adam, lr=0.02)
CACHED = {"cache_load_factor": 0.3}


@pytest.mark.parametrize(
    ("optimizer", "tables", "strategy", "options"),
    [
        pytest.param(ADAM, None, {}, {}, id="adam"),
        pytest.param(ADAM, everywhere("table_wise", ranks=[1], sparse_updates=True), {}, {}, id="none-on-rank-0"),
        pytest.param(
            "adagrad", everywhere("row_wise"), {"kernel": "fbgemm"}, {}, id="fbgemm", marks=pytest.mark.fbgemm
        ),
        pytest.param("adamw", everywhere("grid"), {"partition_optimizer": True}, {"precision": "bf16-true"}, id="bf16"),
        slow("row_wise", everywhere("column_wise"), {}, {"precision": "bf16-true"}, id="row-wise-bf16"),
        slow("adagrad", everywhere("row_wise", storage="host", **CACHED), {}, {}, id="host"),
        pytest.param(ADAM, everywhere("row_wise", storage="disk", sparse_updates=True, **CACHED), {}, {}, id="disk"),
    ],
)
def test_a_run_resumed_at_step_3_continues_bit_for_bit(ranks, tmp_path, optimizer, tables, strategy, options):
    ranks(2).run(stopped_and_not, tmp_path, optimizer, tables, strategy | {"storage_dir": tmp_path}, options)
    assert_identical(tmp_path / "straight", tmp_path / "resumed")


@pytest.mark.parametrize("storage", ["host", slow("disk")])
def test_offloaded_tables_save_their_cached_rows(ranks, tmp_path, storage):
    tables, strategy = everywhere("row_wise", storage=storage, **CACHED), {"storage_dir": tmp_path}
    ranks(2).run(run_leg, Zoo, tables, None, tmp_path / "a", strategy=strategy)
    assert_holds(tmp_path / "a", train_plainly(Zoo(), 3, sizes=[2] * 3))
    ranks(3).run(run_leg, partial(Zoo, seed=1), tables, tmp_path / "a", tmp_path / "b", strategy=strategy)
    assert_holds(tmp_path / "b", train_plainly(Zoo(), 6, sizes=[2] * 3 + [3] * 3))


def plans_after_a_reshard(path):
    moved = Reshard(at={1: {"item": {"sharding": "column_wise", "ranks": [1, 0]}}})
    saved = leg(Zoo(), everywhere("row_wise"), save=path, callbacks=[moved]).strategy.plan
    return saved, run_leg(Zoo, everywhere("row_wise"), path), run_leg(Zoo, everywhere("table_wise"), path)


def test_the_saved_plan_is_kept_unless_other_options_are_given(ranks, tmp_path):
    saved, same, other = ranks(2).run(plans_after_a_reshard, tmp_path / "a")[0]
    assert saved.tables["item"].sharding == "column_wise"
    assert same.tables == saved.tables
    assert other.tables["item"].sharding == "table_wise"


def save_ordinarily(path, optimizer):
    trainer = L.Trainer(devices=world(), strategy="ddp" if world() > 1 else "auto", max_epochs=1, **QUIET)
    trainer.fit(Scheduled(optimizer), loader(STEPS))
    trainer.save_checkpoint(path)


@pytest.mark.parametrize(("size", "optimizer"), [(1, "adamw"), slow(1, "row_wise"), (2, "adagrad")])
def test_an_ordinary_checkpoint_resumes_sharded(ranks, tmp_path, size, optimizer):
    ranks(size).run(save_ordinarily, tmp_path / "a.ckpt", optimizer)
    model, strategy = partial(Scheduled, optimizer, seed=1), {"partition_optimizer": True}
    tables = everywhere("row_wise") | {"item": {"sharding": "column_wise"}}
    ranks(3).run(run_leg, model, tables, tmp_path / "a.ckpt", tmp_path / "a.ckpt", strategy=strategy)
    assert_holds(tmp_path / "a.ckpt", train_plainly(Scheduled(optimizer), 6, sizes=[size] * 3 + [3] * 3))
    assert [path.name for path in tmp_path.iterdir()] == ["a.ckpt"]


def resume_ordinarily(path):
    model = Scheduled("adamw", seed=1)
    L.Trainer(devices=1, max_epochs=2, **QUIET).fit(model, loader(STEPS, first=STEPS), ckpt_path=path)
    expected = train_plainly(Scheduled("adamw"), 6, sizes=[3] * 3 + [1] * 3).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, atol=1e-5, rtol=0)


def test_a_consolidated_checkpoint_resumes_without_the_strategy(ranks, tmp_path):
    model, strategy = partial(Scheduled, "adamw"), {"partition_optimizer": True}
    ranks(3).run(run_leg, model, everywhere("grid"), None, tmp_path / "a", strategy=strategy)
    consolidate(tmp_path / "a", tmp_path / "a.ckpt")
    ranks(1).run(resume_ordinarily, tmp_path / "a.ckpt")


class Tied(Zoo):
    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.friend = nn.Embedding(37, 10)
        self.friend.weight = self.user.weight
        self.frozen = nn.Embedding.from_pretrained(torch.randn(37, 1))
        self.renormed = nn.Embedding(5, 3, max_norm=1.0).requires_grad_(False)
        self.register_buffer("seen", torch.rand(3) > 0.5)
        self.register_buffer("nothing", torch.empty(0, 2))

    def forward(self, batch):
        return super().forward(batch) + self.friend(36 - batch["user"]).mean(1) * self.frozen(batch["user"])[:, 0]


def test_tied_frozen_and_unsharded_tables_resume(ranks, tmp_path):
    ranks(2).run(run_leg, Tied, {"user": {"sharding": "row_wise"}}, None, tmp_path / "a")
    ranks(3).run(run_leg, partial(Tied, 1), {"user": {"sharding": "column_wise"}}, tmp_path / "a", tmp_path / "b")
    assert_holds(tmp_path / "b", train_plainly(Tied(), 6, sizes=[2] * 3 + [3] * 3))
    weights = contents(tmp_path / "b")["state_dict"]
    assert weights["user.weight"].data_ptr() == weights["friend.weight"].data_ptr()


class Late(Zoo):
    def configure_model(self):
        self.item = nn.Embedding(53, 64, padding_idx=3)
        self.user = nn.Embedding(37, 10, device="meta")


def test_meta_tables_take_their_values_from_the_checkpoint(ranks, tmp_path):
    ranks(2).run(run_leg, Zoo, everywhere("row_wise"), None, tmp_path / "a")
    ranks(3).run(run_leg, Late, everywhere("column_wise"), tmp_path / "a", tmp_path / "b")
    assert_holds(tmp_path / "b", train_plainly(Zoo(), 6, sizes=[2] * 3 + [3] * 3))


class Reversed(Zoo):
    def configure_optimizers(self):
        return self.make_optimizer(list(self.parameters())[::-1])


def test_optimizer_state_follows_names_when_the_order_changes(ranks, tmp_path):
    ranks(2).run(run_leg, partial(Zoo, "adamw"), None, None, tmp_path / "a")
    consolidate(tmp_path / "a", tmp_path / "a.ckpt")
    for name in ("a", "a.ckpt"):
        ranks(2).run(run_leg, partial(Reversed, "adamw"), None, tmp_path / name, tmp_path / "b")
        assert_holds(tmp_path / "b", train_plainly(Reversed("adamw"), 6, sizes=[2] * 6))


class TwoOptimizers(Zoo):
    def __init__(self, seed=0):
        super().__init__(sparse=True, seed=seed)
        self.automatic_optimization = False

    def configure_optimizers(self):
        tables = [parameter for name, parameter in self.named_parameters() if not name.startswith("head")]
        return torch.optim.SparseAdam(tables, 0.02), torch.optim.AdamW(self.head.parameters(), 0.02)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


def with_two_optimizers(folder):
    run = partial(leg, tables=everywhere("row_wise"), strategy={"partition_optimizer": True})
    run(TwoOptimizers(), save=folder / "a")
    run(TwoOptimizers(1), load=folder / "a", save=folder / "resumed")
    straight = make_trainer(everywhere("row_wise"), max_epochs=1)
    straight.fit(TwoOptimizers(), loader(2 * STEPS))
    straight.save_checkpoint(folder / "straight")


def test_each_of_two_optimizers_gets_its_own_state_back(ranks, tmp_path):
    ranks(2).run(with_two_optimizers, tmp_path)
    assert_identical(tmp_path / "straight", tmp_path / "resumed")


class Counter(Callback):
    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state_dict):
        self.batches = state_dict["batches"]


def with_a_scaler(load, save):
    scaler, counter = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=2), Counter()
    trainer = leg(Zoo(), None, load, save, plugins=[MixedPrecision("16-mixed", "cpu", scaler)], callbacks=[counter])
    return scaler.get_scale(), counter.batches, trainer.global_step, trainer.current_epoch


def test_the_scaler_the_callbacks_and_the_loops_continue(ranks, tmp_path):
    assert ranks(2).run(with_a_scaler, None, tmp_path / "a") == [(4, 3, 3, 1)] * 2
    assert ranks(3).run(with_a_scaler, tmp_path / "a", None) == [(16, 6, 6, 2)] * 3
