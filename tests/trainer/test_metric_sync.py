"""The gather in a torchmetrics `compute` is announced like the strategy's own collectives."""

import pytest
from torchmetrics import MetricCollection, SumMetric

from lightning_shard import RankError
from tests.models import Zoo, loader, make_trainer, zoo_batch
from tests.ranks import rank
from tests.trainer.helpers import MIXED


class Counting(Zoo):
    """Rank 0 reaches each gather while rank 1 still needs rows."""

    def __init__(self):
        super().__init__()
        self.sums = MetricCollection({"rows": SumMetric(dist_sync_on_step=True)})
        self.seen = []

    def validation_step(self, batch, batch_idx):
        rows = self.user(batch["user"]).sum() if rank() == 1 else 0.0
        self.seen.append(float(self.sums(rows)["rows"]))


def validate(model, steps):
    make_trainer(MIXED).validate(model, loader(steps), verbose=False)


def looks_up_on_one_rank():
    validate(model := Counting(), 2)
    assert model.seen == pytest.approx([Zoo().user(zoo_batch(1, step)["user"]).sum().item() for step in range(2)])


def test_a_rank_at_a_metrics_gather_answers_lookups(ranks):
    ranks(2).run(looks_up_on_one_rank)


def has_another_batch():
    with pytest.raises(RankError, match=r"ranks \[1\] are waiting for a torchmetrics metric"):
        validate(Counting(), 1 + rank())


def test_a_gather_that_one_rank_misses_is_an_error_and_no_hang(ranks):
    ranks(2).run(has_another_batch)


class Alone(Zoo):
    def validation_step(self, batch, batch_idx):
        for options in [{"sync_on_compute": False}, {"dist_sync_fn": lambda tensor, group: [tensor]}] * rank():
            metric = SumMetric(**options).to(self.device)
            metric.update(3.0)
            assert metric.compute() == 3


def computes_alone():
    validate(Alone(), 1)


def test_one_rank_may_compute_a_metric_that_gathers_nothing(ranks):
    ranks(2).run(computes_alone)
