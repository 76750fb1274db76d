"""Activation checkpointing around lookups and uses of `weight` equals plain torch, and asks the ranks for nothing."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import CheckpointError, CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import lightning_shard
from lightning_shard import KeyedEmbedding, KeyedEmbeddingBag, compat
from lightning_shard.lookup.pending import plain
from tests.models import Zoo, assert_same, everywhere, fit, train_plainly
from tests.ranks import rank
from tests.trainer.helpers import MIXED
from tests.whole import ITEMS, USERS, WIDTH, Recommender, batch_of, check, named, small_tiles, tie


def saves_products(context, operator, *args, **kwargs):
    is_saved = operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.sin.default)
    return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE


def nested(outer, inner):
    return lambda function, *args: outer(lambda x, *rest: inner(function, x.sinh().asinh(), *rest).tanh() * 3, *args)


def offloading(function, *args):
    with torch.autograd.graph.save_on_cpu():
        return function(*args)


class Recomputing(torch.autograd.Function):
    """A library's own reentrant checkpoint, like Megatron's."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(gradient)
        return None, ctx.x.grad


usual = partial(checkpoint, use_reentrant=False)
reentrant = partial(checkpoint, use_reentrant=True)
STYLES = {
    "usual": usual,
    "reentrant": reentrant,
    "selective": partial(usual, context_fn=partial(create_selective_checkpoint_contexts, saves_products)),
    "usual in usual": nested(usual, usual),
    "usual in reentrant": nested(reentrant, usual),
    "reentrant in usual": nested(usual, reentrant),
    "reentrant in reentrant": nested(reentrant, reentrant),
    "offloading in usual": nested(usual, offloading),
    "a library's": lambda function, x: Recomputing.apply(function, x),
}


def more_tables(model):
    tie(model)
    model.bags = nn.ModuleDict({mode: nn.EmbeddingBag(ITEMS, WIDTH, mode=mode) for mode in ("mean", "max")})
    model.weighted = nn.EmbeddingBag(ITEMS, WIDTH, mode="sum", padding_idx=1, include_last_offset=True)
    model.bounded = nn.Embedding(ITEMS, WIDTH, max_norm=1.0).requires_grad_(False)


def bags(model, batch, x):
    ids = (batch["item"][:, None] * torch.arange(1, 4, device=x.device)) % ITEMS
    offsets = torch.arange(len(x) + 1, device=x.device) * 3
    learned = model.weighted(ids.flatten(), offsets, x[:, :3].sigmoid().flatten())
    fixed = model.weighted(ids.flatten(), offsets, ids.flatten() / ITEMS)
    return (torch.cat([bag(ids) for bag in model.bags.values()], 1).sin().sum(1) + (learned * fixed).sum(1)).mean()


def repeated(model, batch, x):
    with torch.no_grad():
        target = model.item(batch["item"]) + model.item(batch["user"])
    for step in (0, 1, 0):
        x = (x * model.item((batch["item"] + step) % ITEMS)).sin()
    return (x - target).square().mean()


def in_place(model, batch, x):
    rows = model.item(batch["item"])
    left = rows[:, :2]
    rows += x
    rows.mul_(2)
    return rows.sin().mean() + left.cos().mean()


def penalties(model, batch, x):
    weight = model.item.weight
    rows = weight[batch["item"]] + F.normalize(weight)[batch["user"]] + weight[3]
    return (rows * x).sin().mean() * weight.square().mean()


def chunked_loss(model, batch, x):
    pieces = zip(x.chunk(2), batch["item"].chunk(2), strict=True)
    return sum(F.cross_entropy(model.head(x).float(), ids, label_smoothing=0.1) for x, ids in pieces)


def public_functions(model, batch, x):
    best, _ = lightning_shard.top_k(x, model.item, 2)
    return lightning_shard.cross_entropy(x, model.item, batch["item"]) + best.mean() / 9


USES = {
    "bags": bags,
    "repeated": repeated,
    "in place": in_place,
    "penalties": penalties,
    "chunked loss": chunked_loss,
    "public functions": public_functions,
    "capped": lambda m, b, x: F.cross_entropy(3 * torch.tanh(m.head(x) / 3), b["item"]),
    "max_norm": lambda m, b, x: (m.bounded(b["item"]) * x * m.bounded(b["user"])).sum(),
}
GATHERING_USES = {
    "softmax": lambda m, b, x: m.head(x).softmax(1)[:, 3].sum(),
    "learned factor": lambda m, b, x: (m.item.weight * x.mean()).square().mean(),
}


def in_region(style, use, model, batch):
    return STYLES[style](partial(use, model, batch), model.query(batch))


def with_frozen_bias(model):
    """Under DDP, a reentrant region cannot share a dense parameter with the code around it."""
    more_tables(model)
    model.head.bias.requires_grad_(False)


def run_cases(layout, styles):
    for style in styles:
        for name, use in (USES | GATHERING_USES).items():
            with named((style, name)), small_tiles():
                extra = partial(in_region, style, use)
                check(layout, extra=extra, build=with_frozen_bias, gathers=name not in USES, steps=2, tolerance=1e-4)


def all_uses(model, batch, x):
    return sum(use(model, batch, x) for use in USES.values()) / 4


def run_together(layout, styles):
    for style in styles:
        with named(style):
            extra = partial(in_region, style, all_uses)
            check(layout, extra=extra, build=with_frozen_bias, gathers=False, steps=2, tolerance=1e-4)


def test_every_kind_of_region_equals_plain_torch(ranks):
    ranks(2).run(run_together, "row_wise", list(STYLES))


@pytest.mark.parametrize("layout", ["column_wise", "cached", "data_parallel"])
def test_regions_equal_plain_torch_on_other_layouts(ranks, layout):
    ranks(2).run(run_together, layout, ["selective", "reentrant"])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "layout"), [(1, "row_wise"), (2, "row_wise"), (3, "table_wise")])
def test_each_use_alone_equals_plain_torch(ranks, size, layout):
    ranks(size).run(run_cases, layout, ["usual", "selective", "reentrant", "usual in reentrant"])


@pytest.mark.gpu
def test_regions_equal_plain_torch_on_cuda(gpus):
    gpus.run(run_together, "row_wise", list(STYLES))


def head_loss(batch, x, weight):
    return F.cross_entropy(F.linear(x, weight), batch["item"])


def on_some_ranks(model, batch):
    x = model.query(batch)
    for _ in range(len(x) - 3):  # the ranks' batches differ in size
        x = reentrant(lambda x: x * model.item(batch["item"]).cos(), x)
    return usual(partial(repeated, model, batch), x) if len(x) % 2 else x.mean()


def slope(model, batch):
    x = model.query(batch)
    (gradient,) = torch.autograd.grad(usual(partial(repeated, model, batch), x), x, create_graph=True)
    return gradient.square().sum()


def gathered_twice(model, batch):
    x = model.query(batch)
    return sum(style(partial(GATHERING_USES["softmax"], model, batch), x) for style in (usual, reentrant, usual))


def with_tied_head(model):
    tie(model)
    model.head.bias = None


def wrapped(model):
    model.item = checkpoint_wrapper(nn.Sequential(model.item, nn.Tanh()))


def with_learned_bias(model, batch):
    return reentrant(lambda x: F.cross_entropy(model.head(x), batch["item"]), model.query(batch))


def with_keys(model):
    model.keyed = KeyedEmbedding(64, WIDTH, min_count=3)
    model.keyed_bags = KeyedEmbeddingBag(64, WIDTH, mode="sum", min_count=2, padding_key=7)


def keys(style, model, batch):
    def region(x):
        pooled = model.keyed_bags(batch["item"][:, None] % 9, None, x[:, :1].sigmoid())
        return (model.keyed(batch["item"] % 7 << 40) * x * model.keyed(batch["user"] % 5) + pooled).sin().mean()

    return style(region, model.query(batch))


PROGRAMS = {
    "weight as an argument": {"extra": lambda m, b: usual(head_loss, b, m.query(b), m.item.weight)},
    "weight as a reentrant argument": {"extra": lambda m, b: reentrant(head_loss, b, m.query(b), m.item.weight)},
    "scores come out": {
        "extra": lambda m, b: F.cross_entropy(usual(lambda x: m.head(x.sin()), m.query(b)), b["item"]),
        "build": tie,
    },
    "scores come out of a reentrant region": {
        "extra": lambda m, b: F.cross_entropy(reentrant(m.head, m.query(b)), b["item"]),
        "build": tie,
        "gathers": True,
    },
    "a result comes out": {"extra": lambda m, b: reentrant(lambda _: m.item(b["user"]), m.query(b)).mul_(2).std()},
    "a learned bias": {"extra": with_learned_bias, "build": tie},
    "gathered twice": {"extra": gathered_twice, "build": with_tied_head, "gathers": True},
    "ranks differ": {"extra": on_some_ranks},
    "second order": {"extra": slope},
    "only the table learns": {"build": wrapped},
    "accumulation": {"extra": on_some_ranks, "accumulate": 2},
    "keys": {"extra": partial(keys, usual), "build": with_keys},
    "reentrant keys": {"extra": partial(keys, reentrant), "build": with_keys},
}


def run_programs():
    for name, program in PROGRAMS.items():
        with named(name):
            check("row_wise", **{"gathers": False, "steps": 2, "tolerance": 1e-4} | program)


def test_other_programs_with_regions_equal_plain_torch(ranks):
    ranks(2).run(run_programs)


class Whole(Zoo):
    """All its lookups are in one region."""

    def __init__(self, style):
        super().__init__()
        self.style = style

    def loss(self, batch):
        return self.style(lambda one: Zoo.loss(self, batch) * one, torch.ones(()).requires_grad_())


def count_collectives(style):
    before = compat.collectives_started(torch.distributed.group.WORLD)
    trainer = fit(Whole(style), MIXED, steps=2)
    count = compat.collectives_started(torch.distributed.group.WORLD) - before
    assert_same(trainer, train_plainly(Zoo(), 2))
    return count, trainer.strategy.runtime.sharded.engine.counts


def sends_no_more():
    without = count_collectives(lambda function, one: function(one))
    assert count_collectives(usual) == count_collectives(reentrant) == without


def test_lookups_in_a_region_share_their_round_and_nothing_more_is_sent(ranks):
    ranks(2).run(sends_no_more)


class TwoPasses(Recommender):
    """Two forward passes, and then two backward passes through each."""

    def __init__(self, style):
        super().__init__()
        self.automatic_optimization = False
        self.mix.requires_grad_(False)
        self.style = style
        self.kept = []

    def loss(self, batch):
        def region(ids, x):
            rows = self.item(ids)
            if hasattr(rows, "resolve"):
                plain(rows)
                self.kept.append(weakref.ref(rows._lookup.value))
            return (rows * x).sin().mean()

        return sum(self.style(partial(region, batch[name]), self.query(batch)) for name in ("user", "item"))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) / 2
        self.manual_backward(loss, retain_graph=True)
        self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()


def runs_twice_and_lets_go():
    gc.disable()
    try:
        for style in (usual, reentrant):
            model = TwoPasses(style)
            trainer = fit(model, everywhere("row_wise"), 2, batch_of)
            assert_same(trainer, train_plainly(TwoPasses(style), 2, batch_of))
            assert len(model.kept) == 12 and not any(value() is not None for value in model.kept)
    finally:
        gc.enable()


def test_a_graph_can_run_backward_twice_and_its_results_go_with_it(ranks):
    ranks(2).run(runs_twice_and_lets_go)


def random_ids(model, batch):
    torch.manual_seed(rank())
    region = lambda x: (model.item(torch.randint(USERS, (len(x),))) * x).sum()  # noqa: E731
    return usual(region, model.query(batch), preserve_rng_state=False)


def in_a_hook(model, batch):
    x = model.query(batch)
    x.register_hook(lambda gradient: gradient * model.item(batch["item"]))
    return x.sum()


def returns_scores(model, batch):
    return F.cross_entropy(Recomputing.apply(lambda x: x @ model.item.weight.T, model.query(batch)), batch["item"])


def refuses(extra, kind, message):
    with pytest.raises(kind, match=message):
        fit(Recommender(extra), everywhere("row_wise"), 1, batch_of)


@pytest.mark.parametrize(
    ("extra", "kind", "message"),
    [
        (random_ids, CheckpointError, "asked table 'item' for something else.*preserve_rng_state"),
        (in_a_hook, RuntimeError, "Table 'item' was looked up during the backward pass"),
        (returns_scores, RuntimeError, "`Recomputing.forward` returns .* table 'item'"),
    ],
)
def test_what_cannot_be_replayed_raises(ranks, extra, kind, message):
    ranks(1).run(refuses, extra, kind, message)
