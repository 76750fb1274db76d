"""Which kernel runs a table."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_shard.plan.placement import Shard
from lightning_shard.plan.specs import Cluster, TableSpec

_FBGEMM_RULE_NAMES = ("sgd", "adagrad", "row_wise_adagrad")
_WIDEST = 2048


def wants_fbgemm(kernel: str, device: str) -> bool:
    # On CPU the kernels benchmark shows fbgemm behind torch, counting each rule's read and its update.
    return kernel == "fbgemm" or (kernel == "auto" and device == "cuda")


def wants_numba(kernel: str, device: str) -> bool:
    return kernel in ("numba", "auto") and device == "cpu"


def choose_kernel(spec: TableSpec, shards: Sequence[Shard], cluster: Cluster) -> str:
    """The one that is wanted, if it can take every shard of the table, and otherwise "torch"."""
    if spec.stored_dtype:
        return "torch"
    if wants_numba(cluster.kernel, cluster.device):
        return "numba" if spec.dtype in ("float32", "float64") else "torch"
    wanted = wants_fbgemm(cluster.kernel, cluster.device)
    if not wanted or spec.dtype != "float32" or spec.update.rule not in (*_FBGEMM_RULE_NAMES, "none"):
        return "torch"
    widths = {len(shard.cols) for shard in shards}
    if any(width % 4 or width > _WIDEST for width in widths):
        return "torch"
    # fbgemm averages a row's squared gradient over the columns it sees, which is wrong for part of a row.
    return "torch" if spec.update.rule == "row_wise_adagrad" and widths != {spec.cols} else "fbgemm"
