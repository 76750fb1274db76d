"""The Trainer's optimizers, and the adapters through which they step sharded tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from torch.optim import Optimizer

from lightning_shard.comm.channel import Channel
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim import in_backward, wrappers
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.dense_shards import follow_sharding
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.store.table import TableModule


class AdaptedOptimizers:
    def __init__(self, partition_optimizer: bool) -> None:
        self._partitions = partition_optimizer
        self.optimizers: Sequence[Optimizer] = ()  # the Trainer's
        self.adapters: tuple[OptimizerAdapter, ...] = ()  # see Note [Only leaves are adapted]
        self._hooks: ExitStack | None = None

    @property
    def is_hooked(self) -> bool:
        return self._hooks is not None

    def adopt(
        self, optimizers: Sequence[Optimizer], sharded: ShardedModel, channel: Channel, on_update: Callable[[], None]
    ) -> None:
        """Hook these in the place of any earlier ones. An optimizer that stays keeps its adapter."""
        if sharded.tables:
            wrappers.refuse_across_ranks(optimizers)
        self.optimizers = list(optimizers)
        leaves = in_backward.with_leaves_of(optimizers, sharded)
        for leaf in leaves:
            follow_sharding(leaf)
        table_modules = [module for module in sharded.model.modules() if isinstance(module, TableModule)]
        sparse = {module.weight for module in table_modules if module.sparse}
        existing = {adapter.optimizer: adapter for adapter in self.adapters}

        self.unhook()
        self._hooks = ExitStack()
        self.adapters = tuple(
            existing.get(leaf) or OptimizerAdapter(leaf, channel, self._partitions, sparse) for leaf in leaves
        )
        in_backward.adopt(sharded, self.adapters)
        for adapter in self.adapters:
            self._hooks.enter_context(adapter.hooked(on_update))

    def are_adopted(self, optimizers: Sequence[Optimizer], sharded: ShardedModel) -> bool:
        return [adapter.optimizer for adapter in self.adapters] == in_backward.with_leaves_of(optimizers, sharded)

    def unhook(self) -> None:
        hooks = self._hooks
        self._hooks = None
        if hooks is not None:
            hooks.close()

    def drop_stale_adapters(self, sharded: ShardedModel | None, last_plan: ShardingPlan | None) -> None:
        """Those whose state is not beside the tables any more. `last_plan` is the one that they were last used with."""
        if sharded is None or sharded.plan is None or last_plan is None or sharded.plan.tables != last_plan.tables:
            self.adapters = ()
            return
        tables = set(sharded.tables.values())
        self.adapters = tuple(adapter for adapter in self.adapters if adapter.groups().keys() <= tables)
