"""What a lazy tensor of scores is: a product, and how the tensor's dimensions lie over it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.nn.scores.product import Product


@dataclass(frozen=True)
class State:
    product: Product
    axis: int  # the dimension that runs over the table's rows. The others are the queries' leading ones, in order
    dtype: torch.dtype
    is_log_softmax: bool = False  # along `axis`

    @property
    def leading(self) -> tuple[int, ...]:
        return tuple(self.product.queries.shape[:-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_with(self.product.count)

    @property
    def is_last(self) -> bool:
        return self.axis == len(self.leading)

    def shape_with(self, size: int) -> tuple[int, ...]:
        return (*self.leading[: self.axis], size, *self.leading[self.axis :])

    def is_axis(self, dim: object) -> bool:
        return isinstance(dim, int) and dim in (self.axis, self.axis - len(self.shape))

    def unflatten(self, values: Tensor) -> Tensor:
        """From [queries, some] to this tensor's order of dimensions."""
        return values.view(*self.leading, values.shape[1]).movedim(-1, self.axis)

    def flatten(self, values: Tensor) -> Tensor:
        values = values.movedim(self.axis, -1)
        return values.reshape(values.shape[:-1].numel(), values.shape[-1])

    def having(self, product: Product | None) -> State | None:
        return None if product is None else replace(self, product=product)

    def dense(self) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad(), compat.without_autocast():
            scores = self.product.flat().dense().to(self.dtype)
            return self.unflatten(scores.log_softmax(1).clone() if self.is_log_softmax else scores).contiguous()
