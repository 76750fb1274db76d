"""The explicit functions, for tables that are sharded and for those that are not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lightning_shard import compat
from lightning_shard.keyed.base import KeyedModule
from lightning_shard.lookup.pending import plain
from lightning_shard.scoring import reductions
from lightning_shard.scoring.consumers import REDUCTIONS
from lightning_shard.scoring.product import Product
from lightning_shard.scoring.starts import product_of
from lightning_shard.scoring.tensor import Scores
from lightning_shard.weight.reads import read
from lightning_shard.weight.tensors import unwrap
from lightning_shard.weight.views import View

_INTEGERS = (torch.int64, torch.int32)


@torch.compiler.disable
def cross_entropy(
    queries: Tensor,
    table: nn.Module | Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`F.cross_entropy(queries @ table.weight.T + bias, targets)`, without the scores ever existing whole.

    Args:
        queries: [..., width].
        table: An `nn.Embedding`, sharded or not, or a matrix such as its weight.
        targets: [...], the id of each query's right row.
        bias: [rows], added to every query's scores.
        ignore_index: A target that counts for nothing.
        label_smoothing: The share of each target that is spread over all rows.
        reduction: One of mean, sum and none. The mean is over this rank's targets.

    Returns:
        The loss, in float32 or wider.
    """
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}.")
    with _product(queries, table, bias) as product:
        if not isinstance(targets, Tensor) or targets.dtype not in _INTEGERS or targets.shape != queries.shape[:-1]:
            found = f"{targets.dtype} of shape {tuple(targets.shape)}" if isinstance(targets, Tensor) else type(targets)
            raise ValueError(
                f"Table '{product.name}' needs one integer target a query, {tuple(queries.shape[:-1])}, not {found}."
            )
        flat = plain(targets).reshape(-1).to(queries.device)
        losses = reductions.cross_entropy(product.flat(), flat, ignore_index, label_smoothing, reduction)
    return losses.view(targets.shape) if reduction == "none" else losses


@torch.compiler.disable
def top_k(
    queries: Tensor,
    table: nn.Module | Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    exclude: Tensor | Sequence[Sequence[int] | Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The `k` best rows for each query, by `queries @ table.weight.T + bias`. Ties go to the lower id.

    Args:
        queries: [..., width].
        table: An `nn.Embedding`, sharded or not, or a matrix such as its weight.
        k: How many rows to give.
        bias: [rows], added to every query's scores.
        exclude: Ids whose scores become minus infinity: [..., any] padded with negative numbers, a list of ids for
            each query, or a mask of [..., rows].

    Returns:
        The scores and the ids, each [..., k], best first.
    """
    with _product(queries, table, bias) as product:
        if isinstance(k, bool) or not isinstance(k, int) or not 0 <= k <= product.count:
            raise ValueError(
                f"k must be a whole number from 0 to {product.count}, the rows of table '{product.name}', not {k!r}."
            )
        if exclude is not None:
            product = product.with_singles(_excluded(product, exclude), -torch.inf) or product
        scores, ids = reductions.best(product.flat(), k)
    return scores.view(*queries.shape[:-1], k), ids.view(*queries.shape[:-1], k)


def _excluded(product: Product, exclude: Tensor | Sequence[Sequence[int] | Tensor]) -> Tensor:
    leading, device = product.queries.shape[:-1], product.queries.device
    if isinstance(exclude, Tensor) and exclude.dtype == torch.bool and exclude.shape == (*leading, product.count):
        exclude = [row.nonzero().squeeze(1) for row in exclude.reshape(-1, product.count)]
    elif isinstance(exclude, Tensor) and exclude.is_nested:
        exclude = exclude.unbind()
    if not isinstance(exclude, Tensor) and len(exclude) == leading.numel():
        lists = [torch.as_tensor(ids if len(ids) else [-1], device=device) for ids in exclude]
        exclude = (
            pad_sequence(lists, batch_first=True, padding_value=-1)
            if lists
            else torch.zeros(0, 1, device=device).long()
        )
        exclude = exclude.view(*leading, exclude.shape[-1])
    if (
        not isinstance(exclude, Tensor)
        or exclude.dtype not in _INTEGERS
        or not exclude.dim()
        or exclude.shape[:-1] != leading
    ):
        raise ValueError(
            f"exclude needs integer ids of table '{product.name}' for each of the {tuple(leading)} queries."
        )
    if len(bad := exclude[exclude >= product.count]):
        raise IndexError(
            f"exclude has id {int(bad[0])}, but the ids of table '{product.name}' are 0 to {product.count - 1}."
        )
    return plain(exclude).to(device, torch.int64).clamp(min=-1)


@contextmanager
def _product(queries: Tensor, table: nn.Module | Tensor, bias: Tensor | None) -> Iterator[Product]:
    """The rest runs inside it."""
    if isinstance(table, KeyedModule):
        raise TypeError("A keyed table's rows are slots, some of them empty. Score the rows that `items()` gives.")
    weight = getattr(table, "weight", table)
    if not isinstance(weight, Tensor) or weight.dim() != 2:
        raise TypeError(f"table must be an nn.Embedding or a matrix, not {type(table).__name__}.")
    if bias is None and isinstance(table, nn.Linear) and table.bias is not None:
        raise ValueError("This Linear's bias would be left out. Pass it as `bias`, or pass the `weight` as the table.")
    with ExitStack() as stack:
        given = [x.resolve() if isinstance(x, Scores) else x for x in (queries, weight, bias)]
        stack.enter_context(compat.plain_torch_functions())
        vectors, rows, column = map(unwrap, given)
        name = rows.storage.table.name if isinstance(rows, View) else type(table).__name__
        if not vectors.shape or vectors.shape[-1] != rows.shape[1]:
            raise ValueError(
                f"Table '{name}' has rows of width {rows.shape[1]}, and the queries have shape {tuple(vectors.shape)}."
            )
        if column is not None and tuple(column.shape) not in ((rows.shape[0],), (rows.shape[0], 1)):
            raise ValueError(f"Table '{name}' has {rows.shape[0]} rows, and the bias has shape {tuple(column.shape)}.")
        is_repeated = compat.has_saved_tensor_hooks() or compat.in_backward()  # by activation checkpointing
        if isinstance(rows, View) and (is_repeated or not rows.is_row_first):
            rows = read(rows)
        product = product_of(vectors, rows, column, name)
        if product is None:  # only a sharded table cannot take any bias
            product = product_of(vectors, read(rows), column, name)
        assert product is not None
        stack.enter_context(compat.without_autocast())
        yield product
