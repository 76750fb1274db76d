"""Lookups in data-parallel tables, of which every rank has a whole copy.

In a step they queue as those of sharded tables do, so that a few operators answer them all, but in a queue of their own
that needs no other rank. The weight stays an ordinary parameter: touching it answers the queue first, and a backward
pass that must see its gradient gets torch's own.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard import internals
from lightning_shard.tables.arrays import cast
from lightning_shard.tables.guard import GuardedWeight
from lightning_shard.tables.lookups import LocalPooling, Lookup
from lightning_shard.tables.pending import Pending, bag_gradients, enqueue, plain
from lightning_shard.tables.results import Batch


def look_up(lookup: Lookup) -> Tensor:
    table, exchange = lookup.table, lookup.table.exchange
    # Activation checkpointing repeats a lookup during backward, and needs it to take the same way both times.
    is_queued = exchange.lazy and (exchange.in_step or exchange.delivery) and lookup.pooling is None
    if not is_queued or table.is_displaced or internals.in_function_transform():
        return _look_up_with_torch(lookup, table.weight)
    # It can wait only if the guard would see any change to the weight, so not if another tensor shares its memory.
    is_guarded = type(table.weight) is GuardedWeight and not internals.is_shared(table.home, known=2)
    return _Node.apply(table.weight, lookup, enqueue(lookup), is_guarded and not internals.in_backward())


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, lookup: Lookup, batch: Batch, lazy: bool) -> Tensor:
        ctx.lookup = lookup
        ctx.set_materialize_grads(False)
        return Pending.of(lookup, batch) if lazy else batch.value(lookup).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        lookup: Lookup = ctx.lookup
        if gradient is None or not lookup.table.weight.requires_grad:  # it may have been frozen since
            return None, None, None, None
        lookup.check_inputs()
        weight, delivery, create_graph = lookup.table.weight, lookup.table.exchange.delivery, torch.is_grad_enabled()
        if delivery and delivery.is_one_pass and not create_graph and not internals.has_gradient_hooks(weight):
            delivery.replicas.record(lookup, bag_gradients(lookup, gradient))
            return None, None, None, None
        twin = weight.detach().requires_grad_()  # without the hooks, which would otherwise run twice
        with torch.enable_grad():
            result = _look_up_with_torch(lookup, twin)
        return *torch.autograd.grad(result, twin, plain(gradient), create_graph=create_graph), None, None, None


def _look_up_with_torch(lookup: Lookup, weight: Tensor) -> Tensor:
    if lookup.end is not None:
        lookup.trim(int(lookup.end))
    lookup.check_offsets()
    table, ids, starts, factors = lookup.table, lookup.ids, lookup.starts, lookup.factors
    table.check_ids(ids)
    pooling, is_gather = lookup.pooling, starts is None and len(ids) == lookup.bags and lookup.skip < 0
    if starts is None:
        starts = torch.arange(lookup.bags, device=ids.device) * (len(ids) // max(lookup.bags, 1))
    if lookup.mode == "max":  # which has no sparse gradient of its own
        pooling = LocalPooling("max", starts.long(), False, None if lookup.skip < 0 else ids == lookup.skip)
    if pooling is not None or (is_gather and factors is None):
        rows = F.embedding(ids, weight, table.padding_idx, sparse=True)
        result = rows if pooling is None else pooling(rows, lookup.learned_factors)
    else:
        result = F.embedding_bag(
            ids,
            weight,
            starts,
            mode=lookup.mode,
            sparse=True,
            per_sample_weights=factors,
            padding_idx=table.padding_idx,
        )
    return cast(result.view(lookup.shape), lookup.device, table.dtype)
