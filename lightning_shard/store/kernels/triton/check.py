"""The start-up check of the Triton kernel against the torch kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from lightning_shard.plan.placement import Shard
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.half import HalfKernel
from lightning_shard.store.kernels.noise import StoreNoise
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.kernels.stock import TorchKernel
from lightning_shard.store.kernels.triton.kernel import HalfTritonKernel, TritonKernel, is_interpreted

_ROWS, _WIDTH = 8, 64


@cache
def triton_problem(device: torch.device, rules: tuple[UpdateRule, ...]) -> str | None:
    """Why Triton cannot be used on `device` and what to do about it, or None if it can."""
    try:
        version = import_module("triton").__version__
    except (ImportError, OSError) as error:
        return f'triton does not import ({error}). Install it, on Linux: pip install "triton>=3.6"'
    if device.type == "cuda" and is_interpreted():
        return "Triton's interpreter is turned on, and would copy the tables to the host. Unset TRITON_INTERPRET."
    if device.type != "cuda" and not is_interpreted():
        return (
            f"Triton runs on CUDA, and the tables are on {device.type}. Use kernel='auto'. For a slow test on CPU, "
            "start Python with TRITON_INTERPRET=1."
        )
    try:
        _check_against_torch(device, rules)
    except Exception as error:  # without a C compiler, or with too old a driver or GPU, Triton raises almost anything
        return (
            f"triton {version} failed its check against the torch kernel on {device} "
            f"({type(error).__name__}: {error}). "
            "It needs version 3.6 or later, a GPU that it supports, a C compiler and Python's headers."
        )
    return None


def _check_against_torch(device: torch.device, rules: Sequence[UpdateRule]) -> None:
    ids = torch.tensor([5] * 130 + [0, 7, 2, 7, 9], device=device)  # a run with a whole chunk in it, and a bad id
    torch.testing.assert_close(_look_up(TritonKernel(), ids), _look_up(TorchKernel(), ids))
    slots = ids % _ROWS
    for rule in rules:
        actual = _step(TritonKernel(), rule, slots, torch.float32)
        torch.testing.assert_close(actual, _step(TorchKernel(), rule, slots, torch.float32))
    actual = _step(HalfTritonKernel(), rules[0], slots, torch.bfloat16)
    torch.testing.assert_close(actual, _step(HalfKernel(), rules[0], slots, torch.bfloat16), rtol=0, atol=0)


def _some_rows(device: torch.device) -> Tensor:
    """Their sums are exact in any order. They are not drawn, which would move the user's random stream."""
    return torch.arange(_ROWS * _WIDTH, dtype=torch.float32, device=device).view(_ROWS, _WIDTH) % 13 / 16


def _look_up(kernel: TorchKernel, ids: Tensor) -> list[Tensor]:
    rows = _some_rows(ids.device)
    keys, faults = kernel.make_keys(ids, ((len(ids),), (_ROWS,), (0,)))
    routing = kernel.route(keys, ids.new_tensor([0, 4, _ROWS]), faults)
    bags = kernel.read(rows, keys, ids.new_tensor([0, 0, 131]), keys.float())
    sums = kernel.sum(routing.groups(len(keys)), rows, keys, None, 0.5)
    return [routing.summary, routing.inverse, routing.keys, kernel.read(rows, keys), bags, sums]


def _step(kernel: TorchKernel, rule: UpdateRule, slots: Tensor, dtype: torch.dtype) -> list[Tensor]:
    rows = _some_rows(slots.device)
    state = [rows.new_ones(rows.shape[:dims]) for dims in rule.state_layout.values()]
    arrays = [(rows + 1).to(dtype), *state]
    noise = StoreNoise.of([(0, Shard(0, range(_ROWS), range(_WIDTH)), 1)], slots)
    kernel.sum_and_update(rule, arrays, 0, RowGradients(slots, rows, slots, noise=noise), 1 / 64)
    return arrays
