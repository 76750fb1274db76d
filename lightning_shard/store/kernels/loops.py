"""The numba kernel's loops. Importing this imports numba.

Matrices are C-contiguous, indices are int64 and in range, and an empty array stands for None. Each loop covers the
range from `first` to `stop`, so that threads can share a call, and prefetches the rows that it will soon need: a table
is far larger than the caches, and these loops would otherwise mostly wait for memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Array = np.ndarray
SGD, ADAGRAD, ROW_WISE_ADAGRAD, ADAM = range(4)
_AHEAD = 12  # rows
_LINE = 64  # bytes


def compiled(function: Callable[..., Any]) -> Any:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return numba.njit(**options)(function)


@intrinsic
def _prefetch_line(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = ir.IntType(32), cgutils.voidptr_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return types.void(types.intp), emit


@numba.njit(inline="always")
def prefetch(matrix: Array, row: int) -> None:
    start = np.intp(matrix.ctypes.data) + row * matrix.strides[0]
    for address in range(start & -_LINE, start + matrix.strides[0], _LINE):
        _prefetch_line(address)


@numba.njit(inline="always")
def _through(indices: Array, index: int) -> Any:
    return np.uint64(indices[index] if len(indices) else index)  # unsigned, so that numba adds no test for negatives


@compiled
def unpack(packed: Array, shift: int, order: Array, offsets: Array, keys: Array, inverse: Array) -> int:
    """Fill the arrays of a `SortedKeys`, and return the count of groups."""
    count, last = 0, -1
    for place in range(len(packed)):
        key, position = packed[place] >> shift, packed[place] & (1 << shift) - 1
        offsets[count], keys[count] = place, key  # it counts only if the key is new; a branch would be mispredicted
        count += key != last
        order[place], inverse[position], last = position, count - 1, key
    return count


@compiled
def gather(first: int, stop: int, out: Array, rows: Array, indices: Array, sources: Array) -> None:
    """`out[i] = rows[sources[indices[i]]]`."""
    for place in range(first, stop):
        prefetch(rows, np.intp(_through(sources, indices[min(place + _AHEAD, stop - 1)])))
        target, row = np.uint64(place), _through(sources, indices[place])
        for column in range(rows.shape[1]):
            out[target, column] = rows[row, column]


@compiled
def sum_bags(
    first: int,
    stop: int,
    out: Array,
    rows: Array,
    indices: Array,
    sources: Array,
    offsets: Array,
    weights: Array,
    scale: Any,
) -> None:
    """Each bag's sum of `rows[sources[indices[i]]] * weights[i] * scale`."""
    total = len(indices)
    for bag in range(first, stop):
        target = np.uint64(bag)
        for column in range(rows.shape[1]):
            out[target, column] = 0
        for place in range(offsets[bag], offsets[bag + 1] if bag + 1 < len(offsets) else total):
            prefetch(rows, np.intp(_through(sources, indices[min(place + _AHEAD, total - 1)])))
            row, factor = _through(sources, indices[place]), scale * weights[place] if len(weights) else scale
            for column in range(rows.shape[1]):
                out[target, column] += rows[row, column] * factor


@numba.njit(fastmath={"reassoc"})
def _sum_of_squares(values: Array) -> Any:
    total = values.dtype.type(0)
    for column in range(len(values)):
        total += values[column] * values[column]
    return total


@compiled
def sum_and_update(
    first: int,
    stop: int,
    packed: Array,
    shift: int,
    origin: int,
    rows: Array,
    sources: Array,
    weights: Array,
    scale: Any,
    rule: int,
    settings: Array,
    table: Array,
    state: Array,
    second: Array,
    third: Array,
) -> None:
    """One pass over a `KeyOrder` of slots, which count from `origin`. Each of the last three is state, or empty.

    `settings` is what `UpdateRule.loop_settings` gives. State with one value a row is a matrix of one column.
    """
    width, mask = table.shape[1], (1 << shift) - 1
    gradient, lr, eps = np.zeros(width, table.dtype), settings[0], settings[1]
    while 0 < first < stop and packed[first] >> shift == packed[first - 1] >> shift:  # the thread before has this row
        first += 1
    place, last = first, len(packed) - 1
    while place < stop:
        slot = packed[place] >> shift
        while place <= last and packed[place] >> shift == slot:
            soon = packed[min(place + _AHEAD, last)]
            prefetch(rows, np.intp(_through(sources, soon & mask)))
            prefetch(table, (soon >> shift) - origin)
            if len(state):
                prefetch(state, (soon >> shift) - origin)
            if len(second):
                prefetch(second, (soon >> shift) - origin)
            position = packed[place] & mask
            source, factor = _through(sources, position), scale * weights[position] if len(weights) else scale
            for column in range(width):
                gradient[column] += rows[source, column] * factor
            place += 1
        row = np.uint64(slot - origin)
        if rule == SGD:
            for column in range(width):
                table[row, column] -= lr * gradient[column]
        elif rule == ADAGRAD:
            for column in range(width):
                squares = state[row, column] + gradient[column] * gradient[column]
                state[row, column] = squares
                table[row, column] -= lr * gradient[column] / (np.sqrt(squares) + eps)
        elif rule == ROW_WISE_ADAGRAD:
            state[row, 0] += _sum_of_squares(gradient) / width
            rate = lr / (np.sqrt(state[row, 0]) + eps)
            for column in range(width):
                table[row, column] -= rate * gradient[column]
        else:
            gain, kept, square_gain, correction, shrink, decay = settings[2:8]
            for column in range(width):
                value = gradient[column] + decay * table[row, column]
                state[row, column] += gain * (value - state[row, column])
                second[row, column] = kept * second[row, column] + square_gain * value * value
            largest = third if len(third) else second
            for column in range(width if len(third) else 0):
                third[row, column] = np.maximum(third[row, column], second[row, column])
            for column in range(width):
                spread = np.sqrt(largest[row, column]) / correction + eps
                table[row, column] = table[row, column] * shrink - lr * state[row, column] / spread
        for column in range(width):
            gradient[column] = 0
