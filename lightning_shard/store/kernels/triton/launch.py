"""Launching Triton programs, and the sizes of their tiles.

Note [Triton compiles once for each width]
Triton compiles a program anew when an integer becomes 1 or a multiple of 16, or a pointer changes its alignment, and
batches vary in all of that. So only pointers to rows are specialised, since vector loads depend on their alignment.
Integers have a declared type. An optional tensor comes with a flag, and has a stand-in when it is absent.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tuning(NamedTuple):
    """None of these values has been tuned on a GPU. All are powers of two."""

    warps: int = 4
    keys: int = 512  # that a routing program takes
    values: int = 1024  # in a tile of rows
    most_rows: int = 64  # in a tile; at most `chunk`
    most_cols: int = 512  # in a tile
    chunk: int = 64  # terms of a long run that the first pass sums
    unroll: int = 4  # terms whose loads are in flight at once


TUNING = Tuning()


class Tile(NamedTuple):
    """A compile-time description of the rows that one program holds."""

    width: int  # of a whole row
    rows: int
    cols: int

    def grid(self, rows: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-self.width // self.cols)


@cache
def tile_for(width: int) -> Tile:
    cols = min(triton.next_power_of_2(width), TUNING.most_cols)
    return Tile(width, min(TUNING.values // cols, TUNING.most_rows), cols)


class Program:
    """A Triton function that the host launches. Its first argument is a tensor on the device where it is to run."""

    def __init__(self, function: Callable[..., None], aligned: Sequence[str]) -> None:
        """`aligned` names its pointers to rows. See Note [Triton compiles once for each width]."""
        parameters = inspect.signature(function).parameters.values()
        variables = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]
        self.function = triton.jit(function, do_not_specialize=[name for name in variables if name not in aligned])

    def __call__(self, grid: tuple[int, ...], first: Tensor, *arguments: object) -> None:
        if 0 in grid:
            return
        # Triton launches on the thread's current device. It would also fuse a product into a sum in one program and not
        # in another, and a gradient's bits must not depend on which of them summed it.
        with torch.cuda.device_of(first):
            self.function[grid](first, *arguments, num_warps=TUNING.warps, enable_fp_fusion=False)


def program(*aligned: str) -> Callable[[Callable[..., None]], Program]:
    return partial(Program, aligned=aligned)


@cache
def absent(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The stand-in for an optional tensor. It has no memory."""
    return torch.empty(0, dtype=dtype, device=device)


def as_indices(tensor: Tensor) -> Tensor:
    return tensor.long().contiguous()


def as_bits(rows: Tensor) -> Tensor:
    """Programs convert bf16 with integer arithmetic, on which the interpreter and the compiler agree."""
    return rows.view(torch.int16) if rows.dtype == torch.bfloat16 else rows
