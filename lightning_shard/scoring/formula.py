"""What a lazy tensor of scores holds: a product, the order of its dimensions, and a softmax that may follow it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.scoring.product import Product, TensorFunction, flatten_queries
from lightning_shard.scoring.returned import ReturnedScores
from lightning_shard.scoring.tiles import accumulation_dtype


@dataclass(frozen=True)
class Formula:
    product: Product
    row_dim: int  # the dimension that runs over the table's rows. The others are the queries' leading ones, in order
    dtype: torch.dtype
    first_keys: Tensor  # [..., 1]. Plus an id, it is a score's key in `returned`
    # Shared by the formulas that have the same scores. See Note [A score reads the same every time].
    returned: ReturnedScores = field(default_factory=ReturnedScores)
    is_log_softmax: bool = False  # along `row_dim`
    after_log_softmax: tuple[TensorFunction, ...] = ()  # each is `torch.exp` or `torch.neg`

    @staticmethod
    def of(product: Product, row_dim: int) -> Formula:
        first_keys = product.query_numbers()[..., None] * product.num_rows
        return Formula(product, row_dim, product.dtype, first_keys)

    @property
    def query_shape(self) -> tuple[int, ...]:
        return tuple(self.product.query_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_with(self.product.num_rows)

    @property
    def has_rows_last(self) -> bool:
        return self.row_dim == len(self.query_shape)

    def shape_with(self, size: int) -> tuple[int, ...]:
        """The tensor's shape, with `size` in place of the number of rows."""
        return (*self.query_shape[: self.row_dim], size, *self.query_shape[self.row_dim :])

    def reduced_shape(self, keepdim: bool) -> tuple[int, ...]:
        """The shape after a reduction over the rows."""
        return self.shape_with(1) if keepdim else self.query_shape

    def is_row_dim(self, dim: object) -> bool:
        return isinstance(dim, int) and dim in (self.row_dim, self.row_dim - len(self.shape))

    def sample(self, *shape: int) -> Tensor:
        """A small tensor of the scores' dtype and device, on which to try a function for the dtype of its result."""
        return self.product.queries.new_zeros(shape, dtype=self.dtype)

    def query_of_each_score(self) -> Tensor:
        """Shaped like the scores but without their memory, so that indexing it shows which queries an index takes."""
        return self.product.query_numbers().unsqueeze(self.row_dim).expand(self.shape)

    def id_of_each_score(self) -> Tensor:
        """Like `query_of_each_score`, for the rows."""
        ids = torch.arange(self.product.num_rows, device=self.product.queries.device)
        return ids.expand(*self.query_shape, -1).movedim(-1, self.row_dim)

    def unflatten(self, values: Tensor) -> Tensor:
        """From [queries, some] to the tensor's order of dimensions."""
        return values.view(*self.query_shape, values.shape[1]).movedim(-1, self.row_dim)

    def flatten(self, values: Tensor) -> Tensor:
        """From the tensor's order of dimensions to [queries, some]."""
        return flatten_queries(values.movedim(self.row_dim, -1))

    def with_new_values(self) -> Formula:
        """For scores that have changed, and so need not equal those returned so far."""
        return replace(self, returned=ReturnedScores())

    def detach(self) -> Formula:
        return replace(self, product=self.product.detach())

    def map_queries(self, change: TensorFunction, row_dim: int) -> Formula:
        product = self.product.map_queries(change)
        return replace(self, product=product, first_keys=change(self.first_keys), row_dim=row_dim)

    def select_queries(self, numbers: Tensor, row_dim: int) -> Formula:
        """The queries with these `Product.query_numbers`, in the shape of `numbers`."""
        return self.map_queries(lambda tensor: flatten_queries(tensor)[numbers], row_dim)

    def narrow(self, kept: range) -> Formula:
        return replace(self, product=self.product.narrow(kept), first_keys=self.first_keys + kept.start)

    def finish(self, values: Tensor) -> Tensor:
        """From some scores, or from their log-softmax if the tensor is one, to what the tensor holds."""
        for function in self.after_log_softmax:
            values = function(values)
        return values.to(self.dtype)

    def remember(self, keys: Tensor, values: Tensor) -> Tensor:
        """The values to give the user. See Note [A score reads the same every time]."""
        return self.returned.remember(keys, values, self.product.dtype)

    def dense(self) -> Tensor:
        """The ordinary tensor. A sharded table is gathered for it."""
        with torch.inference_mode(False), torch.enable_grad(), compat.without_autocast():
            scores = self.product.flat().dense().to(self.dtype)  # [queries, rows]
            if self.is_log_softmax:
                dtype = accumulation_dtype(self.dtype) if self.after_log_softmax else None
                # A copy, because autograd keeps the function's result and the next line writes to it.
                scores = self.finish(scores.log_softmax(1, dtype=dtype)).clone()
            self.returned.write_into(scores.detach(), self.first_keys, self.product.dtype)
            return self.unflatten(scores).contiguous()
