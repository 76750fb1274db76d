"""Resharding during a run: checking that all ranks ask for one possible move, and making it."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.sizes import format_size
from lightning_shard.reshard import planning
from lightning_shard.reshard.placement import place
from lightning_shard.reshard.relocation import check_room


@dataclass(frozen=True)
class ReshardResult:
    """What a reshard did. If `deferred`, nothing has moved yet: it waits for the next optimizer-step boundary."""

    bytes_moved: int  # between ranks, over all ranks
    seconds: float
    tables: tuple[str, ...]  # those whose placement changed
    deferred: bool = False


def changed_tables(old: ShardingPlan, new: ShardingPlan) -> tuple[str, ...]:
    return tuple(name for name, table in new.tables.items() if table != old.tables[name])


def checked_target(
    sharded: ShardedModel,
    base: ShardingPlan,
    tables: Mapping[str, Any] | ShardingPlan,
    adapters: Sequence[OptimizerAdapter],
) -> ShardingPlan:
    """A collective. Raises on every rank unless all ask for the same, possible move from `base`."""
    channel = sharded.channel
    with channel.raising_on_all("a reshard, which all ranks must ask for"):
        target = planning.retarget(sharded, base, tables, adapters)
        names = changed_tables(base, target)
        check_room(base, target, names)
    places = {f"the new place of table '{name}'": target.tables[name] for name in names}
    planning.require_agreement(channel, places)
    return target


def reshard(
    sharded: ShardedModel, target: ShardingPlan, adapters: Sequence[OptimizerAdapter], directory: Path
) -> ReshardResult:
    assert sharded.plan is not None
    names = changed_tables(sharded.plan, target)
    start = time.perf_counter()
    with torch.inference_mode(False), torch.no_grad():
        moved = place(sharded, target, adapters, directory)
    result = ReshardResult(moved, time.perf_counter() - start, names)
    if sharded.mesh.rank == 0:
        planning.log.info(
            f"Resharded {len(names)} of {len(target.tables)} tables: "
            f"moved {format_size(moved)} in {result.seconds:.3g} s."
        )
    return result
