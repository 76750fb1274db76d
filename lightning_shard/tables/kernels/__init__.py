"""Reading and updating rows on one device: two back ends behind one small interface."""

from __future__ import annotations

from lightning_shard.tables.kernels.fbgemm import FbgemmKernel, fbgemm_problem
from lightning_shard.tables.kernels.rule import Rule
from lightning_shard.tables.kernels.stock import TorchKernel

__all__ = ["KERNELS", "Rule", "TorchKernel", "fbgemm_problem"]

KERNELS: dict[str, type[TorchKernel]] = {"torch": TorchKernel, "fbgemm": FbgemmKernel}
