"""Saving a runtime's model and optimizers."""

from __future__ import annotations

from typing import Any

from lightning_shard.checkpoint import full
from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.optimizers import in_backward_states, wrapped_groups
from lightning_shard.checkpoint.payload import ALL_RANKS_SAVE, build_payload
from lightning_shard.checkpoint.pretrained import pretrained_entry
from lightning_shard.checkpoint.whole_step import refuse_mid_exchange, require_whole_step
from lightning_shard.phase import Phase
from lightning_shard.runtime.runtime import Runtime


def begin_checkpoint(runtime: Runtime) -> None:
    """Before the model's state dict is taken for a checkpoint."""
    sharded = runtime.attached
    if sharded is not None and not sharded.channel.is_standby:
        refuse_mid_exchange(sharded.channel, runtime.phases)
    for adapter in runtime.adapters:
        adapter.partition.widen()  # the module may save from inside the optimizer's step


def save(
    runtime: Runtime, checkpoint: dict[str, Any], destination: Destination, step: int, may_follow_update: bool
) -> None:
    """A collective. `may_follow_update` allows a save between an optimizer's step and the end of its batch."""
    sharded = runtime.sharded
    if Phase.SHARDS in sharded.engine.phases:
        raise CheckpointError("No checkpoint can be saved inside `local_shards()`. End that `with` block first.")
    has_optimizers = "optimizer_states" in checkpoint
    adapters = runtime.adapters if has_optimizers or runtime.follows_optimizers else ()
    is_after_update = runtime.phases.state is Phase.UPDATED and not may_follow_update
    has_failed_after_update = runtime.phases.torn_in is Phase.UPDATED

    with sharded.together(ALL_RANKS_SAVE):
        require_whole_step(sharded, adapters, step, is_uncounted=is_after_update or has_failed_after_update)
        if has_optimizers:
            checkpoint = checkpoint | in_backward_states(sharded, runtime.adapters)
            checkpoint = checkpoint | wrapped_groups(sharded, runtime.optimizers)
        checkpoint = checkpoint | pretrained_entry(sharded.model)
        payload = build_payload(checkpoint, sharded, runtime.adapters, runtime.optimizers)
        if runtime.options.state_dict_type == "full":
            full.write_file(destination, payload, sharded.channel)
        else:
            runtime.saver.save(destination, payload, step, runtime.plan, sharded.channel)
