"""A model's tables as a whole: taking them over, knowing whether they are intact, and handing them back."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, SupportsIndex

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_shard import compat, deferred
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.comm.standby import StandbyChannel
from lightning_shard.fsdp.blocks import DenseBlocks
from lightning_shard.fsdp.choice import ShardDense
from lightning_shard.fsdp.sharding import BlockSharder
from lightning_shard.lookup.engine import LookupEngine
from lightning_shard.nn import table_configs
from lightning_shard.nn.conversion import convert, revert
from lightning_shard.nn.discovery import Found, check_dtensors, find_tables
from lightning_shard.nn.kind import TableKind
from lightning_shard.phase import Phases
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.store.table import Table, table_of
from lightning_shard.tensors.arrays import constant
from lightning_shard.tensors.wrappers import guard_data_assignment
from lightning_shard.weight.copies import keep_values, keep_views, make_real, move_views
from lightning_shard.weight.remote.service import Service, service_of
from lightning_shard.weight.showing import show_plain

_ATTRIBUTE = "_sharded_tables"
_TAKING_OVER = "the tables to be taken over"
MOVING = -1  # the `layout_number` while tables are being moved


class _ProgressHeader(NamedTuple):
    layout_number: int
    updates: int
    is_partly_updated: bool


class _IgnoredByDdp(list[str]):
    """The names that DDP leaves alone. A copy of the model has no tables, so a copy of this has only the user's."""

    def __init__(self, users: Iterable[str], ours: Sequence[str]) -> None:
        self.users = list(users)
        self.ours = set(ours)
        super().__init__(dict.fromkeys([*self.users, *ours]))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return list, (self.users,)


class _Run(NamedTuple):
    channel: Channel
    phases: Phases


class ShardedModel:
    """Kept on the model, so that a later stage or another Trainer finds the tables as they are."""

    def __init__(self, model: nn.Module, tables: dict[str, Table], channel: Channel, phases: Phases) -> None:
        self.model = model
        self.tables = tables
        self.unsharded: dict[str, str] = {}  # the tables left with DDP, and why
        self.engine = LookupEngine(list(tables.values()), channel, phases)
        self.service = Service(self.engine)
        self.service.arrays.dense_parameters = lambda: dict(model.named_parameters())
        self.blocks = DenseBlocks(model, self.engine)
        self.plan: ShardingPlan | None = None
        self.fingerprint = ""  # of the settings that `plan` descends from
        self.recipes: dict[Table, deferred.Recipe] = {}  # of the tables that have no values yet
        self._standby: StandbyChannel | None = None
        self._run = _Run(channel, phases)  # the latest
        self.layout_number = 0  # see Note [A move is all or nothing]
        self.forget_updates()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """A copy of the model is a plain one."""
        return type(None), ()

    @property
    def channel(self) -> Channel:
        """The run's or, between runs, the one that a thread answers on."""
        return self.engine.channel

    @property
    def mesh(self) -> Mesh:
        return self.engine.channel.mesh

    @staticmethod
    def of(model: nn.Module | None) -> ShardedModel | None:
        return None if model is None else vars(model).get(_ATTRIBUTE)

    @classmethod
    def attach(
        cls,
        model: nn.Module,
        kinds: Sequence[TableKind],
        channel: Channel,
        phases: Phases,
        shard_dense: ShardDense = False,
    ) -> ShardedModel:
        """Take over the model's blocks, and its tables without allocating any. Calling it again changes nothing."""
        guard_data_assignment()
        check_dtensors(model, kinds, channel.mesh.size)
        make_real(model)
        table_configs.record_initializers(model)
        found, unsharded = find_tables(model, kinds)
        sharded = cls.of(model)
        if sharded is not None and sharded.blocks:
            shard_dense = False  # an earlier run's blocks stay as they are
        _build_all_but_tables(model, found, shard_dense, channel)
        tables = _tables_for(found, channel.mesh)
        if sharded is None or sharded.tables != tables:
            # Tensors derived from tables that already have a place must outlive the service that made them.
            earlier = dict.fromkeys(service_of(table) for table in tables.values() if table.plan is not None)
            for service in earlier:
                keep_values(service)
            channel.exchange_headers(_TAKING_OVER)  # no rank is still reading through the earlier service
            if sharded is not None:
                sharded.blocks.close()
            sharded = cls(model, tables, channel, phases)
            vars(model)[_ATTRIBUTE] = sharded
            for service in earlier:
                move_views(service)
        if not sharded.blocks.are_current():
            sharded.blocks.close()
            sharded.blocks = DenseBlocks(model, sharded.engine)
        sharded.unsharded = unsharded
        for table in tables.values():
            table.mark()
        sharded.take_over(channel, phases)
        convert(model, kinds)
        keys, users_keys = sharded._keys_ignored_by_ddp()
        setattr(model, compat.DDP_IGNORE, _IgnoredByDdp(users_keys, keys))
        return sharded

    def _keys_ignored_by_ddp(self) -> tuple[list[str], list[str]]:
        """The names of the tables' and the blocks' tensors, and the others that the user has told DDP to ignore."""
        keys = [key for table in self.tables.values() for key in table.keys]
        parameters = self.model.named_parameters(remove_duplicate=False)
        keys += [key for key, parameter in parameters if isinstance(parameter, DTensor)]
        ignored = getattr(self.model, compat.DDP_IGNORE, ())
        if isinstance(ignored, _IgnoredByDdp):
            ignored = [key for key in ignored if key not in ignored.ours]
        return keys, [key for key in ignored if key not in keys]

    def take_over(self, channel: Channel, phases: Phases) -> None:
        """A collective. The tables then use a run's channel and phases, until `stand_by`."""
        arrays = self.service.arrays
        with self._excluding_other_threads():
            arrays.count = max(channel.all_gather_int(_TAKING_OVER, arrays.count))  # a failure may have left one ahead
            if channel.mesh.size > 1 and (self._standby is None or not self._standby.is_for(channel)):
                self._standby = StandbyChannel(channel)
            self._run = _Run(channel, phases)
            self.connect(channel, phases)

    def _excluding_other_threads(self) -> AbstractContextManager[object]:
        return nullcontext() if self._standby is None else self._standby.excluding_other_threads()

    def _pausing_answers(self) -> AbstractContextManager[object]:
        return nullcontext() if self._standby is None else self._standby.pausing_answers()

    def connect(self, channel: Channel, phases: Phases) -> None:
        """Send lookups and requests over this channel. The model does not keep the channel's runtime alive."""
        with self._pausing_answers():
            self.engine.connect(channel, phases)
            self.service.connect(channel)
            self.blocks.connect(channel)
            channel.thread = threading.get_ident()
        if self._standby is not None:
            self._standby.is_open = channel is self._standby

    def stand_by(self, phases: Phases) -> None:
        """After a run, or a collective call that follows one. See Note [Answering between runs]."""
        self.engine.unsummed.build()
        for table in self.tables.values():
            table.shard_for_read()  # no cache then has rows to write back, which two threads could try at once
        self.connect(self._standby or self._run.channel, phases)

    @contextmanager
    def together(self, point: str) -> Iterator[None]:
        """Around a collective call that may come after the Trainer has returned."""
        if not self.engine.channel.is_standby:
            yield
            return
        with self._excluding_other_threads():
            self._run.channel.exchange_headers(point)
            self.connect(self._run.channel, self.engine.phases)
            try:
                yield
            finally:
                if ShardedModel.of(self.model) is self:
                    self.stand_by(self.engine.phases)

    def prepare_placing(self) -> None:
        """Take the recipes of the tables that have no values yet. Their weights stand in for them until `release`."""
        for table in self.tables.values():
            if table.plan is not None:
                continue
            if table.weight.shape != (table.rows, table.cols):
                raise ValueError(f"Table '{table.name}' was resized after `configure_model`. Resize it there.")
            recipe = deferred.recipe_of(table.first)
            if recipe is not None:
                deferred.swap_data(table.weight, constant(0, (table.rows, table.cols), table.dtype))
                self.recipes[table] = recipe

    def release(self) -> None:
        """At the end of a run. After a failed set-up, it undoes `attach` for the tables that never got a place."""
        self.blocks.reset()
        if self.plan is None and all(table.plan is None for table in self.tables.values()):
            self.detach({})
            for table, recipe in self.recipes.items():
                deferred.restore(table.weight, recipe)

    def detach(self, wholes: Mapping[Table, Mapping[str, Tensor]]) -> None:
        """Make the model plain again, with these values."""
        _, users_keys = self._keys_ignored_by_ddp()
        setattr(self.model, compat.DDP_IGNORE, users_keys)
        delattr(self.model, _ATTRIBUTE)
        self.blocks.close()
        revert(self.model)
        for table in self.tables.values():
            for module in table.modules.values():  # which may have been taken out of the model
                revert(module)
            table.unmark()
        for table, whole in wholes.items():
            table.unbind(whole)
            show_plain(table)
        keep_views(self.service)
        self.service.close()
        if self._standby is not None:
            self._standby.retire()

    def forget_updates(self) -> None:
        """Take the present weights for a consistent start. See Note [A checkpoint holds one whole step]."""
        self.updates = 0  # optimizer steps that this rank has applied
        self.is_partly_updated = False  # a failure cut one short
        read_step = partial(getattr, self.model, "global_step", 0)  # unlike `updates`, checkpoints restore it
        for table in self.tables.values():
            table.restart_noise(read_step)

    def torn_ranks(self) -> list[int]:
        """A collective. The ranks that a failure left ahead of the others. Raises if a move left tables unfilled."""
        own = _ProgressHeader(self.layout_number, self.updates, self.is_partly_updated)
        headers = self.channel.all_gather_headers("the check that the tables are intact", own)
        layouts = {header.layout_number for header in headers}
        if MOVING in layouts or len(layouts) > 1:
            raise RuntimeError(
                "A reshard was cut short and could not be undone on every rank, so the tables are incomplete and "
                "cannot be saved or used. Build the model again and resume from a checkpoint."
            )
        fewest = min(header.updates for header in headers)
        return [rank for rank, header in enumerate(headers) if header.is_partly_updated or header.updates > fewest]

    def warn_if_torn(self) -> None:
        """A collective. Warns if a failure interrupted an optimizer step; only saving is then refused."""
        ranks = self.torn_ranks()
        if ranks:
            warnings.warn(
                f"A failure left ranks {ranks} partway through an optimizer step, so some rows are one step ahead of "
                "the others. For exact weights, resume from a checkpoint.",
                stacklevel=2,
            )


def _build_all_but_tables(model: nn.Module, found: Sequence[Found], shard_dense: ShardDense, channel: Channel) -> None:
    """A collective. Give values to the model's other meta and deferred tensors, and shard its blocks."""
    modules = [module for table in found for module in table.modules.values()]
    new = [module for module in modules if table_of(module.weight) is None]
    deferred.defer_meta_tables(new)  # first, so that they record what a parent's `reset_parameters` does to them
    for module in new:
        deferred.recipe_of(module)  # which builds a weight that no recipe can describe
    sharder = BlockSharder(model, shard_dense, modules, channel)
    deferred.materialize(model, set(modules), sharder.on_built)


def _tables_for(found: Sequence[Found], mesh: Mesh) -> dict[str, Table]:
    """By name. A weight that already belongs to a table keeps that table."""
    tables = {}
    for kind, modules, tied in found:
        first = next(iter(modules.values()))
        table = table_of(first.weight) or kind.table_class(modules)
        table.modules = modules
        table.tied = tied
        tables[table.name] = table
        if table.plan is None:
            continue
        earlier_size = service_of(table).channel.mesh.size
        if earlier_size != mesh.size:
            raise RuntimeError(
                f"Table '{table.name}' is sharded over {earlier_size} ranks and this Trainer has {mesh.size}. "
                "Call `strategy.unshard()` first, or go through a checkpoint."
            )
    return tables
