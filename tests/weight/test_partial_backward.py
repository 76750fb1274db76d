"""A backward pass that is not meant to reach a table gives it no gradient, however its weight was read."""

import pytest
import torch
import torch.nn.functional as F

from tests.models import assert_same, fit, train_plainly
from tests.whole import LAYOUTS, USERS, Recommender, batch_of, gathering, named


def both(model):
    return model.user.weight * model.item.weight[:USERS]


READS = {
    "a sum": lambda model, batch: both(model).sum(),
    "some rows": lambda model, batch: both(model)[batch["user"]].square().sum(),
    "a gather": lambda model, batch: (both(model).T @ both(model)).trace(),
    "scores": lambda model, batch: F.cross_entropy(model.mix.weight[:4] @ both(model).T, batch["user"][:4]),
}


class FreezesBeforeBackward(Recommender):
    def on_before_backward(self, loss):
        self.item.weight.requires_grad_(False)

    def on_after_backward(self):
        self.item.weight.requires_grad_(True)


class NamesItsInputs(Recommender):
    def backward(self, loss):
        loss.backward(inputs=[self.user.weight, *self.mix.parameters()])


def trains_without_the_item_table(kind, layout):
    for name, read in READS.items():
        reference, model = Recommender(read), kind(read)
        reference.item.weight.requires_grad_(False)
        with named(name), gathering(True):
            trainer = fit(model, {"*": LAYOUTS[layout]}, 2, batch_of)
            assert_same(trainer, train_plainly(reference, 2, batch_of), 2e-5)
            assert torch.equal(trainer.strategy.full_state_dict()["item.weight"], Recommender().item.weight)


@pytest.mark.parametrize("layout", ["row_wise", "data_parallel"])
@pytest.mark.parametrize("kind", [FreezesBeforeBackward, NamesItsInputs])
def test_a_table_that_is_left_out_of_backward_is_not_trained(ranks, kind, layout):
    ranks(2).run(trains_without_the_item_table, kind, layout)
