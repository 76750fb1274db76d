"""Norms, row use and non-finite values of each whole table. Every rank measures its shards, and the sums travel."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Sequence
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
from lightning_shard.callbacks.marks import EARLIER, RECENT, WHAT, Marks, StoreMarks, merge_columns, rows_with_gradient
from lightning_shard.optim.in_backward import tables_and_optimizers
from lightning_shard.optim.wrappers import parameters_of
from lightning_shard.plan.typed_values import whole_number
from lightning_shard.reshard.planning import log
from lightning_shard.reshard.transfer import Move, transfer
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.store.gradients import touched_rows
from lightning_shard.store.kernels.stock import tiles_of
from lightning_shard.store.table import Table, table_of
from lightning_shard.trainer.metrics import log_values

# In the order in which a table is blamed: one bad weight spoils every gradient, and they spoil every weight.
_NON_FINITE = {
    "non_finite_before": "its weight, before the update",
    "non_finite_gradients": "its gradient",
    "non_finite_weights": "its weight",
}

Sums = dict[str, float]  # of one table, by quantity


def _measure(table: Table, values: Tensor) -> tuple[float, int]:
    """The sum of squares and the count of non-finite values, in one pass unless that sum is not finite."""
    assert table.store is not None
    if math.isfinite(squares := table.store.kernel.sum_squares(values.detach())):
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
        self._saved: dict[str, Any] = {}  # from a checkpoint, until the tables have their places
        self._gradients: dict[str, Sums] = {}  # of this batch, if it may be logged
        # Under a gradient scaler, a step's scale, rows and sums, until it is known whether the step was skipped.
        self._unconfirmed: tuple[float, dict[str, Tensor], dict[str, Sums]] | None = None
        self._hooks: list[RemovableHandle] = []
        self._due, self._has_warned = self.every_n_steps, False
        self._is_evaluating = False

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy_of(trainer, self)
        self._is_evaluating = stage != "fit"
        if trainer.global_step == 0:  # a checkpoint's state is loaded after this
            self._marks, self._saved = {}, {}

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        runtime, saved, self._saved = strategy_of(trainer, self).runtime, self._saved, {}
        tables = runtime.sharded.tables
        self._marks = {n: x for n, x in self._marks.items() if n in tables and x.plan.rows == tables[n].rows}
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
        self._gradients, self._unconfirmed, self._has_warned = {}, None, False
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
        self._by_store.share_out(self._marks)
        while self._hooks:
            self._hooks.pop().remove()

    def _schedule(self, trainer: Trainer) -> None:
        self._due = (trainer.global_step // self.every_n_steps + 1) * self.every_n_steps

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._before_step(trainer, optimizer)

    @torch.compiler.disable
    def _before_step(self, trainer: Any, optimizer: Optimizer, *_: Any) -> None:
        runtime, scale = trainer.strategy.runtime, _scale(trainer)
        self._confirm(scale)
        tables = [table for table in map(table_of, parameters_of(optimizer)) if table is not None]
        # Each optimizer's step counts in `global_step`, and the one that reaches the interval may have no table.
        is_due = tables and trainer.global_step + len(trainer.optimizers) >= self._due
        unsummed, stepped = runtime.sharded.engine.unsummed, set(tables)
        is_unsummed = all(
            [table.gradient.is_unsummed and self._marks[table.name].plan is table.plan for table in tables]
        )
        if (
            is_unsummed
            and not (is_due or scale)
            and all(stepped.issuperset(x.tables) for x in unsummed.stores.values())
        ):
            return self._by_store.mark(unsummed)
        if is_due:
            runtime.exchange_headers(WHAT)  # which completes a write to a gradient that one rank has asked for
        unsummed.build()
        self._follow(runtime, tables)
        rows = {table.name: own for table in tables if (own := rows_with_gradient(table)) is not None}
        # Lightning has unscaled the gradients, unless the optimizer does that itself.
        divisor = scale if scale and getattr(optimizer, "_step_supports_amp_scaling", False) else 1.0
        trained = [table for table in tables if table.weight.requires_grad] if is_due else []
        sums = {table.name: self._gradient_sums(table, divisor) for table in trained}
        if scale is None:
            self._count(rows, sums)
        else:
            self._unconfirmed = scale, {name: own.clone() for name, own in rows.items()}, sums

    def _confirm(self, scale: float | None) -> None:
        """A scaler lowers its scale when it skips a step. Such a step touches no row, and its overflow is routine."""
        step, self._unconfirmed = self._unconfirmed, None
        if step is not None and scale is not None and scale >= step[0]:
            self._count(*step[1:])

    def _count(self, rows: dict[str, Tensor], sums: dict[str, Sums]) -> None:
        for name, own in rows.items():
            self._marks[name].values.index_fill_(0, own, RECENT)
        self._gradients |= sums

    def _gradient_sums(self, table: Table, divisor: float) -> Sums:
        gradient, squares, non_finite = table.gradient.value, 0.0, 0
        with torch.no_grad(), compat.without_autocast():
            if gradient is not None and self._marks[table.name].band is not None:
                squares, non_finite = _measure(table, touched_rows(gradient)[1] if gradient.is_sparse else gradient)
            before = _measure(table, table.shard_for_read())[1] if non_finite else 0
        return {"grad_squares": squares / divisor**2, "non_finite_gradients": non_finite, "non_finite_before": before}

    def _follow(self, runtime: Runtime, tables: Sequence[Table]) -> None:
        """A collective, if any of the tables has been resharded."""
        self._by_store.share_out(self._marks)
        moved = []
        for table in (x for x in tables if self._marks[x.name].plan is not x.plan):
            if table.plan is not None and self._marks[table.name].plan == table.plan:
                self._marks[table.name].plan = table.plan  # each step compares them by identity
            else:
                moved.append(table)
        if moved:
            pairs = [(self._marks[table.name], Marks(table)) for table in moved]
            merge_columns(runtime.channel, [old for old, _ in pairs])
            moves = [Move(old.bands[0], old.values, new.plan.shards, new.values) for old, new in pairs]
            transfer(runtime.channel, WHAT, moves)
            self._marks.update({table.name: new for table, (_, new) in zip(moved, pairs, strict=True)})

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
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
        tables, own = runtime.sharded.tables, {name: dict(sums) for name, sums in gradients.items()}
        runtime.exchange_headers(WHAT)  # which completes a write to a weight that one rank has asked for
        with torch.no_grad():
            self._follow(runtime, list(tables.values()))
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
        for theirs in runtime.channel.all_gather_object(WHAT, own):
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
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.save()

    def _warn(self, trainer: Trainer, totals: dict[str, Counter[str]]) -> None:
        found = [(name, kind) for kind in _NON_FINITE for name, sums in totals.items() if sums[kind]]
        if found and trainer.is_global_zero and not self._has_warned:
            self._has_warned, (name, kind), others = True, found[0], len({name for name, _ in found}) - 1
            warnings.warn(
                f"Table {name!r} has non-finite values in {_NON_FINITE[kind]} at step {trainer.global_step}."
                + (f" So {'does 1 other table' if others == 1 else f'do {others} other tables'}." if others else "")
                + (" `TableStats(every_n_steps=1)` finds where they begin." if self.every_n_steps > 1 else ""),
                stacklevel=2,
            )

    @override
    def state_dict(self) -> dict[str, Any]:
        self._by_store.share_out(self._marks)
        return {"marks": {name: marks.saved() for name, marks in sorted(self._marks.items())}}

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if not strategy_of(trainer, self).runtime.attached:  # one ordinary file cannot hold the ranks' parts
            checkpoint["callbacks"].pop(self.state_key, None)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._is_evaluating:  # `test(ckpt_path=...)` leaves the fit's step as it is, and so its counts too
            self._marks, self._by_store, self._saved = {}, StoreMarks(), state_dict["marks"]


def _scale(trainer: Trainer) -> float | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return None if scaler is None else scaler.get_scale()


class TableStats(TableStatsMixin, Callback):
    __doc__ = TableStatsMixin.__doc__
