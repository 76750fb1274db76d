"""A model's tables as a whole: taking them over, giving them places, and handing them back.

Note [A move is all or nothing]
New shards are filled beside the old ones, and the ranks meet before any lets the old ones go. A failure before that
makes every rank put the old ones back. `layout_number` counts the finished moves and is -1 during one, so a second
failure during the rollback, or one just after the meeting, shows as a number on which the ranks do not agree.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard import internals
from lightning_shard.optim.driver import Driver
from lightning_shard.plan.options import initializer
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.state.relocation import relocate
from lightning_shard.state.transfer import Move, transfer
from lightning_shard.tables import deferred
from lightning_shard.tables.banks import build_banks, caches_of, occupy
from lightning_shard.tables.channel import Channel
from lightning_shard.tables.modules import convert, find_tables, revert
from lightning_shard.tables.rounds import Exchange
from lightning_shard.tables.table import Table, constant, cut, read_shard, table_of

_ATTRIBUTE = "_sharded_tables"
_MOVING = -1


class ShardedModel:
    """Kept on the model, so that a later stage or another Trainer finds the tables as they are."""

    def __init__(self, model: nn.Module, tables: dict[str, Table], channel: Channel) -> None:
        self.model, self.tables = model, tables
        self.unsharded: dict[str, str] = {}
        self.exchange = Exchange(list(tables.values()), channel)
        self.plan: ShardingPlan | None = None
        self.layout_number = 0  # see Note [A move is all or nothing]
        self.fingerprint = ""  # of the settings that `plan` descends from
        self._recipes: dict[Table, deferred.Recipe] = {}

    @staticmethod
    def of(model: nn.Module | None) -> ShardedModel | None:
        return None if model is None else vars(model).get(_ATTRIBUTE)

    @classmethod
    def attach(cls, model: nn.Module, channel: Channel) -> ShardedModel:
        """Take over the model's tables, without allocating any. Calling it again changes nothing."""
        found, unsharded = find_tables(model)
        tables = {}
        for modules in found:
            table = table_of(next(iter(modules.values())).weight) or Table(modules)
            table.modules = modules
            tables[table.name] = table
            if table.plan is not None and table.exchange.channel.size != channel.size:
                raise RuntimeError(
                    f"Table '{table.name}' is sharded over {table.exchange.channel.size} ranks and this Trainer has "
                    f"{channel.size}. Call `strategy.unshard()` first, or go through a checkpoint."
                )
        self = cls.of(model)
        if self is None or self.tables != tables:
            self = vars(model)[_ATTRIBUTE] = cls(model, tables, channel)
        self.unsharded, self.exchange.channel, channel.serve = unsharded, channel, self.exchange.serve
        for table in tables.values():
            table.exchange = self.exchange
            if table_of(table.weight) is None and (recipe := deferred.recipe_of(table.modules[table.name])):
                deferred.swap_data(table.weight, constant(0, (table.rows, table.cols), table.dtype))
                self._recipes[table] = recipe
            convert(table)
        deferred.materialize(model)
        keys = [key for table in tables.values() for key in table.keys]
        setattr(model, internals.DDP_IGNORE, list(dict.fromkeys([*getattr(model, internals.DDP_IGNORE, ()), *keys])))
        return self

    def release(self) -> None:
        """Undo `attach` for tables that never got a place, after a failed set-up."""
        if self.plan is not None or any(table.plan is not None for table in self.tables.values()):
            return
        self._detach()
        for table, recipe in self._recipes.items():
            deferred.restore(table.weight, recipe)

    def _detach(self) -> None:
        keys = {key for table in self.tables.values() for key in table.keys}
        ignored = [key for key in getattr(self.model, internals.DDP_IGNORE) if key not in keys]
        setattr(self.model, internals.DDP_IGNORE, ignored)
        delattr(self.model, _ATTRIBUTE)
        for table in self.tables.values():
            revert(table)

    def place(self, plan: ShardingPlan, drivers: Sequence[Driver], directory: Path) -> int:
        """Give every table and its optimizer state the place that `plan` says. Returns the bytes that moved."""
        if any(table.storage == "disk" for table in plan.tables.values()):
            directory.mkdir(parents=True, exist_ok=True)
        targets = {table: plan.tables[name] for name, table in self.tables.items()}
        new = {table: target for table, target in targets.items() if table.plan is None}
        placed = {table: target for table, target in targets.items() if table not in new}
        self.check_layout()
        settled, self.layout_number, undo = self.layout_number, _MOVING, ExitStack()
        try:
            moved = relocate(placed, self.plan or plan, plan, drivers, self.exchange.channel, directory, undo)
            if new:
                self._place_first(new, drivers, directory)
        except BaseException:
            undo.close()
            self.layout_number = settled
            raise
        self.plan = plan
        self.exchange.forget()
        self.layout_number = settled + 1
        return moved

    def check_layout(self) -> None:
        """A collective. Refuses to go on with tables that a failed move left half in place."""
        numbers = self.exchange.channel.vote("the check that the tables are in place", self.layout_number)
        if _MOVING in numbers or len(set(numbers)) > 1:
            raise RuntimeError(
                "A reshard was cut short and could not be undone on every rank, so the tables are incomplete and "
                "cannot be saved or used. Build the model again and resume from a checkpoint."
            )

    def _place_first(self, targets: dict[Table, TablePlan], drivers: Sequence[Driver], directory: Path) -> None:
        channel = self.exchange.channel
        recipes = self._rank_zeros_recipes([table for table in targets if table.source is None])
        with channel.together("the tables to be allocated"):
            banks = build_banks(targets, channel, directory)
        for table, target in targets.items():
            whole, state = table.weight.data, [(driver, driver.state.arrays(table)) for driver in drivers]
            source, table.source = recipes.get(table) if table.source is None else table.source, None
            occupy(table, target, banks, channel)
            if source is None:  # rank 0's values win, as in DDP
                move = Move([_whole(table, 0)], whole, target.shards, table.weight.data)
                transfer(channel, f"the initial values of table '{table.name}'", [move])
            else:
                table.source = source
            rows, cols = (table.shard.rows, table.shard.cols) if table.shard else (range(0), range(table.cols))
            for driver, arrays in state:
                for name, array in arrays.items():
                    driver.state.of(table)[name] = cut(array, rows, cols)
        with channel.together("the tables to be filled"):
            for table in targets:
                if table.source is not None:
                    read_shard(table.source, table.weight.data, table.shard)
                table.source = None
        self._recipes.clear()

    def _rank_zeros_recipes(self, tables: list[Table]) -> dict[Table, deferred.Recipe]:
        own = {table.name: self._recipes[table] for table in tables if table in self._recipes}
        seed = int(torch.randint(2**31, (), device="cpu")) if own else 0
        recorded, seed = self.exchange.channel.broadcast("the tables' initial values", (own, seed))
        recipes = {}
        for table in tables:
            recipe, init = recorded.get(table.name), table.options.init
            if init is not None and recipe is None:
                warnings.warn(
                    f"Table '{table.name}' already has values, so its `init` option is not applied. Build the table "
                    "on the meta device or in `configure_model`.",
                    stacklevel=2,
                )
            elif init is not None:
                recipe = deferred.recipe_from(initializer(init), (table.rows, table.cols), table.padding_idx)
            if recipe is not None:
                recipes[table] = recipe.seeded(seed, table.name)
        return recipes

    def gather(self, ranks: Sequence[int]) -> dict[Table, Tensor]:
        """A collective. The whole tables, on CPU, for `ranks`; the others get empty ones."""
        channel, wholes, moves = self.exchange.channel, {}, []
        self.check_layout()
        for cache in caches_of(self.tables.values()):
            cache.write_back()
        for table in self.tables.values():
            assert table.plan is not None
            rows = table.rows if channel.rank in ranks else 0
            wholes[table] = torch.empty(rows, table.cols, dtype=table.dtype, device="cpu")
            moves.append(Move(table.plan.shards, table.weight.data, [_whole(table, r) for r in ranks], wholes[table]))
        transfer(channel, "the whole tables, which all ranks must gather", moves)
        return wholes

    def state_dict(self, tables: dict[Table, Any]) -> dict[str, Any]:
        """The model's state dict, with the given values in the place of the shards."""
        state = self.model.state_dict()
        shards = {table.weight.data_ptr(): table for table in tables if table.weight.numel()}
        for table, value in tables.items():
            state.update({key: value for key in table.keys if key in state})
        for key, value in state.items():
            if type(value) is Tensor and not value.is_sparse and value.data_ptr() in shards:
                raise RuntimeError(
                    f"The module's `state_dict` has a shard of table '{shards[value.data_ptr()].name}' under another "
                    f"name, '{key}'. Rename keys in `on_save_checkpoint` instead."
                )
        return state

    def unshard(self, ranks: Sequence[int]) -> None:
        wholes = self.gather(ranks)
        self._detach()
        for table, whole in wholes.items():
            table.weight.grad, table.weight.data = None, whole
            table.lanes, table.bank, table.home = [], None, whole
        self.exchange.forget()


def _whole(table: Table, rank: int) -> Shard:
    return Shard(rank, range(table.rows), range(table.cols))
