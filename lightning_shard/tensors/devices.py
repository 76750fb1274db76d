"""Which of two code paths a tensor takes: the one tuned for CPU, or the one that every other device shares.

Note [Simulating an accelerator]
With `LIGHTNING_SHARD_SIMULATE_ACCELERATOR=1` in the environment, CPU tensors take the other path. The switch is
internal: it lets the tests run the CUDA branches on a machine without a GPU. Every branch on the kind of device must
therefore ask `takes_cpu_path`, unless it needs a real GPU or is about where memory physically is.
"""

from __future__ import annotations

import os

import torch
from torch import Tensor

SWITCH = "LIGHTNING_SHARD_SIMULATE_ACCELERATOR"
simulated = os.environ.get(SWITCH) == "1"


def takes_cpu_path(where: Tensor | torch.device) -> bool:
    return (where.is_cpu if isinstance(where, Tensor) else where.type == "cpu") and not simulated
