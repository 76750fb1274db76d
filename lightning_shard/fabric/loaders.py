"""Loaders for ranks with unequal amounts of data.

Note [A pass trains from its first backward]
Fabric does not say what a loader is for. So a pass over one counts as training once `fabric.backward` has run in it,
which all ranks know without a message. From then on it ends on every rank as soon as it ends on one, and keeps the
sample that DistributedSampler repeats. Any other pass gives each sample once and waits for no rank, so one rank may
make it alone.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler, Sampler

from lightning_shard.comm.channel import Channel
from lightning_shard.comm.link import RankError
from lightning_shard.trainer.loaders import all_have_a_batch
from lightning_shard.trainer.padding import ADVICE
from lightning_shard.trainer.resuming import is_stateful

_END = object()
_BITS_IN_A_FIELD = 63


class Loop(Protocol):
    """What the loaders need to know of the run."""

    backward_passes: int
    thread: int  # that runs the loop

    @property
    def is_in_training_mode(self) -> bool: ...

    def open(self) -> Channel: ...

    def report(self, error: BaseException) -> None: ...


class _PassHeader(NamedTuple):
    """Each field has a bit for each loader."""

    evaluating: int
    ended: int  # since the ranks last compared


@dataclass(eq=False)
class _Pass:
    loop: Loop
    bit: int  # its loader's
    backward_passes_before: int
    has_begun: bool = False  # the loop has been given a batch
    lengths: list[int] | None = None  # of the ranks' loaders, once the pass trains

    @property
    def trains(self) -> bool:
        return self.loop.backward_passes > self.backward_passes_before and torch.is_grad_enabled()

    @property
    def keeps_padding(self) -> bool:
        if self.has_begun:
            return self.trains
        # A short loader, or its workers, can reach the last sample before the loop has shown what it does.
        return torch.is_grad_enabled() and self.loop.is_in_training_mode


class Loaders:
    """Those of one run, on more than one rank."""

    def __init__(self, loop: Loop, pad_evaluation: bool) -> None:
        self.has_uneven_sampler = False
        self._loop = loop
        self._pads_evaluation = pad_evaluation
        self._count = 0
        self._passes: list[_Pass] = []  # those that are under way
        self._ended = 0
        self._logged: set[str] = set()

    def wrap(self, loader: DataLoader) -> LoopLoader:
        bit = 1 << (self._count % _BITS_IN_A_FIELD)
        self._count += 1
        holder = vars(loader if loader.batch_sampler is None else loader.batch_sampler)
        sampler = holder.get("sampler")
        if isinstance(sampler, _PaddedForTraining):  # the loader has been set up before
            sampler = holder["sampler"] = sampler.sampler
        if not self._pads_evaluation and not holder.get("drop_last") and _repeats_samples(sampler):
            self.has_uneven_sampler = True
            holder["sampler"] = _PaddedForTraining(holder["sampler"], self._passes, bit)
        return LoopLoader(loader, partial(self._run_pass, loader, bit), partial(self._length, loader, bit))

    def _run_pass(self, loader: DataLoader, bit: int) -> Iterator[object]:
        current = _Pass(self._loop, bit, self._loop.backward_passes)
        self._passes.append(current)
        try:
            batches = iter(loader)
            while True:
                batch = next(batches, _END)
                if not self._goes_on(loader, current, batch is not _END):
                    return
                current.has_begun = True
                yield batch
        except Exception as error:
            self._loop.report(error)
            raise
        finally:
            self._passes.remove(current)

    def _length(self, loader: DataLoader, bit: int) -> int:
        """In a pass that trains, the shortest of the ranks', so that all take the same batch for the last."""
        for current in self._passes:
            if current.bit == bit and current.lengths and min(current.lengths) > 0:
                return min(current.lengths)
        return len(loader)

    def _goes_on(self, loader: DataLoader, current: _Pass, has_batch: bool) -> bool:
        if current.trains and threading.get_ident() == self._loop.thread:  # and not one that reads ahead
            channel = self._loop.open()
            if current.lengths is None:
                current.lengths = channel.all_gather_int("the lengths of the training loaders", sized_len(loader) or 0)
            return all_have_a_batch(channel, has_batch, self._logged)
        if not has_batch:
            self._ended |= current.bit
        return has_batch

    def meet(self, channel: Channel, point: str) -> None:
        """Before a collective of the user's. One in a rank's extra batch must not pair with one after the loop."""
        evaluating = sum({current.bit for current in self._passes if not current.trains})
        headers = channel.all_gather_headers(point, _PassHeader(evaluating, self._ended))
        self._ended = 0
        for rank, header in enumerate(headers):
            unfinished = header.evaluating & ~header.ended
            finished = [other for other, theirs in enumerate(headers) if theirs.ended & unfinished]
            if finished:
                raise RankError(
                    f"Rank {rank} has reached {point} inside a loop over a loader that has ended on ranks {finished}. "
                    f"Collect the results on each rank, and combine them once after the loop. {ADVICE}"
                )


class LoopLoader:
    """Other attributes are the loader's own."""

    def __init__(self, loader: DataLoader, run_pass: Callable[[], Iterator[object]], length: Callable[[], int]) -> None:
        vars(self).update(vars(loader))  # Fabric's wrapper copies these in turn
        self._start_pass = run_pass
        self._length = length
        if is_stateful(loader):
            self.state_dict = loader.state_dict
            self.load_state_dict = loader.load_state_dict

    def __len__(self) -> int:
        return self._length()

    def __iter__(self) -> Iterator[object]:
        return self._start_pass()


class _PaddedForTraining(Sampler[object]):
    """Leaves out the sample that a DistributedSampler repeats, which is a rank's last, unless the pass trains."""

    def __init__(self, sampler: DistributedSampler, passes: list[_Pass], bit: int) -> None:
        assert isinstance(sampler.dataset, Sized)
        self.sampler = sampler
        self._unpadded = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        self._passes = passes
        self._bit = bit

    def __iter__(self) -> Iterator[object]:
        own_passes = [current for current in self._passes if current.bit == self._bit]
        for position, index in enumerate(self.sampler):
            if position < self._unpadded or not own_passes or own_passes[-1].keeps_padding:
                yield index

    def __len__(self) -> int:
        """Equal on all ranks unless gradients are off, since schedules are computed from it."""
        return len(self.sampler) if torch.is_grad_enabled() else self._unpadded

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)


def _repeats_samples(sampler: object) -> bool:
    if type(sampler) not in (DistributedSampler, DistributedSamplerWrapper):  # a subclass may count otherwise
        return False
    assert isinstance(sampler, DistributedSampler) and isinstance(sampler.dataset, Sized)
    return sampler.total_size > len(sampler.dataset)
