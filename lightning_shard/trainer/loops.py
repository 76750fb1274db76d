"""Lightning's evaluation loops, made to bear ranks with different numbers of batches. `patches.py` mixes them in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_shard.comm.channel import Channel, RankError
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer import shapes
from lightning_shard.trainer.packages import package_of

# Points at which a rank may wait while others go on with their batches
END_OF_LOADER = "the other ranks to finish an evaluation loader"
REQUEUE = "a checkpoint before SLURM requeues the job"
REDUCTION = "a value to reduce (`sync_dist`)"

Duties = Mapping[str, Callable[[], Any]]  # what a rank that has finished its loader does when others reach a point
_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


def reduce(
    channel: Channel, on_all_ranks: Callable[..., Tensor], tensor: Tensor, group: Any, op: Any, is_training: bool
) -> Tensor:
    """`strategy.reduce`, over the ranks that still have batches. In training all do, which saves a header."""
    name = str(getattr(op, "name", op or "sum")).lower().replace("avg", "mean")
    if name == "mean" and not tensor.is_floating_point():
        tensor = tensor.double()  # Lightning averages the ranks' sample counts, and would round the result down
    if group not in (None, torch.distributed.group.WORLD):
        shapes.compare_in_group(group, REDUCTION, tensor)
        return on_all_ranks(tensor, group, op)
    if is_training or channel.are_all_at(REDUCTION, (END_OF_LOADER, REQUEUE)):
        shapes.announce(channel, REDUCTION, tensor)
        return on_all_ranks(tensor, group, op)
    values = _gather_values(channel, tensor.detach().cpu())
    return _REDUCTIONS[name](torch.stack(values), 0).to(tensor)


def joining_reductions(channel: Channel) -> dict[str, Callable[[], Any]]:
    """The duty, in `reduce`, of a rank that has no value."""
    return {REDUCTION: lambda: _gather_values(channel, None)}


def _gather_values(channel: Channel, own: Tensor | None) -> list[Tensor]:
    """They travel pickled, so unequal ones arrive whole and are compared afterwards."""
    values = channel.all_gather_unannounced(REDUCTION, own)
    shapes.require_equal(REDUCTION, [None if value is None else shapes.describe(value) for value in values])
    return [value for value in values if value is not None]


@contextmanager
def advising_on_padding() -> Iterator[None]:
    """Around a header exchange. If it finds that some ranks have run out of batches, the error names the cure."""
    try:
        yield
    except RankError as error:
        if f"are waiting for {END_OF_LOADER}" in str(error):
            error.args = (f"{error} {shapes.PADDING_ADVICE}",)
        raise


class _Uneven:
    trainer: Any
    duties: Duties = {}  # noqa: RUF012

    @property
    def _runtime(self) -> Runtime:
        return self.trainer.strategy.runtime

    @property
    def skip(self) -> bool:
        """A rank without batches still has rows to serve and metrics to join."""
        is_empty = super().skip  # type: ignore[misc]
        return all(self._runtime.channel.all_gather_int("the counts of evaluation batches", is_empty))

    def _serve_until_all_finish(self) -> None:
        with advising_on_padding():
            self._runtime.channel.exchange_headers(END_OF_LOADER, join_meanwhile=self.duties)


class _UnevenPrediction(_Uneven):
    def _predict_step(self, *args: Any) -> None:
        with self._runtime.evaluating():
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
        with self._runtime.evaluating():
            super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)  # type: ignore[misc]

    def on_run_end(self) -> Any:
        self._close_loaders(self.num_dataloaders if self._is_sequential else 1)
        return super().on_run_end()  # type: ignore[misc]

    def _close_loaders(self, count: int) -> None:
        for index in range(self._closed, count):
            self._serve_until_all_finish()
            self._results.dataloader_idx = index if self._is_sequential and self.num_dataloaders > 1 else None
            own = (index in self._seen, self._logged(), _list_states(self.trainer.lightning_module))
            seen, logged, states = zip(*self._runtime.channel.all_gather_unannounced(END_OF_LOADER, own), strict=True)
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
        results, device = self._results, self.trainer.strategy.root_device
        kinds = package_of(self.trainer).get("trainer.connectors.logger_connector.result")
        for key, (meta, synced, values) in entries.items():
            result = results.pop(key, None)
            if result is None or result.has_reset:
                meta.sync = kinds._Sync(fn=self.trainer.strategy.reduce, _should=synced)
                result = kinds._ResultMetric(meta, is_tensor=bool(values)).to(device)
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
def uneven(loop: Any, is_prediction: bool) -> type:
    return type(loop.__name__, (_UnevenPrediction if is_prediction else _UnevenEvaluation, loop), {})
