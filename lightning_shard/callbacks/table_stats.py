"""Norms, row use and non-finite values of each whole table. Every rank measures its shards, and the sums travel."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from lightning_shard import compat
from lightning_shard.callbacks.base import Base, strategy_of
from lightning_shard.callbacks.marks import (
    EARLIER,
    PURPOSE,
    RECENT,
    Marks,
    StoreMarks,
    merge_columns,
    rows_with_gradient,
)
from lightning_shard.optim.in_backward import tables_and_optimizers
from lightning_shard.optim.wrappers import parameters_of
from lightning_shard.plan.typed_values import whole_number
from lightning_shard.reshard.planning import log
from lightning_shard.reshard.transfer import Move, transfer
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.store.gradients import touched_rows
from lightning_shard.store.kernels.stock import tiles_of
from lightning_shard.store.source import SavedArray
from lightning_shard.store.table import Table, table_of
from lightning_shard.store.unsummed import UnsummedGradients
from lightning_shard.strategy import ShardedEmbeddingMixin
from lightning_shard.trainer.metrics import log_values

# In the order in which a table is blamed: one bad weight spoils every gradient, and they spoil every weight.
_NON_FINITE = {
    "non_finite_before": "its weight, before the update",
    "non_finite_gradients": "its gradient",
    "non_finite_weights": "its weight",
}

Sums = dict[str, float]  # of one table, by quantity


@dataclass(frozen=True)
class _ScaledStep:
    """What a step under a gradient scaler adds to the counts, unless it turns out to have been skipped."""

    scale: float
    rows: dict[str, Tensor]
    sums: dict[str, Sums]


def _measure(table: Table, values: Tensor) -> tuple[float, int]:
    """The sum of squares and the count of non-finite values, in one pass unless that sum is not finite."""
    assert table.store is not None
    squares = table.store.kernel.sum_squares(values.detach())
    if math.isfinite(squares):
        return squares, 0
    tiles = tiles_of(values)
    squares = sum(float(tile.double().square().sum()) for tile in tiles)  # float32 may merely have overflowed
    return squares, sum(tile.numel() - int(tile.isfinite().count_nonzero()) for tile in tiles)


class TableStatsMixin(Base):
    """Logs each whole table's weight norm, gradient norm, shares of touched rows, and non-finite values.

    The names are `sharding/QUANTITY/TABLE`, for the quantities weight_norm, grad_norm, rows_touched (since the last
    log), rows_never_touched, non_finite_weights and non_finite_gradients. A warning names the first table that has
    non-finite values. No table is gathered.

    Args:
        every_n_steps: Optimizer steps between logs.
    """

    def __init__(self, every_n_steps: int = 100) -> None:
        self.every_n_steps = whole_number("every_n_steps", every_n_steps, 1)
        self._marks: dict[str, Marks] = {}
        self._by_store = StoreMarks()
        self._saved: dict[str, SavedArray] = {}  # from a checkpoint, until the tables have their places
        self._gradients: dict[str, Sums] = {}  # of this batch, if it may be logged
        self._unconfirmed: _ScaledStep | None = None
        self._hooks: list[RemovableHandle] = []
        self._due = self.every_n_steps  # the step of the next log
        self._has_warned = False
        self._is_evaluating = False

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy_of(trainer, self)
        self._is_evaluating = stage != "fit"
        if trainer.global_step == 0:  # a checkpoint's state is loaded after this
            self._marks = {}
            self._saved = {}

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        tables = strategy_of(trainer, self).runtime.sharded.tables
        for name, marks in list(self._marks.items()):  # an earlier fit may have had another model
            if name not in tables or marks.plan.rows != tables[name].rows:
                del self._marks[name]
        saved, self._saved = self._saved, {}
        for name in tables.keys() & saved.keys():
            table = tables[name]
            marks = self._marks[name] = Marks(table)
            if saved[name].shape[0] == table.rows:
                marks.load(saved[name])
            elif not table.has_fixed_rows:  # another capacity has moved the keys, and each key was touched once
                marks.values.copy_((table.bookkeeping()["last_used"] > 0) * EARLIER)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        runtime = strategy_of(trainer, self).runtime
        new = {name: table for name, table in runtime.sharded.tables.items() if name not in self._marks}
        if new and trainer.global_step and trainer.is_global_zero:
            log.warning(f"TableStats has no record of earlier steps, and counts rows from step {trainer.global_step}.")
        self._marks |= {name: Marks(table) for name, table in new.items()}
        self._gradients = {}
        self._unconfirmed = None
        self._has_warned = False
        self._schedule(trainer)
        # Lightning has no hook for the optimizers that step inside the backward pass.
        self._unhook()
        for _, optimizer in tables_and_optimizers(runtime.sharded):
            self._hooks.append(optimizer.register_step_pre_hook(partial(self._before_step, trainer)))
        for adapter in runtime.adapters:
            adapter.order_hooks()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unhook()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._unhook()

    def _unhook(self) -> None:
        self._by_store.flush_into(self._marks)
        while self._hooks:
            self._hooks.pop().remove()

    def _schedule(self, trainer: Trainer) -> None:
        self._due = (trainer.global_step // self.every_n_steps + 1) * self.every_n_steps

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._before_step(trainer, optimizer)

    @torch.compiler.disable
    def _before_step(self, trainer: Trainer, optimizer: Optimizer, *_: object) -> None:
        """Marks the rows that have a gradient, and measures the gradients if this step will be logged."""
        assert isinstance(trainer.strategy, ShardedEmbeddingMixin)  # `setup` has checked it
        runtime = trainer.strategy.runtime
        scale = _scale(trainer)
        self._confirm(scale)
        tables = [table for table in map(table_of, parameters_of(optimizer)) if table is not None]
        # Each optimizer's step counts in `global_step`, and the one that reaches the interval may have no table.
        is_due = bool(tables) and trainer.global_step + len(trainer.optimizers) >= self._due
        unsummed = runtime.sharded.engine.unsummed
        if not is_due and not scale and self._can_mark_by_store(tables, unsummed):
            return self._by_store.mark(unsummed)

        if is_due:
            runtime.exchange_headers(PURPOSE)  # which completes a write to a gradient that one rank has asked for
        unsummed.build()
        self._follow_reshards(runtime, tables)
        rows = {}
        for table in tables:
            if (touched := rows_with_gradient(table)) is not None:
                rows[table.name] = touched
        sums = {}
        if is_due:
            divisor = _remaining_scale(optimizer, scale)
            sums = {table.name: self._gradient_sums(table, divisor) for table in tables if table.weight.requires_grad}
        if scale is None:
            self._count(rows, sums)
        else:
            self._unconfirmed = _ScaledStep(scale, {name: own.clone() for name, own in rows.items()}, sums)

    def _can_mark_by_store(self, tables: Sequence[Table], unsummed: UnsummedGradients) -> bool:
        """Whether the stores hold all of these tables' gradients and no others, and no table has just moved."""
        for table in tables:
            if not table.gradient.is_unsummed or self._marks[table.name].plan is not table.plan:
                return False
        stepped = set(tables)
        return all(stepped.issuperset(arrived.tables) for arrived in unsummed.stores.values())

    def _confirm(self, scale: float | None) -> None:
        """A scaler lowers its scale when it skips a step. Such a step touches no row, and its overflow is routine."""
        step, self._unconfirmed = self._unconfirmed, None
        if step is not None and scale is not None and scale >= step.scale:
            self._count(step.rows, step.sums)

    def _count(self, rows: dict[str, Tensor], sums: dict[str, Sums]) -> None:
        for name, own in rows.items():
            self._marks[name].values.index_fill_(0, own, RECENT)
        self._gradients |= sums

    def _gradient_sums(self, table: Table, divisor: float) -> Sums:
        gradient = table.gradient.value
        squares = 0.0
        non_finite = bad_weights = 0
        with torch.no_grad(), compat.without_autocast():
            if gradient is not None and self._marks[table.name].band is not None:
                if gradient.is_sparse:
                    _, gradient = touched_rows(gradient)
                squares, non_finite = _measure(table, gradient)
            if non_finite:
                _, bad_weights = _measure(table, table.shard_for_read())
        return {
            "grad_squares": squares / divisor**2,
            "non_finite_gradients": non_finite,
            "non_finite_before": bad_weights,
        }

    def _follow_reshards(self, runtime: Runtime, tables: Sequence[Table]) -> None:
        """Moves the marks to where their tables now are. A collective, if any of the tables has been resharded."""
        self._by_store.flush_into(self._marks)
        old, new = {}, {}
        for table in tables:
            marks = self._marks[table.name]
            if marks.plan is table.plan:
                continue
            if table.plan is not None and marks.plan == table.plan:
                marks.plan = table.plan  # each step compares them by identity
            else:
                old[table.name] = marks
                new[table.name] = Marks(table)
        if new:
            merge_columns(runtime.channel, list(old.values()))
            moves = [Move(old[x].bands[0], old[x].values, new[x].plan.shards, new[x].values) for x in new]
            transfer(runtime.channel, PURPOSE, moves)
            self._marks.update(new)

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: object) -> None:
        if self._unconfirmed is not None:
            self._confirm(_scale(trainer))
        gradients, self._gradients = self._gradients, {}
        if trainer.global_step >= self._due:
            self._schedule(trainer)
            totals = self._add_up(strategy_of(trainer, self).runtime, gradients)
            self._log(trainer, totals)
            self._warn(trainer, totals)

    def _add_up(self, runtime: Runtime, gradients: dict[str, Sums]) -> dict[str, Counter[str]]:
        """A collective. Each table's sums over all ranks."""
        tables = runtime.sharded.tables
        own = {name: dict(sums) for name, sums in gradients.items()}
        runtime.exchange_headers(PURPOSE)  # which completes a write to a weight that one rank has asked for
        with torch.no_grad():
            self._follow_reshards(runtime, list(tables.values()))
            merge_columns(runtime.channel, [self._marks[name] for name in tables])
            for name, table in tables.items():
                marks = self._marks[name]
                if marks.band is not None:
                    sums = own.setdefault(name, {})
                    sums["weight_squares"], sums["non_finite_weights"] = _measure(table, table.shard_for_read())
                if marks.band == 0:
                    sums["ever"], sums["recent"] = marks.counts()
                marks.values.clamp_(max=EARLIER)
        totals: dict[str, Counter[str]] = {name: Counter() for name in tables}
        for theirs in runtime.channel.all_gather_object(PURPOSE, own):
            for name, sums in theirs.items():
                totals[name].update(sums)
        return totals

    def _log(self, trainer: Trainer, totals: dict[str, Counter[str]]) -> None:
        values: dict[str, float] = {}
        for name, sums in totals.items():
            rows = self._marks[name].plan.rows
            own = {
                "weight_norm": math.sqrt(sums["weight_squares"]),
                "rows_touched": sums["recent"] / rows,
                "rows_never_touched": (rows - sums["ever"]) / rows,
                "non_finite_weights": sums["non_finite_weights"],
            }
            if "grad_squares" in sums:
                own |= {
                    "grad_norm": math.sqrt(sums["grad_squares"]),
                    "non_finite_gradients": sums["non_finite_gradients"],
                }
            values |= {f"{quantity}/{name}": float(value) for quantity, value in own.items()}
        log_values(trainer, values)
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.save()

    def _warn(self, trainer: Trainer, totals: dict[str, Counter[str]]) -> None:
        found = [(name, kind) for kind in _NON_FINITE for name, sums in totals.items() if sums[kind]]
        if not found or self._has_warned or not trainer.is_global_zero:
            return
        self._has_warned = True
        first, kind = found[0]
        message = f"Table {first!r} has non-finite values in {_NON_FINITE[kind]} at step {trainer.global_step}."
        others = len({name for name, _ in found}) - 1
        if others == 1:
            message += " So does 1 other table."
        elif others:
            message += f" So do {others} other tables."
        if self.every_n_steps > 1:
            message += " `TableStats(every_n_steps=1)` finds where they begin."
        warnings.warn(message, stacklevel=2)

    @override
    def state_dict(self) -> dict[str, object]:
        self._by_store.flush_into(self._marks)
        return {"marks": {name: marks.saved() for name, marks in sorted(self._marks.items())}}

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if not strategy_of(trainer, self).runtime.attached:  # one ordinary file cannot hold the ranks' parts
            checkpoint["callbacks"].pop(self.state_key, None)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._is_evaluating:  # `test(ckpt_path=...)` leaves the fit's step as it is, and so its counts too
            self._marks = {}
            self._by_store = StoreMarks()
            self._saved = state_dict["marks"]


def _scale(trainer: Trainer) -> float | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return None if scaler is None else scaler.get_scale()


def _remaining_scale(optimizer: Optimizer, scale: float | None) -> float:
    """Lightning has unscaled the gradients before the step, unless the optimizer does that itself."""
    return scale if scale and getattr(optimizer, "_step_supports_amp_scaling", False) else 1.0


class TableStats(TableStatsMixin, Callback):
    __doc__ = TableStatsMixin.__doc__
