"""Lookups in data-parallel tables wait for each other, yet their weights stay ordinary parameters."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.models import OPTIMIZERS, assert_same, everywhere, fit, train_plainly


class Replicas(L.LightningModule):
    def __init__(self, use, optimizer="adagrad"):
        super().__init__()
        torch.manual_seed(0)
        self.use, self.optimizer = use, optimizer
        self.large, self.tiny = nn.Embedding(50, 4, padding_idx=1), nn.Embedding(2, 4)
        self.bag, self.most = nn.EmbeddingBag(3, 4, mode="mean", padding_idx=0), nn.EmbeddingBag(50, 4, mode="max")
        self.gain = nn.Parameter(torch.ones(4))
        if use == "hook":
            self.large.weight.register_hook(lambda gradient: gradient * 3)

    def lookups(self, ids, gain=1):
        results = [self.large(ids), self.tiny(ids % 2), self.bag(ids.view(2, 3) % 3), self.most(ids.view(3, 2))]
        return torch.cat(results).mul(gain).sin().sum()

    def loss(self, ids):
        return USES[self.use](self, ids) + self.gain.square().sum()

    def training_step(self, ids):
        return self.loss(ids)

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer](self.parameters())


def penalises_slope(name, model, ids):
    loss = model.lookups(ids)
    (slope,) = torch.autograd.grad(loss, getattr(model, name).weight, retain_graph=True, create_graph=name == "large")
    return loss * (1 + slope.to_dense().square().sum())


def edits_before_the_first_use(assign, model, ids):
    weight = model.large.weight
    before = model.large(ids).view(-1)
    assign(weight, weight.data + 1)
    during = model.large(ids).view(-1)
    assign(weight, weight.data - 1)
    return (before * during).sin().sum()


def edits_through_an_alias(model, ids):
    alias = model.large.weight.data
    before = model.large(ids)
    alias.mul_(2)
    loss = before.sin().sum()
    alias.div_(2)
    return loss


def swaps_weights_for_a_lookup(model, ids):
    weight = model.large.weight
    kept, weight.data = weight.data, torch.ones_like(weight)
    with torch.no_grad():
        target = model.large(ids).sum()
    weight.data = kept
    return model.lookups(ids) * target / 20


def rows_with_padding(model, ids):
    return F.embedding(ids % 3, model.large.weight, sparse=True)


USES = {
    "lookups": Replicas.lookups,
    "hook": Replicas.lookups,
    "dense use": lambda m, ids: m.lookups(ids) + m.large.weight.sin().sum(),
    "dense use on some ranks": lambda m, ids: m.lookups(ids) + (m.large.weight.sin().sum() if ids[0] % 2 else 0),
    "sparse use, of the padding row too": lambda m, ids: m.lookups(ids) * rows_with_padding(m, ids).mean(),
    "some tables on some ranks": lambda m, ids: m.lookups(ids) if ids[0] % 2 else m.most(ids[None]).sum(),
    "gradient of a weight": partial(penalises_slope, "most"),
    "gradient of that gradient": partial(penalises_slope, "large"),
    "edit in place": partial(edits_before_the_first_use, lambda weight, value: weight.data.copy_(value)),
    "edit by assignment": partial(edits_before_the_first_use, lambda weight, value: setattr(weight, "data", value)),
    "edit through an alias": edits_through_an_alias,
    "swap": swaps_weights_for_a_lookup,
    "copy of the weight": lambda m, ids: m.lookups(ids) * copy.deepcopy(m.tiny.weight).sum(),
    "inside vmap": lambda m, ids: torch.vmap(lambda gain: (m.large(ids) * gain).sin())(m.gain).sum(),
    "recomputed": lambda m, ids: checkpoint(m.lookups, ids, m.gain, use_reentrant=False),
    "recomputed by re-entering": lambda m, ids: checkpoint(
        m.lookups, ids, torch.ones(4).requires_grad_(), use_reentrant=True
    ),
}


def ids_batch(rank, step):
    return torch.randint(50, (6,), generator=torch.Generator().manual_seed(100 * step + rank))


def matches(use, optimizer="adagrad", accumulate=1, **strategy):
    model = Replicas(use, optimizer)
    trainer = fit(model, everywhere("data_parallel"), 6, ids_batch, strategy, accumulate_grad_batches=accumulate)
    assert_same(trainer, train_plainly(Replicas(use, optimizer), 6, ids_batch, accumulate=accumulate), 1e-4)


@pytest.mark.parametrize("use", USES)
def test_a_data_parallel_table_trains_as_the_plain_one(ranks, use):
    ranks(3).run(matches, use)


@pytest.mark.parametrize("optimizer", ["adagrad", "adamw"])
@pytest.mark.parametrize("use", ["dense use on some ranks", "some tables on some ranks"])
def test_sparse_and_dense_gradients_accumulate_together(ranks, use, optimizer):
    ranks(3).run(matches, use, optimizer, 3)


def test_eager_lookups_train_the_same(ranks):
    ranks(3).run(matches, "lookups", lazy_lookups=False)


class Interleaved(Replicas):
    def loss(self, ids):
        first = self.large(ids)
        used_at_once = self.tiny(ids % 2).relu()
        return (self.most(ids[:, None]) * first * used_at_once * self.gain).sum()


def rounds():
    trainer = fit(Interleaved(""), {"tiny": {"sharding": "data_parallel"}}, 2, ids_batch, {"log_traffic": True})
    return float(trainer.callback_metrics["sharding/rounds"])


def test_using_a_data_parallel_result_forces_no_round(ranks):
    assert ranks(2).run(rounds) == [1, 1]
