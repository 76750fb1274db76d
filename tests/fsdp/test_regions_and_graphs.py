"""Blocks under FSDP2 together with activation checkpointing, `torch.compile`, and results that are still lazy."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint_sequential

from lightning_shard import KeyedEmbedding
from tests.fsdp.models import ROW_WISE, WIDTH, Language, fit_sharded, text
from tests.lookup.test_recomputation import STYLES, reentrant, usual
from tests.models import Batches, assert_same, loader, make_trainer, train_plainly
from tests.ranks import rank
from tests.trainer.test_compiled_lookups import Counter
from tests.whole import gathering, named


class Program(Language):
    """`hidden(model, ids)` replaces the loop over the layers. `build(model)` may change the modules."""

    def __init__(self, hidden=Language.hidden, loss=Language.loss, build=None):
        super().__init__()
        self.hidden, self.loss = partial(hidden, self), partial(loss, self)
        if build:
            build(self)


def around_each_layer(style, model, ids):
    hidden = model.words(ids)
    for layer in model.layers:
        hidden = style(partial(layer, ids=ids), hidden)
    return model.norm(model.mix(hidden))


def around_all_layers(style, model, ids):
    def layers(hidden):
        for layer in model.layers:
            hidden = layer(hidden, ids)
        return model.mix(hidden)

    return model.norm(style(layers, model.words(ids)))


def in_segments(is_reentrant, model, ids):
    layers = [*(partial(layer, ids=ids) for layer in model.layers), model.mix]
    return model.norm(checkpoint_sequential(layers, 2, model.words(ids), use_reentrant=is_reentrant))


def head_in_region(style, model, batch):
    def head(hidden):
        return F.cross_entropy(model.head(hidden).flatten(0, 1), batch[:, 1:].flatten())

    return style(head, model.hidden(batch[:, :-1]))


def wrap_layers(implementation, model):
    model.layers[1].memory = KeyedEmbedding(64, WIDTH, min_count=3)
    for number, layer in enumerate(model.layers):
        model.layers[number] = checkpoint_wrapper(layer, implementation)


REGIONS = {
    "round each block": {"hidden": partial(around_each_layer, usual)},
    "reentrant, round each block": {"hidden": partial(around_each_layer, reentrant)},
    "selective": {"hidden": partial(around_each_layer, STYLES["selective"])},
    "nested": {"hidden": partial(around_each_layer, STYLES["usual in reentrant"])},
    "round all blocks": {"hidden": partial(around_all_layers, usual)},
    "reentrant, round all blocks": {"hidden": partial(around_all_layers, reentrant)},
    "in segments": {"hidden": partial(in_segments, False)},
    "reentrant segments": {"hidden": partial(in_segments, True)},
    "inside each block, with keys": {"build": partial(wrap_layers, CheckpointImpl.NO_REENTRANT)},
    "reentrant inside each block, with keys": {"build": partial(wrap_layers, CheckpointImpl.REENTRANT)},
    "round the head": {"loss": partial(head_in_region, usual)},
    "reentrant, round the head": {"loss": partial(head_in_region, reentrant)},
}


class Through(nn.Module):
    """A block that returns `function(its linear layer's output, *others)`."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(WIDTH, WIDTH), function

    def forward(self, hidden, *others):
        return self.function(self.linear(hidden), *others)


def with_block(function, model):
    model.layers.append(Through(function))


def through_block(finish, model, batch):
    """`finish(block, hidden, ids, model)` gives the scores."""
    ids = batch[:, :-1]
    hidden = model.words(ids)
    for layer in model.layers[:3]:
        hidden = layer(hidden, ids)
    scores = finish(model.layers[3], model.norm(model.mix(hidden)), ids, model)
    return F.cross_entropy(scores.flatten(0, 1), batch[:, 1:].flatten())


def lazy(function, finish):
    return {"build": partial(with_block, function), "loss": partial(through_block, finish)}


def weighted_bags(x, ids, model):
    rows = F.embedding_bag(ids, model.words.weight, mode="sum", per_sample_weights=x.sum(2).sigmoid())
    return rows.unsqueeze(1)


LAZY = {
    "scores come out": lazy(lambda x, m: m.head(x), lambda block, x, ids, m: block(x, m)),
    "scores come out of a region round the block": lazy(
        lambda x, m: m.head(x), lambda block, x, ids, m: usual(block, x, m)
    ),
    "capped scores come out and are changed": lazy(
        lambda x, m: {"logits": m.head(x).tanh() * 2}, lambda block, x, ids, m: block(x, m)["logits"].mul_(3)
    ),
    "scores go in": lazy(
        lambda x, scores: scores.logsumexp(2, keepdim=True) * x, lambda block, x, ids, m: m.head(block(x, m.head(x)))
    ),
    "a weight goes in": lazy(F.linear, lambda block, x, ids, m: block(x, m.words.weight)),
    "a lookup goes in and comes out": lazy(
        lambda x, rows: (x, rows), lambda block, x, ids, m: m.head(torch.mul(*block(x, m.words(ids))))
    ),
    "a view of a lookup comes out and is changed": lazy(
        weighted_bags, lambda block, x, ids, m: m.head(block(x, ids, m).mul_(2) + x)
    ),
}
PROGRAMS = REGIONS | LAZY


def run_programs(names, accumulate=1):
    for name in names:
        with named(name), gathering(is_allowed=False):
            model = Program(**PROGRAMS[name])
            trainer = fit_sharded(model, 2 * accumulate, accumulate_grad_batches=accumulate)
            assert all(isinstance(layer, FSDPModule) for layer in model.layers)
            reference = train_plainly(Program(**PROGRAMS[name]), 2 * accumulate, text, accumulate=accumulate)
            assert_same(trainer, reference, 5e-5)


def test_regions_inside_and_round_blocks_equal_plain_torch(ranks):
    ranks(2).run(run_programs, list(REGIONS))


def test_so_they_do_when_gradients_are_accumulated(ranks):
    ranks(2).run(run_programs, ["round each block", "reentrant inside each block, with keys"], accumulate=2)


def test_lazy_results_enter_and_leave_blocks_without_a_gather(ranks):
    ranks(2).run(run_programs, list(LAZY))


def uneven(shard_dense, style):
    program = {"hidden": partial(around_each_layer, STYLES[style])}
    trainer = make_trainer(ROW_WISE, {"shard_dense": shard_dense})
    validation = Batches(text(rank(), step) for step in range(2 - rank()))
    trainer.fit(Program(**program), loader(2 + rank(), text), validation)
    assert_same(trainer, train_plainly(Language(), 2, text))


@pytest.mark.parametrize("style", ["usual", "reentrant"])
@pytest.mark.parametrize("shard_dense", [False, True])
def test_ranks_with_regions_may_have_unequal_numbers_of_batches(ranks, shard_dense, style):
    ranks(2).run(uneven, shard_dense, style)


def compiled_blocks(name):
    counter, model = Counter(), Program(**REGIONS.get(name, {}))
    for layer in model.layers:
        layer.compile(backend=counter)
    trainer = fit_sharded(model, 3, callbacks=[counter.callback()])
    assert_same(trainer, train_plainly(Language(), 3, text))
    assert counter.operators >= 20 and len(set(counter.graphs_by_step)) == 1


@pytest.mark.parametrize("name", ["no region", "round each block", "reentrant, round each block"])
def test_blocks_may_be_compiled_one_by_one(ranks, name):
    ranks(2).run(compiled_blocks, name)


@pytest.mark.gpu
def test_regions_and_lazy_results_on_gpus(gpus):
    if gpus.size > 1:
        gpus.run(run_programs, list(PROGRAMS))
