"""Reading and updating rows on one device: four back ends behind one small interface."""

from lightning_shard.store.kernels.compiled import NumbaKernel
from lightning_shard.store.kernels.fbgemm import FbgemmKernel
from lightning_shard.store.kernels.stock import TorchKernel
from lightning_shard.store.kernels.triton.kernel import TritonKernel

KERNELS: dict[str, type[TorchKernel]] = {
    "torch": TorchKernel,
    "fbgemm": FbgemmKernel,
    "numba": NumbaKernel,
    "triton": TritonKernel,
}
