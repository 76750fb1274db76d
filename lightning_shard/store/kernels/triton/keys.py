"""Triton programs that turn ids into keys, and sorted keys into groups."""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_shard.store.kernels.routing import DeviceOrder, Routing, ShardMap, Spans
from lightning_shard.store.kernels.triton.launch import TUNING, as_indices, program
from lightning_shard.tensors.arrays import cache_tensors
from lightning_shard.tensors.waits import upload

_BLOCK = tl.constexpr(TUNING.keys)


def make_keys(ids: Tensor, spans: Spans, shards: ShardMap | None) -> tuple[Tensor, Tensor]:
    ids = as_indices(ids)
    blocks = -(-len(ids) // TUNING.keys)
    keys = torch.empty_like(ids)
    faults = ids.new_empty(blocks)  # one for each program, so that nothing has to be cleared first
    edges, shifts = map(as_indices, shards or (ids, ids))
    shard_count = len(shifts) if shards else 0
    table = _span_table(spans, ids.device)
    _make_keys((blocks,), keys, faults, ids, len(ids), table, table.shape[1], edges, shifts, shard_count)
    return keys, faults


@cache_tensors
def _span_table(spans: Spans, device: torch.device) -> Tensor:
    counts, limits, firsts = spans
    return upload([tuple(accumulate(counts)), limits, firsts], device)


def route(keys: Tensor, edges: Tensor, faults: Tensor | None) -> Routing:
    """There is at least one key."""
    order = DeviceOrder(as_indices(keys))
    steps = (order.ordered[1:] != order.ordered[:-1]).cumsum(0)  # the groups of all sorted keys but the first
    summary = order.order.new_empty(2 * len(edges) + 1)
    inverse, distinct, offsets = order.order.new_empty(3, len(keys))
    flags = summary[:0] if faults is None else as_indices(faults)
    blocks = -(-max(len(keys), len(edges)) // TUNING.keys)
    sorted_keys = (order.ordered, order.order, steps, len(keys))
    _group(
        (blocks,), summary, inverse, distinct, offsets, *sorted_keys, as_indices(edges), len(edges), flags, len(flags)
    )
    return Routing(summary, order, inverse, distinct, offsets)


@triton.jit
def count_at_most(ascending: tl.tensor, count: tl.tensor, values: tl.tensor) -> tl.tensor:
    """For each value, how many of the `count` entries do not exceed it. All lanes take equally many steps."""
    found = tl.full(values.shape, 0, tl.int64)
    left = count
    while left > 0:
        step = (left + 1) >> 1
        probe = found + step  # at most `count`, which is the sum of all the steps
        found = tl.where(tl.load(ascending + probe - 1) <= values, probe, found)
        left -= step
    return found


@program()
def _make_keys(
    keys: tl.tensor,
    faults: tl.tensor,
    ids: tl.tensor,
    count: tl.int64,
    spans: tl.tensor,  # [3, span_count]: where each span ends, its table's rows, and the key of its id 0
    span_count: tl.int64,
    edges: tl.tensor,
    shifts: tl.tensor,
    shard_count: tl.int64,
) -> None:
    places = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    exists = places < count
    given = tl.load(ids + places, mask=exists, other=0)
    span = count_at_most(spans, span_count - 1, places)
    limit = tl.load(spans + span_count + span)
    is_bad = exists & ((given < 0) | (given >= limit))
    tl.store(faults + tl.program_id(0), tl.max(is_bad.to(tl.int64), 0))

    key = tl.maximum(tl.minimum(given, limit - 1), 0) + tl.load(spans + 2 * span_count + span)
    if shard_count > 0:
        key += tl.load(shifts + count_at_most(edges, shard_count - 1, key))
    tl.store(keys + places, key, mask=exists)


@program()
def _group(
    summary: tl.tensor,
    inverse: tl.tensor,
    distinct: tl.tensor,
    offsets: tl.tensor,
    ordered: tl.tensor,
    order: tl.tensor,
    steps: tl.tensor,
    count: tl.int64,
    edges: tl.tensor,
    edge_count: tl.int64,
    faults: tl.tensor,
    fault_count: tl.int64,
) -> None:
    """Fills a `Routing`."""
    first_place = tl.program_id(0).to(tl.int64) * _BLOCK
    places = first_place + tl.arange(0, _BLOCK)
    exists = places < count
    group = tl.load(steps + places - 1, mask=exists & (places > 0), other=0)
    tl.store(inverse + tl.load(order + places, mask=exists, other=0), group, mask=exists)

    key = tl.load(ordered + places, mask=exists, other=0)
    previous = tl.load(ordered + places - 1, mask=exists & (places > 0), other=0)
    is_first = exists & ((places == 0) | (key != previous))
    tl.store(distinct + group, key, mask=is_first)
    tl.store(offsets + group, places, mask=is_first)

    last_group = tl.load(steps + count - 2, mask=count > 1, other=0)
    is_spare = exists & (places > last_group)
    tl.store(distinct + places, tl.load(ordered + count - 1), mask=is_spare)
    tl.store(offsets + places, count.to(tl.int64), mask=is_spare)

    if first_place < edge_count:
        is_edge = places < edge_count
        below = count_at_most(ordered, count, tl.load(edges + places, mask=is_edge, other=0) - 1)
        distinct_below = tl.load(steps + below - 2, mask=below > 1, other=0) + tl.minimum(below, 1)
        tl.store(summary + places, below, mask=is_edge)
        tl.store(summary + edge_count + places, distinct_below, mask=is_edge)

    if first_place == 0:
        is_faulty = tl.full([_BLOCK], 0, tl.int1)
        while first_place < fault_count:
            flagged = first_place + places
            is_faulty |= tl.load(faults + flagged, mask=flagged < fault_count, other=0) != 0
            first_place += _BLOCK
        tl.store(summary + 2 * edge_count, tl.max(is_faulty.to(tl.int64), 0))
