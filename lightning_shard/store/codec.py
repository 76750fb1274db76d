"""How a store keeps a row's values: as they are computed with, or in a smaller type.

Only a store's rows are encoded. Lookups, gradients and optimizer state always have the table's own dtype.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_shard.store.kernels import KERNELS
from lightning_shard.store.kernels.half import HalfKernel, round_into
from lightning_shard.store.kernels.noise import Noise, StoreNoise
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.kernels.stock import TorchKernel
from lightning_shard.store.kernels.triton.kernel import HalfTritonKernel


class RowCodec:
    """Stores values unchanged. A subclass stores them in a smaller type."""

    rounds = False  # whether encoding loses precision, so that each update needs `Noise`

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def decoded_dtype(self, stored_dtype: torch.dtype) -> torch.dtype:
        return stored_dtype

    def new_kernel(self, name: str) -> TorchKernel:
        """A kernel that can read such rows. `name` is the plan's choice."""
        return KERNELS[name]()

    def round_to_nearest(self, values: Tensor) -> Tensor:
        """Encode initial and loaded values."""
        return values

    def encode_into(self, target: Tensor, values: Tensor, noise: Noise) -> None:
        """Encode updated and written values. It may overwrite `values`."""
        target.copy_(values)

    def update(
        self,
        kernel: TorchKernel,
        rule: UpdateRule,
        arrays: Sequence[Tensor],
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None,
        noise: StoreNoise | None,
    ) -> None:
        """Step encoded rows, as in `TorchKernel.update`. A codec that rounds needs `noise` for each slot."""
        kernel.update(rule, arrays, slots, gradients, squares)


class _Bfloat16Codec(RowCodec):
    """For the rows of a float32 table. See Note [Half-size rows]."""

    rounds = True

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16

    def decoded_dtype(self, stored_dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def new_kernel(self, name: str) -> TorchKernel:
        return HalfTritonKernel() if name == "triton" else HalfKernel()

    def round_to_nearest(self, values: Tensor) -> Tensor:
        return values.bfloat16()

    def encode_into(self, target: Tensor, values: Tensor, noise: Noise) -> None:
        round_into(target, values, noise)

    def update(
        self,
        kernel: TorchKernel,
        rule: UpdateRule,
        arrays: Sequence[Tensor],
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None,
        noise: StoreNoise | None,
    ) -> None:
        assert noise is not None and isinstance(kernel, HalfKernel)
        kernel.update_and_round(rule, arrays, slots, gradients, squares, noise)


EXACT = RowCodec()
BFLOAT16: RowCodec = _Bfloat16Codec()
