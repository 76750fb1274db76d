"""Whether the ranks may save now.

Note [A checkpoint holds one whole step]
Shards from before and after an optimizer step would load together without an error. So before every save each rank says
where it stands, and all refuse unless all are at the same step and none is partway through applying one. A step is
applied from the optimizer's first write until the loop has counted the batch and stepped the schedulers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.payload import ALL_RANKS_SAVE
from lightning_shard.comm.channel import Channel
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.phase import Phase, Phases

_ADVICE = "Earlier checkpoints are unchanged."


class PartwayError(CheckpointError):
    """The ranks are at one step, but some have applied part of the next."""


class _StepHeader(NamedTuple):
    step: int
    is_partway: bool


def refuse_mid_exchange(channel: Channel, phases: Phases) -> None:
    """Refuse a save from a signal handler or an autograd hook while the other ranks are inside a collective."""
    is_busy = channel.is_mid_exchange or Phase.ROUND in phases or Phase.AUTOGRAD in phases
    if is_busy and channel.mesh.size > 1 and not channel.broken:
        raise CheckpointError(
            f"No checkpoint was saved: this rank is in the middle of a step's communication. {_ADVICE} Set a flag in "
            "the signal handler or hook, and save in `on_train_batch_end` once all ranks have it."
        )


def require_whole_step(
    sharded: ShardedModel, adapters: Sequence[OptimizerAdapter], step: int, is_uncounted: bool
) -> None:
    """A collective. `is_uncounted` says that this rank's optimizer has stepped in a batch that has not ended."""
    is_partway = is_uncounted or any(adapter.is_partway for adapter in adapters)
    headers = sharded.channel.all_gather_headers(ALL_RANKS_SAVE, _StepHeader(step, is_partway))
    steps = [header.step for header in headers]
    partway = [rank for rank, header in enumerate(headers) if header.is_partway]
    if len(set(steps)) > 1:
        raise CheckpointError(
            f"No checkpoint was saved: the ranks are at different steps ({steps}), so their shards do not "
            f"belong together. {_ADVICE}"
        )
    if ranks := sorted({*sharded.torn_ranks(), *partway}):
        raise PartwayError(
            f"No checkpoint was saved: ranks {ranks} are partway through an optimizer step, so the weights, the "
            f"optimizer and the step count do not belong together. {_ADVICE}"
        )
