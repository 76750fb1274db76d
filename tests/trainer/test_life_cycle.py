"""Stages in any order, new Trainers on a sharded model, and the Trainer's other features."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelSummary
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_shard import ShardedEmbeddingStrategy
from tests.models import Zoo, assert_same, everywhere, fit, loader, make_trainer, train_plainly, zoo_batch
from tests.ranks import rank, world
from tests.trainer.helpers import MIXED, mean_loss


class Staged(Zoo):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch)


@torch.no_grad()
def check_stage(trainer, stage, model, reference):
    if stage == "predict":
        torch.testing.assert_close(trainer.predict(model, loader(1)), [reference(zoo_batch(rank(), 0))])
    else:
        results = getattr(trainer, stage)(model, loader(1), verbose=False)
        assert results == [{"loss": pytest.approx(float(mean_loss(reference, 0)), abs=1e-5)}]


def runs_stages(stages):
    model, reference, trainer = Staged(seed=rank()), Zoo(), make_trainer(MIXED)
    for stage in stages:
        if stage == "fit":
            trainer.fit(model, loader(4))
            trainer.fit_loop.max_epochs += 1
            train_plainly(reference)
        else:
            check_stage(trainer, stage, model, reference)
        assert_same(trainer, reference)


@pytest.mark.parametrize(
    "stages",
    [["validate", "fit", "test", "predict", "fit", "validate"], ["test"], ["predict", "fit", "fit"]],
    ids="-".join,
)
def test_stages_run_in_any_order(ranks, stages):
    ranks(2).run(runs_stages, stages)


def hands_over(tables, tolerance=1e-5, dtype=torch.float32, strategy=None, **options):
    model, reference = Staged(), train_plainly(Zoo())
    first = fit(model, MIXED).strategy.plan
    check_stage(make_trainer(), "test", model, reference)
    trainer = fit(model, tables, strategy=strategy, **options)
    assert_same(trainer, train_plainly(reference.to(dtype)), tolerance)
    return first, trainer.strategy.plan


def test_a_new_trainer_without_options_keeps_the_plan(ranks):
    first, second = ranks(2).run(hands_over, None)[0]
    assert first.tables == second.tables


def test_a_new_trainer_with_other_options_moves_the_tables(ranks):
    tables = everywhere("column_wise", storage="host")
    _, plan = ranks(2).run(hands_over, tables, strategy={"partition_optimizer": True})[0]
    assert {(table.sharding, table.storage) for table in plan.tables.values()} == {("column_wise", "host")}


@pytest.mark.parametrize("tables", [MIXED, None], ids=["same options", "no options"])
def test_a_new_trainer_with_another_precision_converts_the_tables(ranks, tables):
    ranks(2).run(hands_over, tables, dtype=torch.float64, precision="64-true")


def saves_with_an_old_trainer(folder):
    model = Staged()
    old = fit(model, MIXED, steps=1)
    fit(model, everywhere("table_wise"), steps=1)
    with pytest.raises(RuntimeError, match="state was left behind"):
        old.save_checkpoint(folder / "stale.ckpt")
    other = Staged(seed=1)
    other.extra = nn.Embedding(3, 3)
    check_stage(old, "test", other, Zoo(seed=1))


def test_a_trainer_lets_go_of_optimizer_state_that_no_longer_fits_the_tables(ranks, tmp_path):
    ranks(2).run(saves_with_an_old_trainer, tmp_path)


def unshards():
    model, reference = Zoo(seed=rank()), train_plainly(Zoo())
    trainer = fit(model, MIXED)
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), reference.state_dict())
    trainer.strategy.unshard()
    assert [type(module) for module in model.modules()] == [type(module) for module in reference.modules()]
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), reference.state_dict())
    assert trainer.strategy.plan.tables["user"].sharding == "row_wise"
    if rank() == 0:  # it needs no other rank now
        alone = train_plainly(copy.deepcopy(model))
        torch.testing.assert_close(alone.state_dict(), train_plainly(copy.deepcopy(reference)).state_dict())
    assert_same(fit(model, everywhere("column_wise")), train_plainly(reference))


def test_unshard_gives_back_a_plain_model_that_can_be_sharded_again(ranks):
    ranks(2).run(unshards)


def looks_at_weights():
    model, shapes = Zoo(), []

    def loss(batch):
        shapes.append(tuple(model.user.weight.shape))
        assert model.state_dict()["user.weight"].shape == (37, 10)
        return Zoo.loss(model, batch)

    model.loss = loss
    trainer = fit(model, MIXED, steps=1)
    (shard,) = [shard for shard in trainer.strategy.plan.tables["user"].shards if shard.rank == rank()]
    own = trainer.strategy.full_state_dict()["user.weight"][shard.rows.start : shard.rows.stop]
    assert shapes == [(37, 10)] and len(own) < 37
    with trainer.strategy.local_shards():
        assert torch.equal(model.user.weight, own) and torch.equal(model.state_dict()["user.weight"], own)
    assert model.user.weight.shape == model.state_dict()["user.weight"].shape == (37, 10)


def test_the_weight_is_the_shard_only_inside_local_shards(ranks):
    ranks(2).run(looks_at_weights)


def by_name():
    trainer = L.Trainer(strategy="sharded_embedding", accelerator="cpu", devices=world(), barebones=True, max_epochs=1)
    trainer.fit(Zoo(), loader(4))
    assert type(trainer.strategy) is ShardedEmbeddingStrategy
    assert_same(trainer, train_plainly(Zoo()))


def test_the_strategy_can_be_chosen_by_name(ranks):
    ranks(2).run(by_name)


def runs_with(steps, **options):
    trainer = make_trainer(MIXED, **options)
    trainer.fit(Staged(), loader(4), loader(1 + rank()))
    assert_same(trainer, train_plainly(Zoo(), steps))


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (1, {"fast_dev_run": True}),
        (3, {"max_steps": 3, "num_sanity_val_steps": 2}),
        (2, {"limit_train_batches": 0.5}),
        (2, {"overfit_batches": 2}),
        (4, {"detect_anomaly": True}),
        (4, {"strategy": {"static_graph": True, "gradient_as_bucket_view": True}}),
        (4, {"strategy": {"find_unused_parameters": True}}),
    ],
    ids=str,
)
def test_trainer_and_ddp_options_keep_their_meaning(ranks, steps, options):
    ranks(2).run(runs_with, steps, **options)


class Worsens(Staged):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch) + 100 * self.global_step, sync_dist=self.synced, batch_size=1)


def stops_early(synced):
    stopper = EarlyStopping("loss", patience=2, check_on_train_epoch_end=False)
    model, trainer = Worsens(), make_trainer(MIXED, val_check_interval=1, callbacks=[stopper])
    model.synced = synced
    trainer.fit(model, loader(6), loader(2 * rank()))
    assert_same(trainer, train_plainly(Zoo(), 3))


@pytest.mark.parametrize("synced", [True, False])
def test_early_stopping_stops_all_ranks_even_one_that_never_validated(ranks, synced):
    ranks(2).run(stops_early, synced)


class Summary(ModelSummary):
    def summarize(self, summary_data, *args, **kwargs):
        columns = dict(summary_data)
        self.shapes = dict(zip(columns["Name"], columns["Out sizes"], strict=True))


def summarizes():
    model, summary = Zoo(), Summary()
    model.example_input_array = (zoo_batch(0, 9),)
    assert_same(fit(model, MIXED, callbacks=[summary], enable_model_summary=True), train_plainly(Zoo()))
    return getattr(summary, "shapes", None)


def test_the_model_summary_runs_the_example_input(ranks):
    assert ranks(2).run(summarizes)[0]["item"] == "[4, 3, 64]"


class Normalized(Staged):
    def __init__(self):
        super().__init__("sgd")
        self.head.insert(1, nn.BatchNorm1d(5))


def keeps_rank_zeros_statistics():
    model, reference, trainer = Normalized(), Normalized(), make_trainer(MIXED)
    trainer.fit(model, loader(4), loader(2 * rank()))

    def loss(batch):  # as under DDP, only rank 0's batches, of four samples, move the running statistics
        norm = reference.head[1]
        norm.track_running_stats = len(batch["user"]) == 4
        return Zoo.loss(reference, batch)

    reference.loss = loss
    assert_same(trainer, train_plainly(reference))


def test_batch_norm_validates_with_rank_zeros_statistics_although_it_has_no_batches(ranks):
    ranks(2).run(keeps_rank_zeros_statistics)


class LooksUpFirst(Normalized):
    def training_step(self, batch, batch_idx):
        for _ in range(rank()):  # a round that only some ranks need before the norm
            self.user(batch["user"]).sum()
        return self.loss(batch)


def syncs_batch_norm():
    def joined(_, step):
        batches = [zoo_batch(other, step, 4) for other in range(world())]
        for index, batch in enumerate(batches):
            batch["offsets"] += sum(len(earlier["tags"]) for earlier in batches[:index])
        return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}

    trainer = fit(LooksUpFirst(), MIXED, make_batch=lambda other, step: zoo_batch(other, step, 4), sync_batchnorm=True)
    assert_same(trainer, train_plainly(Normalized(), make_batch=joined, sizes=[1] * 4), 1e-4)


def test_sync_batch_norm_works_on_one_rank(ranks):
    ranks(1).run(syncs_batch_norm)


def refuses_sync_batch_norm():
    with pytest.raises(ValueError, match="SyncBatchNorm layers only work with GPU"):
        syncs_batch_norm()


def test_torch_refuses_sync_batch_norm_across_cpu_ranks(ranks):
    ranks(2).run(refuses_sync_batch_norm)


@pytest.mark.gpu
def test_sync_batch_norm_equals_batch_norm_on_all_ranks_samples(gpus):
    if gpus.hardware.device == "cpu" and gpus.size > 1:
        pytest.skip("torch has no SyncBatchNorm across CPU ranks")
    gpus.run(syncs_batch_norm)


@pytest.mark.gpu
def test_stages_run_in_any_order_on_cuda(gpus):
    gpus.run(runs_stages, ["validate", "fit", "test", "predict", "fit"])
    gpus.run(unshards)


class Recomputes(Zoo):
    def loss(self, batch):
        rows = self.user(batch["user"])
        return super().loss(batch) + checkpoint(lambda x: x.sin().square().mean(), rows, use_reentrant=self.reentrant)


class RecomputesLookups(Zoo):
    def loss(self, batch):
        return checkpoint(super().loss, batch, use_reentrant=False)


def checkpoints_activations():
    for reentrant in (False, True):
        Recomputes.reentrant = reentrant
        assert_same(fit(Recomputes(), MIXED), train_plainly(Recomputes()))
    assert_same(fit(RecomputesLookups(), everywhere("data_parallel")), train_plainly(Zoo()))
    assert_same(fit(RecomputesLookups(), MIXED), train_plainly(Zoo()))


def test_activation_checkpointing_works_after_a_lookup_and_around_one(ranks):
    ranks(2).run(checkpoints_activations)


def fails_with_meta_tables():
    model = Zoo()
    model.user = nn.Embedding(37, 10, device="meta")
    with pytest.raises(ValueError, match="uzer"):
        fit(model, {"uzer": {}})
    assert type(model.user) is nn.Embedding and model.user.weight.shape == (37, 10)
    assert fit(model, MIXED).strategy.full_state_dict()["user.weight"].std() > 0.5


def test_a_failed_set_up_shows_its_own_error_and_leaves_meta_tables_for_the_next_attempt(ranks):
    ranks(2).run(fails_with_meta_tables)


class Tunable(Zoo):
    lr = 0.1

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=self.lr, eps=1e-3)


def finds_a_rate(folder):
    model, trainer = Tunable(), make_trainer(MIXED, default_root_dir=folder)
    finder = Tuner(trainer).lr_find(model, loader(8), num_training=5, max_lr=0.1, update_attr=False)
    assert len(finder.results["loss"]) == 5
    assert_same(trainer, Zoo())
    trainer.fit(model, loader(4))
    assert_same(trainer, train_plainly(Tunable()))


def test_the_learning_rate_finder_leaves_the_tables_as_they_were(ranks, tmp_path):
    ranks(2).run(finds_a_rate, tmp_path)
