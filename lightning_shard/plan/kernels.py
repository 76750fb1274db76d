"""Which kernel runs a table."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_shard.plan.placement import Shard
from lightning_shard.plan.specs import Cluster, TableSpec

_FBGEMM_RULE_NAMES = ("sgd", "adagrad", "row_wise_adagrad")
_WIDEST = 2048

# What `auto` tries on each device, best first. On CPU the kernels benchmark shows fbgemm behind torch, counting each
# rule's read and its update. The order on CUDA has not been measured.
AUTOMATIC = {"cpu": ("numba", "torch"), "cuda": ("triton", "fbgemm", "torch")}


def kernels_to_try(kernel: str, device: str) -> tuple[str, ...]:
    """For the option `kernel`. A run takes the first that works on every rank."""
    return AUTOMATIC.get(device, ("torch",)) if kernel == "auto" else (kernel,)


def choose_kernel(spec: TableSpec, shards: Sequence[Shard], cluster: Cluster) -> str:
    """The cluster's kernel if it can take every shard of the table, and otherwise "torch"."""
    wanted = kernels_to_try(cluster.kernel, cluster.device)[0]
    if wanted == "triton" and spec.dtype == "float32":
        return "triton"
    if spec.stored_dtype:
        return "torch"
    if wanted == "numba" and cluster.device == "cpu" and spec.dtype in ("float32", "float64"):
        return "numba"
    if wanted == "fbgemm" and _suits_fbgemm(spec, shards):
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
