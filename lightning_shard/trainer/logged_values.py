"""Giving every rank the same logged names and metric states, so that the reductions at a loader's end pair up.

A rank with fewer evaluation batches, or none, may not have logged a name or updated a metric that the others have.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_shard.trainer.packages import package_of

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultCollection, _ResultMetric


@dataclass(frozen=True)
class _Logged:
    """One name that `self.log` reduces over the epoch."""

    metadata: _Metadata  # without its sync function, which cannot be pickled
    is_synced: bool
    states: dict[str, Tensor]  # empty if a torchmetrics metric was logged


@dataclass(frozen=True)
class Summary:
    """What one rank has."""

    logged: dict[str, _Logged]
    empty_samples: dict[tuple[str, str], Tensor]  # by metric and list state: no rows, in the samples' shape and dtype


def summarize(results: _ResultCollection, model: nn.Module) -> Summary:
    logged = {}
    for key, result in results.valid_items():
        sync = result.meta.sync
        if result.meta.on_epoch and sync.group is None and not sync.rank_zero_only:
            logged[key] = _Logged(replace(result.meta, _sync=None), sync.should, _states_of(result))

    empty_samples = {}
    for name, metric in _metrics(model):
        for key, reduction in metric._reductions.items():
            state = getattr(metric, key)
            if reduction and isinstance(state, list) and state and torch.is_tensor(state[0]):
                empty_samples[name, key] = torch.empty(0, *state[0].shape[1:], dtype=state[0].dtype, device="cpu")
    return Summary(logged, empty_samples)


def align(results: _ResultCollection, trainer: Trainer, by_rank: Sequence[Summary]) -> None:
    """Add what only other ranks have, and put the logged names in one order."""
    logged: dict[str, _Logged] = {}
    empty_samples: dict[tuple[str, str], Tensor] = {}
    for summary in reversed(by_rank):  # the lowest rank's value wins
        logged.update(summary.logged)
        empty_samples.update(summary.empty_samples)

    for key, entry in logged.items():
        result = results.pop(key, None)
        if result is None or result.has_reset:
            result = _stand_in(entry, trainer)
        results[key] = result

    # torchmetrics guesses the dtype and shape of an empty list of samples, and a wrong guess aborts the gather.
    metrics = dict(_metrics(trainer.lightning_module))
    for (name, key), empty in empty_samples.items():
        samples = getattr(metrics[name], key)
        if not samples:
            samples.append(empty.to(metrics[name].device))

    # A rank that has not updated a metric since its last `compute` would reuse that result, and skip the gather.
    for metric in metrics.values():
        metric._computed = None


def _metrics(model: nn.Module) -> Iterator[tuple[str, Metric]]:
    for name, module in model.named_modules():
        if isinstance(module, Metric):
            yield name, module


def _states_of(result: _ResultMetric) -> dict[str, Tensor]:
    if not result.is_tensor:
        return {}
    names = ["value"]
    if result.meta.is_mean_reduction:
        names.append("cumulated_batch_size")
    return {name: getattr(result, name).detach().cpu() for name in names}


def _stand_in(entry: _Logged, trainer: Trainer) -> _ResultMetric:
    """For a name that this rank has not logged."""
    classes = package_of(trainer).get("trainer.connectors.logger_connector.result")
    device = trainer.strategy.root_device
    metadata = entry.metadata
    metadata.sync = classes._Sync(fn=trainer.strategy.reduce, _should=entry.is_synced)
    result = classes._ResultMetric(metadata, is_tensor=bool(entry.states)).to(device)
    result._update_count = 1
    if not entry.states:
        assert metadata.metric_attribute is not None
        result.value = trainer.lightning_module.get_submodule(metadata.metric_attribute)
    for name, borrowed in entry.states.items():
        # A synced value starts neutral. Any other is another rank's, so that callbacks find their monitor.
        value = getattr(result, name).to(borrowed.dtype) if entry.is_synced else borrowed
        setattr(result, name, value.to(device))
    return result
