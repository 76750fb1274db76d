"""Gathering a runtime's tables, for a state dict or for good."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lightning_shard.fsdp.blocks import with_whole_values
from lightning_shard.optim import in_backward
from lightning_shard.phase import Phase
from lightning_shard.reshard import placement
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.weight import copies


def full_state_dict(runtime: Runtime) -> dict[str, Any]:
    """A collective."""
    if runtime.model is None:
        raise RuntimeError("There is no model yet. Call this during or after `fit`.")
    if not runtime.attached:
        return copies.whole_on_cpu(runtime.model.state_dict(), {})
    sharded = runtime.sharded
    with sharded.together(placement.GATHERING):
        wholes = placement.gather(sharded, sharded.mesh.ranks)
        with sharded.service.quietly():
            state = with_whole_values(sharded.channel, runtime.model.state_dict())
    with sharded.service.quietly():
        return copies.whole_on_cpu(state, wholes)


def unshard(runtime: Runtime, ranks: Sequence[int]) -> None:
    """A collective. `ranks` get the whole tables and blocks, and the others empty ones."""
    if not runtime.attached:
        return
    runtime.last_plan = runtime.plan
    sharded = runtime.sharded
    with sharded.together(placement.GATHERING):
        copies.keep_values(sharded.service)
        with sharded.engine.phases.entering(Phase.PLACING):
            wholes = placement.gather(sharded, ranks)
            sharded.blocks.unshard(keeps_values=sharded.mesh.rank in ranks)
            sharded.detach(wholes)
    in_backward.drop_state(sharded)
    runtime.drop_stale_adapters()
