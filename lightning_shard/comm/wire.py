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

from lightning_shard.comm.channel import Channel
from lightning_shard.comm.link import outside_inference
from lightning_shard.tensors.arrays import cache_tensors, join
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.scratch import scratch

ALIGNMENT = 16
# Torch 2.13 has renamed this function.
ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


class TensorSpec(NamedTuple):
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
    channel: Channel, what: str, outgoing: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[TensorSpec]]
) -> list[list[Tensor]]:
    """Send `outgoing[rank]` to each rank, and return the tensors from each, as views of one new buffer."""
    if channel.mesh.size == 1:
        return [list(outgoing[0])]
    messages = [[_bytes_of(tensor.to(channel.mesh.device)) for tensor in message] for message in outgoing]
    sizes = [[spec.nbytes for spec in specs] for specs in expected]
    incoming = _exchange_padded(channel, what, messages, sizes, None)
    return [
        [piece.view(spec.dtype).view(spec.shape) for piece, spec in zip(pieces, specs, strict=True)]
        for pieces, specs in zip(incoming, expected, strict=True)
    ]


def all_to_all_split(
    channel: Channel,
    what: str,
    outgoing: Sequence[tuple[Tensor, list[int]]],
    expected: Sequence[tuple[TensorSpec, list[int]]],
    meanwhile: Callable[[], None] | None = None,
) -> list[Tensor]:
    """An all-to-all of tensors that are each cut along their first dimension, into so many rows for each rank.

    Returns the expected tensors, with the ranks' rows end to end. `meanwhile` is work to do while they travel.
    The count of operators does not depend on the count of ranks.
    """
    if channel.mesh.size == 1:
        return [tensor for tensor, _ in outgoing]
    # Sizes are in bytes, by tensor and then by rank.
    sent_sizes = [_sizes(tensor.shape, tensor.dtype, counts) for tensor, counts in outgoing]
    received_sizes = [_sizes(spec.shape, spec.dtype, counts) for spec, counts in expected]
    sent = [_bytes_of(tensor) for tensor, _ in outgoing]

    is_one_tensor = len(outgoing) == len(expected) == 1
    if is_one_tensor and math.gcd(*sent_sizes[0], *received_sizes[0]) % ALIGNMENT == 0:
        # It needs no padding, so it travels without a copy.
        arrived = [_exchange_bytes(channel, what, sent[0], sent_sizes[0], received_sizes[0], meanwhile)]
    else:
        pieces = [data.split_with_sizes(sizes) for data, sizes in zip(sent, sent_sizes, strict=True)]
        no_pieces = [()] * channel.mesh.size
        pieces_by_rank = list(zip(*pieces, strict=True)) or no_pieces
        sizes_by_rank = list(zip(*received_sizes, strict=True)) or no_pieces
        arrived_by_rank = _exchange_padded(channel, what, pieces_by_rank, sizes_by_rank, meanwhile)
        arrived = [join(pieces_of_tensor) for pieces_of_tensor in zip(*arrived_by_rank, strict=True)]
    return [_from_bytes(data, spec) for data, (spec, _) in zip(arrived, expected, strict=True)]


def all_gather(channel: Channel, what: str, part: Tensor) -> Tensor:
    """Every rank's flat `part`, end to end. The parts have one length, which comes from `aligned`."""
    assert part.nbytes % ALIGNMENT == 0
    whole = part.new_empty(len(part) * channel.mesh.size)
    with channel.waiting_for(what):
        getattr(dist, ALL_GATHER)(whole, part, group=channel.data_group)
    channel.link.bytes_sent += part.nbytes * (channel.mesh.size - 1)
    return whole


def all_sum(channel: Channel, what: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The sums over the ranks of tensors of one dtype, as views of one new buffer."""
    ranks = channel.mesh.size
    sizes = [tensor.numel() for tensor in tensors]
    share = aligned(math.ceil(sum(sizes) / ranks), tensors[0].itemsize)  # the values that each rank reduces
    padding = tensors[0].new_zeros(share * ranks - sum(sizes))
    flattened = [tensor.flatten() for tensor in tensors]
    flat = torch.cat([*flattened, padding]).to(channel.mesh.device)
    if ranks > 1:
        with channel.waiting_for(what):
            dist.all_reduce(flat, group=channel.data_group)
        channel.link.bytes_sent += 2 * share * flat.itemsize * (ranks - 1)
    *sums, _ = flat.split([*sizes, len(padding)])
    return [total.view(tensor.shape) for total, tensor in zip(sums, tensors, strict=True)]


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _from_bytes(data: Tensor, spec: TensorSpec) -> Tensor:
    if not data.numel():
        return data.new_empty(spec.shape, dtype=spec.dtype)
    return data.view(spec.dtype).view(spec.shape)


def _sizes(shape: Sequence[int], dtype: torch.dtype, counts: list[int]) -> list[int]:
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    return [count * row_bytes for count in counts]


@cache_tensors
def _paddings(device: torch.device) -> Sequence[Tensor]:
    """Zero bytes, in a tensor of each length below the alignment."""
    with torch.inference_mode(False):
        return [torch.zeros(length, dtype=torch.uint8, device=device) for length in range(ALIGNMENT)]


def _exchange_padded(
    channel: Channel,
    what: str,
    messages: Sequence[Sequence[Tensor]],
    expected_sizes: Sequence[Sequence[int]],
    meanwhile: Callable[[], None] | None,
) -> list[Sequence[Tensor]]:
    """Send each rank its message, which is some pieces of bytes. Returns the pieces from each rank."""
    paddings = _paddings(channel.mesh.device)
    padded: list[Tensor] = []
    sent_sizes = [0] * len(messages)
    for rank, message in enumerate(messages):
        for piece in message:
            gap = -piece.nbytes % ALIGNMENT
            padded += (piece, paddings[gap])
            sent_sizes[rank] += piece.nbytes + gap

    cuts: list[int] = []  # the length of each piece, and then that of its padding
    received_sizes = [0] * len(expected_sizes)
    for rank, sizes in enumerate(expected_sizes):
        for size in sizes:
            gap = -size % ALIGNMENT
            cuts += (size, gap)
            received_sizes[rank] += size + gap

    sent = join(padded) if padded else paddings[0]
    received = _exchange_bytes(channel, what, sent, sent_sizes, received_sizes, meanwhile)
    pieces = received.split_with_sizes(cuts)[::2]
    by_rank: list[Sequence[Tensor]] = []
    start = 0
    for sizes in expected_sizes:
        by_rank.append(pieces[start : start + len(sizes)])
        start += len(sizes)
    return by_rank


def _exchange_bytes(
    channel: Channel,
    what: str,
    sent: Tensor,
    sent_sizes: list[int],
    received_sizes: list[int],
    meanwhile: Callable[[], None] | None,
) -> Tensor:
    """The collective itself, on bytes. All sizes are aligned."""
    if sent.data_ptr() % ALIGNMENT:
        sent = sent.clone()
    with channel.waiting_for(what), outside_inference():
        received = scratch(what, (sum(received_sizes),), torch.uint8, channel.mesh.device)
        work = dist.all_to_all_single(
            received, sent, received_sizes, sent_sizes, group=channel.data_group, async_op=True
        )
        if meanwhile is not None:
            meanwhile()
        if takes_cpu_path(sent):
            channel.link.poller.wait(work)
        else:  # only the device's stream waits
            work.wait()
    channel.link.bytes_sent += sum(sent_sizes) - sent_sizes[channel.mesh.rank]
    return received
