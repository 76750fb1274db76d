"""Stepping only the rows that have a gradient, in an optimizer's place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard import compat
from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.optim.known import Group
from lightning_shard.optim.rules import RowRule
from lightning_shard.optim.table_state import TableState
from lightning_shard.store.gradients import collect, gradient_values
from lightning_shard.store.kernels.half import Noise
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import constant, join
from lightning_shard.weight.remote.service import engine_of


class _TouchedRowsHeader(NamedTuple):
    counts: Sequence[int]  # for each table that two ranks hold columns of


def update_rows(optimizer: Optimizer, state: TableState, groups: Mapping[Table, Group], channel: Channel) -> None:
    """Step tables that have a gradient and a `RowRule`. Every rank passes the same tables."""
    kinds: dict[tuple[int, Any], list[Table]] = {}  # by group and rule
    for table, group in groups.items():
        kinds.setdefault((id(group), table.rule), []).append(table)
    batches: dict[tuple[Any, ...], list[Table]] = {}  # the tables that one kernel call steps
    split: list[Table] = []
    seeds = {table: table.seeds.next() for table in groups if table.codec.rounds}  # each of these is a batch of its own
    for (_, rule), tables in kinds.items():
        group = groups[tables[0]]
        states = _make_state(optimizer, state, tables, group, rule)
        if rule.counts_steps:
            _count_step(states)
        steps = _read_steps(states) if rule.reads_step(group) else [1] * len(tables)
        split += [table for table in tables if len(table.bands) > 1] if rule.needs_whole_rows else []
        for table, step in zip(tables, steps, strict=True):
            if table.store is not None:
                key = state.blocks[table][0], id(group), rule, step, rule.needs_whole_rows and len(table.bands) > 1
                batches.setdefault((*key, table) if table.codec.rounds else key, []).append(table)

    unsummed, scale = engine_of(next(iter(groups))).unsummed, getattr(optimizer, "grad_scale", None)
    for tables in batches.values():
        tables.sort(key=attrgetter("start"))
    if split or scale is not None or not all(map(unsummed.suits, batches.values())):
        unsummed.build()
    squares = _mean_squares(split, channel)
    for (block, _, rule, step, is_split, *_), tables in batches.items():
        store, settings = tables[0].store, rule.for_step(optimizer, groups[tables[0]], step)
        assert store is not None
        if arrived := unsummed.stores.get(store):
            store.sum_and_update(settings, block, arrived.gradients, arrived.scale, arrived.padding)
            continue
        slots, gradients, *_ = collect(tables, block.span.start, store.device)
        if scale is not None:  # a fused optimizer unscales for itself
            gradients = gradients / scale.to(gradients.device)
        own_squares = join([squares[x] for x in tables]) if is_split else None
        noise = _noise(tables[0], seeds[tables[0]], slots + block.span.start) if store.kind.codec.rounds else None
        store.update_rows(settings, block, slots, gradients, own_squares, noise)


def _noise(table: Table, seed: int, slots: Tensor) -> Noise:
    assert table.shard is not None
    return Noise.of(seed, slots + (table.shard.rows.start - table.start), table.shard.cols)


def _make_state(
    optimizer: Optimizer, state: TableState, tables: list[Table], group: Group, rule: type[RowRule]
) -> list[dict[str, Any]]:
    """Returns each table's entry in `optimizer.state`."""
    layout, states = rule.for_step(optimizer, group).state_layout, [optimizer.state[x.weight] for x in tables]
    loose = [(table, own) for table, own in zip(tables, states, strict=True) if not state.is_packed(table, own, layout)]
    for table, own in loose:
        for name, dimensions in layout.items():
            start = group.get("initial_accumulator_value", 0)
            own.setdefault(name, constant(start, (table.rows, table.cols)[:dimensions], table.held_dtype))
        if rule.counts_steps:
            own.setdefault("step", _new_step_counter(optimizer, group, table.local.device))
    if loose:
        state.pack({table: state.loose(table, layout) for table, _ in loose})
    return states


def _new_step_counter(optimizer: Optimizer, group: Group, device: torch.device) -> Tensor | int:
    """Of the kind that the optimizer itself would make."""
    if type(optimizer) is torch.optim.SparseAdam:
        return 0
    is_on_device = group.get("fused") or group.get("capturable")
    return torch.zeros((), dtype=torch.float32, device=device if is_on_device else "cpu")


def _count_step(states: list[dict[str, Any]]) -> None:
    counters = []
    for own in states:
        if isinstance(own["step"], Tensor):
            counters.append(own["step"])
        else:
            own["step"] += 1
    for device in {counter.device for counter in counters}:
        compat.increment([counter for counter in counters if counter.device == device])


def _read_steps(states: list[dict[str, Any]]) -> list[int]:
    """With one wait for each device that holds counters."""
    steps = dict(enumerate(own["step"] for own in states))
    counters = {index: step for index, step in steps.items() if isinstance(step, Tensor)}
    for device in {counter.device for counter in counters.values()}:
        there = {index: counter for index, counter in counters.items() if counter.device == device}
        steps.update(zip(there, map(int, torch.stack(list(there.values())).tolist()), strict=True))
    return list(steps.values())


def _mean_squares(tables: list[Table], channel: Channel) -> dict[Table, Tensor]:
    """For tables cut into columns, each touched row's mean squared gradient over all its columns.

    The shards of a row band have the same touched rows, so they only need to swap their sums.
    """
    if not tables:
        return {}
    alike: dict[tuple[Any, ...], list[Table]] = {}  # the peers, then what makes their pieces fit in one tensor
    for table in tables:
        if table.plan and table.shard:
            band = [shard for shard in table.plan.shards if shard.rows == table.shard.rows]
            peers, widths = tuple(shard.rank for shard in band), tuple(len(shard.cols) for shard in band)
            alike.setdefault((peers, widths, table.dtype, table.plan.storage), []).append(table)
    outgoing: list[list[Tensor]] = [[] for _ in channel.mesh.ranks]
    sizes: list[list[int]] = [[] for _ in channel.mesh.ranks]
    counts: dict[Table, int] = {}
    for (peers, *_), members in alike.items():
        pieces = [gradient_values(table.local) for table in members]
        counts.update(zip(members, (piece.shape[0] for piece in pieces), strict=True))
        sums = join(pieces).to(torch.promote_types(pieces[0].dtype, torch.float32)).square().sum(1)
        for rank in peers:
            outgoing[rank].append(sums)
            sizes[rank] += (counts[table] for table in members)
    what = "the row norms of RowWiseAdagrad"
    headers = [_TouchedRowsHeader(own) for own in sizes]
    if channel.all_to_all_headers(what, headers) != headers:
        raise RuntimeError("The column shards of a table have gradients for different rows; did a hook edit only one?")
    expected = [[wire.TensorSpec(tuple(sums.shape), sums.dtype) for sums in message] for message in outgoing]
    incoming = [iter(message) for message in wire.all_to_all(channel, what, outgoing, expected)]
    squares: dict[Table, Tensor] = {}
    for (peers, widths, dtype, _), members in alike.items():
        means = torch.stack([next(incoming[rank]) for rank in peers]).sum(0).div_(sum(widths)).to(dtype)
        squares.update(zip(members, means.split_with_sizes([counts[table] for table in members]), strict=True))
    return squares
