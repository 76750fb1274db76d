"""`strategy.reduce` over the ranks that still have evaluation batches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from lightning_shard.comm.channel import Channel
from lightning_shard.trainer import shapes

REDUCTION = "a value to reduce (`sync_dist`)"
# The points at which a rank may wait while others go on with their batches, and so with their reductions.
END_OF_LOADER = "the other ranks to finish an evaluation loader"
REQUEUE = "a checkpoint before SLURM requeues the job"

_FUNCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}


def reduce(
    channel: Channel,
    all_reduce: Callable[..., Tensor],
    tensor: Tensor,
    group: ProcessGroup | None,
    op: ReduceOp | str | None,
    needs_all_ranks: bool,
) -> Tensor:
    """`all_reduce` is DDPStrategy's `reduce`. `needs_all_ranks`, as in training, saves a header."""
    name = _name_of(op)
    if name == "mean" and not tensor.is_floating_point():
        tensor = tensor.double()  # Lightning averages the ranks' sample counts, and would round the result down
    if not shapes.is_default(group):
        shapes.compare_in_group(group, REDUCTION, tensor)
        return all_reduce(tensor, group, op)
    if needs_all_ranks or channel.are_all_at(REDUCTION, (END_OF_LOADER, REQUEUE)):
        shapes.announce(channel, REDUCTION, shapes.describe(tensor))
        return all_reduce(tensor, group, op)
    values = _gather_values(channel, tensor.detach().cpu())
    return _FUNCTIONS[name](torch.stack(values), 0).to(tensor)


def joining_reductions(channel: Channel) -> dict[str, Callable[[], object]]:
    """What a rank that has no value does when others reach `reduce`, for `exchange_headers(join_meanwhile=...)`."""
    return {REDUCTION: partial(_gather_values, channel, None)}


def _name_of(op: ReduceOp | str | None) -> str:
    if op is None:
        return "sum"
    name = str(getattr(op, "name", op)).lower()
    return "mean" if name == "avg" else name


def _gather_values(channel: Channel, own: Tensor | None) -> list[Tensor]:
    """They travel pickled, so unequal ones arrive whole and are compared afterwards."""
    values = channel.all_gather_unannounced(REDUCTION, own)
    shapes.require_equal(REDUCTION, [None if value is None else shapes.describe(value) for value in values])
    return [value for value in values if value is not None]
