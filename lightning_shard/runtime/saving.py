"""Saving a runtime's model and optimizers."""

from __future__ import annotations

from functools import partial
from typing import Any

from lightning_shard.checkpoint import contents, full
from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.optimizers import in_backward_states
from lightning_shard.checkpoint.whole_step import refuse_mid_exchange, require_whole_step
from lightning_shard.phase import Phase
from lightning_shard.runtime.runtime import Runtime


def begin_checkpoint(runtime: Runtime) -> None:
    """Before the model's state dict is taken for a checkpoint."""
    if (sharded := runtime.attached) and not sharded.channel.is_standby:
        refuse_mid_exchange(sharded.channel, runtime.phases)
    for adapter in runtime.adapters:
        adapter.partition.widen()  # the module may save from inside the optimizer's step


def save(
    runtime: Runtime, checkpoint: dict[str, Any], destination: Destination, step: int, may_follow_update: bool
) -> None:
    """A collective. `may_follow_update` allows a save between an optimizer's step and the end of its batch."""
    sharded, is_uncounted = runtime.sharded, runtime.phases.state is Phase.UPDATED and not may_follow_update
    if Phase.SHARDS in sharded.engine.phases:
        raise CheckpointError("No checkpoint can be saved inside `local_shards()`. End that `with` block first.")
    adapters = runtime.adapters if "optimizer_states" in checkpoint or runtime.follows_optimizers else ()
    with sharded.together("a checkpoint, which all ranks must save"):
        require_whole_step(sharded, adapters, step, is_uncounted or runtime.phases.torn_in is Phase.UPDATED)
        if "optimizer_states" in checkpoint:
            checkpoint = checkpoint | in_backward_states(sharded, runtime.adapters)
        checkpoint = contents.with_sharded_tensors(checkpoint, sharded)
        write = partial(runtime.saver.write, destination, step, runtime.plan)
        if runtime.options.state_dict_type == "full":
            write = partial(full.write_file, destination)
        contents.save(checkpoint, write, sharded, runtime.adapters, runtime.optimizers)
