"""Laying tensors out in one buffer for an all-to-all, and taking them out of the buffer that arrives.

Each tensor has a *piece* for each rank. The buffer holds rank 0's piece of each tensor, then rank 1's, and so on, and
each is padded: see Note [Alignment]. All classes here give that same layout, so each end picks the fastest for itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_shard.tensors.arrays import cache_tensors, join
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.waits import upload

ALIGNMENT = 16
MOST_SLICED = 32  # ranks
_UNITS_IN_A_SLICE = 1024  # that a CPU gathers in about the time that it takes to make one slice
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size


class Packing(Protocol):
    """One end of one all-to-all. All tensors here are flat bytes."""

    sizes: list[int]  # of each rank's segment of the buffer

    def pack(self, tensors: Sequence[Tensor]) -> Tensor: ...

    def unpack(self, buffer: Tensor) -> list[Tensor]: ...


def packing_for(row_bytes: Sequence[int], counts: Sequence[list[int]], ranks: int, device: torch.device) -> Packing:
    """For tensors with rows of those sizes. `counts` has each tensor's count of rows for each rank."""
    if not counts:
        return _Empty(ranks, device)
    if len(counts) == 1 and row_bytes[0] * math.gcd(*counts[0]) % ALIGNMENT == 0:
        return _Unchanged(_times(counts[0], row_bytes[0]))
    if ranks > MOST_SLICED:
        gathered = _Gathered(row_bytes, counts)
        has_large_pieces = gathered.lengths.sum() > _UNITS_IN_A_SLICE * gathered.lengths.size
        if not (has_large_pieces and takes_cpu_path(device)):
            return gathered
    return _Sliced(list(map(_times, counts, row_bytes)), device)


def _times(counts: list[int], factor: int) -> list[int]:
    return list(map(factor.__mul__, counts))


class _Empty:
    """No tensors at all."""

    def __init__(self, ranks: int, device: torch.device) -> None:
        self.sizes = [0] * ranks
        self._device = device

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        return _paddings(self._device)[0]

    def unpack(self, buffer: Tensor) -> list[Tensor]:
        return []


class _Unchanged:
    """One tensor that needs no padding, and so travels without a copy."""

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0]

    def unpack(self, buffer: Tensor) -> list[Tensor]:
        return [buffer]


class _Sliced:
    """Makes a view of each piece, which is the fastest where they are few or large."""

    def __init__(self, piece_sizes: list[list[int]], device: torch.device) -> None:
        """`piece_sizes` is by tensor and then by rank."""
        self._piece_sizes = piece_sizes
        self._device = device
        self._spans: list[slice] = []  # of the pieces in the buffer, in its order
        self.sizes = []
        stop = 0
        for sizes in zip(*piece_sizes, strict=True):
            start = stop
            for size in sizes:
                self._spans.append(slice(stop, stop + size))
                stop += size + -size % ALIGNMENT
            self.sizes.append(stop - start)

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        if not takes_cpu_path(self._device):
            pieces = map(Tensor.split_with_sizes, tensors, self._piece_sizes)
            return join_padded(chain.from_iterable(zip(*pieces, strict=True)), self._device)
        # NumPy makes a view in a tenth of torch's time.
        buffer = np.empty(sum(self.sizes), dtype=np.uint8)
        for number, tensor in enumerate(tensors):
            data = tensor.numpy()
            start = 0
            for span in self._spans[number :: len(tensors)]:
                stop = start + span.stop - span.start
                buffer[span] = data[start:stop]
                start = stop
        return torch.from_numpy(buffer)

    def unpack(self, buffer: Tensor) -> list[Tensor]:
        count = len(self._piece_sizes)
        if not takes_cpu_path(self._device):
            pieces = split_padded(buffer, chain.from_iterable(zip(*self._piece_sizes, strict=True)))
            return [join(pieces[number::count]) for number in range(count)]
        data = buffer.numpy()
        tensors = []
        for number in range(count):
            parts = [data[span] for span in self._spans[number::count] if span.stop > span.start] or [data[:0]]
            tensors.append(torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts)))
        return tensors


def join_padded(pieces: Iterable[Tensor], device: torch.device) -> Tensor:
    """Pieces of bytes end to end, each with its padding."""
    paddings = _paddings(device)
    parts = []
    for piece in pieces:
        parts.append(piece)
        if gap := -piece.nbytes % ALIGNMENT:
            parts.append(paddings[gap])
    return join(parts) if parts else paddings[0]


def split_padded(buffer: Tensor, sizes: Iterable[int]) -> Sequence[Tensor]:
    """The inverse of `join_padded`, as views."""
    cuts: list[int] = []
    for size in sizes:
        cuts += size, -size % ALIGNMENT
    return buffer.split_with_sizes(cuts)[0::2]


class _Gathered:
    """Moves all pieces with a few operators, however many they are. See Note [A step never loops over the ranks].

    It indexes *units*: the largest runs of bytes that every row and all padding are made of.
    """

    def __init__(self, row_bytes: Sequence[int], counts: Sequence[list[int]]) -> None:
        self._unit = math.gcd(*row_bytes)
        if self._unit % ALIGNMENT:
            self._unit = math.gcd(self._unit, ALIGNMENT)
        piece_sizes = np.array(counts, dtype=np.int64) * np.array(row_bytes)[:, None]  # [tensors, ranks]
        padded_sizes = piece_sizes + -piece_sizes % ALIGNMENT
        self.sizes = padded_sizes.sum(0).tolist()
        self.lengths = piece_sizes // self._unit  # [tensors, ranks]
        self._padded_lengths = padded_sizes.T // self._unit  # [ranks, tensors]

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        # A piece is padded with whatever follows it, so something must follow the last.
        end_to_end = torch.cat([*tensors, _paddings(tensors[0].device)[-self._unit % ALIGNMENT]])
        return self._gather(end_to_end, _starts(self.lengths).T.ravel(), self._padded_lengths.ravel())

    def unpack(self, buffer: Tensor) -> list[Tensor]:
        starts = _starts(self._padded_lengths).T
        return [self._gather(buffer, *runs) for runs in zip(starts, self.lengths, strict=True)]

    def _gather(self, data: Tensor, starts: np.ndarray, lengths: np.ndarray) -> Tensor:
        """These runs of units, end to end."""
        total = int(lengths.sum())
        if not total:
            return data.new_empty(0)
        shifts = starts - _starts(lengths)  # from each run's place in the result to that in `data`
        if takes_cpu_path(data):
            sources = shifts.repeat(lengths) + np.arange(total)
            return torch.from_numpy(data.numpy().reshape(-1, self._unit).take(sources, axis=0).ravel())
        runs = upload(torch.from_numpy(np.stack([shifts, lengths])), data.device)
        places = runs[0].repeat_interleave(runs[1], output_size=total) + torch.arange(total, device=data.device)
        dtype = _INTEGERS[math.gcd(self._unit, 8)]
        units = data.view(dtype).view(-1, self._unit // dtype.itemsize)
        return units.index_select(0, places).view(-1).view(torch.uint8)


def _starts(lengths: np.ndarray) -> np.ndarray:
    """Where each run begins, if they lie end to end, row after row."""
    return lengths.cumsum().reshape(lengths.shape) - lengths


@cache_tensors
def _paddings(device: torch.device) -> Sequence[Tensor]:
    """Zero bytes, in a tensor of each length below the alignment."""
    with torch.inference_mode(False):
        return [torch.zeros(length, dtype=torch.uint8, device=device) for length in range(ALIGNMENT)]
