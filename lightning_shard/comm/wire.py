"""The data collectives. Nothing else in the package moves ids, rows, gradients or state between ranks.

Note [Alignment]
NCCL and RCCL slow down when a rank's segment starts off a 4-byte boundary, which odd counts of 16-bit values cause.
Here every tensor in a message is padded to 16 bytes, on every back end. Padding exists only on the wire.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_shard.comm.channel import Channel, outside_inference
from lightning_shard.tensors.arrays import cache_tensors, join
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.scratch import scratch

ALIGNMENT = 16
ALL_GATHER = (
    "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
)  # before torch 2.13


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
    incoming = _exchange_padded(
        channel, what, messages, [[item.nbytes for item in message] for message in expected], None
    )
    return [
        [piece.view(item.dtype).view(item.shape) for piece, item in zip(pieces, message, strict=True)]
        for pieces, message in zip(incoming, expected, strict=True)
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
    sent_sizes = [_sizes(tensor.shape, tensor.dtype, counts) for tensor, counts in outgoing]
    received_sizes = [_sizes(item.shape, item.dtype, counts) for item, counts in expected]
    if len(outgoing) == len(expected) == 1 and not math.gcd(*sent_sizes[0], *received_sizes[0]) % ALIGNMENT:
        sent = _bytes_of(outgoing[0][0])
        arrived = [_exchange_bytes(channel, what, sent, sent_sizes[0], received_sizes[0], meanwhile)]
    elif takes_cpu_path(channel.mesh.device):
        arrived = _exchange_on_cpu(channel, what, [x for x, _ in outgoing], sent_sizes, received_sizes, meanwhile)
    else:
        pieces = [_bytes_of(x).split_with_sizes(sizes) for (x, _), sizes in zip(outgoing, sent_sizes, strict=True)]
        messages, sizes = (_by_rank(lists, channel.mesh.size) for lists in (pieces, received_sizes))
        arrived = [join(x) for x in zip(*_exchange_padded(channel, what, messages, sizes, meanwhile), strict=True)]
    return [_typed(tensor, item) for tensor, (item, _) in zip(arrived, expected, strict=True)]


def _typed(data: Tensor, spec: TensorSpec) -> Tensor:
    flat = data.view(spec.dtype) if data.numel() else data.new_empty(0, dtype=spec.dtype)
    return flat if len(spec.shape) == 1 else flat.view(spec.shape)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _sizes(shape: Sequence[int], dtype: torch.dtype, counts: list[int]) -> list[int]:
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    return [count * row_bytes for count in counts]


def _by_rank(lists: Sequence[Sequence[Any]], ranks: int) -> list[Sequence[Any]]:
    return list(zip(*lists, strict=True)) or [()] * ranks


@cache_tensors
def _paddings(device: torch.device) -> Sequence[Tensor]:
    """One of each length."""
    with torch.inference_mode(False):
        return [torch.zeros(length, dtype=torch.uint8, device=device) for length in range(ALIGNMENT)]


def _exchange_on_cpu(
    channel: Channel,
    what: str,
    tensors: Sequence[Tensor],
    sizes: Sequence[list[int]],
    theirs: Sequence[list[int]],
    meanwhile: Callable[[], None] | None,
) -> list[Tensor]:
    """`_exchange_padded` in NumPy's cheaper calls. Sizes are by tensor, then rank. Returns each tensor's bytes."""
    sent_sizes, places = _padded_layout(sizes, channel.mesh.size)
    received_sizes, their_places = _padded_layout(theirs, channel.mesh.size)
    sent = np.empty(sum(sent_sizes), dtype=np.uint8)
    for tensor, own in zip(tensors, places, strict=True):
        data, start = _bytes_of(tensor).numpy(), 0
        for place in own:
            sent[place] = data[start : (start := start + place.stop - place.start)]
            sent[place.stop : aligned(place.stop)] = 0
    with outside_inference():
        data = _exchange_bytes(channel, what, torch.from_numpy(sent), sent_sizes, received_sizes, meanwhile).numpy()
    return [torch.from_numpy(np.concatenate([data[place] for place in own])) for own in their_places]


def _padded_layout(sizes: Sequence[list[int]], ranks: int) -> tuple[list[int], list[list[slice]]]:
    """The bytes for each rank, and where each tensor's pieces lie."""
    totals, start = [], 0
    places: list[list[slice]] = [[] for _ in sizes]
    for rank in range(ranks):
        first = start
        for own, size in zip(places, sizes, strict=True):
            own.append(slice(start, start + size[rank]))
            start += aligned(size[rank])
        totals.append(start - first)
    return totals, places


def _exchange_padded(
    channel: Channel,
    what: str,
    messages: Sequence[Sequence[Tensor]],
    sizes: Sequence[Sequence[int]],
    meanwhile: Callable[[], None] | None,
) -> list[Sequence[Tensor]]:
    """Strings of bytes for each rank, padded and sent as one. Returns those from each rank, which have `sizes`."""
    paddings = _paddings(channel.mesh.device)
    pieces: list[Tensor] = []
    for piece in chain.from_iterable(messages):
        pieces += (piece, paddings[-piece.nbytes % ALIGNMENT])
    sent_sizes = [sum(aligned(piece.nbytes) for piece in message) for message in messages]
    received_sizes = [sum(map(aligned, message)) for message in sizes]
    received = _exchange_bytes(channel, what, join(pieces or paddings[:1]), sent_sizes, received_sizes, meanwhile)
    cuts = [length for size in chain.from_iterable(sizes) for length in (size, -size % ALIGNMENT)]
    arrived = iter(received.split_with_sizes(cuts)[::2])
    return [list(islice(arrived, len(message))) for message in sizes]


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
            channel.poller.wait(work)
        else:  # only the device's stream waits
            work.wait()
    channel.bytes_sent += sum(sent_sizes) - sent_sizes[channel.mesh.rank]
    return received


def all_gather(channel: Channel, what: str, part: Tensor) -> Tensor:
    """Every rank's flat `part`, end to end. The parts have one length, which comes from `aligned`."""
    assert part.nbytes % ALIGNMENT == 0
    whole = part.new_empty(len(part) * channel.mesh.size)
    with channel.waiting_for(what):
        getattr(dist, ALL_GATHER)(whole, part, group=channel.data_group)
    channel.bytes_sent += part.nbytes * (channel.mesh.size - 1)
    return whole


def all_sum(channel: Channel, what: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The sums over the ranks of tensors of one dtype, as views of one new buffer."""
    sizes = [tensor.numel() for tensor in tensors]
    share = aligned(math.ceil(sum(sizes) / channel.mesh.size), tensors[0].element_size())
    sizes.append(share * channel.mesh.size - sum(sizes))
    flat = torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_zeros(sizes[-1])]).to(
        channel.mesh.device
    )
    if channel.mesh.size > 1:
        with channel.waiting_for(what):
            dist.all_reduce(flat, group=channel.data_group)
        channel.bytes_sent += 2 * share * flat.element_size() * (channel.mesh.size - 1)
    return [piece.view(tensor.shape) for piece, tensor in zip(flat.split(sizes), tensors, strict=False)]
