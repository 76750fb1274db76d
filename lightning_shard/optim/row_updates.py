"""Stepping only the rows that have a gradient, in an optimizer's place."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard import internals
from lightning_shard.optim.rules import Group, first_step_count, make_rule, state_dimensions
from lightning_shard.optim.table_state import TableState
from lightning_shard.tables import wire
from lightning_shard.tables.arrays import join
from lightning_shard.tables.channel import Channel
from lightning_shard.tables.gradients import collect, gradient_values
from lightning_shard.tables.table import Table, constant


def update_rows(optimizer: Optimizer, state: TableState, groups: Mapping[Table, Group], channel: Channel) -> None:
    """Step tables that have a gradient and a touched-rows rule. Every rank passes the same tables."""
    _make_state(optimizer, state, groups)
    counted = [table for table in groups if table.rule in ("adagrad", "adam")]
    _count_step(state, counted)
    steps = _read_steps(state, [table for table in counted if table.rule == "adam" or groups[table].get("lr_decay")])
    squares = _mean_squares([table for table in groups if table.rule == "row_wise_adagrad"], channel)

    def alike(table: Table) -> tuple[int, int, str, int, bool]:
        return id(state.homes[table][0]), id(groups[table]), table.rule, steps.get(table, 1), table in squares

    local = sorted((table for table in groups if table.bank is not None), key=lambda table: (alike(table), table.start))
    for (_, _, name, step, is_split), members in groupby(local, key=alike):
        tables = list(members)
        bank, block, group = tables[0].bank, state.homes[tables[0]][0], groups[tables[0]]
        assert bank is not None
        slots, gradients, *_ = collect(tables, block.span.start, bank.device)
        if getattr(optimizer, "grad_scale", None) is not None:  # a fused optimizer unscales for itself
            gradients = gradients / optimizer.grad_scale.to(gradients.device)  # type: ignore[attr-defined]
        arrays = [block.arrays[key] for key in state_dimensions(name, group)]
        whole_rows = join([squares[table] for table in tables]) if is_split else None
        bank.update(make_rule(optimizer, group, name, step), block.span, arrays, slots, gradients, whole_rows)


def _make_state(optimizer: Optimizer, state: TableState, groups: Mapping[Table, Group]) -> None:
    loose = [t for t, group in groups.items() if not state.is_packed(t, state_dimensions(t.rule, group))]
    for table in loose:
        group, weight = groups[table], table.weight
        for name, dimensions in state_dimensions(table.rule, group).items():
            start = group.get("initial_accumulator_value", 0)
            state.of(table).setdefault(name, constant(start, table.local_shape[:dimensions], weight.dtype))
        if table.rule in ("adagrad", "adam"):
            state.of(table).setdefault("step", first_step_count(optimizer, group, weight.device))
    if loose:
        state.pack(loose)


def _count_step(state: TableState, tables: list[Table]) -> None:
    counters = []
    for own in map(state.of, tables):
        if isinstance(own["step"], Tensor):
            counters.append(own["step"])
        else:
            own["step"] += 1
    for device in {counter.device for counter in counters}:
        internals.increment([counter for counter in counters if counter.device == device])


def _read_steps(state: TableState, tables: list[Table]) -> dict[Table, int]:
    """With one wait for each device that holds counters."""
    steps = {table: state.of(table)["step"] for table in tables}
    counters = {table: step for table, step in steps.items() if isinstance(step, Tensor)}
    for device in {counter.device for counter in counters.values()}:
        there = {table: counter for table, counter in counters.items() if counter.device == device}
        steps.update(zip(there, map(int, torch.stack(list(there.values())).tolist()), strict=True))
    return steps


def _mean_squares(tables: list[Table], channel: Channel) -> dict[Table, Tensor]:
    """For tables cut into columns, each touched row's mean squared gradient over all its columns.

    The shards of a row band have the same touched rows, so they only need to swap their sums.
    """
    tables = [table for table in tables if len(table.lanes) > 1]
    if not tables:
        return {}
    alike: dict[tuple[Any, ...], list[Table]] = {}  # the peers, then what makes their pieces fit in one tensor
    for table in tables:
        if table.plan and table.shard:
            band = [shard for shard in table.plan.shards if shard.rows == table.shard.rows]
            peers, widths = tuple(shard.rank for shard in band), tuple(len(shard.cols) for shard in band)
            alike.setdefault((peers, widths, table.dtype, table.plan.storage), []).append(table)
    outgoing: list[list[Tensor]] = [[] for _ in range(channel.size)]
    sizes: list[list[int]] = [[] for _ in range(channel.size)]
    counts: dict[Table, int] = {}
    for (peers, *_), members in alike.items():
        pieces = [gradient_values(table.weight) for table in members]
        counts.update(zip(members, (piece.shape[0] for piece in pieces), strict=True))
        sums = join(pieces).to(torch.promote_types(pieces[0].dtype, torch.float32)).square().sum(1)
        for rank in peers:
            outgoing[rank].append(sums)
            sizes[rank] += (counts[table] for table in members)
    what = "the row norms of RowWiseAdagrad"
    if list(channel.meet(what, sizes)) != sizes:
        raise RuntimeError("The column shards of a table have gradients for different rows; did a hook edit only one?")
    expected = [[wire.Expected(tuple(sums.shape), sums.dtype) for sums in message] for message in outgoing]
    incoming = [iter(message) for message in wire.all_to_all(channel, what, outgoing, expected)]
    squares: dict[Table, Tensor] = {}
    for (peers, widths, dtype, _), members in alike.items():
        means = torch.stack([next(incoming[rank]) for rank in peers]).sum(0).div_(sum(widths)).to(dtype)
        squares.update(zip(members, means.split_with_sizes([counts[table] for table in members]), strict=True))
    return squares
