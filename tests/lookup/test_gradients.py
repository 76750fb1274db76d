"""Gradients that are read in place, and summed only at the step."""

import lightning as L
import torch
from torch import nn

from tests.models import OPTIMIZERS, assert_same, everywhere, fit, train_plainly


class Pair(L.LightningModule):
    def __init__(self, use=torch.sin):
        super().__init__()
        torch.manual_seed(0)
        self.use, self.items, self.bags = use, nn.Embedding(9, 3, padding_idx=2), nn.EmbeddingBag(9, 5, mode="sum")

    def loss(self, ids):
        return self.use(torch.cat([self.items(ids[:, 0]), self.bags(ids)], 1)).mean()

    def training_step(self, ids):
        return self.loss(ids)

    def configure_optimizers(self):
        return OPTIMIZERS["adagrad"](self.parameters())


def every_row(rank, step):
    return (torch.arange(9)[:, None] + torch.arange(12) + rank + step) % 9


def through_signs():
    assert_same(
        fit(Pair(torch.sgn), everywhere("row_wise"), 2, every_row), train_plainly(Pair(torch.sgn), 2, every_row)
    )


def test_a_gradient_of_zeros_may_have_no_memory(ranks):
    ranks(2).run(through_signs)


class MovingPadding(Pair):
    def on_before_optimizer_step(self, _):
        self.items.padding_idx += 1


def with_moving_padding():
    reference = train_plainly(MovingPadding(), 3, every_row, before_step=MovingPadding.on_before_optimizer_step)
    assert_same(fit(MovingPadding(), everywhere("row_wise"), 3, every_row), reference)


def test_a_waiting_gradient_keeps_the_padding_row_that_it_arrived_with(ranks):
    ranks(2).run(with_moving_padding)
