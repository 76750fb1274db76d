"""Lightning's loops, made to bear ranks with different numbers of batches, and to tell where a batch ends.

Lightning has no hook for any of this, so the private names of its loops and logged results are all in this file.
`tests/test_internals.py` fails when one moves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric, _Sync
from torchmetrics import Metric

if TYPE_CHECKING:
    from lightning_shard.strategy import ShardedEmbeddingStrategy

END_OF_LOADER = "the other ranks to finish an evaluation loader"
REDUCTION = "a value to reduce (`sync_dist`)"


class _Uneven:
    trainer: Any

    @property
    def _strategy(self) -> ShardedEmbeddingStrategy:
        return self.trainer.strategy

    @property
    def skip(self) -> bool:
        """A rank without batches still has rows to serve and metrics to join."""
        return all(self._strategy.channel.vote("the counts of evaluation batches", super().skip))  # type: ignore[misc]

    def _serve_until_all_finish(self) -> None:
        channel = self._strategy.channel
        channel.meet(END_OF_LOADER, oblige={REDUCTION: lambda: channel.gather(REDUCTION, None)})


class _UnevenPrediction(_Uneven):
    def _predict_step(self, *args: Any) -> None:
        with self._strategy.sharded.exchange.serving():
            super()._predict_step(*args)  # type: ignore[misc]

    def on_run_end(self) -> Any:
        self._serve_until_all_finish()
        return super().on_run_end()  # type: ignore[misc]


class _UnevenEvaluation(_Uneven):
    """Lightning reduces a loader's metrics when it sees the next loader's first batch, which a rank may never see.

    Here every rank closes every loader, in order, after serving the others until they have finished it too.
    """

    _results: Any
    _is_sequential: bool
    num_dataloaders: int

    def on_run_start(self) -> None:
        self._closed, self._seen = 0, set[int]()
        super().on_run_start()  # type: ignore[misc]

    def _store_dataloader_outputs(self) -> None:
        pass

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        self._close_loaders(dataloader_idx)
        self._seen.add(dataloader_idx)
        with self._strategy.sharded.exchange.serving():
            super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)  # type: ignore[misc]

    def on_run_end(self) -> Any:
        self._close_loaders(self.num_dataloaders if self._is_sequential else 1)
        return super().on_run_end()  # type: ignore[misc]

    def _close_loaders(self, count: int) -> None:
        for index in range(self._closed, count):
            self._serve_until_all_finish()
            self._results.dataloader_idx = index if self._is_sequential and self.num_dataloaders > 1 else None
            own = (index in self._seen, self._logged(), _list_states(self.trainer.lightning_module))
            seen, logged, states = zip(*self._strategy.channel.gather(END_OF_LOADER, own), strict=True)
            self._fill_in({key: entry for entries in reversed(logged) for key, entry in entries.items()})
            _fill_list_states(self.trainer.lightning_module, {k: v for kinds in states for k, v in kinds.items()})
            _forget_computed(self.trainer.lightning_module)
            if any(seen) or index == 0:
                super()._store_dataloader_outputs()  # type: ignore[misc]
            self._closed = index + 1

    def _logged(self) -> dict[str, tuple[Any, ...]]:
        entries = {}
        for key, result in self._results.valid_items():
            meta, sync = result.meta, result.meta.sync
            if meta.on_epoch and sync.group is None and not sync.rank_zero_only:
                names = ("value", "cumulated_batch_size") if meta.is_mean_reduction else ("value",)
                local = {name: getattr(result, name).detach().cpu() for name in names if result.is_tensor}
                entries[key] = (replace(meta, _sync=None), sync.should, local)
        return entries

    def _fill_in(self, entries: dict[str, tuple[Any, ...]]) -> None:
        """Give this rank every logged name, in one order, so that the ranks' reductions pair up."""
        results, device = self._results, self._strategy.root_device
        for key, (meta, synced, values) in entries.items():
            result = results.pop(key, None)
            if result is None or result.has_reset:
                meta.sync = _Sync(fn=self._strategy.reduce, _should=synced)
                result = _ResultMetric(meta, is_tensor=bool(values)).to(device)
                result._update_count = 1
                if not values:
                    result.value = self.trainer.lightning_module.get_submodule(meta.metric_attribute)
                for name, value in values.items():
                    # A synced value starts neutral. Any other is borrowed, so that callbacks find their monitor.
                    setattr(result, name, (getattr(result, name).to(value.dtype) if synced else value).to(device))
            results[key] = result


def _list_states(model: torch.nn.Module) -> dict[tuple[str, str], tuple[tuple[int, ...], torch.dtype]]:
    return {
        (name, key): (tuple(state[0].shape[1:]), state[0].dtype)
        for name, module in model.named_modules()
        if isinstance(module, Metric)
        for key, reduction in module._reductions.items()
        if reduction and isinstance(state := getattr(module, key), list) and state and torch.is_tensor(state[0])
    }


def _fill_list_states(
    model: torch.nn.Module, kinds: dict[tuple[str, str], tuple[tuple[int, ...], torch.dtype]]
) -> None:
    """torchmetrics guesses the dtype and shape of an empty list of samples, and a wrong guess aborts the gather."""
    for (name, key), (shape, dtype) in kinds.items():
        metric: Any = model.get_submodule(name)
        if not getattr(metric, key):
            getattr(metric, key).append(torch.empty(0, *shape, dtype=dtype, device=metric.device))


def _forget_computed(model: torch.nn.Module) -> None:
    """A rank that has not updated a metric since its last `compute` would reuse that result, and skip the gather."""
    for module in model.modules():
        if isinstance(module, Metric):
            module._computed = None


@cache
def _mixed(mixin: Any, loop: Any) -> type:
    return type(loop.__name__, (mixin, loop), {})


@contextmanager
def batch_ends(trainer: Trainer, on_counted: Callable[[], None], on_end: Callable[[], None]) -> Iterator[None]:
    """A strategy has no hook after a batch.

    `on_counted` is called when a training batch has been counted and its schedulers stepped, just before the
    `on_train_batch_end` hooks. `on_end` is called just after those, and after each batch of validation or testing.
    """
    epoch_loop, logger_connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    update_schedulers, end_batch = epoch_loop.update_lr_schedulers, logger_connector.on_batch_end

    def update_then_report(interval: str, update_plateau_schedulers: bool) -> None:
        update_schedulers(interval, update_plateau_schedulers)
        if interval == "epoch" or not epoch_loop._num_ready_batches_reached():  # the last batch has a second call
            on_counted()

    def end_then_report() -> None:
        end_batch()
        on_end()

    with (
        mock.patch.object(epoch_loop, "update_lr_schedulers", update_then_report),
        mock.patch.object(logger_connector, "on_batch_end", end_then_report),
    ):
        yield


@contextmanager
def uneven_loops(trainer: Trainer) -> Iterator[None]:
    """For more than one rank."""
    epoch_loop, connector = trainer.fit_loop.epoch_loop, trainer._data_connector
    resolve_sampler, is_validation_due = connector._resolve_sampler, epoch_loop._should_check_val_fx

    def sampler_or_nothing(*args: Any, **kwargs: Any) -> Any:
        try:
            return resolve_sampler(*args, **kwargs)
        except AssertionError:  # the sampler for predictions insists on a sample for every rank
            if not trainer.predicting:
                raise
            return []

    def validate_together(*args: Any) -> bool:
        return any(trainer.strategy.channel.vote("the decision to validate", is_validation_due(*args)))  # type: ignore[attr-defined]

    with ExitStack() as stack:
        loops: list[Any] = [epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]
        for loop in loops:
            stack.callback(setattr, loop, "__class__", type(loop))
            mixin = _UnevenPrediction if loop is trainer.predict_loop else _UnevenEvaluation
            loop.__class__ = _mixed(mixin, loop.__class__)
        stack.enter_context(mock.patch.object(connector, "_resolve_sampler", sampler_or_nothing))
        # A broadcast before every batch. Without it, a SIGTERM reaches the other ranks as any exception does.
        stack.enter_context(mock.patch.object(epoch_loop, "_broadcast_sigterm_tensor", lambda: None))
        if getattr(trainer, "_val_check_time_interval", None) is not None:  # each rank reads its own clock
            stack.enter_context(mock.patch.object(epoch_loop, "_should_check_val_fx", validate_together))
        allowance = "allow_zero_length_dataloader_with_multiple_devices"
        stack.enter_context(mock.patch.object(trainer.lightning_module, allowance, True))
        yield
