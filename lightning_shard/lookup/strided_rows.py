"""Index tensors that let one gather stand for a slice or a copy for each of many lookups.

They follow from the shapes of a step's calls, so a step that repeats the last one's finds them made.
"""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.tensors.arrays import cache_tensors, repeat
from lightning_shard.tensors.waits import upload


@cache_tensors
def interleaved(firsts: tuple[int, ...], count: int, device: torch.device) -> Tensor:
    """[count * len(firsts)]: all of `firsts`, then each of them plus 1, and so on."""
    steps = torch.arange(count, device=device)[:, None]
    return (steps + upload(firsts, device)).flatten()


class OffsetPlaces(NamedTuple):
    """Places in the offsets of several lookups, laid end to end."""

    firsts: Tensor  # each lookup's first offset
    ends: Tensor  # the offsets that only end a lookup's last bag
    bags: Tensor  # all the others


@cache_tensors
def places_in_offsets(
    bag_counts: tuple[int, ...], offset_counts: tuple[int, ...], device: torch.device
) -> OffsetPlaces:
    *starts, _ = accumulate(offset_counts, initial=0)
    lookups = list(zip(starts, bag_counts, offset_counts, strict=True))
    firsts = [start for start, _, offsets in lookups if offsets]
    ends = [start + bags for start, bags, offsets in lookups if offsets > bags]
    bags = _runs(starts, [1] * len(starts), bag_counts, device)
    return OffsetPlaces(upload(firsts, device), upload(ends, device), bags)


def as_one_matrix(pieces: list[Tensor], heights: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
    """A matrix that has all the pieces' rows, and the place of each of those rows in it.

    The gradients of results that went into one `cat` or `stack` are slices of one tensor, and are read in place. Any
    others are copied end to end, and the places are then None.
    """
    first = pieces[0]
    width = first.shape[1]
    row_bytes = width * first.itemsize
    offset = first.storage_offset()
    if first.data_ptr() <= offset * first.itemsize:  # no memory, as for the zeros that `sgn` gives
        return torch.cat(pieces), None
    # The matrix is all the whole rows of the first piece's storage.
    height = (first.untyped_storage().nbytes() // first.itemsize - offset % width) // width
    address = first.data_ptr() - offset // width * row_bytes
    starts = tuple([piece.data_ptr() - address for piece in pieces])  # in bytes
    if min(starts) < 0 or max(starts) >= height * row_bytes:
        return torch.cat(pieces), None
    strides = tuple([piece.stride() for piece in pieces])
    places = _places_of_rows(starts, strides, heights, (height, width), first.itemsize, first.device)
    if places is None:
        return torch.cat(pieces), None
    return first.as_strided((height, width), (width, 1), offset % width), places


@cache_tensors
def _places_of_rows(
    starts: tuple[int, ...],
    strides: tuple[tuple[int, int], ...],
    heights: tuple[int, ...],
    shape: tuple[int, int],
    itemsize: int,
    device: torch.device,
) -> Tensor | None:
    """None unless the pieces consist of whole rows of a matrix of this `shape`."""
    rows, width = shape
    firsts = []
    steps = []
    for start, (row_stride, col_stride), height in zip(starts, strides, heights, strict=True):
        first, into_row = divmod(start, width * itemsize)
        step, into_next_row = divmod(row_stride, width)
        if col_stride != 1 or into_row or into_next_row or first + step * (height - 1) >= rows:
            return None
        firsts.append(first)
        steps.append(step)
    return _runs(firsts, steps, heights, device)


def _runs(firsts: list[int], steps: list[int], counts: tuple[int, ...], device: torch.device) -> Tensor:
    """For each run, the `count` numbers first, first + step and so on, all end to end."""
    *starts, total = accumulate(counts, initial=0)
    intercepts = [first - step * start for first, step, start in zip(firsts, steps, starts, strict=True)]
    return torch.arange(total, device=device) * repeat(steps, counts, device) + repeat(intercepts, counts, device)
