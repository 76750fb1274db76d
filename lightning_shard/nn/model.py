"""A model's tables as a whole: taking them over, knowing whether they are intact, and handing them back."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.comm.channel import Channel
from lightning_shard.lookup.engine import LookupEngine, engine_of
from lightning_shard.nn import deferred, table_configs
from lightning_shard.nn.conversion import convert, revert
from lightning_shard.nn.discovery import find_tables
from lightning_shard.nn.keyed.base import KeyedModule
from lightning_shard.nn.view.copies import make_real
from lightning_shard.nn.view.showing import WeightClasses
from lightning_shard.phase import Phases
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.remote.service import Service
from lightning_shard.store.kernels.half import NoiseSeeds
from lightning_shard.store.keyed.table import KeyedTable
from lightning_shard.store.table import Table, table_of
from lightning_shard.tensors.arrays import constant
from lightning_shard.tensors.wrappers import guard_data_assignment

_ATTRIBUTE = "_sharded_tables"
MOVING = -1  # as a `layout_number`


class _IgnoredByDdp(list[str]):
    """The names that DDP leaves alone. A copy of the model has no tables, so a copy of this has only the user's."""

    def __init__(self, users: Iterable[str], tables: Iterable[str]) -> None:
        self.users = list(users)
        super().__init__(dict.fromkeys([*self.users, *tables]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self.users,)


class ShardedModel:
    """Kept on the model, so that a later stage or another Trainer finds the tables as they are."""

    def __init__(self, model: nn.Module, tables: dict[str, Table], channel: Channel, phases: Phases) -> None:
        self.model, self.tables = model, tables
        self.unsharded: dict[str, str] = {}  # the tables left with DDP, and why
        self.engine = LookupEngine(list(tables.values()), channel, phases)
        self.service = Service(self.engine)
        self.service.arrays.dense_parameters = lambda: dict(model.named_parameters())
        self.plan: ShardingPlan | None = None
        self.fingerprint = ""  # of the settings that `plan` descends from
        self.recipes: dict[Table, deferred.Recipe] = {}  # of the tables that have no values yet
        self.layout_number = 0  # see Note [A move is all or nothing]
        self.forget_updates()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of the model is a plain one."""
        return type(None), ()

    @staticmethod
    def of(model: nn.Module | None) -> ShardedModel | None:
        return None if model is None else vars(model).get(_ATTRIBUTE)

    @classmethod
    def attach(cls, model: nn.Module, channel: Channel, phases: Phases) -> ShardedModel:
        """Take over the model's tables, without allocating any. Calling it again changes nothing."""
        guard_data_assignment()
        make_real(model)
        table_configs.record_initializers(model)
        found, unsharded = find_tables(model)
        new = [module for modules, _ in found for module in modules.values() if table_of(module.weight) is None]
        for module in new:  # from here on it records what a parent's `reset_parameters` does to it
            deferred.recipe_of(module)
        deferred.materialize(model, {module for modules, _ in found for module in modules.values()})
        tables = {}
        for modules, tied in found:
            first = next(iter(modules.values()))
            table = table_of(first.weight) or (KeyedTable if isinstance(first, KeyedModule) else Table)(modules)
            table.modules, table.tied = modules, tied
            tables[table.name] = table
            if table.plan is not None and (size := engine_of(table).channel.size) != channel.size:
                raise RuntimeError(
                    f"Table '{table.name}' is sharded over {size} ranks and this Trainer has {channel.size}. "
                    "Call `strategy.unshard()` first, or go through a checkpoint."
                )
        self = cls.of(model)
        if self is None or self.tables != tables:
            self = vars(model)[_ATTRIBUTE] = cls(model, tables, channel, phases)
        self.unsharded = unsharded
        for table in tables.values():
            if table_of(table.weight) is None and (recipe := deferred.recipe_of(table.modules[table.name])):
                deferred.swap_data(table.weight, constant(0, (table.rows, table.cols), table.dtype))
                self.recipes[table] = recipe
            table.mark()
        self.connect(channel, phases)
        convert(model)
        keys = [key for table in tables.values() for key in table.keys]
        users = [key for key in getattr(model, compat.DDP_IGNORE, ()) if key not in keys]
        setattr(model, compat.DDP_IGNORE, _IgnoredByDdp(users, keys))
        return self

    def connect(self, channel: Channel, phases: Phases) -> None:
        """To one runtime, which the model does not keep alive."""
        self.engine.connect(channel, phases)
        self.service.connect(channel)
        phases.on_change = WeightClasses(self.engine)
        phases.on_change()

    def release(self) -> None:
        """Undo `attach` for tables that never got a place, after a failed set-up."""
        if self.plan is None and all(table.plan is None for table in self.tables.values()):
            self.detach({})
            for table, recipe in self.recipes.items():
                deferred.restore(table.weight, recipe)

    def detach(self, wholes: Mapping[Table, Mapping[str, Tensor]]) -> None:
        """Make the model plain again, with these values."""
        keys = {key for table in self.tables.values() for key in table.keys}
        setattr(self.model, compat.DDP_IGNORE, [k for k in getattr(self.model, compat.DDP_IGNORE) if k not in keys])
        delattr(self.model, _ATTRIBUTE)
        revert(self.model)
        for table in self.tables.values():
            table.unmark()
        self.engine.disconnect()
        for table, whole in wholes.items():
            table.unbind(whole)

    def forget_updates(self) -> None:
        """Take the present weights for a consistent start. See Note [A checkpoint holds one whole step]."""
        self.updates = 0  # optimizer steps that this rank has applied
        self.is_half_updated = False  # a failure cut one short
        for name, table in self.tables.items():  # the module's count of steps is one that checkpoints restore
            table.seeds = NoiseSeeds(name, partial(getattr, self.model, "global_step", 0))

    def torn_ranks(self) -> list[int]:
        """A collective. The ranks that a failure left ahead of the others. Raises if a move left tables unfilled."""
        channel, own = self.engine.channel, [self.layout_number, self.updates, self.is_half_updated]
        heard = channel.exchange_headers("the check that the tables are intact", [own] * channel.size)
        layouts, updates, halves = zip(*heard, strict=True)
        if MOVING in layouts or len(set(layouts)) > 1:
            raise RuntimeError(
                "A reshard was cut short and could not be undone on every rank, so the tables are incomplete and "
                "cannot be saved or used. Build the model again and resume from a checkpoint."
            )
        return [rank for rank in range(channel.size) if halves[rank] or updates[rank] > min(updates)]

    def warn_if_torn(self) -> None:
        """A collective. Warns if a failure interrupted an optimizer step; only saving is then refused."""
        if ranks := self.torn_ranks():
            warnings.warn(
                f"A failure left ranks {ranks} partway through an optimizer step, so some rows are one step ahead of "
                "the others. For exact weights, resume from a checkpoint.",
                stacklevel=2,
            )

    def state_dict(self, tables: Mapping[Table, Mapping[str, Any]]) -> dict[str, Any]:
        """The model's state dict, with the given values in the place of each table's `arrays`."""
        state = self.model.state_dict()
        shards = {table.weight.data_ptr(): table for table in tables if table.weight.numel()}
        for table, arrays in tables.items():
            state.update({key: value for name, value in arrays.items() for key in table.keys_of(name) if key in state})
        for key, value in state.items():
            if type(value) is Tensor and not value.is_sparse and value.data_ptr() in shards:
                raise RuntimeError(
                    f"The module's `state_dict` has a shard of table '{shards[value.data_ptr()].name}' under another "
                    f"name, '{key}'. Rename keys in `on_save_checkpoint` instead."
                )
        return state
