"""Comparing the ranks' tensors before a collective. Unequal ones would abort the process, or come back as garbage."""

from __future__ import annotations

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from lightning_shard.comm.channel import Channel
from lightning_shard.comm.link import outside_inference
from lightning_shard.weight.remote.encoding import digest


class UnequalTensorsError(ValueError):
    """Every rank raises it, before any values have been sent."""


def describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype}"


def announce(channel: Channel, point: str, description: str) -> None:
    """The header before a collective of all ranks. It carries a digest, so comparing takes no further exchange."""
    digests = channel.all_gather_int(point, digest(description.encode()))
    if len(set(digests)) > 1:
        require_equal(point, channel.all_gather_unannounced(point, description))


def is_default(group: dist.ProcessGroup | None) -> bool:
    return group is None or group is dist.group.WORLD


def compare_in_group(group: dist.ProcessGroup | None, point: str, tensor: Tensor) -> None:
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
        raise UnequalTensorsError(f"The ranks need tensors of one shape and dtype for {point}, but {found}.")
