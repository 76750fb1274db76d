"""Whether the ranks may save now.

Note [A checkpoint holds one whole step]
Shards from before and after an optimizer step would load together without an error. So before every save each rank says
where it stands, and all refuse unless all are at the same step and none is partway through applying one. A step is
applied from the optimizer's first write until the loop has counted the batch and stepped the schedulers.
"""

from __future__ import annotations

from collections.abc import Sequence

from lightning_shard import internals
from lightning_shard.optim.driver import Driver
from lightning_shard.state.reader import CheckpointError
from lightning_shard.state.sharded_model import ShardedModel

_ADVICE = "Earlier checkpoints are unchanged."


def refuse_mid_exchange(sharded: ShardedModel) -> None:
    """Only a signal handler or an autograd hook gets here, and the other ranks could not answer a vote."""
    exchange = sharded.exchange
    if exchange.channel.size == 1 or exchange.channel.broken:
        return
    if exchange.channel.is_mid_exchange or exchange.in_round or exchange.delivery or internals.in_backward():
        raise CheckpointError(
            f"No checkpoint was saved: this rank is in the middle of a step's communication. {_ADVICE} Set a flag in "
            "the signal handler or hook, and save in `on_train_batch_end` once all ranks have it."
        )


def require_whole_step(sharded: ShardedModel, drivers: Sequence[Driver], step: int, is_uncounted: bool) -> None:
    """A collective. `is_uncounted` says that this rank's optimizer has stepped in a batch that has not ended."""
    channel = sharded.exchange.channel
    is_partway = is_uncounted or any(driver.is_partway for driver in drivers)
    own = [step, sum(driver.steps_applied for driver in drivers), is_partway]
    steps, applied, partway = zip(
        *channel.meet("a checkpoint, which all ranks must save", [own] * channel.size), strict=True
    )
    if len(set(steps)) > 1:
        raise CheckpointError(
            f"No checkpoint was saved: the ranks are at different steps ({list(steps)}), so their shards do not "
            f"belong together. {_ADVICE}"
        )
    if any(partway) or len(set(applied)) > 1:
        ranks = [rank for rank in range(channel.size) if partway[rank] or applied[rank] > min(applied)]
        raise CheckpointError(
            f"No checkpoint was saved: ranks {ranks} are partway through an optimizer step, so the weights, the "
            f"optimizer and the step count do not belong together. {_ADVICE}"
        )
    sharded.check_layout()
