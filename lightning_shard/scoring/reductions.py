"""What takes all of a query's scores and gives a few numbers. Products here are `flat`, and autocast is off."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_shard import compat
from lightning_shard.compat import plainly
from lightning_shard.lookup.pending import plain
from lightning_shard.phase import Phase
from lightning_shard.scoring.product import Product, with_column
from lightning_shard.scoring.requests import BackpropagateScores, Queries, Score, Setting
from lightning_shard.scoring.tiles import Best, LogSumExp, Masked, TiledScores
from lightning_shard.weight.maps import operand
from lightning_shard.weight.reads import GraphStorage, read, reduce_rows
from lightning_shard.weight.remote.gradients import Backpropagate
from lightning_shard.weight.remote.nodes import Local, Map, Node, detached
from lightning_shard.weight.remote.service import LazyStorage
from lightning_shard.weight.views import View


def _sharded(product: Product) -> tuple[View, Node] | None:
    """The rows, and their node with the bias as its last column. None if they are on this rank."""
    rows, bias = product.rows, product.bias and product.bias.values
    if not isinstance(rows, View) or rows.is_here:
        return None
    if bias is None:
        return rows, rows.base
    is_sharded = isinstance(bias, View) and bias.storage.real is None
    column = bias.base if isinstance(bias, View) and is_sharded else operand(_values(bias).detach())
    return rows, Map((product.count, rows.shape[1] + 1), rows.dtype, with_column, (rows.base, column))


def _values(bias: Tensor | View) -> Tensor:
    return read(bias) if isinstance(bias, View) else bias


def _score(product: Product, rows: View, node: Node, vectors: Tensor, masked: Masked, **options: Any) -> Any:
    queries = Queries(vectors.detach(), masked, vectors.new_empty(len(vectors), 0))
    rows.service.queries[rows.storage.table.name] += len(vectors)
    return rows.service.ask(Score(detached(node), _setting(product, rows, masked), Local(queries), **options))


def _setting(product: Product, rows: View, masked: Masked) -> Setting:
    return Setting(rows.storage.table.name, product.dtype, masked.columns, masked.column_values)


def logsumexp(product: Product) -> Tensor:
    vectors, masked = product.vectors(), product.masked()
    if (sharded := _sharded(product)) is None:
        return _LocalLogSumExp.apply(vectors, product.all_rows(), masked)
    rows, node = sharded
    result = _score(product, rows, node, vectors, masked, with_gradient=vectors.requires_grad)
    bias = product.bias.values if product.bias and product.bias.parameter else None
    names = dict.fromkeys(use.leaf.gradient_to or "" for use in node.uses.values() if use.is_tracked)
    if not (torch.is_grad_enabled() and (names or vectors.requires_grad or bias is not None)):
        return result[0]
    kept = GraphStorage(rows.service, rows.storage.table, node)
    about = (kept, masked, _setting(product, rows, masked), product.bias and product.bias.parameter)
    return _ShardedLogSumExp.apply(vectors, bias, about, result, *(rows.service.arrays.tables[x].weight for x in names))


class _LocalLogSumExp(torch.autograd.Function):
    apply = compat.direct_apply

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, rows: Tensor, masked: Masked) -> Tensor:
        running = LogSumExp(TiledScores(vectors, masked), with_gradient=ctx.needs_input_grad[0])
        running.add(rows, 0)
        totals, ctx.means = LogSumExp.merge([running.partial()])
        ctx.masked, ctx.totals = masked, totals.clone()
        ctx.save_for_backward(vectors, rows)
        return totals

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        vectors, rows = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_through_dense_scores(vectors, rows, ctx.masked, gradient), None
        with compat.without_autocast():
            scores, (for_vectors, for_rows, _) = TiledScores(vectors, ctx.masked), ctx.needs_input_grad
            of_rows = scores.row_gradients(rows, 0, ctx.totals, gradient) if for_rows else None
            return _times(ctx.means, gradient).to(vectors.dtype) if for_vectors else None, of_rows, None


def _times(means: Tensor, gradient: Tensor) -> Tensor:
    """A query whose scores are all masked has no mean, and matters only if it has a gradient."""
    return torch.where(gradient[:, None] == 0, 0, means * gradient[:, None])


def _through_dense_scores(vectors: Tensor, rows: Tensor, masked: Masked, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the vectors and the rows by ordinary operators, so that they can be differentiated again."""
    with compat.without_autocast():
        is_constant = torch.zeros(len(vectors), len(rows), dtype=torch.bool, device=rows.device)
        scores = (vectors @ rows.to(vectors.dtype).T).to(gradient.dtype)
        for place, values in (
            ((..., masked.columns), masked.column_values),
            ((masked.queries, masked.ids), masked.values),
        ):
            scores[place], is_constant[place] = values.to(scores.dtype), True
        weights = (scores.softmax(1) * gradient[:, None]).masked_fill(is_constant, 0)
        return (weights @ rows.to(weights.dtype)).to(vectors.dtype), (weights.T @ vectors.to(weights.dtype)).to(
            rows.dtype
        )


class _ShardedLogSumExp(torch.autograd.Function):
    """See Note [The queries travel]."""

    apply = compat.direct_apply

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, bias: Tensor | None, about: Any, result: Any, *weights: Tensor) -> Tensor:
        ctx.about, (ctx.totals, ctx.means) = about, result
        ctx.save_for_backward(vectors, bias)
        return ctx.totals.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (kept, masked, *_), (vectors, bias) = ctx.about, ctx.saved_tensors
        kept.check_age()
        engine, rest = kept.service.engine, (None,) * (len(ctx.needs_input_grad) - 2)
        if Phase.AUTOGRAD in engine.phases:
            return *_record(ctx, plain(gradient)), *rest
        # `torch.autograd.grad`, whose gradients are this rank's own.
        is_for_rows = engine.captured is not None or any(compat.will_accumulate(x) for x, _ in ctx.next_functions[1:])
        if not (is_for_rows or torch.is_grad_enabled()) and ctx.needs_input_grad[0]:
            return _times(ctx.means, plain(gradient)).to(vectors.dtype), None, *rest
        # The other ranks are serving, so gather.
        with compat.plain_torch_functions():
            rows = read(View.of(LazyStorage(kept.service, kept.table, kept.node)))
            if bias is not None:
                rows = with_column(rows[:, :-1], bias)
            of_vectors, of_rows = _through_dense_scores(vectors, rows, masked, gradient)
        if engine.captured is not None:
            engine.captured.append((Backpropagate(kept.node, False, Local(None)), of_rows))
        elif _feeds_a_table(ctx):
            engine.require_backward_pass(kept.table.name)
        return of_vectors, None if bias is None else of_rows[:, -1].to(bias.dtype), *rest


def _feeds_a_table(ctx: Any) -> bool:
    return any(compat.will_accumulate(node) for node, _ in ctx.next_functions[1 + (ctx.about[3] is not None) :])


@once_differentiable
def _record(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (kept, masked, setting, parameter), (vectors, bias) = ctx.about, ctx.saved_tensors
    parameter = parameter if ctx.needs_input_grad[1] and compat.will_accumulate(ctx.next_functions[1][0]) else None
    node = kept.node if _feeds_a_table(ctx) else detached(kept.node)
    with plainly():
        if parameter or node.is_differentiable:
            kept.service.storages.discard(kept)
            queries = Queries(vectors.detach(), masked, torch.stack([ctx.totals, gradient], 1))
            kept.service.record(BackpropagateScores(node, False, Local(queries), setting, parameter))
        of_vectors = _times(ctx.means, gradient).to(vectors.dtype) if ctx.needs_input_grad[0] else None
        return of_vectors, torch.zeros_like(bias) if parameter else None


def best(product: Product, k: int) -> tuple[Tensor, Tensor]:
    """The `k` highest scores and their ids, highest first. Ties go to the lower id."""
    if not 0 <= k <= product.count:
        raise RuntimeError(f"selected index k out of range: {k}, and table '{product.name}' has {product.count} rows.")
    with torch.no_grad():
        vectors, masked = product.vectors(), product.masked()
        if (sharded := _sharded(product)) is not None:
            values, ids = _score(product, *sharded, vectors, masked, k=k)
        else:
            running = Best(TiledScores(vectors, masked), k)
            running.add(product.all_rows(), 0)
            values, ids = running.partial()
    if product.requires_grad and torch.is_grad_enabled():
        again = product.pick(ids)
        values = values + torch.where(again.isfinite(), again - again.detach(), 0)
    return values.contiguous(), ids.contiguous()


def mean_score(product: Product) -> Tensor:
    """For each query, over all rows. It is the score of the mean row, corrected for the masks."""

    def total(rows: Tensor | View) -> Tensor:
        is_sharded = isinstance(rows, View) and not rows.is_here
        return (
            reduce_rows(rows, "sum")
            if isinstance(rows, View) and is_sharded
            else _values(rows).sum(0, dtype=product.wide)
        )

    sums = [total(product.rows), *([total(product.bias.values)[None]] if product.bias else [])]
    scores = product.vectors().to(product.wide) @ torch.cat([part.to(product.wide) for part in sums])
    masks = [mask.ids.expand(len(scores), -1) for mask in (product.columns, product.singles) if mask]
    if masks:
        ids = torch.cat(masks, 1).sort(dim=1).values
        counts = (ids >= 0) & (ids != F.pad(ids, (1, 0), value=-1)[:, :-1])
        changes = product.pick(ids.clamp(min=0)) - product.pick(ids.clamp(min=0), is_masked=False)
        scores = scores + changes.masked_fill(~counts, 0).sum(1)
    return scores / product.count


def normalized_losses(product: Product, ids: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    """For each query, minus the log-probability of its id, whose score is `own`, and its logsumexp."""
    if product.dtype == product.wide:
        totals = logsumexp(product)
        return totals - own, totals
    # The target's gradient is its probability minus one. Rounded to 16 bits apart, those two cancel to noise as the
    # model grows sure. So the target stays out of the tiles, and the difference is taken in float32.
    others = logsumexp(product.without(ids))
    others = others.masked_fill(others == -torch.inf, -torch.inf)  # no NaN flows back from a query that is all masked
    return F.softplus(others - own), torch.logaddexp(others, own)


def cross_entropy(
    product: Product,
    targets: Tensor,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    class_weights: Tensor | None = None,
    is_normalized: bool = True,
) -> Tensor:
    """`targets` is [queries]. Unless `is_normalized`, it is `nll_loss` of the scores as they are."""
    is_counted = targets != ignore_index
    if len(bad := targets[is_counted & ((targets < 0) | (targets >= product.count))]):
        raise IndexError(
            f"Target {int(bad[0])} is out of bounds for the scores of table '{product.name}', whose ids are 0 to "
            f"{product.count - 1}. Map the targets into that range, or set `ignore_index`."
        )
    counted = is_counted.nonzero().squeeze(1)  # padding is often most of a batch, and needs no scores
    product, ids = product.each_query(lambda tensor: tensor[counted]), targets[counted].long()
    own = product.pick(ids[:, None]).squeeze(1)
    losses, totals = normalized_losses(product, ids, own) if is_normalized else (-own, 0)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * (totals - mean_score(product))
    weights = torch.ones_like(losses) if class_weights is None else class_weights[ids].to(losses.dtype)
    losses = losses * weights
    if reduction == "none":
        return losses.new_zeros(len(targets)).index_copy(0, counted, losses)
    if reduction == "mean" and not len(losses):  # NaN with a zero gradient, as in torch
        return losses.sum() + torch.nan
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()
