"""The data collectives. Nothing else in the package moves ids, rows, gradients or state between ranks.

Note [Alignment]
NCCL and RCCL slow down when a rank's segment starts off a 4-byte boundary, which odd counts of 16-bit values cause.
Here every tensor in a message is padded to 16 bytes, on every back end. Padding exists only on the wire.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_shard.comm.channel import Channel
from lightning_shard.comm.link import outside_inference
from lightning_shard.comm.packing import ALIGNMENT, Packing, join_padded, packing_for, split_padded
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.scratch import scratch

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
    sent = join_padded(chain.from_iterable(messages), channel.mesh.device)
    sent_sizes = [sum(aligned(piece.nbytes) for piece in message) for message in messages]
    received_sizes = [sum(aligned(spec.nbytes) for spec in specs) for specs in expected]
    buffer = _exchange_bytes(channel, what, sent, sent_sizes, received_sizes, None)
    pieces = iter(split_padded(buffer, [spec.nbytes for specs in expected for spec in specs]))
    return [[next(pieces).view(spec.dtype).view(spec.shape) for spec in specs] for specs in expected]


def all_to_all_split(
    channel: Channel,
    what: str,
    outgoing: Sequence[tuple[Tensor, list[int]]],
    expected: Sequence[tuple[TensorSpec, list[int]]],
    meanwhile: Callable[[], None] | None = None,
) -> list[Tensor]:
    """An all-to-all of tensors that are each cut along their first dimension, into so many rows for each rank.

    Returns the expected tensors, with the ranks' rows end to end. `meanwhile` is work to do while they travel.
    """
    if channel.mesh.size == 1:
        return [tensor for tensor, _ in outgoing]
    sent = _packing(outgoing, channel.mesh.size, channel.mesh.device)
    buffer = sent.pack([_bytes_of(tensor) for tensor, _ in outgoing])
    return _exchange_split(channel, what, buffer, sent.sizes, expected, meanwhile)


def all_gather_split(
    channel: Channel, what: str, tensors: Sequence[Tensor], counts: Sequence[list[int]]
) -> list[Tensor]:
    """For each tensor, all ranks' rows end to end. `counts` has each tensor's count of rows on each rank."""
    ranks = channel.mesh.size
    if ranks == 1:
        return list(tensors)
    sent = _packing([(tensor, [tensor.shape[0]]) for tensor in tensors], 1, channel.mesh.device)
    segment = sent.pack([_bytes_of(tensor) for tensor in tensors])
    expected = [
        (TensorSpec((sum(own), *tensor.shape[1:]), tensor.dtype), own)
        for tensor, own in zip(tensors, counts, strict=True)
    ]
    return _exchange_split(channel, what, segment.expand(ranks, -1).flatten(), sent.sizes * ranks, expected, None)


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
    if tensor.stride() != (1,):
        tensor = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return tensor.view(torch.uint8)


def _from_bytes(data: Tensor, spec: TensorSpec) -> Tensor:
    if not data.numel():
        return data.new_empty(spec.shape, dtype=spec.dtype)
    values = data.view(spec.dtype)
    return values if len(spec.shape) == 1 else values.view(*spec.shape)


def _packing(split: Sequence[tuple[Tensor | TensorSpec, list[int]]], ranks: int, device: torch.device) -> Packing:
    row_bytes = [math.prod(tensor.shape[1:]) * tensor.dtype.itemsize for tensor, _ in split]
    return packing_for(row_bytes, [counts for _, counts in split], ranks, device)


def _exchange_split(
    channel: Channel,
    what: str,
    sent: Tensor,
    sent_sizes: list[int],
    expected: Sequence[tuple[TensorSpec, list[int]]],
    meanwhile: Callable[[], None] | None,
) -> list[Tensor]:
    received = _packing(expected, channel.mesh.size, channel.mesh.device)
    buffer = _exchange_bytes(channel, what, sent, sent_sizes, received.sizes, meanwhile)
    return [_from_bytes(data, spec) for data, (spec, _) in zip(received.unpack(buffer), expected, strict=True)]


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
