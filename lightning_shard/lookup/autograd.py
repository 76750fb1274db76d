"""A lookup as an autograd operation, for sharded and replicated tables alike.

Forward queues the ids, and backward records the result's gradient for `lookup/backward.py`. A replicated table's rows
are all here, so where a queued lookup will not do, as for `torch.autograd.grad`, stock torch takes over.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_shard import compat
from lightning_shard.lookup import regions
from lightning_shard.lookup.arguments import LocalPooling, Lookup
from lightning_shard.lookup.engine import LookupEngine
from lightning_shard.lookup.pending import Pending, plain
from lightning_shard.lookup.results import LookupQueue
from lightning_shard.lookup.routing import trim_to_last_offsets
from lightning_shard.phase import Phase
from lightning_shard.store.replicas import read_replica
from lightning_shard.tensors.arrays import cast


def look_up(engine: LookupEngine, lookup: Lookup) -> Tensor:
    """The lookup's result. Inside a step it is a `Pending` tensor, so that later lookups can share its round."""
    table = lookup.table
    if table.plan is None:
        raise RuntimeError(f"Table '{table.name}' cannot be looked up while the strategy is still setting it up.")
    if table.local is table.weight:  # inside `local_shards()`
        table.absorb_assigned_data()
    if not regions.may_be_inside():
        return _look_up_replica(engine, lookup) if table.replicated else _look_up_sharded(engine, lookup)

    with regions.unobserved():
        if table.replicated:  # a recomputation simply reads its rows again
            return _look_up_replica(engine, lookup)
        inside = regions.current()
        if compat.in_backward() and (inside is None or inside.replaying is None):
            raise RuntimeError(
                f"Table '{table.name}' was looked up during the backward pass, when no rank is serving. Only a "
                "function under activation checkpointing can do that, to repeat a lookup of its forward pass. Look "
                "the table up beforehand, and keep the result."
            )
        if inside is None:
            return _look_up_sharded(engine, lookup)
        return _look_up_in_region(engine, lookup, inside)


def _look_up_sharded(engine: LookupEngine, lookup: Lookup) -> Tensor:
    is_lazy = engine.lazy and Phase.FORWARD in engine.phases.activities
    queue = _enqueue(lookup, engine)
    return _LookupFunction.apply(lookup.table.weight, lookup.learned_weights, lookup, engine, queue, is_lazy, False)


def _look_up_replica(engine: LookupEngine, lookup: Lookup) -> Tensor:
    table = lookup.table
    # A recomputation must take the same way as its forward pass, so that torch sees the same operators.
    is_in_step = Phase.FORWARD in engine.phases.activities or engine.backward_pass is not None
    if not (engine.lazy and is_in_step and lookup.pooling is None):
        with compat.plain_torch_functions():
            return look_up_with_torch(lookup)
    # Answer at once if the weight shows its memory or has an alias: a write there would not flush this lookup.
    is_lazy = table.local is not table.weight and not table.has_alias
    queue = _enqueue(lookup, engine)
    if engine.backward_pass is not None:  # nothing would flush it before the step
        queue.value(lookup)
    return _LookupFunction.apply(table.weight, None, lookup, engine, queue, is_lazy, False)


def _look_up_in_region(engine: LookupEngine, lookup: Lookup, inside: regions.Regions) -> Tensor:
    """See Note [Recomputation replays]. A recomputed result stands for the forward pass's own `Lookup`.

    So a reentrant region's gradients follow the forward pass's routes, and each key is counted once.
    """
    table = lookup.table
    learned_weights = lookup.learned_weights
    if learned_weights is not None:  # their graph holds the region, which would then hold itself
        lookup.learned_weights = plain(learned_weights).detach()
    if lookup.per_sample_weights is not None:
        lookup.per_sample_weights = plain(lookup.per_sample_weights)

    if inside.replaying is not None:
        question = _question(lookup)
        lookup, queue, is_lazy = inside.replaying.replay(question, table.name)
    else:
        if inside.is_reentrant:
            lookup = _pooled_locally(lookup)
        is_lazy = engine.lazy and Phase.FORWARD in engine.phases.activities
        queue = _enqueue(lookup, engine)
        question = _question(lookup)
        with compat.plain_torch_functions():
            lookup.differentiable |= inside.is_reentrant and table.weight.requires_grad
    inside.record(question, (lookup, queue, is_lazy))
    return _LookupFunction.apply(table.weight, learned_weights, lookup, engine, queue, is_lazy, True)


def _question(lookup: Lookup) -> regions.Question:
    """The same whether or not its sample weights need a gradient."""
    if not lookup.shape[0]:
        return lookup.table.name, lookup.shape
    lookup = _pooled_locally(lookup)
    offsets = lookup.offsets if lookup.pooling is None else lookup.pooling.offsets
    settings = lookup.table.name, lookup.shape, lookup.mode, lookup.is_by_key
    return *settings, lookup.ids, offsets, lookup.learned_weights


def _pooled_locally(lookup: Lookup) -> Lookup:
    """The lookup as it would be if its sample weights needed a gradient."""
    if lookup.per_sample_weights is None:
        return lookup
    count = lookup.ids.numel()
    offsets = lookup.offsets
    if offsets is None:
        offsets = torch.arange(lookup.bags, device=lookup.ids.device) * (count // lookup.bags)
    pooling = LocalPooling(lookup.mode, offsets.to(torch.int64, copy=True), lookup.has_end, padded=None)
    weights = lookup.per_sample_weights.clone()
    unpooled = replace(lookup, bags=count, offsets=None, has_end=False, per_sample_weights=None)
    return replace(unpooled, pooling=pooling, learned_weights=weights)


def _enqueue(lookup: Lookup, engine: LookupEngine) -> LookupQueue:
    # Sample weights that are themselves pending would otherwise flush the queue from inside this lookup's round.
    if lookup.per_sample_weights is not None:
        lookup.per_sample_weights = plain(lookup.per_sample_weights)
    if lookup.learned_weights is not None:
        plain(lookup.learned_weights)
    with compat.plain_torch_functions():  # the weight's own `__torch_function__` is slow
        is_trained = lookup.table.weight.requires_grad
    lookup.hold_inputs(is_trained and torch.is_grad_enabled())
    return engine.enqueue(lookup)


class _LookupFunction(torch.autograd.Function):
    """Ties a result to the table's parameter, so that freezing and `backward(inputs=...)` apply to the lookup."""

    apply = compat.direct_apply

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        learned_weights: Tensor | None,
        lookup: Lookup,
        engine: LookupEngine,
        queue: LookupQueue,
        is_lazy: bool,
        is_kept: bool,
    ) -> Tensor:
        ctx.lookup = lookup
        ctx.learned_weights = learned_weights
        ctx.engine = engine
        ctx.replicated = lookup.table.replicated
        ctx.set_materialize_grads(False)
        return Pending.of(lookup, queue, is_kept) if is_lazy else queue.value(lookup).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        weight_gradient = learned_gradient = None
        if gradient is not None:
            with compat.plain_torch_functions():
                if ctx.replicated and _needs_torchs_gradient(ctx.lookup.table.weight, ctx.engine):
                    weight_gradient = _gradient_with_torch(ctx.engine, ctx.lookup, gradient)
                else:
                    if ctx.engine.captured is not None:
                        ctx.engine.captured.append((_with_learned_weights(ctx), gradient))
                    record = _record_once if torch.is_grad_enabled() else _record
                    learned_gradient = record(ctx, gradient)
        return weight_gradient, learned_gradient, None, None, None, None, None


def _with_learned_weights(ctx: Any) -> Lookup:
    """The lookup with its sample weights in the graph, which inside a region its own are not."""
    if ctx.learned_weights is None:
        return ctx.lookup
    return replace(ctx.lookup, learned_weights=ctx.learned_weights)


def _record(ctx: Any, gradient: Tensor) -> Tensor | None:
    """Give the result's gradient to the backward pass, past autograd. Returns that of learned sample weights."""
    lookup: Lookup = ctx.lookup
    engine: LookupEngine = ctx.engine
    table = lookup.table
    store = table.bands[0].store
    if type(gradient) is not Tensor or gradient.dtype != store.kind.dtype or gradient.device != store.device:
        gradient = plain(gradient).to(store.device, store.kind.dtype)
    if gradient.ndim != 2:
        gradient = gradient.reshape(-1, table.cols)  # [bags, cols]
    learned_gradient = None
    if lookup.pooling is not None:
        gradient, learned_gradient = _through_local_pooling(lookup, gradient)

    is_trained = ctx.needs_input_grad[0] and table.weight.requires_grad  # it may have been frozen since
    if is_trained and engine.captured is None:
        weight_node, _ = ctx.next_functions[0]
        if ctx.replicated or compat.will_accumulate(weight_node):
            lookup.check_inputs()
            backward_pass = engine.backward_pass or engine.require_backward_pass(table.name)
            backward_pass.record(lookup, gradient)
    return learned_gradient if ctx.needs_input_grad[1] else None


_record_once = once_differentiable(_record)  # under `create_graph`, it makes a second derivative raise


def _through_local_pooling(lookup: Lookup, gradient: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the fetched rows and of the learned sample weights, from that of the bags."""
    assert lookup.pooling is not None and lookup.rows is not None and lookup.learned_weights is not None
    with torch.enable_grad():
        rows = plain(lookup.rows).detach().requires_grad_()
        weights = plain(lookup.learned_weights).detach().requires_grad_()
        return torch.autograd.grad(lookup.pooling(rows, weights), (rows, weights), gradient)


def _needs_torchs_gradient(weight: Tensor, engine: LookupEngine) -> bool:
    """Whether autograd itself must get a data-parallel table's gradient, because recording it would not do."""
    is_recording = engine.backward_pass is not None and engine.backward_pass.is_one_pass and engine.captured is None
    return weight.requires_grad and (not is_recording or torch.is_grad_enabled())


def _gradient_with_torch(engine: LookupEngine, lookup: Lookup, gradient: Tensor) -> Tensor:
    lookup.check_inputs()
    table = lookup.table
    create_graph = torch.is_grad_enabled()
    # The lookup is repeated on an alias without the weight's hooks, which would otherwise run twice.
    alias = table.shard_for_read().to(table.dtype).requires_grad_()
    with torch.enable_grad():
        result = look_up_with_torch(lookup, alias, sparse=table.is_sparse or engine.captured is None)
    return torch.autograd.grad(result, alias, plain(gradient), create_graph=create_graph)[0]


def look_up_with_torch(lookup: Lookup, weight: Tensor | None = None, sparse: bool = True) -> Tensor:
    """The lookup by stock operators, in `weight` or else in the rows of a data-parallel table."""
    table = lookup.table
    if lookup.is_by_key:
        raise RuntimeError(
            f"`torch.autograd.grad` cannot give the gradient of keyed table '{table.name}', whose new keys have "
            "no rows yet. Call `backward`, and read `weight.grad`."
        )
    trim_to_last_offsets([lookup])
    lookup.check_values()
    ids = lookup.ids.flatten()
    if weight is None:
        weight = read_replica(table, ids)

    offsets = lookup.offsets
    has_one_id_a_bag = offsets is None and len(ids) == lookup.bags
    is_gather = has_one_id_a_bag and lookup.skip is None and lookup.per_sample_weights is None
    if offsets is None:
        bag_length = len(ids) // max(lookup.bags, 1)
        offsets = torch.arange(lookup.bags, device=ids.device) * bag_length
    pooling = lookup.pooling
    if lookup.mode == "max":  # which has no sparse gradient of its own
        padded = None if lookup.skip is None else ids == lookup.skip
        pooling = LocalPooling("max", offsets.long(), include_last_offset=False, padded=padded)

    if pooling is not None or is_gather:
        rows = F.embedding(ids, weight, table.padding_idx, sparse=sparse)
        result = rows if pooling is None else pooling(rows, lookup.learned_weights)
    else:
        result = F.embedding_bag(
            ids,
            weight,
            offsets,
            mode=lookup.mode,
            sparse=sparse,
            per_sample_weights=lookup.per_sample_weights,
            padding_idx=table.padding_idx,
        )
    return cast(result.view(lookup.shape), lookup.device, table.dtype)
