"""Index tensors that let one gather stand for the copies around a `cat` or `stack` of many results."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor

from lightning_shard.tensors.arrays import cache_tensors, repeat
from lightning_shard.tensors.waits import upload


@cache_tensors
def interleaved(firsts: tuple[int, ...], count: int, device: torch.device) -> Tensor:
    """[count * len(firsts)]: all of `firsts`, then each of them plus 1, and so on."""
    steps = torch.arange(count, device=device)[:, None]
    return (steps + upload(firsts, device)).flatten()


def as_one_matrix(pieces: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """A matrix that has all the pieces' rows, and the place of each of those rows in it.

    The gradients of results that went into one `cat` or `stack` are slices of one tensor, and are read in place. Any
    others are copied end to end, and the places are then None.
    """
    first = pieces[0]
    width = first.shape[1]
    if first.data_ptr() <= first.storage_offset() * first.itemsize:  # no memory, as for the zeros that `sgn` gives
        return torch.cat(pieces), None
    storage = first.untyped_storage()
    origin = first.storage_offset() % width  # where the matrix begins in the storage
    layout = []
    for piece in pieces:
        offset = piece.storage_offset() - origin
        row_stride, col_stride = piece.stride()
        has_whole_rows = col_stride == 1 and row_stride % width == 0 and offset % width == 0
        if piece.untyped_storage() is not storage or not has_whole_rows:
            return torch.cat(pieces), None
        layout.append((offset // width, row_stride // width, piece.shape[0]))
    height = (storage.nbytes() // first.itemsize - origin) // width
    matrix = first.as_strided((height, width), (width, 1), origin)
    return matrix, _places_of_rows(tuple(layout), first.device)


@cache_tensors
def _places_of_rows(layout: tuple[tuple[int, int, int], ...], device: torch.device) -> Tensor:
    """For each (first, step, count) in `layout`, the numbers first, first + step and so on, all end to end."""
    firsts, steps, counts = zip(*layout, strict=True)
    *starts, total = accumulate(counts, initial=0)
    intercepts = [first - step * start for first, step, start in zip(firsts, steps, starts, strict=True)]
    return torch.arange(total, device=device) * repeat(steps, counts, device) + repeat(intercepts, counts, device)
