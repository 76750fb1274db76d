"""Loaders for ranks with unequal amounts of data."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_shard.comm.channel import Channel
from lightning_shard.reshard.planning import log
from lightning_shard.trainer.packages import Package, package_of
from lightning_shard.trainer.resuming import is_stateful, set_epoch

_END = object()
_RAN_OUT = "a rank ran out of data"


def prepare(loader: Any, trainer: Any, channel: Channel, said: set[str], pads: bool) -> Any:
    """A collective in training. `said` has the messages that have been logged already. `pads` is `pad_evaluation`."""
    if not trainer.training:
        if channel.mesh.size > 1:
            _set_loader_padding(loader, package_of(trainer), pads)
        return loader
    set_epoch(loader, trainer)
    # On one rank, the wrapper only keeps the batch that Lightning reads ahead out of the loader's saved position.
    reads_ahead = is_stateful(loader) and sized_len(loader) is None
    return stop_together(loader, channel, said) if channel.mesh.size > 1 or reads_ahead else loader


class EvenLoader:
    """A training loader that ends on every rank as soon as it ends on one. Other attributes are the loader's own.

    An exception from the loader is never taken for its end: it is raised before the ranks compare, so on all.
    """

    _length: Any
    _said: set[str]
    _behind: Any

    def __init__(self, loader: Iterable[Any], channel: Channel, length: int | None, said: set[str]) -> None:
        vars(self).update(loader=loader, _channel=channel, _length=length, _said=said, _behind=None)
        if is_stateful(loader):
            vars(self).update(state_dict=self._state_dict, load_state_dict=self.loader.load_state_dict)

    def __getattr__(self, name: str) -> Any:
        if "loader" not in vars(self):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.loader, name, value)

    def __iter__(self) -> Iterator[Any]:
        self._behind = None
        return self._in_step(islice(self.loader, self._length))

    def _in_step(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            if self._length is None and "state_dict" in vars(self):
                # Lightning reads an unsized loader one batch ahead, which a checkpoint must not count as seen.
                self._behind = copy.deepcopy(self.loader.state_dict())
            batch = next(batches, _END)
            have = self._channel.all_gather_int("the next training batch", batch is not _END)
            if not all(have):
                break
            yield batch
        if any(have) and self._channel.mesh.rank == 0 and _RAN_OUT not in self._said:
            self._said.add(_RAN_OUT)
            longer = [rank for rank, has in enumerate(have) if has]
            log.warning(f"The epoch ends because rank {have.index(0)} is out of data. Ranks {longer} had more.")

    def _state_dict(self) -> Any:
        return self.loader.state_dict() if self._behind is None else self._behind


class SizedEvenLoader(EvenLoader):
    """Reports the shortest length, so that Lightning knows the last batch when it comes."""

    def __len__(self) -> int:
        return int(self._length)


class ExactEvenLoader(SizedEvenLoader):
    """For loaders whose length can be trusted, which saves a header exchange on every batch."""

    def _in_step(self, batches: Iterator[Any]) -> Iterator[Any]:
        count = 0
        for count, batch in enumerate(batches, 1):  # noqa: B007
            yield batch
        if count < self._length:
            raise RuntimeError(
                f"The training loader has a length of {len(self.loader)} but ended after {count} batches. Correct "
                "its `__len__`, or remove it, and the ranks will stop together when the first runs out."
            )


def _has_exact_length(loader: Any) -> bool:
    if hasattr(loader, "state_dict"):  # it may resume in the middle
        return False
    if not isinstance(loader, DataLoader):
        return True
    is_stock = loader.batch_sampler is None or type(loader.batch_sampler) is BatchSampler
    return is_stock and not isinstance(loader.dataset, IterableDataset)


def stop_together(loader: Iterable[Any], channel: Channel, said: set[str]) -> EvenLoader:
    loader = loader.loader if isinstance(loader, EvenLoader) else loader
    own = sized_len(loader)
    lengths = channel.all_gather_int("the lengths of the training loaders", -1 if own is None else own)
    if min(lengths) < 0:
        return EvenLoader(loader, channel, None, said)
    left_over = sum(lengths) - min(lengths) * len(lengths)
    message = (
        f"The ranks have {min(lengths)} to {max(lengths)} training batches. All stop after {min(lengths)}, which "
        f"leaves {left_over} batches unused in each epoch."
    )
    if left_over and channel.mesh.rank == 0 and message not in said:
        said.add(message)
        log.warning(message)
    is_exact = all(channel.all_gather_int("the kinds of the training loaders", _has_exact_length(loader)))
    return (ExactEvenLoader if is_exact else SizedEvenLoader)(loader, channel, min(lengths), said)


def resolve_sampler(trainer: Any, pads: bool, resolve: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Around Lightning's choice of a loader's sampler. It warns of repeated samples, which only padding keeps."""
    try:
        with warnings.catch_warnings():
            if not pads:
                warnings.filterwarnings("ignore", "Using `DistributedSampler` with the dataloaders")
            sampler = resolve(*args, **kwargs)
    except AssertionError:  # the sampler for predictions insists on a sample for every rank
        if not trainer.predicting:
            raise
        return []
    if trainer.validating or trainer.testing:  # now, since a batch sampler of the user's may hide it
        _set_padding(sampler, package_of(trainer), pads)
    return sampler


def _set_loader_padding(loader: Any, package: Package, pads: bool) -> None:
    for sampler in (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)):
        _set_padding(sampler, package, pads)


def _set_padding(sampler: Any, package: Package, pads: bool) -> None:
    """A DistributedSampler evens the ranks out by repeating samples, which evaluation then counts twice."""
    wrapper = package.get_from_fabric("utilities.distributed.DistributedSamplerWrapper")
    if type(sampler) not in (DistributedSampler, wrapper) or sampler.drop_last:
        return
    sampler.total_size = len(sampler.dataset)
    if pads:  # as it was built, since an earlier Trainer may have taken the padding off the user's own sampler
        sampler.total_size = math.ceil(sampler.total_size / sampler.num_replicas) * sampler.num_replicas
    sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
