"""Each query's logsumexp over all rows, and its gradients. Products here are `flat`, and autocast is off."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_shard import compat
from lightning_shard.lookup.pending import plain
from lightning_shard.phase import Phase
from lightning_shard.scoring.product import DenseParameter, Product, capped, with_column
from lightning_shard.scoring.requests import BackpropagateScores, Queries, Setting
from lightning_shard.scoring.sharded_rows import ShardedRows
from lightning_shard.scoring.tiles import LogSumExp, TiledScores, TileMasks
from lightning_shard.weight.reads import GraphStorage, reached_tables, read
from lightning_shard.weight.remote.gradients import Backpropagate
from lightning_shard.weight.remote.nodes import Local, tracking_only
from lightning_shard.weight.remote.service import LazyStorage
from lightning_shard.weight.views import View


class _Forward(NamedTuple):
    """What the backward pass needs of a logsumexp over sharded rows."""

    rows: GraphStorage
    tables: list[str]  # that `rows` reads, and that are learned
    masks: TileMasks
    setting: Setting
    bias_parameter: DenseParameter | None
    totals: Tensor  # [queries]: the result
    mean_rows: Tensor  # [queries, width]: its gradient for the queries


def logsumexp_of(product: Product) -> Tensor:
    """[queries]"""
    vectors = product.vectors()
    masks = product.tile_masks()
    sharded = ShardedRows.of(product, masks)
    if sharded is None:
        return _LocalLogSumExp.apply(vectors, product.all_rows(), masks)
    totals, mean_rows = sharded.score(vectors, with_gradient=vectors.requires_grad)

    learned_bias = bias_parameter = None
    if product.bias is not None and product.bias.parameter is not None:
        learned_bias = product.bias.values
        bias_parameter = product.bias.parameter
    service = sharded.view.service
    learned_tables = dict.fromkeys(use.leaf.gradient_to or "" for use in sharded.node.uses.values() if use.is_tracked)
    weights = [service.arrays.tables[name].weight for name in learned_tables]
    needs_gradient = vectors.requires_grad or learned_bias is not None or bool(weights)
    if not (needs_gradient and torch.is_grad_enabled()):
        return totals
    rows = GraphStorage(service, sharded.view.storage.table, sharded.node)
    forward = _Forward(rows, list(learned_tables), masks, sharded.setting, bias_parameter, totals, mean_rows)
    return _ShardedLogSumExp.apply(vectors, learned_bias, forward, *weights)


class _LocalLogSumExp(torch.autograd.Function):
    """For rows that this rank has. The backward pass computes the tiles again."""

    apply = compat.direct_apply

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, rows: Tensor, masks: TileMasks) -> Tensor:
        running = LogSumExp(TiledScores(vectors, masks), with_gradient=ctx.needs_input_grad[0])
        running.add(rows, 0)
        totals, ctx.mean_rows = LogSumExp.merge([running.partial()])
        ctx.totals = totals.clone()
        ctx.masks = masks
        ctx.save_for_backward(vectors, rows)
        return totals

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        vectors, rows = ctx.saved_tensors
        if torch.is_grad_enabled():  # `create_graph=True`
            return *_through_dense_scores(vectors, rows, ctx.masks, gradient), None
        vectors_need_gradient, rows_need_gradient, _ = ctx.needs_input_grad
        of_vectors = of_rows = None
        with compat.without_autocast():
            if vectors_need_gradient:
                of_vectors = _gradient_of_vectors(ctx.mean_rows, gradient, vectors.dtype)
            if rows_need_gradient:
                of_rows = TiledScores(vectors, ctx.masks).row_gradients(rows, 0, ctx.totals, gradient)
        return of_vectors, of_rows, None


class _ShardedLogSumExp(torch.autograd.Function):
    """Links a result that other ranks have computed into the graph. See Note [Queries are sent to the rows].

    The tables' weights are inputs only so that autograd can say whether a backward pass is meant to reach them.
    """

    apply = compat.direct_apply

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, bias: Tensor | None, forward: _Forward, *weights: Tensor) -> Tensor:
        ctx.forward_pass = forward
        ctx.save_for_backward(vectors, bias)
        return forward.totals.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        forward: _Forward = ctx.forward_pass
        forward.rows.check_age()
        if Phase.AUTOGRAD in forward.rows.service.engine.phases:
            of_vectors, of_bias = _record_request(ctx, plain(gradient))
        else:
            of_vectors, of_bias = _gradients_for_this_rank(ctx, gradient)
        of_other_inputs = (None,) * (len(ctx.needs_input_grad) - 2)
        return of_vectors, of_bias, *of_other_inputs


@once_differentiable
def _record_request(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the vectors and the bias in a training step's backward pass.

    Those of the rows and the bias come from a request that is sent afterwards. Until then, DDP gets zeros for the bias.
    """
    forward: _Forward = ctx.forward_pass
    vectors, bias = ctx.saved_tensors
    bias_parameter = None
    if ctx.needs_input_grad[1] and compat.will_accumulate(ctx.next_functions[1][0]):
        bias_parameter = forward.bias_parameter
    node = tracking_only(forward.rows.node, _reached_tables(ctx))
    of_vectors = of_bias = None
    with compat.plainly():
        if bias_parameter is not None or node.is_differentiable:
            service = forward.rows.service
            service.storages.discard(forward.rows)
            queries = Queries(vectors.detach(), forward.masks, extras=torch.stack([forward.totals, gradient], 1))
            service.record(BackpropagateScores(node, False, Local(queries), forward.setting, bias_parameter))
        if ctx.needs_input_grad[0]:
            of_vectors = _gradient_of_vectors(forward.mean_rows, gradient, vectors.dtype)
        if bias_parameter is not None:
            of_bias = torch.zeros_like(bias)
    return of_vectors, of_bias


def _gradients_for_this_rank(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
    """The gradients of the vectors and the bias under `torch.autograd.grad`, which averages nothing over the ranks."""
    forward: _Forward = ctx.forward_pass
    vectors, bias = ctx.saved_tensors
    kept = forward.rows
    engine = kept.service.engine
    reaches_rows_or_bias = engine.captured is not None or any(
        compat.will_accumulate(node) for node, _ in ctx.next_functions[1:]
    )
    if ctx.needs_input_grad[0] and not reaches_rows_or_bias and not torch.is_grad_enabled():
        return _gradient_of_vectors(forward.mean_rows, plain(gradient), vectors.dtype), None

    # Outside a training step's backward pass the other ranks answer requests, so the rows can be gathered.
    with compat.plain_torch_functions():
        rows = read(View.of(LazyStorage(kept.service, kept.table, kept.node)))
        if bias is not None:
            rows = with_column(rows[:, :-1], bias)  # the same values, but in the graph
        of_vectors, of_rows = _through_dense_scores(vectors, rows, forward.masks, gradient)
    if engine.captured is not None:
        engine.captured.append((Backpropagate(kept.node, False, Local(None)), of_rows))
    elif _reached_tables(ctx):
        engine.require_backward_pass(kept.table.name)
    if bias is None:
        return of_vectors, None
    return of_vectors, of_rows[:, -1].to(bias.dtype)


def _reached_tables(ctx: Any) -> set[str]:
    forward: _Forward = ctx.forward_pass
    # `next_functions` has an entry for each input that is a tensor: the vectors, any bias, and then the weights.
    first_weight = 1 if forward.bias_parameter is None else 2
    return reached_tables(forward.rows.service, forward.tables, ctx.next_functions[first_weight:])


def _gradient_of_vectors(mean_rows: Tensor, gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """A query whose scores are all masked has NaN as its mean row, which must not show unless it has a gradient."""
    gradient = gradient[:, None]
    return torch.where(gradient == 0, 0, mean_rows * gradient).to(dtype)


def _through_dense_scores(vectors: Tensor, rows: Tensor, masks: TileMasks, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the vectors and the rows by ordinary operators, so that they can be differentiated again."""
    with compat.without_autocast():
        scores = (vectors @ rows.to(vectors.dtype).T).to(gradient.dtype)  # [queries, rows]
        slopes: Tensor | int = 1
        if masks.cap is not None:
            slopes = masks.cap * (1 - scores.tanh().square())
        scores = capped(scores, masks.cap)
        scores[:, masks.columns] = masks.column_values.to(scores.dtype)
        scores[masks.queries, masks.ids] = masks.values.to(scores.dtype)
        is_masked = torch.zeros_like(scores, dtype=torch.bool)
        is_masked[:, masks.columns] = True
        is_masked[masks.queries, masks.ids] = True
        of_scores = (scores.softmax(1) * gradient[:, None] * slopes).masked_fill(is_masked, 0)
        of_vectors = of_scores @ rows.to(of_scores.dtype)
        of_rows = of_scores.T @ vectors.to(of_scores.dtype)
        return of_vectors.to(vectors.dtype), of_rows.to(rows.dtype)
