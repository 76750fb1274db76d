"""Giving a model's tables the places that a plan says, for the first time or again, and gathering them whole.

Note [A move is all or nothing]
New shards are filled beside the old ones, and the ranks exchange a header before any lets the old ones go. A failure
before that makes every rank put the old ones back. `layout_number` counts the finished moves and is -1 during one, so a
second failure during the rollback, or one just after the header, shows as a number on which the ranks do not agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from lightning_shard.comm.channel import Channel
from lightning_shard.nn.model import MOVING, ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.plan import progress
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.reshard.first_values import rank_zeros_recipes
from lightning_shard.reshard.offloaded import Vacancies, find_steppings
from lightning_shard.reshard.relocation import relocate
from lightning_shard.reshard.transfer import Move, transfer
from lightning_shard.store.build import build_stores
from lightning_shard.store.source import read_shard
from lightning_shard.store.table import Table
from lightning_shard.weight.showing import show_whole

GATHERING = "the whole tables, which all ranks must gather"


def place(sharded: ShardedModel, plan: ShardingPlan, adapters: Sequence[OptimizerAdapter], directory: Path) -> int:
    """A collective, for the tables and their optimizer state. Returns the bytes that moved."""
    if any(table.storage == "disk" for table in plan.tables.values()):
        directory.mkdir(parents=True, exist_ok=True)
    targets = {table: plan.tables[name] for name, table in sharded.tables.items()}
    new = {table: target for table, target in targets.items() if table.plan is None}
    placed = {table: target for table, target in targets.items() if table not in new}
    sharded.torn_ranks()  # raises if an earlier move was left half done
    sharded.engine.unsummed.build()  # while the slots that it names are still the tables'
    vacancies = Vacancies(placed, adapters)
    undo = ExitStack()
    settled = sharded.layout_number
    sharded.layout_number = MOVING
    try:
        moved = relocate(placed, sharded.plan or plan, plan, adapters, sharded.channel, directory, undo)
        if new:
            _place_first(sharded, new, plan, adapters, directory)
    except BaseException:
        undo.close()
        sharded.layout_number = settled
        raise
    for table in targets:
        show_whole(table)
    sharded.plan = plan
    sharded.engine.reset()
    sharded.layout_number = settled + 1
    vacancies.release()
    return moved


def _place_first(
    sharded: ShardedModel,
    targets: dict[Table, TablePlan],
    plan: ShardingPlan,
    adapters: Sequence[OptimizerAdapter],
    directory: Path,
) -> None:
    """Allocate the tables' first shards, and fill them from a checkpoint, a recipe or rank 0's values."""
    channel = sharded.channel
    unloaded = [table for table in targets if table.source is None]
    with channel.raising_on_all("the tables' initial values"):
        sharded.prepare_placing()
    for table in unloaded:
        table.check_initial_bookkeeping(channel)
    recipes = rank_zeros_recipes(sharded, unloaded)
    with channel.raising_on_all("the tables to be allocated"):
        stores = build_stores(targets, channel.mesh, directory, find_steppings(targets, plan, adapters))
    label = "Filling tables" if unloaded else "Loading tables"
    sizes = [(target, 2, table.stored_dtype.itemsize) for table, target in targets.items()]
    with progress.filling(label, sizes, channel.mesh.rank) as bar:
        for table, target in targets.items():
            whole = table.weight.data
            show_whole(table)
            if table.source is None:
                table.source = recipes.get(table)
            table.bind(target, stores, channel.mesh)
            if table.source is None:  # rank 0's values win, as in DDP
                move = Move([_whole(table, 0)], whole, target.shards, table.shard_for_write())
                transfer(channel, f"the initial values of table '{table.name}'", [move])
                bar.add(move.target.nbytes)
        with channel.raising_on_all("the tables to be filled"):
            for table in targets:
                if table.source is not None:
                    for part, rectangle in bar.stretches(table.shard_for_write(), table.shard):
                        read_shard(table.source, part, rectangle)
                table.source = None
            for table in targets:
                if table not in unloaded:
                    table.fill_bookkeeping()
    for table in unloaded:
        _spread_rank_zeros_bookkeeping(table, channel)
    sharded.recipes.clear()


def _spread_rank_zeros_bookkeeping(table: Table, channel: Channel) -> None:
    assert table.plan is not None
    wholes = table.take_initial_bookkeeping(channel)
    if wholes:
        source = [_whole(table, 0)]
        moves = [Move(source, wholes[name], table.plan.shards, own) for name, own in table.bookkeeping().items()]
        transfer(channel, f"the bookkeeping of table '{table.name}'", moves)


def gather(sharded: ShardedModel, ranks: Sequence[int]) -> dict[Table, dict[str, Tensor]]:
    """A collective. Each table's whole `arrays`, on CPU, for `ranks`; the others get empty ones."""
    channel = sharded.channel
    sharded.warn_if_torn()
    wholes: dict[Table, dict[str, Tensor]] = {}
    moves = []
    for table in sharded.tables.values():
        assert table.plan is not None
        rows = table.rows if channel.mesh.rank in ranks else 0
        targets = [_whole(table, rank) for rank in ranks]
        wholes[table] = {}
        for name, own in table.arrays().items():
            if own.dim() == 1:  # bookkeeping, with one value a row
                whole = torch.empty(rows, dtype=own.dtype, device="cpu")
            else:
                whole = torch.empty(rows, table.cols, dtype=table.dtype, device="cpu")
            wholes[table][name] = whole
            moves.append(Move(table.plan.shards, own, targets, whole))
    transfer(channel, GATHERING, moves)
    return wholes


def _whole(table: Table, rank: int) -> Shard:
    return Shard(rank, range(table.rows), range(table.cols))
