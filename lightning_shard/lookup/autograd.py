"""A lookup as an autograd operation, for sharded and replicated tables alike.

Forward queues the ids, and backward records the result's gradient for `lookup/backward.py`. A replicated table's rows
are all here, so where a queued lookup will not do, as for `torch.autograd.grad`, stock torch takes over.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_shard import compat
from lightning_shard.lookup.arguments import LocalPooling, Lookup
from lightning_shard.lookup.engine import LookupEngine
from lightning_shard.lookup.pending import Pending, plain
from lightning_shard.lookup.results import LookupQueue
from lightning_shard.phase import Phase
from lightning_shard.store.gradients import read_replica
from lightning_shard.tensors.arrays import cast


def look_up(engine: LookupEngine, lookup: Lookup) -> Tensor:
    table = lookup.table
    if table.plan is None:
        raise RuntimeError(f"Table '{table.name}' cannot be looked up while the strategy is still setting it up.")
    in_step, shows_shard = Phase.FORWARD in engine.phases.activities, table.local is table.weight
    if shows_shard:
        table.absorb_assigned_data()
    if table.replicated:
        # Activation checkpointing repeats a lookup during backward, and needs it to take the same way both times.
        is_queued = engine.lazy and (in_step or engine.backward_pass) and lookup.pooling is None
        if not is_queued:
            with compat.plain_torch_functions():
                return look_up_with_torch(lookup)
        # Answer at once if the weight shows its memory or has an alias: a write there would not flush this lookup.
        lazy = not shows_shard and not table.has_alias and not compat.in_backward()
    elif compat.in_backward():
        otherwise = "" if lookup.is_by_key else ", or make the table data_parallel"
        raise RuntimeError(
            f"Table '{table.name}' was looked up during the backward pass, when no rank is serving. Activation "
            "checkpointing does that: look the table up outside the checkpointed function and pass the result in"
            f"{otherwise}."
        )
    else:
        lazy = in_step and engine.lazy
    return _LookupFunction.apply(table.weight, lookup.learned_weights, lookup, engine, _enqueue(lookup, engine), lazy)


def _enqueue(lookup: Lookup, engine: LookupEngine) -> LookupQueue:
    # Sample weights that are themselves pending would otherwise flush the queue from inside this lookup's round.
    if lookup.per_sample_weights is not None:
        lookup.per_sample_weights = plain(lookup.per_sample_weights)
    if lookup.learned_weights is not None:
        plain(lookup.learned_weights)
    with compat.plain_torch_functions():  # past the weight's class, which is slow
        is_trained = lookup.table.weight.requires_grad
    lookup.hold_inputs(is_trained and torch.is_grad_enabled())
    return engine.enqueue(lookup)


class _LookupFunction(torch.autograd.Function):
    """Ties a result to the table's parameter, so that freezing and `backward(inputs=...)` mean what they say."""

    apply = compat.direct_apply

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, _: Tensor | None, lookup: Lookup, engine: LookupEngine, queue: LookupQueue, lazy: bool
    ) -> Tensor:
        ctx.lookup, ctx.engine, ctx.replicated = lookup, engine, lookup.table.replicated
        ctx.set_materialize_grads(False)
        return Pending.of(lookup, queue) if lazy else queue.value(lookup).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 6
        with compat.plain_torch_functions():
            if ctx.replicated and _needs_torchs_gradient(ctx.lookup.table.weight, ctx.engine):
                return _gradient_with_torch(ctx.engine, ctx.lookup, gradient), *(None,) * 5
            if ctx.engine.captured is not None:
                ctx.engine.captured.append((ctx.lookup, gradient))
            record = _record_once if torch.is_grad_enabled() else _record
            return *record(ctx, gradient), None, None, None, None


def _record(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None]:
    """Returns the gradients of the weight, which autograd never sees, and of learned sample weights."""
    lookup: Lookup = ctx.lookup
    table, store, learned_gradient = lookup.table, lookup.table.bands[0].store, None
    if type(gradient) is not Tensor or gradient.dtype != store.kind.dtype or gradient.device != store.device:
        gradient = plain(gradient).to(store.device, store.kind.dtype)
    gradient = gradient if gradient.ndim == 2 else gradient.reshape(-1, table.cols)  # [bags, cols]
    if lookup.pooling is not None:
        assert lookup.rows is not None and lookup.learned_weights is not None
        with torch.enable_grad():
            inputs = [plain(tensor).detach().requires_grad_() for tensor in (lookup.rows, lookup.learned_weights)]
            gradient, learned_gradient = torch.autograd.grad(lookup.pooling(*inputs), inputs, gradient)
    is_trained = ctx.needs_input_grad[0] and table.weight.requires_grad  # it may have been frozen since
    if (
        is_trained
        and ctx.engine.captured is None
        and (ctx.replicated or compat.will_accumulate(ctx.next_functions[0][0]))
    ):
        lookup.check_inputs()
        ctx.engine.require_backward_pass(table.name).record(lookup, gradient)
    return None, learned_gradient


_record_once = once_differentiable(_record)


def _needs_torchs_gradient(weight: Tensor, engine: LookupEngine) -> bool:
    is_recording = engine.backward_pass is not None and engine.backward_pass.is_one_pass and engine.captured is None
    return weight.requires_grad and (not is_recording or torch.is_grad_enabled())


def _gradient_with_torch(engine: LookupEngine, lookup: Lookup, gradient: Tensor) -> Tensor:
    lookup.check_inputs()
    twin, create_graph = lookup.table.shard_for_read().to(lookup.table.dtype).requires_grad_(), torch.is_grad_enabled()
    with torch.enable_grad():  # on a twin without the weight's hooks, which would otherwise run twice
        result = look_up_with_torch(lookup, twin, sparse=lookup.table.is_sparse or engine.captured is None)
    return torch.autograd.grad(result, twin, plain(gradient), create_graph=create_graph)[0]


def look_up_with_torch(lookup: Lookup, weight: Tensor | None = None, sparse: bool = True) -> Tensor:
    """In `weight`, or else in the rows of a data-parallel table."""
    if lookup.is_by_key:
        raise RuntimeError(
            f"`torch.autograd.grad` cannot give the gradient of keyed table '{lookup.table.name}', whose new keys have "
            "no rows yet. Call `backward`, and read `weight.grad`."
        )
    if lookup.end is not None:
        lookup.trim(int(lookup.end))
    lookup.check_offsets()
    table, ids, offsets, per_sample_weights = lookup.table, lookup.ids, lookup.offsets, lookup.per_sample_weights
    table.check_ids(ids)
    if weight is None:
        weight = read_replica(table, ids)
    pooling, is_gather = lookup.pooling, offsets is None and len(ids) == lookup.bags and lookup.skip is None
    if offsets is None:
        offsets = torch.arange(lookup.bags, device=ids.device) * (len(ids) // max(lookup.bags, 1))
    if lookup.mode == "max":  # which has no sparse gradient of its own
        pooling = LocalPooling("max", offsets.long(), False, None if lookup.skip is None else ids == lookup.skip)
    if pooling is not None or (is_gather and per_sample_weights is None):
        rows = F.embedding(ids, weight, table.padding_idx, sparse=sparse)
        result = rows if pooling is None else pooling(rows, lookup.learned_weights)
    else:
        result = F.embedding_bag(
            ids,
            weight,
            offsets,
            mode=lookup.mode,
            sparse=sparse,
            per_sample_weights=per_sample_weights,
            padding_idx=table.padding_idx,
        )
    return cast(result.view(lookup.shape), lookup.device, table.dtype)
