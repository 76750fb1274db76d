"""The public `cross_entropy` and `top_k`, for tables that are sharded and for those that are not."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lightning_shard import compat
from lightning_shard.keyed.base import KeyedModule
from lightning_shard.keyed.torch_hooks import is_keyed_weight
from lightning_shard.lookup.pending import plain
from lightning_shard.lookup.regions import unobserved
from lightning_shard.scoring import losses, reductions
from lightning_shard.scoring.handlers import product_of
from lightning_shard.scoring.keys import Excluded, top_keys
from lightning_shard.scoring.product import Product, whole
from lightning_shard.scoring.tensor import Scores, real
from lightning_shard.weight.lazy import unwrap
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
    if reduction not in losses.REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(losses.REDUCTIONS)}, not {reduction!r}.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}.")
    _check_queries(queries)
    with _product(queries, table, bias) as product:
        _check_targets(product, targets)
        loss = losses.cross_entropy(
            product.flat(),
            plain(targets).reshape(-1).to(queries.device),
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            reduction=reduction,
        )
    return loss.view(targets.shape) if reduction == "none" else loss


@torch.compiler.disable
def top_k(
    queries: Tensor,
    table: nn.Module | Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    exclude: Tensor | Collection[Collection[int] | Tensor] | Collection[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The `k` best rows for each query, by `queries @ table.weight.T + bias`. Ties go to the lower id.

    Args:
        queries: [..., width].
        table: An `nn.Embedding` or a keyed table, sharded or not, or a matrix such as a weight.
        k: How many rows to give. A keyed table that holds fewer keys gives them all.
        bias: [rows], added to every query's scores.
        exclude: Ids whose scores become minus infinity: [..., any] padded with negative numbers, a list or set of ids
            for each query, or a mask of [..., rows]. For a keyed table they are keys, of which none is padding.

    Returns:
        The scores and the ids or keys, each [..., k], best first.
    """
    if compat.is_exporting():
        raise RuntimeError(
            "`top_k` cannot be exported. Export the module that makes the queries, and call it on those."
        )
    _check_queries(queries)
    excluded = None if exclude is None else _by_query(exclude, queries)
    if isinstance(table, KeyedModule):
        queries = real(queries).clone()  # ordinary, also if it is the result of a lookup
        if bias is not None:
            raise ValueError("A keyed table takes no `bias`, since its keys have no order. Make it one more column.")
        _check_k(k, table.capacity, "the capacity of this keyed table")
        _check_shapes(type(table).__name__, queries, table.weight, None)
        return top_keys(queries, table, k, excluded)

    with _product(queries, table, bias) as product:
        _check_k(k, product.num_rows, f"the rows of table '{product.name}'")
        if excluded is not None:
            product = product.mask_per_query(_excluded_ids(product, excluded), -torch.inf)
        scores, ids = reductions.top_scores(product.flat(), k)
    shape = (*product.query_shape, k)
    return scores.view(shape), ids.view(shape)


def _check_queries(queries: object) -> None:
    if not isinstance(queries, Tensor):
        raise TypeError(f"queries must be a tensor, not {type(queries).__name__}. Convert them with `torch.as_tensor`.")


def _by_query(exclude: Tensor | Collection[Any], queries: Tensor) -> Excluded:
    """`exclude` as a tensor, or as a sequence of ids for each query."""
    if isinstance(exclude, Tensor):
        return exclude
    items = list(exclude)
    is_id = [isinstance(item, int) or getattr(item, "ndim", None) == 0 for item in items]
    if queries.dim() == 1 and all(is_id):
        return [items]
    if any(is_id):
        raise ValueError(f"exclude needs a list for each of the {tuple(queries.shape[:-1])} queries, not a flat one.")
    return [list(ids) if isinstance(ids, AbstractSet) else ids for ids in items]


def _check_k(k: object, most: int, what: str) -> None:
    if isinstance(k, bool) or not isinstance(k, int) or not 0 <= k <= most:
        raise ValueError(f"k must be a whole number from 0 to {most}, {what}, not {k!r}.")


def _check_targets(product: Product, targets: object) -> None:
    if not isinstance(targets, Tensor):
        found = str(type(targets))
    elif targets.dtype not in _INTEGERS or targets.shape != product.query_shape:
        found = f"{targets.dtype} of shape {tuple(targets.shape)}"
    else:
        return
    raise ValueError(
        f"Table '{product.name}' needs one integer target a query, {tuple(product.query_shape)}, not {found}."
    )


def _excluded_ids(product: Product, exclude: Excluded) -> Tensor:
    """Any form of `top_k`'s `exclude`, as ids of shape [..., any] that are padded with -1."""
    query_shape = product.query_shape
    device = product.queries.device
    if isinstance(exclude, Tensor):
        if exclude.dtype == torch.bool and exclude.shape == (*query_shape, product.num_rows):
            exclude = [row.nonzero().squeeze(1) for row in exclude.reshape(-1, product.num_rows)]
        elif exclude.is_nested:
            exclude = exclude.unbind()
    if not isinstance(exclude, Tensor) and len(exclude) == query_shape.numel():
        padded = _padded(exclude, device)
        exclude = padded.view(*query_shape, padded.shape[-1])

    if not isinstance(exclude, Tensor) or not _has_ids_for_each_query(exclude, query_shape):
        raise ValueError(
            f"exclude needs integer ids of table '{product.name}' for each of the {tuple(query_shape)} queries."
        )
    bad = exclude[exclude >= product.num_rows]
    if len(bad):
        raise IndexError(
            f"exclude has id {int(bad[0])}, but the ids of table '{product.name}' are 0 to {product.num_rows - 1}."
        )
    return plain(exclude).to(device, torch.int64).clamp(min=-1)


def _padded(lists: Sequence[Sequence[int] | Tensor], device: torch.device) -> Tensor:
    """[lists, longest], padded with -1."""
    if not len(lists):
        return torch.zeros(0, 1, dtype=torch.int64, device=device)
    # An empty list would become a tensor of floats.
    tensors = [torch.as_tensor(ids if len(ids) else [-1], device=device) for ids in lists]
    return pad_sequence(tensors, batch_first=True, padding_value=-1)


def _has_ids_for_each_query(ids: Tensor, query_shape: torch.Size) -> bool:
    return ids.dtype in _INTEGERS and ids.dim() > 0 and ids.shape[:-1] == query_shape


@contextmanager
def _product(queries: Tensor, table: nn.Module | Tensor, bias: Tensor | None) -> Iterator[Product]:
    """Check the arguments and give their product, in the modes that computing with a `Product` needs."""
    given = [_resolved(tensor) for tensor in (queries, _weight_of(table, bias), bias)]
    with compat.plain_torch_functions(), unobserved():
        vectors, rows, column = map(unwrap, given)
        name = rows.storage.table.name if isinstance(rows, View) else type(table).__name__
        _check_shapes(name, vectors, rows, column)
        if isinstance(rows, View) and not rows.is_row_first:
            rows = whole(rows)
        product = product_of(vectors, rows, column, name)
        if product is None:  # sharded rows cannot take this bias, and gathered rows take any
            product = product_of(vectors, whole(rows), column, name)
        assert product is not None
        with compat.without_autocast():
            yield product


def _weight_of(table: nn.Module | Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(table, KeyedModule):
        raise TypeError("A keyed table's rows are slots, some of them empty. Score the rows that `items()` gives.")
    weight = getattr(table, "weight", table)
    if not isinstance(weight, Tensor) or weight.dim() != 2:
        raise TypeError(f"table must be an nn.Embedding or a matrix, not {type(table).__name__}.")
    if is_keyed_weight(weight):
        raise TypeError(
            "A keyed table's `weight` has a row for each slot, not for each key. Pass the module itself to `top_k`, "
            "or score the rows that `items()` gives."
        )
    if bias is None and isinstance(table, nn.Linear) and table.bias is not None:
        raise ValueError("This Linear's bias would be left out. Pass it as `bias`, or pass the `weight` as the table.")
    return weight


def _resolved(tensor: Tensor | None) -> Tensor | None:
    return tensor.resolve() if isinstance(tensor, Scores) else tensor


def _check_shapes(name: str, queries: Tensor | View, rows: Tensor | View, bias: Tensor | View | None) -> None:
    num_rows, width = rows.shape
    if not queries.shape or queries.shape[-1] != width:
        raise ValueError(
            f"Table '{name}' has rows of width {width}, and the queries have shape {tuple(queries.shape)}."
        )
    if bias is not None and tuple(bias.shape) not in ((num_rows,), (num_rows, 1)):
        raise ValueError(f"Table '{name}' has {num_rows} rows, and the bias has shape {tuple(bias.shape)}.")
