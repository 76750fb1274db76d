"""Comparing the ranks' tensors before a collective. Unequal ones would abort the process, or come back as garbage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_shard.comm.channel import Channel, outside_inference
from lightning_shard.weight.remote.encoding import digest

PADDING_ADVICE = (
    "In evaluation the strategy counts each sample once, so the ranks' batches can differ in size and number. "
    "`ShardedEmbeddingStrategy(pad_evaluation=True)` keeps DistributedSampler's repeated samples, as DDP does."
)


def describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype}"


def announce(channel: Channel, point: str, tensor: Tensor) -> None:
    """The header before a collective of all ranks. It carries a digest, so comparing takes no further exchange."""
    own = describe(tensor)
    if len(set(channel.all_gather_int(point, digest(own.encode())))) > 1:
        require_equal(point, channel.all_gather_unannounced(point, own))


def compare_in_group(group: Any, point: str, tensor: Tensor) -> None:
    """For a process group of the user's, which has no headers."""
    if dist.get_rank(group) < 0:  # not a member
        return
    descriptions: list[str | None] = [None] * dist.get_world_size(group)
    with outside_inference():
        dist.all_gather_object(descriptions, describe(tensor), group=group)
    require_equal(f"{point} in a process group", descriptions)


def require_equal(point: str, descriptions: Sequence[str | None]) -> None:
    """`descriptions` are by rank, with None for a rank that has no tensor."""
    ranks_with: dict[str, list[int]] = {}
    for rank, description in enumerate(descriptions):
        if description is not None:
            ranks_with.setdefault(description, []).append(rank)
    if len(ranks_with) > 1:
        found = "; ".join(f"ranks {ranks} have {description}" for description, ranks in ranks_with.items())
        raise ValueError(f"The ranks need tensors of one shape and dtype for {point}, but {found}. {PADDING_ADVICE}")
