"""Agreeing on a kernel that works on every rank."""

from __future__ import annotations

from typing import NamedTuple

import torch

from lightning_shard.comm.channel import Channel
from lightning_shard.optim.rules import FBGEMM_RULES, SAMPLE_RULES
from lightning_shard.plan.kernels import kernels_to_try
from lightning_shard.store.kernels.compiled import numba_problem
from lightning_shard.store.kernels.fbgemm import fbgemm_problem
from lightning_shard.store.kernels.triton.check import triton_problem


class KernelChoice(NamedTuple):
    name: str  # the option as it was given, or what `auto` has fallen back to
    warning: str | None = None


def agree_on_kernel(channel: Channel, option: str) -> KernelChoice:
    """A collective. Raises on every rank if `option` names a kernel that one of them cannot run."""
    device = channel.mesh.device
    problems: dict[str, str] = {}
    for kernel in kernels_to_try(option, device.type):
        found = channel.all_gather_object("the ranks to check their kernel", kernel_problem(kernel, device))
        problem = next(filter(None, found), None)
        if problem is None:
            break
        problems[kernel] = problem if all(found) else f"on rank {found.index(problem)}, {problem}"
    else:
        raise RuntimeError(f"kernel={option!r} cannot be used: {problems[option]}")
    if not problems:
        return KernelChoice(option)
    if list(problems) == ["numba"]:  # a plain install, with nothing amiss
        return KernelChoice(kernel)
    reasons = "".join(f"\n- Not {name}: {problem}" for name, problem in problems.items())
    return KernelChoice(kernel, f"The tables run on the {kernel} kernel.{reasons}")


def kernel_problem(kernel: str, device: torch.device) -> str | None:
    """Why this process cannot run that kernel on `device`, or None if it can."""
    if kernel == "triton":
        return triton_problem(device, SAMPLE_RULES)
    if kernel == "fbgemm":
        return fbgemm_problem(device, FBGEMM_RULES)
    if kernel == "numba" and device.type != "cpu":
        return f"it runs on CPU, and the tables are on {device.type}."
    if kernel == "numba":
        return numba_problem()
    return None
