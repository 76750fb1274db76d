"""Strategies are subclassed and copied, and a model meets several Trainers."""

import copy
import gc
import weakref

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_shard import ShardedEmbeddingStrategy
from tests.legs import error_of
from tests.models import Zoo, assert_same, fit, loader, make_trainer, train_plainly
from tests.ranks import rank, world
from tests.trainer.helpers import MIXED


class Validated(Zoo):
    def validation_step(self, batch, batch_idx):
        return self.loss(batch)


def trainer_with(strategy, **options):
    return L.Trainer(strategy=strategy, accelerator="cpu", devices=world(), max_epochs=1, barebones=True, **options)


def wraps_its_own_way(calls_super):
    class Subclass(ShardedEmbeddingStrategy):
        def configure_ddp(self):
            calls.append(self.lightning_module.trainer.state.fn)
            if calls_super:
                super().configure_ddp()

    def freeze(trainer, module, batch, batch_idx):
        module.head[0].requires_grad_(batch_idx < 3)

    calls, model = [], Validated()
    trainer = trainer_with(Subclass(MIXED), callbacks=[LambdaCallback(on_train_batch_start=freeze)])
    trainer.fit(model, loader(4))
    trainer.validate(model, loader(1), verbose=False)
    assert_same(trainer, train_plainly(Zoo(), before_step=lambda plain, step: step == 3 and plain.head[0].zero_grad()))
    return calls


def test_a_subclasss_configure_ddp_is_called_whenever_ddp_is_built_and_only_then(ranks):
    assert ranks(2).run(wraps_its_own_way, True) == [["fit", "fit"]] * 2
    assert ranks(1).run(wraps_its_own_way, False) == [["fit"]]


def copies():
    strategy = ShardedEmbeddingStrategy(MIXED)
    trainers = [trainer_with(copy.copy(strategy)) for _ in range(2)]
    for seed, trainer in enumerate(trainers):
        trainer.fit(Zoo(seed=seed), loader(4))
    for seed, trainer in enumerate(trainers):
        assert_same(trainer, train_plainly(Zoo(seed=seed)))


def test_copies_of_a_strategy_each_have_their_own_model(ranks):
    ranks(2).run(copies)


def reads_checkpoints(folder):
    def save_and_read(trainer, _):
        trainer.save_checkpoint(folder / "a.ckpt")
        assert trainer.strategy.load_checkpoint(folder / "a.ckpt")["global_step"] == 4

    trainer = fit(model := Validated(), MIXED, callbacks=[LambdaCallback(on_fit_end=save_and_read)])
    assert "absent" in error_of(trainer.validate, model, loader(1), ckpt_path=folder / "absent.ckpt")
    trainer.validate(model, loader(1), verbose=False)
    save_and_read(trainer, model)
    other = make_trainer()
    other.strategy.connect(model)
    assert_same(other, train_plainly(Zoo()))
    trainer.strategy.unshard()


def test_reading_a_checkpoint_or_failing_to_leaves_the_model_free_to_save_and_unshard(ranks, tmp_path):
    ranks(2).run(reads_checkpoints, tmp_path)


class LooksUpUnevenly(Validated):
    def training_step(self, batch, batch_idx):
        if rank() == 0:
            self.user(batch["user"]).sum().item()
        return self.loss(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 1:
            outer = self.trainer
            make_trainer(MIXED).validate(self, loader(1), verbose=False)
            self.trainer = outer


def nests():
    assert_same(fit(LooksUpUnevenly(), MIXED), train_plainly(Zoo()))


def test_a_fit_goes_on_after_a_hook_has_run_another_trainer(ranks):
    ranks(2).run(nests)


def frees_the_optimizer():
    optimizer = weakref.ref(fit(model := Zoo(), MIXED).optimizers[0])
    model.trainer = None
    gc.collect()
    assert optimizer() is None and model.user(torch.tensor([1])).shape == (1, 10)


def test_a_model_does_not_keep_its_trainers_optimizer_state_alive(ranks):
    ranks(1).run(frees_the_optimizer)
