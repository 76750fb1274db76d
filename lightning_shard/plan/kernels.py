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
    """The cluster's kernel if it can take every shard of the table, and otherwise "torch"."""
    if spec.stored_dtype:
        return "torch"
    if wants_numba(cluster.kernel, cluster.device) and spec.dtype in ("float32", "float64"):
        return "numba"
    if wants_fbgemm(cluster.kernel, cluster.device) and _suits_fbgemm(spec, shards):
        return "fbgemm"
    return "torch"


def _suits_fbgemm(spec: TableSpec, shards: Sequence[Shard]) -> bool:
    if spec.dtype != "float32" or spec.update.rule not in (*_FBGEMM_RULE_NAMES, "none"):
        return False
    widths = {len(shard.cols) for shard in shards}
    if any(width % 4 or width > _WIDEST for width in widths):
        return False
    # fbgemm averages a row's squared gradient over the columns it sees, which is wrong for part of a row.
    return spec.update.rule != "row_wise_adagrad" or widths == {spec.cols}
