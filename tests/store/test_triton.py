"""Triton's programs against the torch kernel: under the interpreter, and on a GPU if there is one."""

import mmap
import random
from functools import partial
from itertools import product

import pytest
import torch
from torch.testing import assert_close

from lightning_shard.optim.rules import AdagradRule, AdamRule, RowWiseAdagradRule, SgdRule
from lightning_shard.plan.placement import Shard
from lightning_shard.store.codec import BFLOAT16, EXACT
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.noise import StoreNoise
from tests.half import stochastically
from tests.ranks import device_of, hardware, rank

pytest_plugins = ["tests.interpreter"]

ADAM = partial(AdamRule, betas=(0.8, 0.9), step=3, weight_decay=0.1)
RULES = [SgdRule, AdagradRule, RowWiseAdagradRule, ADAM, partial(ADAM, decoupled=True, amsgrad=True)]
CODECS = [EXACT, BFLOAT16]
ROWS = 48


def on_device(*tensors):
    return [None if tensor is None else tensor.to(device_of(rank())) for tensor in tensors]


def routed(name, seed, count):
    draw, kernel = random.Random(seed), EXACT.new_kernel(name)
    torch.manual_seed(seed)
    first = draw.randint(0, count)
    spans = ((first, 0, count - first), (50, 1, 2**33), (0, 50, 51))
    ids = torch.cat([torch.randint(50, (first,)), torch.randint(9, (count - first,)) << 29])
    is_bad = count > 0 and seed % 2
    if is_bad:
        ids[draw.randrange(count)] = draw.choice([-1, 2**33, -(2**63), 2**63 - 1])
    edges = torch.cat(
        [torch.tensor([0]), torch.randint(60, (draw.choice([1, 600]),)).sort().values, torch.tensor([2**41])]
    )
    ids, edges, *shards = on_device(ids, edges, torch.tensor([20, 20, 2**31]), torch.tensor([2**40, 0, -20, 7]))
    keys, faults = kernel.make_keys(ids, spans, tuple(shards) if seed % 3 else None)
    routing = kernel.route(keys, edges, torch.cat([faults.new_zeros(draw.choice([0, 700])), faults]))

    distinct, inverse = keys.unique(return_inverse=True)
    groups = routing.groups(len(distinct))
    assert_close([groups.keys, groups.inverse, keys[groups.order[groups.offsets]]], [distinct, inverse, distinct])
    below = [(values < edges[:, None]).sum(1) for values in (keys, distinct)]
    assert routing.summary.tolist() == [*torch.cat(below).tolist(), is_bad]
    return [keys, routing.keys, routing.offsets, kernel.route(keys, edges).summary]


def routes_agree(counts):
    for seed, count in enumerate(counts):
        assert_close(routed("triton", seed, count), routed("torch", seed, count))


def test_routing_agrees_with_torch(interpreted):
    interpreted(1).run(routes_agree, [0, 1, 1, 2, 30, 512, 513, 1100])


def noise_for(slots, origin, width):
    """Two tables, of which the second is part of a larger one."""
    shards = [Shard(0, range(9), range(width)), Shard(0, range(2**33, 2**34), range(5, 5 + width))]
    return StoreNoise.of([(origin, shards[0], 2**63 - 1), (origin + 9, shards[1], 7)], slots)


def worked(name, seed, codec, make_rule, width, count):
    """The results of every method. Gradients are small multiples of a power of two, whose sums are exact."""
    kernel = codec.new_kernel(name)
    torch.manual_seed(seed)
    rule, origin = make_rule(lr=0.1, eps=1e-2, maximize=seed % 3 == 0), 2**32 * (seed % 2)
    weights, *state = on_device(*(torch.rand((ROWS, width)[:dims]) for dims in (2, *rule.state_layout.values())))
    arrays = [codec.round_to_nearest(weights), *state]
    slots, sources, factors, rows, offsets = on_device(
        (torch.rand(count) ** 30 * ROWS).long().roll(1) ^ 9,  # most are the same
        torch.randint(count, (count,)) if seed % 4 else None,
        torch.randint(1, 4, (count,)) / 2 if seed % 3 else None,
        torch.randint(-4, 5, (count, width)) / 64,
        torch.tensor([0, 0, count // 8, count])[: 3 + seed % 2],
    )
    results = [kernel.read(arrays[0], slots), kernel.read(arrays[0], slots, offsets[1:3], factors)]
    results += [kernel.gather("", rows, offsets[:3], sources), kernel.pool("", rows, slots % count, offsets, factors)]

    fused = [array.clone() for array in arrays]
    noise = noise_for(slots + origin, origin, width)
    kernel.sum_and_update(rule, fused, origin, RowGradients(slots + origin, rows, sources, factors, noise=noise), 0.5)
    groups = kernel.group(kernel.sort(slots, ROWS))
    sums = kernel.sum(groups, rows, sources, factors, 0.5)
    noise = noise_for(groups.keys + origin, origin, width)
    codec.update(kernel, rule, arrays, groups.keys, sums, None, noise)
    assert_close(fused, arrays, rtol=0, atol=0)
    codec.update(kernel, rule, arrays, groups.keys.flip(0), sums, sums[:, 0].abs(), noise.part(slice(None)))
    return [*results, sums, *fused[1:], *arrays[1:]], [fused[0], arrays[0]]


def rows_agree(cases):
    for seed, (codec, rule, width, count) in enumerate(cases):
        actual, expected = (
            worked(name, seed, CODECS[codec], RULES[rule], width, count) for name in ("triton", "torch")
        )
        assert_close(actual[0], expected[0], rtol=2e-4, atol=1e-5)
        assert_close(actual[1], expected[1])
        if CODECS[codec].rounds:  # a last bit can tip a rare rounding, and other noise would tip a third of them
            for ours, theirs in zip(actual[1], expected[1], strict=True):
                assert (ours != theirs).sum() <= width // 50


@pytest.mark.parametrize("codec", [0, 1], ids=["float32", "bf16"])
def test_reads_sums_and_every_rule_agree_with_torch(interpreted, codec):
    sizes = [(1, 9), (64, 20), (515, 3), (10, 1), (5, 12)]
    interpreted(1).run(rows_agree, [(codec, rule, *size) for rule, size in enumerate(sizes)])


def test_long_runs_are_summed_in_two_passes(interpreted):
    interpreted(1).run(rows_agree, [(0, 1, 20, 270)])


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1, 300), (37, 150), (128, 30), (1030, 5)], ids=str)
def test_every_rule_agrees_at_every_width(interpreted, size):
    interpreted(1).run(rows_agree, [(*case, *size) for case in product(range(2), range(5))], seconds=280)


def rounds_like_the_oracle():
    special = [torch.nan, torch.inf, -torch.inf, 3.4e38, -3.4e38, 1e-40, 0.0, 1.0]
    values = torch.cat([torch.tensor([special]), torch.randn(20, 8)])
    values[1, 0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # the NaN that a GPU makes
    slots, rows = on_device(torch.arange(len(values)), values)
    noise = StoreNoise.of([(0, Shard(0, range(len(values)), range(8)), 11)], slots)
    for name in ("triton", "torch"):
        weights = torch.zeros_like(rows, dtype=torch.bfloat16)
        gradients = RowGradients(slots, rows, noise=noise)
        BFLOAT16.new_kernel(name).sum_and_update(SgdRule(lr=-1), [weights], 0, gradients, 1)
        assert_close(weights.cpu(), stochastically(values, 11), rtol=0, atol=0, equal_nan=True)


def test_rounding_has_the_tables_own_noise_and_keeps_nan_and_infinities(interpreted):
    interpreted(1).run(rounds_like_the_oracle)


def reaches_far_rows():
    width, device = 4, device_of(rank())
    count = 2**31 // width + 8
    if device.type == "cuda":
        weights = torch.empty(count, width, dtype=torch.bfloat16, device=device)
    else:  # only the pages that are touched take memory
        weights = torch.frombuffer(mmap.mmap(-1, count * width * 2), dtype=torch.bfloat16).view(count, width)
    weights[-2:], weights[:8] = 3, 0
    slots = torch.tensor([count - 1, 1, count - 1], device=device)
    noise = StoreNoise.of([(0, Shard(0, range(count), range(width)), 0)], slots)
    kernel = BFLOAT16.new_kernel("triton")
    gradients = RowGradients(slots, torch.ones(3, width, device=device), noise=noise)
    kernel.sum_and_update(SgdRule(lr=1), [weights], 0, gradients, 1)
    assert weights[-2:, 0].tolist() == [3, 1]
    assert kernel.read(weights, slots.int())[:, 0].tolist() == [1, -1, 1]
    assert kernel.read(weights, slots, slots.new_tensor([0, 1]))[:, 0].tolist() == [1, 0]


def test_a_store_may_have_more_than_2_to_the_31_values(interpreted):
    interpreted(1).run(reaches_far_rows)


def falls_to_torch():
    for dtype in (torch.float64, torch.float16):
        results = []
        for name in ("triton", "torch"):
            kernel = EXACT.new_kernel(name)
            weights, slots = on_device(torch.arange(12, dtype=dtype).view(4, 3), torch.tensor([3, 0, 3]))
            kernel.sum_and_update(SgdRule(lr=0.5), [weights], 0, RowGradients(slots, kernel.read(weights, slots)), 1)
            results.append([weights, kernel.read(weights, slots, slots[1:]), kernel.read(weights, slots[:0])])
        assert_close(*results, rtol=0, atol=0)


def test_other_dtypes_fall_to_the_torch_kernel(interpreted):
    interpreted(1).run(falls_to_torch)


@pytest.mark.gpu
def test_the_compiled_programs_agree_with_torch_on_a_gpu(gpus):
    if gpus.size > 1 or gpus.run(hardware)[0].simulated:
        pytest.skip("one real GPU shows all")
    gpus.run(routes_agree, [0, 1, 2, 512, 513, 100_000])
    gpus.run(rows_agree, [(*case, 64, 5000) for case in product(range(2), range(5))], seconds=200)
    gpus.run(rows_agree, [(0, 2, 1, 300), (1, 4, 37, 150), (0, 2, 1030, 70)], seconds=100)
    gpus.run(rounds_like_the_oracle)
    gpus.run(reaches_far_rows)
