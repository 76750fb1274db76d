"""Resharding during a fit, by schedule or from measured traffic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_shard.callbacks.base import Base, strategy_of
from lightning_shard.lookup.traffic import TrafficCounter, average_traffic
from lightning_shard.plan.options import TableOptions, parse_tables
from lightning_shard.plan.rebalance import propose
from lightning_shard.plan.typed_values import whole_number
from lightning_shard.reshard import moves, planning
from lightning_shard.strategy import ShardedEmbeddingMixin
from lightning_shard.trainer.metrics import log_values


class ReshardMixin(Base):
    """Reshards when `trainer.global_step` reaches a step, before that step's first forward.

    Args:
        at: For each step, the tables to move and their new options, as in the strategy's `tables`.
    """

    def __init__(self, at: Mapping[int, Mapping[str, Mapping | TableOptions]]) -> None:
        if not isinstance(at, Mapping):
            raise ValueError(f"Reshard needs `at={{step: tables}}`, not {at!r}.")
        steps = {whole_number("A step of Reshard", step, 0): parse_tables(tables) for step, tables in at.items()}
        self.at = dict(sorted(steps.items()))
        self._done: set[int] = set()

    @property
    @override
    def state_key(self) -> str:
        return self._generate_state_key(steps=list(self.at))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy_of(trainer, self)
        if trainer.global_step == 0:  # a checkpoint's state is loaded after this
            self._done = set()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        strategy = strategy_of(trainer, self)
        plan = strategy.plan
        for step, tables in self.at.items():  # every entry is checked now, on the plan that those before it leave
            if step in self._done:
                continue
            try:
                plan = moves.checked_target(strategy.runtime.sharded, plan, tables, strategy.runtime.adapters)
            except ValueError as error:
                error.args = (f"Reshard at step {step}: {error}",)
                raise

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        strategy = strategy_of(trainer, self)
        for step, tables in self.at.items():
            if step <= trainer.global_step and step not in self._done and strategy.at_step_boundary:
                strategy.reshard(tables)
                self._done.add(step)

    @override
    def state_dict(self) -> dict[str, object]:
        return {"done": sorted(self._done)}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._done = set(state_dict["done"])


class RebalanceMixin(Base):
    """Counts each table's real traffic, replans, and moves tables when the modelled gain repays the move.

    It may move a table whatever ranks and sharding it was first given. Data-parallel tables and storage stay.

    Args:
        every_n_steps: Optimizer steps between decisions.
        horizon: The steps within which a move must repay itself. Unset, twenty times `every_n_steps`.
    """

    def __init__(self, every_n_steps: int = 1000, horizon: int | None = None) -> None:
        self.every_n_steps = whole_number("every_n_steps", every_n_steps, 1)
        self.horizon = 20 * self.every_n_steps if horizon is None else whole_number("horizon", horizon, 1)
        self._counter: TrafficCounter | None = None
        self._reset()

    def _reset(self) -> None:
        self.moves = 0
        self._last_step = 0
        self._rank_batches = 0  # batches since the last decision, over all ranks
        self._totals: dict[str, list[float]] = {}  # the same on every rank
        self._queries: Counter[str] = Counter()  # scored against each table by all ranks, until `_add_up` last ran
        self._own_queries: Counter[str] = Counter()  # scored by this rank since then

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy_of(trainer, self)
        if trainer.global_step == 0:
            self._reset()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._counter = TrafficCounter(list(strategy_of(trainer, self).runtime.sharded.tables.values()))

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        strategy = strategy_of(trainer, self)
        is_due = trainer.global_step >= self._last_step + self.every_n_steps and self._rank_batches
        if is_due and strategy.at_step_boundary:
            self._decide(trainer, strategy)
        strategy.runtime.sharded.engine.observer = self._counter
        strategy.runtime.sharded.service.queries.clear()

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: object) -> None:
        sharded = strategy_of(trainer, self).runtime.sharded
        sharded.engine.observer = None
        self._own_queries += sharded.service.queries
        self._rank_batches += trainer.world_size

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._add_up(strategy_of(trainer, self))
        self._counter = None

    def _add_up(self, strategy: ShardedEmbeddingMixin) -> None:
        """A collective. Adds every rank's new counts to the totals."""
        if self._counter is None:
            return
        own = (self._counter.take(), self._own_queries)
        self._own_queries = Counter()
        for counts, queries in strategy.runtime.channel.all_gather_object("the tables' traffic", own):
            self._queries += queries
            for name, values in counts.items():
                earlier = self._totals.get(name, [])
                if len(earlier) != len(values):  # there are none, or they are of a table of another size
                    earlier = [0] * len(values)
                self._totals[name] = np.add(values, earlier).tolist()

    def _decide(self, trainer: Trainer, strategy: ShardedEmbeddingMixin) -> None:
        self._add_up(strategy)
        tables = strategy.runtime.sharded.tables
        traffic = {
            name: average_traffic(tables[name].rows, totals, self._rank_batches, self._queries[name])
            for name, totals in self._totals.items()
            if name in tables and (totals[0] or self._queries[name])
        }
        fixed = {name: TableOptions(sharding="data_parallel") for name, table in tables.items() if table.replicated}
        proposal = propose(strategy.plan, fixed, traffic, self.horizon * trainer.accumulate_grad_batches)
        self._last_step = trainer.global_step
        self._rank_batches = 0
        self._totals = {}
        self._queries.clear()
        if trainer.is_global_zero:
            planning.log.info(f"Rebalance at step {trainer.global_step}: {proposal.reason}.")
        moved = 0
        if proposal.plan is not None:
            try:
                moved = strategy.reshard(proposal.plan).bytes_moved
                self.moves += 1
            except ValueError as error:  # raised alike on every rank, before anything has moved
                planning.log.warning(f"Rebalance stays as it is: {error}")
        log_values(trainer, {"imbalance": proposal.imbalance, "rebalance_bytes": moved, "rebalance_moves": self.moves})

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._add_up(strategy_of(trainer, self))  # only rank 0's callback state is saved
        checkpoint["callbacks"][self.state_key] = self.state_dict()

    @override
    def state_dict(self) -> dict[str, object]:
        return {
            "moves": self.moves,
            "last_step": self._last_step,
            "rank_batches": self._rank_batches,
            "totals": dict(self._totals),
            "queries": dict(self._queries),
        }

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.moves = state_dict["moves"]
        self._last_step = state_dict["last_step"]
        self._rank_batches = state_dict["rank_batches"]
        self._totals = dict(state_dict["totals"])
        self._queries = Counter(state_dict.get("queries", {}))


class Reshard(ReshardMixin, Callback):
    __doc__ = ReshardMixin.__doc__


class Rebalance(RebalanceMixin, Callback):
    __doc__ = RebalanceMixin.__doc__
