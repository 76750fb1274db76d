"""Reading a data-parallel table so that autograd sends the gradient to its parameter."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard import compat
from lightning_shard.store.table import Table


def read_replica(table: Table, rows: range | Tensor) -> Tensor:
    """For a range, those rows. For ids, a tensor with the table's shape, in which at least those rows are filled."""
    with compat.outside_function_transforms():
        return _ReadReplica.apply(table.weight, [table.shard_for_read()], table.dtype, rows)


class _ReadReplica(torch.autograd.Function):
    apply = compat.direct_apply

    @staticmethod
    def forward(ctx: Any, weight: Tensor, blocks: list[Tensor], dtype: torch.dtype, rows: range | Tensor) -> Tensor:
        (block,) = blocks  # in a list, where autograd does not take it for an input
        ctx.margins = (0, 0)  # the counts of rows above and below the result
        if isinstance(rows, range):
            ctx.margins = (rows.start, len(block) - rows.stop)
            return block[rows.start : rows.stop].to(dtype).detach()
        if block.dtype == dtype:
            return block
        ids = rows.long()
        converted = block.index_select(0, ids).to(dtype)
        return torch.empty_like(block, dtype=dtype).index_copy_(0, ids, converted)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        if any(ctx.margins):
            gradient = F.pad(gradient.to_dense(), (0, 0, *ctx.margins))
        return gradient, None, None, None
