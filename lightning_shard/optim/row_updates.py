"""Stepping only the rows that have a gradient, in an optimizer's place."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard import compat
from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.lookup.gradients import collect, gradient_values
from lightning_shard.optim.rules import Group, RowRule
from lightning_shard.optim.table_state import TableState
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import constant, join


def update_rows(optimizer: Optimizer, state: TableState, groups: Mapping[Table, Group], channel: Channel) -> None:
    """Step tables that have a gradient and a `RowRule`. Every rank passes the same tables."""
    rules = {table: cast("type[RowRule]", table.rule) for table in groups}
    _make_state(optimizer, state, groups, rules)
    _count_step(state, [table for table, rule in rules.items() if rule.counts_steps])
    steps = _read_steps(state, [table for table, rule in rules.items() if rule.reads_step(groups[table])])
    squares = _mean_squares([table for table, rule in rules.items() if rule.needs_whole_rows], channel)

    def alike(table: Table) -> tuple[int, int, int, int, bool]:
        """Tables that agree in this are stepped by one kernel call."""
        return id(state.blocks[table][0]), id(groups[table]), id(table.rule), steps.get(table, 1), table in squares

    local = sorted((table for table in groups if table.store is not None), key=lambda x: (alike(x), x.start))
    for (*_, step, is_split), members in groupby(local, key=alike):
        tables = list(members)
        first, block = tables[0], state.blocks[tables[0]][0]
        assert first.store is not None
        slots, gradients, *_ = collect(tables, block.span.start, first.store.device)
        if getattr(optimizer, "grad_scale", None) is not None:  # a fused optimizer unscales for itself
            gradients = gradients / optimizer.grad_scale.to(gradients.device)  # type: ignore[attr-defined]
        whole_rows = join([squares[table] for table in tables]) if is_split else None
        first.store.update_rows(
            rules[first].for_step(optimizer, groups[first], step), block, slots, gradients, whole_rows
        )


def _make_state(
    optimizer: Optimizer, state: TableState, groups: Mapping[Table, Group], rules: Mapping[Table, type[RowRule]]
) -> None:
    layouts: dict[tuple[int, type], dict[str, int]] = {}  # by group and rule
    loose = []
    for table, group in groups.items():
        if (key := (id(group), table.rule)) not in layouts:
            layouts[key] = rules[table].for_step(optimizer, group).state_layout
        if state.is_packed(table, layouts[key]):
            continue
        loose.append(table)
        for name, dimensions in layouts[key].items():
            start = group.get("initial_accumulator_value", 0)
            state.of(table).setdefault(name, constant(start, table.local_shape[:dimensions], table.weight.dtype))
        if rules[table].counts_steps:
            state.of(table).setdefault("step", _new_step_counter(optimizer, group, table.weight.device))
    if loose:
        state.pack(loose)


def _new_step_counter(optimizer: Optimizer, group: Group, device: torch.device) -> Tensor | int:
    """Of the kind that the optimizer itself would make."""
    if type(optimizer) is torch.optim.SparseAdam:
        return 0
    is_on_device = group.get("fused") or group.get("capturable")
    return torch.zeros((), dtype=torch.float32, device=device if is_on_device else "cpu")


def _count_step(state: TableState, tables: list[Table]) -> None:
    counters = []
    for own in map(state.of, tables):
        if isinstance(own["step"], Tensor):
            counters.append(own["step"])
        else:
            own["step"] += 1
    for device in {counter.device for counter in counters}:
        compat.increment([counter for counter in counters if counter.device == device])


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
    tables = [table for table in tables if len(table.bands) > 1]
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
    if list(channel.exchange_headers(what, sizes)) != sizes:
        raise RuntimeError("The column shards of a table have gradients for different rows; did a hook edit only one?")
    expected = [[wire.TensorSpec(tuple(sums.shape), sums.dtype) for sums in message] for message in outgoing]
    incoming = [iter(message) for message in wire.all_to_all(channel, what, outgoing, expected)]
    squares: dict[Table, Tensor] = {}
    for (peers, widths, dtype, _), members in alike.items():
        means = torch.stack([next(incoming[rank]) for rank in peers]).sum(0).div_(sum(widths)).to(dtype)
        squares.update(zip(members, means.split_with_sizes([counts[table] for table in members]), strict=True))
    return squares
