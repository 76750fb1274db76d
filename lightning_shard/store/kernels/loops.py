"""The numba kernel's loops. Importing this imports numba.

Matrices are C-contiguous, indices are int64 and in range, and an empty array stands for None. Each loop covers the
range from `first` to `stop`, so that threads can share a call, and prefetches the rows that it will soon need: a table
is far larger than the caches, and these loops would otherwise mostly wait for memory.

Indices are cast to `np.uint64` where that matters, so that numba adds no test for negative ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numba
import numpy as np

from lightning_shard.store.kernels.caching import jit_with_cache
from lightning_shard.store.kernels.vectors import AHEAD, LINE, adagrad, add_scaled, copy, prefetch_line, sum_rows

Array = np.ndarray
SGD, ADAGRAD, ROW_WISE_ADAGRAD, ADAM = range(4)
RULES = {"sgd": SGD, "adagrad": ADAGRAD, "row_wise_adagrad": ROW_WISE_ADAGRAD, "adam": ADAM}  # by `UpdateRule.name`
_TWO_PASSES = 18  # bits of a key. Wider digits scatter to more places than the caches hold

_P = ParamSpec("_P")
_R = TypeVar("_R")


def compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compile a loop without reference counting, so it cannot allocate: its caller passes all the arrays."""
    return jit_with_cache(function, nogil=True, error_model="numpy", _nrt=False)


@numba.njit(inline="always")
def _row_bytes(matrix: Array) -> int:
    return matrix.shape[1] * matrix.itemsize  # not its stride, which is arbitrary below two rows


@numba.njit(inline="always")
def address(matrix: Array, row: int) -> int:
    return np.intp(matrix.ctypes.data) + row * _row_bytes(matrix)


@numba.njit(inline="always")
def _address_or_0(array: Array) -> np.intp | int:
    return np.intp(array.ctypes.data) if len(array) else 0


@numba.njit(inline="always")
def prefetch(matrix: Array, row: int) -> None:
    start = address(matrix, row)
    line = start & -LINE
    while line < start + _row_bytes(matrix):
        prefetch_line(line)
        line += LINE


@numba.njit(inline="always")
def _through(indices: Array, index: int) -> int:
    """`indices[index]`, where an empty array stands for the identity."""
    return indices[np.uint64(index)] if len(indices) else index


@compiled
def sort(keys: Array, shift: int, bits: int, packed: Array, spare: Array, counts: Array) -> None:
    """Fill the `packed` of a `KeyOrder` whose keys have `bits`, at most 33, by a radix sort."""
    passes = 2 if bits <= _TWO_PASSES else 3
    width = -(-bits // passes)
    mask = (1 << width) - 1
    one = np.uint32(1)
    for turn in range(passes):
        for digit in range(mask + 1):
            counts[turn, digit] = 0
    for key in keys:  # one pass counts all the digits
        counts[0, np.uint64(key & mask)] += one
        counts[1, np.uint64(key >> width & mask)] += one
        if passes == 3:
            counts[2, np.uint64(key >> 2 * width)] += one
    for turn in range(passes):  # each count becomes the place of the first key with that digit
        total = 0
        for digit in range(mask + 1):
            count = counts[turn, digit]
            counts[turn, digit] = total
            total += count
    target, other = packed, spare
    if passes == 2:  # the passes alternate between the arrays, and the last must write to `packed`
        target, other = spare, packed
    for position in range(len(keys)):
        place = np.uint64(keys[position] & mask)
        index = counts[0, place]
        target[index] = keys[position] << shift | position
        counts[0, place] = index + one
    for turn in range(1, passes):
        target, other = other, target
        low = shift + turn * width
        for word in other:
            place = np.uint64(word >> low & mask)
            index = counts[turn, place]
            target[index] = word
            counts[turn, place] = index + one


@compiled
def shift_ids(ids: Array, spans: Array, keys: Array) -> bool:
    """Add its span's first key to each id, and return whether all are in range. See `TorchKernel.shift_ids`."""
    start = 0
    is_bad = False
    for span in range(spans.shape[1]):
        stop = start + spans[0, span]
        limit = np.uint64(spans[1, span])
        first = spans[2, span]
        for place in range(np.uint64(start), np.uint64(stop)):
            is_bad |= bool(np.uint64(ids[place]) >= limit)  # as unsigned numbers, negative ids are too large
            keys[place] = ids[place] + first
        start = stop
    return not is_bad


@compiled
def find_groups(packed: Array, shift: int, offsets: Array) -> int:
    """Fill in where each group of equal keys begins, and after those the end. Returns the count of groups."""
    count = 0
    last = -1
    for place in range(len(packed)):
        offsets[np.uint64(count)] = place
        count += packed[place] >> shift != last
        last = packed[place] >> shift
    offsets[count] = len(packed)
    return count


@compiled
def unpack(packed: Array, shift: int, order: Array, offsets: Array, keys: Array, inverse: Array) -> int:
    """Fill the arrays of a `SortedKeys`, and return the count of groups."""
    count = 0
    last = -1
    for place in range(len(packed)):
        key = packed[place] >> shift
        position = packed[place] & (1 << shift) - 1
        # The next key overwrites these two unless this one is new. A branch would be mispredicted.
        offsets[count] = place
        keys[count] = key
        count += key != last
        order[place] = position
        inverse[position] = count - 1
        last = key
    return count


@compiled
def gather(first: int, stop: int, out: Array, rows: Array, indices: Array, sources: Array) -> None:
    """`out[i] = rows[sources[indices[i]]]`."""
    kind = (rows.dtype.type(0),)  # tells `copy` the rows' type
    for place in range(first, stop):
        prefetch(rows, _through(sources, indices[min(place + AHEAD, stop - 1)]))
        source = _through(sources, indices[place])
        copy((address(out, place), address(rows, source)), kind, _row_bytes(rows))


@compiled
def sum_bags(
    first: int,
    stop: int,
    out: Array,
    rows: Array,
    order: Array,
    sources: Array,
    offsets: Array,
    weights: Array,
    scale: float,
) -> None:
    """Each bag's sum of `rows[sources[i]] * weights[i] * scale`, for `i` in its part of `order`."""
    total = len(order) if len(order) else len(sources)
    terms = address(rows, 0), _address_or_0(order), _address_or_0(sources), _address_or_0(weights)
    for bag in range(first, stop):
        end = offsets[bag + 1] if bag + 1 < len(offsets) else total
        sum_rows((address(out, bag), *terms), (_row_bytes(rows), offsets[bag], end, total, -1), scale)


@numba.njit(fastmath={"reassoc"}, _nrt=False)
def _sum_of_squares(values: Array) -> float:
    total = values.dtype.type(0)
    for column in range(len(values)):
        total += values[column] * values[column]
    return total


@compiled
def mark(marks: Array, packed: Array, shift: int, value: int) -> None:
    """Set `marks` at the keys of a `KeyOrder`. In ascending order, the writes miss the caches far less."""
    for word in packed:
        marks[np.uint64(word >> shift)] = value


@compiled
def sum_squares(first: int, stop: int, out: Array, tiles: Array) -> None:
    """Sum each tile's squares. A tile has four parts, since a core reads four streams of memory faster than one."""
    for tile in range(first, stop):
        out[tile] = _four_sums_of_squares(tiles[tile, 0], tiles[tile, 1], tiles[tile, 2], tiles[tile, 3])


@numba.njit(fastmath={"reassoc"}, _nrt=False)
def _four_sums_of_squares(a: Array, b: Array, c: Array, d: Array) -> float:
    total = a.dtype.type(0)
    for i in range(len(a)):
        total += (a[i] * a[i] + b[i] * b[i]) + (c[i] * c[i] + d[i] * d[i])
    return total


@compiled
def sum_and_update(
    first: int,
    stop: int,
    packed: Array,
    shift: int,
    offsets: Array,
    origin: int,
    rows: Array,
    sources: Array,
    weights: Array,
    scale: float,
    rule: int,
    settings: Array,
    table: Array,
    state: Array,
    second: Array,
    third: Array,
    gradients: Array,
) -> None:
    """One pass over the groups of a `KeyOrder` of slots, which count from `origin`. `state` to `third` may be empty.

    `settings` is what `UpdateRule.loop_settings` gives. State with one value a row is a matrix of one column.
    `gradients` is a row of working memory that is this thread's alone.
    """
    width = table.shape[1]
    size = _row_bytes(table)
    mask = (1 << shift) - 1
    gradient = gradients[0]
    total = address(gradients, 0)
    lr = settings[0]
    eps = settings[1]
    terms = total, address(rows, 0), _address_or_0(packed), _address_or_0(sources), _address_or_0(weights)
    for group in range(first, stop):
        soon = (packed[offsets[min(group + AHEAD // 2, stop - 1)]] >> shift) - origin
        prefetch(table, soon)
        if len(state):
            prefetch(state, soon)
        if len(second):
            prefetch(second, soon)
        sum_rows(terms, (size, offsets[group], offsets[group + 1], len(packed), mask), scale)
        row = (packed[offsets[group]] >> shift) - origin
        if rule == SGD:
            add_scaled((address(table, row), total), (-lr,), size)
        elif rule == ADAGRAD:
            adagrad((address(table, row), address(state, row), total), (lr, eps), size)
        elif rule == ROW_WISE_ADAGRAD:
            state[row, 0] += _sum_of_squares(gradient) / width
            add_scaled((address(table, row), total), (-lr / (np.sqrt(state[row, 0]) + eps),), size)
        else:
            gain = settings[2]  # 1 - beta1
            kept = settings[3]  # beta2
            square_gain = settings[4]  # 1 - beta2
            correction = settings[5]  # the root of the second moment's bias correction
            shrink = settings[6]  # decoupled weight decay, as a factor
            decay = settings[7]  # weight decay that is added to the gradient
            for column in range(width):
                value = gradient[column] + decay * table[row, column]
                state[row, column] += gain * (value - state[row, column])
                second[row, column] = kept * second[row, column] + square_gain * value * value
            largest = second
            if len(third):  # AMSGrad
                largest = third
                for column in range(width):
                    third[row, column] = np.maximum(third[row, column], second[row, column])
            for column in range(width):
                spread = np.sqrt(largest[row, column]) / correction + eps
                table[row, column] = table[row, column] * shrink - lr * state[row, column] / spread
