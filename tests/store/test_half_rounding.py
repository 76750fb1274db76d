"""Stochastic rounding to bf16."""

import pytest
import torch
from torch import nn

from lightning_shard.store.codec import BFLOAT16
from lightning_shard.store.kernels.half import NoiseSeeds, round_into
from lightning_shard.store.kernels.noise import Noise
from lightning_shard.store.saved_noise import NOISE, noise_entry, resume_noise
from lightning_shard.store.table import Table
from tests.half import stochastically


@pytest.mark.parametrize("seed", range(3))
def test_a_value_goes_to_a_neighbour_and_is_right_on_average(seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(48, generator=generator) * 10 ** torch.randint(-20, 20, (48,), generator=generator).float()
    rounded = stochastically(values.expand(20_000, -1), seed).double()
    spacing = 2 ** (values.double().abs().log2().floor() - 7)
    assert ((rounded - values).abs() < spacing).all()
    assert ((rounded.mean(0) - values).abs() < spacing * 5 * 0.5 / 20_000**0.5).all()  # five standard errors


def test_rows_columns_and_steps_are_rounded_independently():
    midway = torch.full((4096, 64), 1 + 2**-8)
    seeds = NoiseSeeds("table", iter([0, 1, 1]).__next__)
    first, second, repeated = ((stochastically(midway, seeds.next()).float() - midway).sign() for _ in range(3))
    other = (stochastically(midway, NoiseSeeds("other", lambda: 0).next()).float() - midway).sign()
    pairs = [(first, second), (second, repeated), (first, other), (first[1:], first[:-1])]
    assert all((one * two).mean().abs() < 0.01 for one, two in pairs)
    assert (first.T @ first / len(first)).fill_diagonal_(0).abs().max() < 0.1


def test_seeds_go_on_within_a_step_from_where_they_were_saved():
    saved, resumed = ({"item": Table({"item": nn.Embedding(2, 2)})} for _ in range(2))
    assert noise_entry(saved) == {}
    saved["item"].codec = BFLOAT16
    used = [saved["item"].seeds.next(), saved["item"].write_seeds.next(), saved["item"].write_seeds.next()]
    resume_noise(resumed, noise_entry(saved)[NOISE])
    expected, actual = ([x["item"].seeds.next(), x["item"].write_seeds.next()] for x in (saved, resumed))
    assert actual == expected and not set(actual) & set(used)


def test_what_bf16_holds_exactly_is_kept_and_so_is_every_nan():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float().view(-1, 64)
    torch.testing.assert_close(stochastically(every, 1).float(), every, atol=0, rtol=0, equal_nan=True)
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    assert stochastically(nans.expand(100, -1), 2).isnan().all()


def test_a_part_is_rounded_as_it_is_in_the_whole():
    values, rows = torch.randn(50, 9, generator=torch.Generator().manual_seed(0)), torch.tensor([41, 3, 17])
    part = torch.empty(3, 4, dtype=torch.bfloat16)
    round_into(part, values[rows, 2:6], Noise.of(7, rows, range(2, 6)))
    assert torch.equal(part, stochastically(values, 7)[rows, 2:6])
