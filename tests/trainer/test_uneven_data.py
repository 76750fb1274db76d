"""Training stops together; evaluation drops nothing and counts each sample once."""

import os
import threading
import warnings
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanSquaredError, MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryAveragePrecision
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from tests.models import Batches, Zoo, assert_same, everywhere, loader, make_trainer, train_plainly, zoo_batch
from tests.ranks import rank, world
from tests.trainer.helpers import MIXED, logged


class Scored(Zoo):
    def __init__(self, per_step=False):
        super().__init__()
        self.per_step, self.validations, self.step_counts = per_step, 0, []
        self.error = MeanSquaredError()  # one for all loaders, so it adds them up
        self.auroc = nn.ModuleList(BinaryAUROC() for _ in range(3))
        self.curves = MetricCollection({"auroc": BinaryAUROC(), "precision": BinaryAveragePrecision()})

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        scores, target, size = self(batch), batch["target"], len(batch["target"])
        self.error.update(scores, target)
        self.auroc[dataloader_idx].update(scores.sigmoid(), target > 0)
        self.curves.update(scores.sigmoid(), target > 0)
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=size, on_step=self.per_step, on_epoch=True)
        self.log("samples", float(size), sync_dist=True, reduce_fx="sum")
        self.log("highest", scores.max(), sync_dist=True, reduce_fx="max")
        self.log_dict({"error": self.error, "auroc": self.auroc[dataloader_idx]})
        if self.per_step:
            self.step_counts.append(int(self.trainer.strategy.reduce(scores.new_ones(()), reduce_op="sum")))

    def on_validation_epoch_end(self):
        self.validations += 1
        self.log_dict({f"all_{name}": value for name, value in self.curves.compute().items()})
        self.curves.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return {"scores": self(batch), "rows": self.user(batch["user"]), "view": [self.item(batch["item"])[:, 0]]}


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def unsized(batches):
    return DataLoader(Stream(list(batches)), batch_size=None)


KINDS = {"sized": lambda batches: batches, "iterable": unsized}


def stops_together(kinds):
    model, trainer = Scored(), make_trainer(MIXED, max_epochs=2, accumulate_grad_batches=2)
    with logged() as messages:
        trainer.fit(model, KINDS[kinds[rank()]](loader([5, 3, 6][rank()])), loader(1))
    assert (trainer.global_step, model.validations) == (4, 2)
    reference = Zoo()
    optimizer = reference.configure_optimizers()
    reference.configure_optimizers = lambda: optimizer
    for _ in range(2):
        train_plainly(reference, 3, accumulate=2)
    assert_same(trainer, reference)
    return [message for message in messages if "batches" in message or "out of data" in message]


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        (["sized"] * 3, "3 to 6 training batches. All stop after 3, which leaves 5 batches unused"),
        (["iterable"] * 3, "rank 1 is out of data. Ranks [0, 2] had more"),
        (["sized", "iterable", "sized"], "rank 1 is out of data"),
    ],
    ids=["sized", "iterable", "both"],
)
def test_training_stops_with_the_shortest_loader_and_still_steps_and_validates(ranks, kinds, message):
    (said,), *others = ranks(3).run(stops_together, kinds)
    assert message in said
    assert others == [[], []]


class TwoSources(Zoo):
    def training_step(self, batch, batch_idx):
        return self.loss(batch["main"]) + 0 * self.loss(batch["side"])


def combines():
    trainer = make_trainer(MIXED)
    trainer.fit(TwoSources(), {"main": loader(4 + rank()), "side": loader(3 - rank())})
    assert_same(trainer, train_plainly(Zoo()))


def test_several_training_loaders_each_stop_together(ranks):
    ranks(2).run(combines)


def runs_alone():
    def refuse(*args, **kwargs):
        raise AssertionError("One rank needs no group, thread or collective.")

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        del os.environ["LOCAL_RANK"]  # as in a plain script, where Lightning does the launching
        for name in ("init_process_group", "new_group", "all_reduce", "all_to_all_single", "broadcast", "barrier"):
            stack.enter_context(mock.patch.object(dist, name, refuse))
        stack.enter_context(mock.patch.object(threading.Thread, "start", refuse))
        model, batches, trainer = Scored(), loader(4), make_trainer(MIXED, gradient_clip_val=100.0)
        model.on_train_start = lambda: seen.extend([trainer.train_dataloader, trainer.strategy.model])
        seen = []
        trainer.fit(model, batches, loader(2))
        trainer.predict(model, loader(1))
        assert seen[0] is batches and seen[1] is model
        assert "LOCAL_RANK" not in os.environ
        assert_same(trainer, train_plainly(Zoo()))


def test_one_rank_uses_no_wrapper_group_thread_or_collective(ranks):
    ranks(1).run(runs_alone)


def loaders_of(counts, other):
    return [Batches(zoo_batch(other, 10 * index + step) for step in range(n[other])) for index, n in enumerate(counts)]


def expected_metrics(model, counts):
    results, all_scores, all_targets = [], [], []
    for index in range(len(counts)):
        batches = [batch for other in range(world()) for batch in loaders_of(counts, other)[index]]
        if not batches:
            continue
        with torch.no_grad():
            scores, target = torch.cat([model(batch) for batch in batches]), torch.cat([b["target"] for b in batches])
        all_scores.append(scores)
        all_targets.append(target)
        values = {
            "loss": (scores - target).square().mean(),
            "samples": len(scores),
            "highest": scores.max(),
            "error": (torch.cat(all_scores) - torch.cat(all_targets)).square().mean(),
            "auroc": binary_auroc(scores.sigmoid(), target > 0),
        }
        suffix = f"/dataloader_idx_{index}" if len(counts) > 1 else ""
        results.append({name + suffix: float(value) for name, value in values.items()})
    chances, labels = torch.cat(all_scores).sigmoid(), (torch.cat(all_targets) > 0).long()
    overall = {"all_auroc": binary_auroc(chances, labels), "all_precision": binary_average_precision(chances, labels)}
    return [result | {name: float(value) for name, value in overall.items()} for result in results]


def evaluates(stage, counts, kind="sized", **options):
    loaders = [KINDS[kind](batches) for batches in loaders_of(counts, rank())]
    results = getattr(make_trainer(MIXED, **options), stage)(Scored(), loaders, verbose=False)
    assert results == [pytest.approx(expected, abs=1e-5) for expected in expected_metrics(Zoo(), counts)]


@pytest.mark.parametrize(
    ("stage", "counts", "kind"),
    [
        ("validate", [(3, 1)], "sized"),
        ("validate", [(1, 3)], "iterable"),
        ("test", [(2, 0)], "iterable"),
        ("test", [(0, 2)], "sized"),
        ("validate", [(2, 0, 1), (0, 3, 1), (1, 0, 0)], "sized"),
        ("test", [(0, 1, 2), (0, 0, 0), (2, 0, 1)], "iterable"),
    ],
    ids=str,
)
def test_evaluation_counts_each_sample_once_whatever_the_batch_counts(ranks, stage, counts, kind):
    ranks(len(counts[0])).run(evaluates, stage, counts, kind, enable_progress_bar=True)


def validates_during_fit(counts):
    model, trainer = Scored(), make_trainer(MIXED, val_check_interval=2, num_sanity_val_steps=2)
    trainer.fit(model, loader(4), loaders_of(counts, rank()))
    reference = train_plainly(Zoo())
    assert_same(trainer, reference)
    assert model.validations == 3
    expected = {name: value for result in expected_metrics(reference, counts) for name, value in result.items()}
    assert {name: float(trainer.callback_metrics[name]) for name in expected} == pytest.approx(expected, abs=1e-5)


def test_sanity_checks_and_uneven_validation_leave_training_unchanged(ranks):
    ranks(2).run(validates_during_fit, [(3, 0), (1, 2)])


def alternates_with_inference_mode(tables):
    model, reference, trainer, modes = Scored(), Zoo(), make_trainer(tables), []
    model.on_test_start = model.on_predict_start = lambda: modes.append(torch.is_inference_mode_enabled())
    counts = [(3, 0), (1, 2)]
    # On gloo, Lightning would choose `no_grad`.
    with mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False):
        for _ in range(2):
            results = trainer.test(model, loaders_of(counts, rank()), verbose=False)
            assert results == [pytest.approx(expected, abs=1e-5) for expected in expected_metrics(reference, counts)]
            (prediction,) = trainer.predict(model, loader(1))
            torch.testing.assert_close(prediction["scores"], reference(zoo_batch(rank(), 0)))
            trainer.fit(model, loader(4))
            trainer.fit_loop.max_epochs += 1
            assert_same(trainer, train_plainly(reference))
    assert modes == [True] * 4


@pytest.mark.parametrize("tables", [MIXED, everywhere("row_wise", storage="host")], ids=["device", "cached"])
def test_training_goes_on_after_evaluation_in_inference_mode(ranks, tables):
    ranks(2).run(alternates_with_inference_mode, tables)


def syncs_each_step():
    model, counts = Scored(per_step=True), [(3, 1, 0)]
    (result,) = make_trainer(MIXED).validate(model, loaders_of(counts, rank()), verbose=False)
    assert result["loss_epoch"] == pytest.approx(expected_metrics(Zoo(), counts)[0]["loss"], abs=1e-5)
    return model.step_counts


def test_a_per_step_reduction_covers_the_ranks_that_still_have_batches(ranks):
    assert ranks(3).run(syncs_each_step) == [[2, 1, 1], [2], []]


class Paired(Zoo):
    def validation_step(self, batch, batch_idx):
        self.log("samples", float(sum(len(part["user"]) for part in batch if self(part) is not None)), **SUMMED)


SUMMED = {"sync_dist": True, "reduce_fx": "sum"}


def validates_side_by_side():
    loaders = CombinedLoader([loader(3 - 2 * rank()), loader(4 - 2 * rank())], "min_size")
    return make_trainer(MIXED).validate(Paired(), loaders, verbose=False)


def test_evaluation_loaders_may_run_side_by_side(ranks):
    assert ranks(2).run(validates_side_by_side) == [[{"samples": 3 * 2 * 4 + 1 * 2 * 5}]] * 2


class Ids(Zoo):
    def validation_step(self, ids, batch_idx):
        self.log("samples", float(len(ids)), **SUMMED)
        self.log("mean", self.user(ids).mean(), sync_dist=True, batch_size=len(ids))

    def predict_step(self, ids, batch_idx):
        return self.user(ids)


def splits_a_dataset(samples):
    model, trainer, rows = Ids(), make_trainer(MIXED), Zoo().user.weight.detach()[:samples]
    (result,) = trainer.validate(model, DataLoader(range(samples), batch_size=2), verbose=False)
    assert result == pytest.approx({"samples": samples, "mean": float(rows.mean())}, abs=1e-6)
    predictions = trainer.predict(model, DataLoader(range(samples), batch_size=2))
    assert torch.equal(torch.cat([rows[:0], *predictions]), rows[rank() :: world()])


@pytest.mark.parametrize("samples", [7, 2])
def test_lightnings_own_samplers_neither_repeat_nor_drop_samples(ranks, samples):
    ranks(3).run(splits_a_dataset, samples)


class Pairs(torch.utils.data.BatchSampler):
    """It keeps its sampler under a name of its own."""

    def __init__(self, sampler, batch_size=2, drop_last=False):
        self.source, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self):
        return iter(torch.utils.data.BatchSampler(self.source, 2, False))

    def __len__(self):
        return -(-len(self.source) // 2)


class Counted(Zoo):
    def validation_step(self, batch, batch_idx):
        self.log("samples", float(len(batch)), sync_dist=True, reduce_fx="sum")

    test_step = validation_step

    def val_dataloader(self):
        return DataLoader(range(7), batch_size=2)

    def test_dataloader(self):
        return DataLoader(range(7), batch_sampler=Pairs(range(7)))


def evaluates_quietly():
    for stage in ("validate", "test"):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert getattr(make_trainer(), stage)(Counted(), verbose=False) == [{"samples": 7}]
        assert not [warning for warning in caught if "DistributedSampler" in str(warning.message)]


def test_evaluation_does_not_warn_of_repeated_samples_since_there_are_none(ranks):
    ranks(2).run(evaluates_quietly)


def predicts(counts):
    reference, loaders = Scored(), loaders_of(counts, rank())
    predictions = make_trainer(MIXED).predict(Scored(), loaders)
    with torch.no_grad():
        expected = [[reference.predict_step(batch, 0) for batch in batches] for batches in loaders]
    torch.testing.assert_close(predictions, expected)
    outputs = [output for outputs in predictions for output in outputs]
    assert all(type(x) is torch.Tensor for output in outputs for x in (output["rows"], output["view"][0]))


def test_predictions_come_back_complete_and_as_plain_tensors(ranks):
    ranks(3).run(predicts, [(3, 0, 1), (0, 0, 2)])


@pytest.mark.gpu
def test_uneven_evaluation_on_cuda(gpus):
    counts = [(3, 0)[: gpus.size], (1, 2)[: gpus.size]]
    gpus.run(evaluates, "validate", counts)
    gpus.run(validates_during_fit, counts)
    gpus.run(predicts, counts)
