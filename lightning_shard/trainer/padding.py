"""The samples that a DistributedSampler repeats to even the ranks out, which evaluation would count twice."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sized
from contextlib import AbstractContextManager
from functools import partial

from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from lightning_shard.trainer import patches
from lightning_shard.trainer.packages import package_of

ADVICE = (
    "In evaluation the strategy counts each sample once, so the ranks' batches can differ in size and number. "
    "`ShardedEmbeddingStrategy(pad_evaluation=True)` keeps DistributedSampler's repeated samples, as DDP does."
)


class Padding:
    """Of the evaluation loaders of one run."""

    def __init__(self, pad_evaluation: bool) -> None:
        self._is_kept = pad_evaluation
        self._was_dropped = False  # from a sampler whose samples do not divide evenly

    def apply(self, loader: object, trainer: Trainer) -> None:
        batch_sampler = getattr(loader, "batch_sampler", None)
        for holder in (loader, batch_sampler):
            self._apply_to_sampler(getattr(holder, "sampler", None), trainer)

    def applied_to_new_samplers(self, trainer: Trainer) -> AbstractContextManager[None]:
        """To those that Lightning adds, which a batch sampler of the user's may hide from `apply`."""
        return patches.around(trainer._data_connector, "_resolve_sampler", partial(self._resolve_sampler, trainer))

    def advise(self, error: BaseException, trainer: Trainer) -> None:
        """Name `pad_evaluation` in an error about uneven ranks, if it would have evened them out."""
        batches = trainer.fit_loop.epoch_loop.batch_progress.current
        is_in_training_batch = trainer.training and batches.ready > batches.completed
        if self._was_dropped and not is_in_training_batch and ADVICE not in str(error):
            error.args = (f"{error} {ADVICE}",)

    def _resolve_sampler(
        self, trainer: Trainer, resolve: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        try:
            with warnings.catch_warnings():
                if not self._is_kept:  # Lightning warns of the repeated samples
                    warnings.filterwarnings("ignore", "Using `DistributedSampler` with the dataloaders")
                sampler = resolve(*args, **kwargs)
        except AssertionError:  # the sampler for predictions insists on a sample for every rank
            if not trainer.predicting:
                raise
            return []
        if trainer.validating or trainer.testing:
            self._apply_to_sampler(sampler, trainer)
        return sampler

    def _apply_to_sampler(self, sampler: object, trainer: Trainer) -> None:
        if not isinstance(sampler, DistributedSampler):
            return
        wrapper = package_of(trainer).get_from_fabric("utilities.distributed.DistributedSamplerWrapper")
        if type(sampler) not in (DistributedSampler, wrapper) or sampler.drop_last:  # a subclass may count otherwise
            return
        assert isinstance(sampler.dataset, Sized)
        samples = len(sampler.dataset)
        padded = math.ceil(samples / sampler.num_replicas) * sampler.num_replicas
        if self._is_kept:
            sampler.total_size = padded  # an earlier Trainer may have taken the padding off the user's own sampler
        else:
            sampler.total_size = samples
            self._was_dropped |= samples != padded
        sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
