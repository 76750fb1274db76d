"""Clipping a gradient that is NaN or infinite in one row, which one rank owns and another has looked up."""

import math
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn

from lightning_shard import clip_grad_norm_
from tests.models import OPTIMIZERS, everywhere, fit, train_plainly
from tests.ranks import rank
from tests.whole import named

ROWS = 10
SPOILED_ROW = 1  # rank 0 owns it under a row-wise plan, and only rank 1 looks it up
USED_ROWS = [0, SPOILED_ROW, 2, 7, 8]
LIMIT = 0.05
CLIPS = {"norm": nn.utils.clip_grad_norm_, "value": nn.utils.clip_grad_value_}

close = partial(torch.testing.assert_close, atol=1e-5, rtol=0, equal_nan=True)


class Spoiled(L.LightningModule):
    """The dense parameters' gradients stay finite."""

    def __init__(self, optimizer="sgd"):
        super().__init__()
        torch.manual_seed(0)
        self.make_optimizer = OPTIMIZERS[optimizer]
        self.table, self.head = nn.Embedding(ROWS, 8), nn.Linear(8, 1)

    def loss(self, batch):
        ids, factors = batch
        rows = self.table(ids)
        return self.head(rows).square().mean() + (rows * factors).sum()

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def spoiled_batch(value, rank, step):
    factors = torch.full((3, 8), 0.1)
    if rank == 0:
        return torch.tensor([0, 7, 8]), factors
    factors[0, 2] = value
    return torch.tensor([SPOILED_ROW, 2, 7]), factors


def clips_as_torch(algorithm, sharding):
    for value in (math.nan, math.inf, -math.inf):
        for optimizer in ("adagrad", "adamw", "row_wise"):
            make_batch = partial(spoiled_batch, value)
            options = {"gradient_clip_val": LIMIT, "gradient_clip_algorithm": algorithm}
            trainer = fit(Spoiled(optimizer), everywhere(sharding), 1, make_batch, **options)
            reference = train_plainly(
                Spoiled(optimizer), 1, make_batch, before_step=lambda x, _: CLIPS[algorithm](x.parameters(), LIMIT)
            )
            expected = reference.state_dict()
            if algorithm == "norm" and math.isnan(value) and optimizer != "adamw":
                # Torch multiplies the unused rows' zeros by NaN. A sparse gradient has no such zeros.
                assert expected["table.weight"].isnan().all()
                expected["table.weight"] = Spoiled().table.weight.detach()
                expected["table.weight"][USED_ROWS] = math.nan
            with named((value, optimizer)):
                close(dict(trainer.strategy.full_state_dict()), dict(expected))


@pytest.mark.parametrize("algorithm", CLIPS)
@pytest.mark.parametrize(
    "sharding",
    ["row_wise", *(pytest.param(x, marks=pytest.mark.slow) for x in ("table_wise", "column_wise", "data_parallel"))],
)
def test_a_gradient_that_is_not_finite_is_clipped_as_in_torch(ranks, sharding, algorithm):
    ranks(2).run(clips_as_torch, algorithm, sharding)


class Measuring(Spoiled):
    def __init__(self, norm_type):
        super().__init__()
        self.norm_type = norm_type

    def on_after_backward(self):
        with pytest.raises(RuntimeError, match="The total norm of order"):
            clip_grad_norm_(self.parameters(), LIMIT, self.norm_type, error_if_nonfinite=True)
        self.norm = clip_grad_norm_(self.parameters(), LIMIT, self.norm_type)


def measures_on_every_rank():
    for value in (math.nan, -math.inf):
        for norm_type in (2.0, math.inf):
            fit(model := Measuring(norm_type), everywhere("row_wise"), 1, partial(spoiled_batch, value))
            with named((rank(), value, norm_type)):
                close(model.norm.cpu(), torch.tensor(abs(value)))


def test_every_rank_gets_a_norm_that_is_not_finite_or_raises_for_it(ranks):
    ranks(2).run(measures_on_every_rank)
