"""Copies of tables that last: averaged models, entries of checkpoints, and the state of late optimizers."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from lightning_shard import ShardingPlan, consolidate
from tests.models import Batches, Zoo, assert_same, everywhere, fit, loader, make_trainer, train_plainly
from tests.ranks import rank, world
from tests.whole import LAYOUTS, Recommender, batch_of, calling, gathering, tie, tied_loss

AVERAGING = {
    "swa": lambda: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1, device=None),
    "ema": lambda: callbacks.WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.6)),
}


class OnAllBatches(Recommender):
    def training_step(self, batch, batch_idx):
        return sum(self.loss(batch_of(other, batch_idx)) for other in range(world())) / world()


def averages(kind, folder):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    reference = OnAllBatches()
    L.Trainer(accelerator="cpu", devices=1, max_epochs=4, callbacks=[AVERAGING[kind]()], **quiet).fit(
        reference, Batches(range(2))
    )
    for layout, other in (("row_wise", "column_wise"), ("cached", "data_parallel")):
        saver = callbacks.ModelCheckpoint(folder / layout, "{epoch}", save_top_k=-1)
        with gathering(False):
            trainer = fit(
                Recommender(), {"*": LAYOUTS[layout]}, 2, batch_of, max_epochs=4, callbacks=[AVERAGING[kind](), saver]
            )
            assert_same(trainer, reference)
            resumed = make_trainer({"*": LAYOUTS[other]}, max_epochs=4, callbacks=[AVERAGING[kind]()])
            resumed.fit(Recommender(), loader(2, batch_of), ckpt_path=folder / layout / "epoch=2.ckpt")
        assert_same(resumed, reference)
    if kind == "swa":  # it ends with an epoch of forward passes, for the batch norms
        model = Zoo()
        model.head[1] = nn.BatchNorm1d(5)
        fit(model, everywhere("data_parallel"), 2, max_epochs=2, callbacks=[AVERAGING[kind]()])
        assert model.head[1].num_batches_tracked == 2


@pytest.mark.parametrize("kind", AVERAGING)
def test_weight_averaging_stays_sharded_and_resumes(ranks, tmp_path, kind):
    if kind == "ema" and not hasattr(callbacks, "WeightAveraging"):
        pytest.skip("new in Lightning 2.6")
    ranks(2).run(averages, kind, tmp_path)


class Remembering(Recommender):
    def on_train_start(self):
        if not hasattr(self, "first"):
            self.first = self.item.weight.detach().clone()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["kept"] = {"first": self.first, "now": self.item.weight, "norms": self.item.weight.norm(dim=1)}

    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint["kept"]


def saves_derived_tensors(folder):
    now = train_plainly(Recommender(), 2, batch_of).item.weight.detach()
    expected = {"first": Recommender().item.weight.detach(), "now": now, "norms": now.norm(dim=1)}
    with gathering(False):
        saver = callbacks.ModelCheckpoint(folder, "a")
        fit(Remembering(), {"*": LAYOUTS["column_wise"]}, 2, batch_of, callbacks=[saver])
    make_trainer().fit(model := Remembering(), loader(2, batch_of), ckpt_path=folder / "a.ckpt")
    torch.testing.assert_close(model.loaded, expected)
    consolidate(folder / "a.ckpt", folder / f"{rank()}.pt")
    torch.testing.assert_close(torch.load(folder / f"{rank()}.pt")["kept"], expected)


def test_tensors_that_a_hook_derives_from_a_table_are_saved_whole(ranks, tmp_path):
    ranks(2).run(saves_derived_tensors, tmp_path)


def replaces_its_optimizer():
    def replace(module):
        module.trainer.optimizers = [torch.optim.Adagrad(module.parameters(), 0.1, initial_accumulator_value=0.5)]

    reference = Recommender(optimizer=partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.5))
    train_plainly(reference, 3, batch_of)
    for layout in LAYOUTS.values():
        with gathering(False):
            trainer = fit(Recommender(), {"*": layout}, 3, batch_of, callbacks=[calling(on_train_start=replace)])
        assert_same(trainer, reference)


def test_an_optimizer_that_is_built_in_a_hook_gets_the_state_of_its_shards(ranks):
    ranks(2).run(replaces_its_optimizer)


def keeps_tied_tables_whole():
    def model(optimizer):
        return Recommender(tied_loss, lambda model: (tie(model), model.user.requires_grad_(False)), optimizer)

    factored = partial(torch.optim.Adafactor, lr=0.05)
    trainer = fit(model(factored), {"*": LAYOUTS["row_wise"]}, 3, batch_of)
    assert_same(trainer, train_plainly(model(factored), 3, batch_of))
    earlier = trainer.strategy.plan.to_dict() | {"unsharded": {"item": "its weight is tied to head.weight"}}
    del earlier["tables"]["item"]
    trainer = fit(model("adagrad"), None, 3, batch_of, {"plan": ShardingPlan.from_dict(earlier)})
    assert trainer.strategy.plan.tables["item"].replicated
    trained = trainer.lightning_module
    trainer.strategy.unshard()
    assert type(trained.head) is nn.Linear and trained.head.weight is trained.item.weight


def test_optimizers_and_plans_that_worked_while_tied_tables_were_not_sharded_still_do(ranks):
    ranks(2).run(keeps_tied_tables_whole)
