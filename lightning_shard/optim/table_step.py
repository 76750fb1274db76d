"""Getting an optimizer's tables ready for its step. `OptimizerAdapter` calls these, in this order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_shard import compat
from lightning_shard.kinds import by_kind
from lightning_shard.optim.known import Group
from lightning_shard.optim.rules import rules_for
from lightning_shard.optim.table_state import TableState
from lightning_shard.phase import Phase
from lightning_shard.store.table import Table
from lightning_shard.weight.gradients import keep_stray_gradient
from lightning_shard.weight.remote.nodes import is_stepped
from lightning_shard.weight.remote.service import engine_of, service_of


class SteppedTables(NamedTuple):
    """The tables that have a gradient."""

    by_rows: dict[Table, Group]  # a `RowRule` steps their used rows
    by_optimizer: list[Table]  # the optimizer steps all their rows


def finish_reads(groups: Mapping[Table, Group]) -> None:
    """A collective. Complete all that needs the tables' values from before the step."""
    service = service_of(next(iter(groups)))
    if Phase.SHARDS in service.engine.phases:
        raise RuntimeError("An optimizer cannot step inside `local_shards()`. End that `with` block first.")
    service.engine.flush()  # a step that Lightning does not know of may find queued lookups
    service.prepare_change("the optimizer's step", is_stepped)
    with compat.plain_torch_functions():
        for table in service.engine.replicated_tables:
            if table.weight.grad is not None:
                keep_stray_gradient(table)


def let_rows_change(tables: Sequence[Table], groups: Mapping[Table, Group], state: TableState) -> None:
    """For tables whose rows are not fixed. Keyed tables admit and evict their keys here."""
    state.pack_loose(tables)
    for kind, own in by_kind(tables).items():
        kind.before_step({table: groups[table] for table in own}, state)


def sort_by_rule(optimizer: Optimizer, groups: Mapping[Table, Group]) -> SteppedTables:
    """Give each table the rule for its group's present settings."""
    stepped = SteppedTables({}, [])
    for table, rule in zip(groups, rules_for(optimizer, groups), strict=True):
        table.rule = rule
        table.gradient.mark_stepped()
        if rule.needs_dense_gradient and table.gradient.is_unsummed:
            engine_of(table).unsummed.build()
        if not table.gradient.exists:
            continue
        if rule.needs_dense_gradient:
            stepped.by_optimizer.append(table)
        else:
            stepped.by_rows[table] = groups[table]
    return stepped


def fit_to_shard(optimizer: Optimizer, table: Table, group: Group) -> None:
    """Before a known optimizer steps the shard: make the gradient dense, and move scalars to the shard's device."""
    gradient = table.gradient.value
    if gradient is not None and gradient.is_sparse:
        table.gradient.value = gradient.to_dense()

    device = table.shard_for_write().device
    state = optimizer.state.get(table.weight, {})
    counts_on_device = group.get("fused") or group.get("capturable")
    if counts_on_device and isinstance(state.get("step"), Tensor):
        state["step"] = state["step"].to(device)  # it was made before the table had a place, or the table moved
    if device.type == "cpu":
        for name in ("grad_scale", "found_inf"):  # a fused optimizer would copy these to the host without waiting
            value = getattr(optimizer, name, None)
            if isinstance(value, Tensor):
                setattr(optimizer, name, value.cpu())
