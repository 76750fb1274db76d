"""A check that the dense parameters are the same on all ranks.

DDP averages gradients and never compares weights. So code that treats the ranks differently, such as a hook that adds
each rank's own noise, would train a different model on each rank without any error.
"""

from __future__ import annotations

import warnings
import zlib

from lightning_shard import compat
from lightning_shard.optim.checksums import checksum
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.store.table import table_of

_LONGEST_GAP = 1024  # steps


def is_due(steps: int) -> bool:
    """After steps 1 to 4, then at powers of two, and then at even gaps."""
    return steps > 0 and (steps <= 4 or steps.bit_count() == 1 or steps % _LONGEST_GAP == 0)


class DriftCheck:
    """For one fit. All ranks run the same training batches, so they agree on when to compare without a message."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._steps = 0  # of this fit, so that a resumed one is checked early too
        self._has_warned = False

    def begin_batch(self, global_step: int) -> None:
        """A collective, when a comparison is due."""
        if not self._runtime.is_accumulating:
            if is_due(self._steps):
                self.compare("the comparison of the dense parameters before a training step", global_step)
            self._steps += 1

    def compare(self, point: str, global_step: int) -> None:
        """A collective. It takes one header exchange at `point`, unless the ranks differ."""
        channel = self._runtime.channel
        if channel.mesh.size == 1 or self._has_warned:
            return
        own = self._checksums()
        digest = zlib.crc32(repr(sorted(own.items())).encode())
        if len(set(channel.all_gather_int(point, digest))) == 1:
            return
        self._has_warned = True
        if by_rank := channel.gather_unannounced(point, own):
            warnings.warn(_describe(by_rank, global_step), stacklevel=2)

    def _checksums(self) -> dict[str, int]:
        model = self._runtime.sharded.model
        ignored = set(getattr(model, compat.DDP_IGNORE, ()))
        sums = {}
        for name, parameter in model.named_parameters():
            if name not in ignored and table_of(parameter) is None:
                value = checksum(parameter)
                if isinstance(value, int):  # tensor subclasses have none
                    sums[name] = value
        return sums


def _describe(by_rank: list[dict[str, int]], global_step: int) -> str:
    names = dict.fromkeys(name for sums in by_rank for name in sums)
    differing = [name for name in names if len({sums.get(name) for sums in by_rank}) > 1]
    name = differing[0]
    rank = next(rank for rank, sums in enumerate(by_rank) if sums.get(name) != by_rank[0].get(name))
    return (
        f"The dense parameter '{name}' differs between ranks 0 and {rank} at step {global_step} ({len(differing)} of "
        f"{len(names)} differ), so the ranks are training different models, and a checkpoint keeps only rank 0's. "
        "Look for code that changes weights, gradients or learning rates by a value that depends on the rank."
    )
