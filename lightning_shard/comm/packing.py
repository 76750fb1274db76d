"""Laying tensors out in one buffer for an all-to-all, and taking them out of the buffer that arrives.

Each tensor has a *piece* for each rank. The buffer holds rank 0's piece of each tensor, then rank 1's, and so on, and
each is padded: see Note [Alignment]. All classes here give that same layout, so each end picks the fastest for itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain, islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_shard.tensors.arrays import cache_tensors, join, repeat
from lightning_shard.tensors.devices import takes_cpu_path

ALIGNMENT = 16
MOST_SLICED = 8  # ranks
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
        has_large_pieces = gathered.lengths.mean() > _UNITS_IN_A_SLICE
        if not (has_large_pieces and takes_cpu_path(device)):
            return gathered
    return Sliced(list(zip(*map(_times, counts, row_bytes), strict=True)), device)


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


class Sliced:
    """Makes a view of each piece, which is the fastest where they are few or large."""

    def __init__(self, piece_sizes: Sequence[Sequence[int]], device: torch.device) -> None:
        """`piece_sizes` is by rank and then by tensor."""
        self._piece_sizes = piece_sizes
        self._device = device
        self._cuts: list[int] = []  # the size of each piece, and then that of its padding
        self.sizes = []
        for sizes in piece_sizes:
            total = 0
            for size in sizes:
                gap = -size % ALIGNMENT
                self._cuts += size, gap
                total += size + gap
            self.sizes.append(total)

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        sizes_by_tensor = zip(*self._piece_sizes, strict=True)
        pieces = [tensor.split_with_sizes(sizes) for tensor, sizes in zip(tensors, sizes_by_tensor, strict=True)]
        return self.pack_pieces(list(zip(*pieces, strict=True)))

    def pack_pieces(self, pieces: Sequence[Sequence[Tensor]]) -> Tensor:
        """`pieces` is by rank and then by tensor."""
        paddings = _paddings(self._device)
        parts = []
        for piece, size, gap in zip(chain.from_iterable(pieces), self._cuts[0::2], self._cuts[1::2], strict=True):
            if size:
                parts.append(piece)
            if gap:
                parts.append(paddings[gap])
        return join(parts) if parts else paddings[0]

    def unpack(self, buffer: Tensor) -> list[Tensor]:
        pieces = buffer.split_with_sizes(self._cuts)[0::2]
        tensors = len(self._piece_sizes[0])
        return [join(pieces[number::tensors]) for number in range(tensors)]

    def unpack_pieces(self, buffer: Tensor) -> list[list[Tensor]]:
        """By rank and then by tensor."""
        pieces = iter(buffer.split_with_sizes(self._cuts)[0::2])
        return [list(islice(pieces, len(sizes))) for sizes in self._piece_sizes]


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
        places = repeat((starts - _starts(lengths)).tolist(), lengths.tolist(), data.device)
        places += torch.arange(total, device=data.device)
        dtype = _INTEGERS[math.gcd(self._unit, 8)]
        units = data.view(dtype).view(-1, self._unit // dtype.itemsize).squeeze(1)  # flat tensors are indexed faster
        return units.index_select(0, places).view(-1).view(torch.uint8)


def _starts(lengths: np.ndarray) -> np.ndarray:
    """Where each run begins, if they lie end to end, row after row."""
    return lengths.cumsum().reshape(lengths.shape) - lengths


@cache_tensors
def _paddings(device: torch.device) -> Sequence[Tensor]:
    """Zero bytes, in a tensor of each length below the alignment."""
    with torch.inference_mode(False):
        return [torch.zeros(length, dtype=torch.uint8, device=device) for length in range(ALIGNMENT)]
