"""Stepping only the rows that have a gradient, in an optimizer's place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard import compat
from lightning_shard.comm.channel import Channel
from lightning_shard.optim.known import Group
from lightning_shard.optim.row_norms import mean_squares
from lightning_shard.optim.rules import RowRule
from lightning_shard.optim.table_state import Entries, TableState
from lightning_shard.store.base import StateBlock
from lightning_shard.store.gradients import collect
from lightning_shard.store.kernels.noise import StoreNoise
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import constant, join
from lightning_shard.weight.remote.service import engine_of


class _Batch(NamedTuple):
    """What the tables that one kernel call steps have in common."""

    block: StateBlock
    group_id: int
    rule: type[RowRule]
    step: int
    needs_row_norms: bool  # the rule needs whole rows, and the table is cut into columns


def update_rows(optimizer: Optimizer, state: TableState, groups: Mapping[Table, Group], channel: Channel) -> None:
    """Step tables that have a gradient and a `RowRule`. Every rank passes the same tables."""
    seeds = {table: table.seeds.next() for table in groups if table.codec.rounds}
    batches, column_sharded = _begin_step(optimizer, state, groups)

    # Mostly the kernel sums the gradients as they arrived: see Note [Gradients are built on demand].
    unsummed = engine_of(next(iter(groups))).unsummed
    grad_scale = getattr(optimizer, "grad_scale", None)  # a GradScaler leaves the unscaling to a fused optimizer
    if column_sharded or grad_scale is not None or not all(map(unsummed.suits, batches.values())):
        unsummed.build()
    row_norms = mean_squares(column_sharded, channel) if column_sharded else {}

    for batch, tables in batches.items():
        first = tables[0]
        store = first.store
        assert store is not None
        rule = batch.rule.for_step(optimizer, groups[first], batch.step)
        arrived = unsummed.stores.get(store)
        if arrived is not None:
            terms = arrived.gradients
            if store.kind.codec.rounds:
                terms = terms._replace(noise=_noise_at(terms.slots, tables, seeds))
            store.sum_and_update(rule, batch.block, terms, arrived.scale, arrived.padding)
            continue
        summed = collect(tables, batch.block.span.start, store.device)
        gradients = summed.rows
        if grad_scale is not None:
            gradients = gradients / grad_scale.to(gradients.device)
        squares = noise = None
        if batch.needs_row_norms:
            squares = join([row_norms[table] for table in tables])
        if store.kind.codec.rounds:
            noise = _noise_at(summed.slots + batch.block.span.start, tables, seeds)
        store.update_rows(rule, batch.block, summed.slots, gradients, squares, noise)


def _noise_at(slots: Tensor, tables: list[Table], seeds: Mapping[Table, int]) -> StoreNoise:
    """The noise that rounds these slots of half-size tables, which are in slot order."""
    return StoreNoise.of([(table.start, table.shard, seeds[table]) for table in tables if table.shard], slots)


def _begin_step(
    optimizer: Optimizer, state: TableState, groups: Mapping[Table, Group]
) -> tuple[dict[_Batch, list[Table]], list[Table]]:
    """Make the tables' state and count the step.

    Returns the tables that this rank has rows of, in batches, and all the tables that need their rows' norms.
    """
    alike: dict[tuple[int, type], list[Table]] = defaultdict(list)  # by group and rule
    for table, group in groups.items():
        alike[id(group), table.rule].append(table)

    batches: dict[tuple[Any, ...], list[Table]] = defaultdict(list)  # by the fields of a `_Batch`
    column_sharded = []
    for (group_id, rule), tables in alike.items():
        assert issubclass(rule, RowRule)
        group = groups[tables[0]]
        entries = _make_state(optimizer, state, tables, group, rule)
        if rule.counts_steps:
            _count_step(entries)
        steps = _read_steps(entries) if rule.reads_step(group) else [1] * len(tables)
        for table, step in zip(tables, steps, strict=True):
            needs_row_norms = rule.needs_whole_rows and len(table.bands) > 1
            if needs_row_norms:
                column_sharded.append(table)
            if table.store is not None:
                block, _ = state.blocks[table]
                batches[block, group_id, rule, step, needs_row_norms].append(table)
    in_slot_order = {_Batch(*fields): sorted(tables, key=attrgetter("start")) for fields, tables in batches.items()}
    return in_slot_order, column_sharded


def _make_state(
    optimizer: Optimizer, state: TableState, tables: list[Table], group: Group, rule: type[RowRule]
) -> list[Entries]:
    """Give the tables the state that the optimizer would make. Returns each one's entries in `optimizer.state`."""
    layout = rule.for_step(optimizer, group).state_layout
    entries_by_table = [optimizer.state[table.weight] for table in tables]
    unpacked = []
    for table, entries in zip(tables, entries_by_table, strict=True):
        if state.is_packed(table, entries, layout):
            continue
        unpacked.append(table)
        start = group.get("initial_accumulator_value", 0)
        for name, dimensions in layout.items():
            shape = (table.rows, table.cols)[:dimensions]
            entries.setdefault(name, constant(start, shape, table.held_dtype))
        if rule.counts_steps:
            entries.setdefault("step", _new_step_counter(optimizer))
    if unpacked:
        state.pack({table: state.loose(table, layout) for table in unpacked})
    return entries_by_table


def _new_step_counter(optimizer: Optimizer) -> Tensor | int:
    """Of the kind that the optimizer itself would make."""
    if type(optimizer) is torch.optim.SparseAdam:
        return 0
    return torch.zeros((), dtype=torch.float32, device="cpu")


def _count_step(entries_by_table: list[Entries]) -> None:
    """The counters stay on the host, where reading them takes no wait. `fit_to_shard` moves them for a fused step."""
    counters = []
    for entries in entries_by_table:
        step = entries["step"]
        if not isinstance(step, Tensor) or not step.is_floating_point():
            entries["step"] += 1
            continue
        if not step.is_cpu:
            step = entries["step"] = step.cpu()
        counters.append(step)
    if counters:
        compat.increment(counters)


def _read_steps(entries_by_table: list[Entries]) -> list[int]:
    steps = [entries["step"] for entries in entries_by_table]
    if all([isinstance(step, Tensor) for step in steps]):
        steps = list(torch.stack(steps).numpy())
    return list(map(int, steps))
