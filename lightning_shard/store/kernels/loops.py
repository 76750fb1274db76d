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

from lightning_shard.store.kernels.caching import jit_with_cache
from lightning_shard.store.kernels.vectors import LINE, adagrad, add_scaled, copy, fill, prefetch_line, set_scaled

Array = np.ndarray
SGD, ADAGRAD, ROW_WISE_ADAGRAD, ADAM = range(4)
_AHEAD = 20  # rows
_DIGIT = 11  # bits that a pass of the sort takes


def compiled(function: Callable[..., Any]) -> Any:
    # No counting of references, and so no allocation.
    return jit_with_cache(function, nogil=True, error_model="numpy", _nrt=False)


@numba.njit(inline="always")
def _row_bytes(matrix: Array) -> int:
    return matrix.shape[1] * matrix.itemsize  # not its stride, which is arbitrary below two rows


@numba.njit(inline="always")
def address(matrix: Array, row: int) -> int:
    return np.intp(matrix.ctypes.data) + row * _row_bytes(matrix)


@numba.njit(inline="always")
def prefetch(matrix: Array, row: int) -> None:
    start = address(matrix, row)
    line = start & -LINE
    while line < start + _row_bytes(matrix):
        prefetch_line(line)
        line += LINE


@numba.njit(inline="always")
def _through(indices: Array, index: int) -> Any:
    return indices[np.uint64(index)] if len(indices) else index  # unsigned, so that numba adds no test for negatives


@compiled
def sort(keys: Array, shift: int, bits: int, packed: Array, spare: Array, counts: Array) -> None:
    """Fill the `packed` of a `KeyOrder` whose keys have `bits`, by a radix sort."""
    passes, mask = max(1, -(-bits // _DIGIT)), (1 << _DIGIT) - 1
    source, target = (packed, spare) if passes % 2 == 0 else (spare, packed)
    for position in range(len(keys)):
        source[position] = keys[position] << shift | position
    for low in range(shift, shift + passes * _DIGIT, _DIGIT):
        for digit in range(mask + 1):
            counts[digit] = 0
        for word in source:
            counts[np.uint64(word >> low & mask)] += 1
        total = 0
        for digit in range(mask + 1):
            counts[digit], total = total, total + counts[digit]
        for word in source:
            place = np.uint64(word >> low & mask)
            target[np.uint64(counts[place])] = word
            counts[place] += 1
        source, target = target, source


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
    kind = (rows.dtype.type(0),)
    for place in range(first, stop):
        prefetch(rows, _through(sources, indices[min(place + _AHEAD, stop - 1)]))
        copy((address(out, place), address(rows, _through(sources, indices[place]))), kind, _row_bytes(rows))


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
    total, size = len(indices), _row_bytes(rows)
    for bag in range(first, stop):
        target = address(out, bag)
        fill((target,), (rows.dtype.type(0),), size)
        for place in range(offsets[bag], offsets[bag + 1] if bag + 1 < len(offsets) else total):
            prefetch(rows, _through(sources, indices[np.uint64(min(place + _AHEAD, total - 1))]))
            row = address(rows, _through(sources, indices[np.uint64(place)]))
            add_scaled((target, row), (scale * weights[place] if len(weights) else scale,), size)


@numba.njit(fastmath={"reassoc"}, _nrt=False)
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
    gradients: Array,
) -> None:
    """One pass over a `KeyOrder` of slots, which count from `origin`. `state` to `third` may be empty.

    `settings` is what `UpdateRule.loop_settings` gives. State with one value a row is a matrix of one column.
    `gradients` is a row of working memory that is this thread's alone.
    """
    width, size, mask = table.shape[1], _row_bytes(table), (1 << shift) - 1
    gradient, total, lr, eps = gradients[0], address(gradients, 0), settings[0], settings[1]
    while 0 < first < stop and packed[first] >> shift == packed[first - 1] >> shift:  # the thread before has this row
        first += 1
    place, ahead, last = first, first, len(packed) - 1
    while place < stop:
        slot, start = packed[place] >> shift, place
        if ahead <= last:  # stay some distinct rows ahead
            for _ in range(_AHEAD // 2 if place == first else 1):
                soon = packed[min(ahead, last)] >> shift
                prefetch(table, soon - origin)
                if len(state):
                    prefetch(state, soon - origin)
                if len(second):
                    prefetch(second, soon - origin)
                while ahead <= last and packed[np.uint64(ahead)] >> shift == soon:
                    ahead += 1
        while place <= last and packed[np.uint64(place)] >> shift == slot:
            prefetch(rows, _through(sources, packed[np.uint64(min(place + _AHEAD, last))] & mask))
            position = packed[np.uint64(place)] & mask
            terms = total, address(rows, _through(sources, position))
            factor = scale * weights[position] if len(weights) else scale
            if place == start:
                set_scaled(terms, (factor,), size)
            else:
                add_scaled(terms, (factor,), size)
            place += 1
        row = slot - origin
        if rule == SGD:
            add_scaled((address(table, row), total), (-lr,), size)
        elif rule == ADAGRAD:
            adagrad((address(table, row), address(state, row), total), (lr, eps), size)
        elif rule == ROW_WISE_ADAGRAD:
            state[row, 0] += _sum_of_squares(gradient) / width
            add_scaled((address(table, row), total), (-lr / (np.sqrt(state[row, 0]) + eps),), size)
        else:
            gain, kept, square_gain, correction, shrink, decay = (
                settings[2],
                settings[3],
                settings[4],
                settings[5],
                settings[6],
                settings[7],
            )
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
