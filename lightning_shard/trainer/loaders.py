"""Training loaders for ranks with unequal amounts of data."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lightning_shard.comm.channel import Channel
from lightning_shard.reshard.planning import log
from lightning_shard.trainer.resuming import is_stateful, set_epoch

_END = object()
_NO_LENGTH = -1
_RAN_OUT = "a rank ran out of data"


def for_training(loader: Iterable[object], trainer: Trainer, channel: Channel, logged: set[str]) -> Iterable[object]:
    """A collective. `logged` has the messages that have been given already."""
    set_epoch(loader, trainer)
    # On one rank, the wrapper only keeps the batch that Lightning reads ahead out of the loader's saved position.
    reads_ahead = is_stateful(loader) and sized_len(loader) is None
    if channel.mesh.size == 1 and not reads_ahead:
        return loader
    if isinstance(loader, EvenLoader):
        loader = loader.loader

    own_length = sized_len(loader)
    if own_length is None:
        own_length = _NO_LENGTH
    lengths = channel.all_gather_int("the lengths of the training loaders", own_length)
    if _NO_LENGTH in lengths:
        return EvenLoader(loader, channel, None, logged)
    if channel.mesh.rank == 0:
        _log_unused_batches(lengths, logged)
    if all(channel.all_gather_int("the kinds of the training loaders", _has_exact_length(loader))):
        return ExactEvenLoader(loader, channel, min(lengths), logged)
    return SizedEvenLoader(loader, channel, min(lengths), logged)


def all_have_a_batch(channel: Channel, has_batch: bool, logged: set[str]) -> bool:
    """A collective, before each training batch."""
    have_batch = channel.all_gather_int("the next training batch", has_batch)
    if all(have_batch):
        return True
    if any(have_batch) and channel.mesh.rank == 0 and _RAN_OUT not in logged:
        logged.add(_RAN_OUT)
        longer = [rank for rank, has_more in enumerate(have_batch) if has_more]
        log.warning(f"The epoch ends because rank {have_batch.index(0)} is out of data. Ranks {longer} had more.")
    return False


class EvenLoader:
    """A training loader that ends on every rank as soon as it ends on one. Other attributes are the loader's own.

    An exception from the loader is never taken for its end: it is raised before the ranks compare, so on all.
    """

    loader: Any
    _channel: Channel
    _length: int | None  # the shortest of the ranks', if all have one
    _logged: set[str]
    _state_before_read_ahead: object

    def __init__(self, loader: Iterable[object], channel: Channel, length: int | None, logged: set[str]) -> None:
        own = vars(self)  # an assignment would reach the loader
        own.update(loader=loader, _channel=channel, _length=length, _logged=logged, _state_before_read_ahead=None)
        if is_stateful(loader):  # Lightning tells a stateful loader by these two attributes
            own.update(state_dict=self._state_dict, load_state_dict=loader.load_state_dict)

    def __getattr__(self, name: str) -> object:
        if "loader" not in vars(self):  # while it is being copied
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.loader, name, value)

    def __iter__(self) -> Iterator[object]:
        self._state_before_read_ahead = None
        return self._until_any_rank_ends(islice(self.loader, self._length))

    def _until_any_rank_ends(self, batches: Iterator[object]) -> Iterator[object]:
        while True:
            if self._length is None and "state_dict" in vars(self):
                # Lightning reads an unsized loader one batch ahead, which a checkpoint must not count as seen.
                self._state_before_read_ahead = copy.deepcopy(self.loader.state_dict())
            batch = next(batches, _END)
            if not all_have_a_batch(self._channel, batch is not _END, self._logged):
                return
            yield batch

    def _state_dict(self) -> object:
        if self._state_before_read_ahead is not None:
            return self._state_before_read_ahead
        return self.loader.state_dict()


class SizedEvenLoader(EvenLoader):
    """Reports the shortest length, so that Lightning knows the last batch when it comes."""

    _length: int

    def __len__(self) -> int:
        return self._length


class ExactEvenLoader(SizedEvenLoader):
    """For loaders whose length can be trusted, which saves a header exchange on every batch."""

    def _until_any_rank_ends(self, batches: Iterator[object]) -> Iterator[object]:
        count = 0
        for batch in batches:
            count += 1
            yield batch
        if count < self._length:
            raise RuntimeError(
                f"The training loader has a length of {len(self.loader)} but ended after {count} batches. Correct "
                "its `__len__`, or remove it, and the ranks will stop together when the first runs out."
            )


def _has_exact_length(loader: object) -> bool:
    if hasattr(loader, "state_dict"):  # it may resume in the middle
        return False
    if not isinstance(loader, DataLoader):
        return True
    has_stock_batches = loader.batch_sampler is None or type(loader.batch_sampler) is BatchSampler
    return has_stock_batches and not isinstance(loader.dataset, IterableDataset)


def _log_unused_batches(lengths: list[int], logged: set[str]) -> None:
    shortest = min(lengths)
    unused = sum(lengths) - shortest * len(lengths)
    message = (
        f"The ranks have {shortest} to {max(lengths)} training batches. All stop after {shortest}, which "
        f"leaves {unused} batches unused in each epoch."
    )
    if unused and message not in logged:
        logged.add(message)
        log.warning(message)
