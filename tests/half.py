"""The oracle for half-size tables: one plain process, whose float32 tables are rounded after each step."""

import itertools

import torch
from torch import nn

from lightning_shard.store.kernels.half import NoiseSeeds, round_into
from lightning_shard.store.kernels.noise import Noise


def half(layout="row_wise", **options):
    return {"*": ({"sharding": layout} if isinstance(layout, str) else layout) | {"dtype": "bf16", **options}}


def tables_in(model):
    return {name: x.weight for name, x in model.named_modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag)}


@torch.no_grad()
def to_nearest(model):
    for weight in tables_in(model).values():
        weight.copy_(weight.bfloat16())
    return model


def stochastically(values, seed):
    rounded = torch.empty_like(values, dtype=torch.bfloat16)
    round_into(rounded, values.clone(), Noise.of(seed, torch.arange(len(values)), range(values.shape[1])))
    return rounded


def rounding(model):
    """Make the plain model's optimizer round its tables."""
    make, steps = model.make_optimizer, itertools.count()

    @torch.no_grad()
    def after_step(*_):
        step = next(steps)
        for name, weight in tables_in(model).items():
            weight.copy_(stochastically(weight, NoiseSeeds(name, lambda: step).next()))

    def make_optimizer(parameters):
        optimizer = make(parameters)
        optimizer.register_step_post_hook(after_step)
        return optimizer

    model.make_optimizer = make_optimizer
    return to_nearest(model)


def rounding_writes(model):
    """A function to call with a table's name after each write to it, before the first step."""
    seeds = {name: NoiseSeeds(f"writes to {name}", lambda: 0) for name in tables_in(model)}

    def after_write(name):
        weight = tables_in(model)[name]
        weight.copy_(stochastically(weight, seeds[name].next()))

    return after_write


def assert_rounded_alike(actual, expected):
    """Another order of float32 sums can tip a rare rounding. Other noise would tip a third of the updated values."""
    assert list(actual) == list(expected)
    torch.testing.assert_close(dict(actual), dict(expected), atol=1e-3, rtol=2**-6)
    for key, value in actual.items():
        if value.is_floating_point() and torch.equal(expected[key], expected[key].bfloat16().float()):
            assert (value != expected[key]).sum() <= value.numel() // 100, key
