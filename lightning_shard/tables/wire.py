"""The data collectives. Nothing else in the package moves ids, rows, gradients or state between ranks.

Note [Alignment]
NCCL and RCCL slow down when a rank's segment starts off a 4-byte boundary, which odd counts of 16-bit values cause.
Here every tensor in a message is padded to 16 bytes, on every back end. Padding exists only on the wire.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_shard.tables.arrays import join
from lightning_shard.tables.channel import Channel
from lightning_shard.tables.scratch import scratch

ALIGNMENT = 16


class Expected(NamedTuple):
    """A tensor that is about to arrive."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def aligned(count: int, itemsize: int = 1) -> int:
    """The least count of items, at least `count`, that fills whole 16-byte units."""
    return count + -count % (ALIGNMENT // itemsize)


def all_to_all(
    channel: Channel,
    what: str,
    outgoing: Sequence[Sequence[Tensor]],
    expected: Sequence[Sequence[Expected]],
    meanwhile: Callable[[], None] | None = None,
) -> list[list[Tensor]]:
    """Send `outgoing[rank]` to each rank, and return the tensors from each, as views of one new buffer.

    `meanwhile` is work to do while they travel.
    """
    if channel.size == 1:
        return [list(outgoing[0])]
    padding = torch.zeros(ALIGNMENT, dtype=torch.uint8, device=channel.device)
    pieces = [padding[:0]]
    for tensor in (tensor for message in outgoing for tensor in message if tensor.numel()):
        flat = tensor.to(channel.device).contiguous()
        pieces.append(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8))
        if flat.nbytes % ALIGNMENT:
            pieces.append(padding[: -flat.nbytes % ALIGNMENT])
    sent = join(pieces)
    if sent.data_ptr() % ALIGNMENT:
        sent = sent.clone()
    sent_sizes = [sum(aligned(tensor.nbytes) for tensor in message) for message in outgoing]
    received_sizes = [sum(aligned(item.nbytes) for item in message) for message in expected]
    with channel.waiting_for(what), torch.inference_mode(False):
        received = scratch(what, (sum(received_sizes),), torch.uint8, channel.device)
        work = dist.all_to_all_single(received, sent, received_sizes, sent_sizes, async_op=True)
        if meanwhile is not None:
            meanwhile()
        work.wait()
    channel.bytes_sent += sum(sent_sizes) - sent_sizes[channel.rank]

    incoming: list[list[Tensor]] = [[] for _ in expected]
    start = 0
    for tensors, message in zip(incoming, expected, strict=True):
        for item in message:
            tensors.append(received[start : start + item.nbytes].view(item.dtype).view(item.shape))
            start += aligned(item.nbytes)
    return incoming


def all_gather(channel: Channel, what: str, part: Tensor) -> Tensor:
    """Every rank's flat `part`, end to end. The parts have one length, which comes from `aligned`."""
    assert part.nbytes % ALIGNMENT == 0
    whole = part.new_empty(len(part) * channel.size)
    with channel.waiting_for(what):
        dist.all_gather_single(whole, part)
    channel.bytes_sent += part.nbytes * (channel.size - 1)
    return whole


def all_sum(channel: Channel, what: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The sums over the ranks of tensors of one dtype, as views of one new buffer."""
    sizes = [tensor.numel() for tensor in tensors]
    share = aligned(math.ceil(sum(sizes) / channel.size), tensors[0].element_size())
    sizes.append(share * channel.size - sum(sizes))
    flat = torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_zeros(sizes[-1])]).to(channel.device)
    if channel.size > 1:
        with channel.waiting_for(what):
            dist.all_reduce(flat)
        channel.bytes_sent += 2 * share * flat.element_size() * (channel.size - 1)
    return [piece.view(tensor.shape) for piece, tensor in zip(flat.split(sizes), tensors, strict=False)]
