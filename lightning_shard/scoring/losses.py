"""Cross-entropy over all rows. Products here are `flat`, and autocast is off."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.lookup.pending import plain
from lightning_shard.scoring.logsumexp import logsumexp_of
from lightning_shard.scoring.product import Bias, Product
from lightning_shard.scoring.reductions import mean_score
from lightning_shard.weight.dispatch import dispatch
from lightning_shard.weight.views import Call, View

REDUCTIONS = ("none", "mean", "sum")


def cross_entropy(
    product: Product,
    targets: Tensor,
    *,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    class_weights: Tensor | None = None,
    has_softmax: bool = True,
) -> Tensor:
    """`targets` is [queries]. Without `has_softmax`, it is `nll_loss` of the scores as they are."""
    is_counted = targets != ignore_index
    _check_targets(product, targets, is_counted)
    counted = is_counted.nonzero().squeeze(1)  # padding is often most of a batch, and needs no scores
    product = product.map_queries(lambda tensor: tensor[counted])
    ids = targets[counted].long()
    if class_weights is None:
        weights = torch.ones_like(ids, dtype=product.sum_dtype)
    else:
        class_weights = plain(class_weights).to(product.sum_dtype)
        weights = class_weights[ids]

    target_scores = product.pick(ids[:, None]).squeeze(1)  # [counted]
    if has_softmax:
        costs, totals = negative_log_probabilities(product, ids, target_scores)
        losses = weights * costs
        if label_smoothing:
            losses = (1 - label_smoothing) * losses + label_smoothing * _mean_cost(product, totals, class_weights)
    else:
        losses = weights * -target_scores

    if reduction == "none":
        return losses.new_zeros(len(targets)).index_copy(0, counted, losses)
    if reduction == "sum":
        return losses.sum()
    if not len(losses):  # NaN with a zero gradient, as in torch
        return losses.sum() + torch.nan
    return losses.sum() / weights.sum()


def negative_log_probabilities(product: Product, ids: Tensor, target_scores: Tensor) -> tuple[Tensor, Tensor]:
    """For each query, minus the log-probability of its id, and its logsumexp. All tensors are [queries]."""
    if product.dtype == product.sum_dtype:
        totals = logsumexp_of(product)
        return totals - target_scores, totals
    # The target's gradient is its probability minus one. Rounded to 16 bits apart, those two cancel to noise as the
    # model grows sure. So the target stays out of the tiles, and the difference is taken in float32.
    others = logsumexp_of(product.without_targets(ids))
    others = others.masked_fill(others == -torch.inf, -torch.inf)  # no NaN flows back from a query that is all masked
    return F.softplus(others - target_scores), torch.logaddexp(others, target_scores)


def _check_targets(product: Product, targets: Tensor, is_counted: Tensor) -> None:
    bad = targets[is_counted & ((targets < 0) | (targets >= product.num_rows))]
    if len(bad):
        raise IndexError(
            f"Target {int(bad[0])} is out of bounds for the scores of table '{product.name}', whose ids are 0 to "
            f"{product.num_rows - 1}. Map the targets into that range, or set `ignore_index`."
        )


def _mean_cost(product: Product, totals: Tensor, class_weights: Tensor | None) -> Tensor:
    """The term of label smoothing: minus the log-probability, times the class weight, averaged over all rows."""
    if class_weights is None:
        return totals - mean_score(product)
    return totals * class_weights.mean() - mean_score(_weighted(product, class_weights))


def _weighted(product: Product, class_weights: Tensor) -> Product:
    """The product in which each row's scores are multiplied by its class weight."""
    bias = product.bias
    if bias is not None:
        bias = Bias(_multiply(bias.values, class_weights), bias.factors)
    product = replace(product, rows=_multiply(product.rows, class_weights[:, None]), bias=bias)
    return product.map_masks(lambda mask: mask.values * class_weights[mask.ids])


def _multiply(values: Tensor | View, factors: Tensor) -> Tensor | View:
    if isinstance(values, View):
        return dispatch(Call(Tensor.mul, "mul", (values, factors), {}))
    return values * factors
