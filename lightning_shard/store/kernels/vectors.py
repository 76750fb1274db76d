"""Operations on one row, for the numba kernel's loops, written as LLVM's vector instructions.

A row is short and its width is known only at run time. For such loops the compiler adds checks and unrolls so far that
they run at half the speed. These take 64 bytes at a time, and then single values. Rows are given by their addresses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

LINE = 64  # bytes
AHEAD = 20  # rows between a prefetch and its use
_STRIPS = (256, 128, 64, 32, 16)  # bytes of a row that a sum holds in registers
_INDEX = ir.IntType(64)


def _prefetch(builder: Any, address: Any) -> None:
    word, pointer = ir.IntType(32), cgutils.voidptr_t
    kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, pointer), word(0), word(3), word(1)])


@intrinsic
def prefetch_line(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _prefetch(builder, arguments[0])

    return types.void(types.intp), emit


@intrinsic
def sum_rows(_: Any, addresses: Any, numbers: Any, scale: Any) -> Any:
    """`target = sum(rows[sources[i]] * weights[i] * scale for i in order[start:stop] & mask)`.

    `addresses` are those of target, rows, order, sources and weights, of which the last three may be 0. `numbers` are
    the bytes in a row, start, stop, the length of order, and mask. The sum stays in registers, a strip at a time.
    """
    itemsize = scale.bitwidth // 8

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, rows, order, sources, weights = cgutils.unpack_tuple(builder, arguments[0])
        size, start, stop, length, mask = cgutils.unpack_tuple(builder, arguments[1])
        scale, last = arguments[2], builder.sub(length, _INDEX(1))

        def if_given(address: Any, index: Any, otherwise: Any) -> Any:
            value = cgutils.alloca_once(builder, otherwise.type)
            builder.store(otherwise, value)
            with builder.if_then(cgutils.is_not_null(builder, address)):
                array = builder.inttoptr(address, otherwise.type.as_pointer())
                builder.store(builder.load(builder.gep(array, [index])), value)
            return builder.load(value)

        def row_at(place: Any, offset: Any) -> tuple[Any, Any]:
            position = builder.and_(if_given(order, place, place), mask)
            row = builder.mul(if_given(sources, position, position), size)
            return position, builder.add(builder.add(rows, offset), row)

        done = _INDEX(0)
        for strip in (*_STRIPS, itemsize):
            kind, end = ir.VectorType(scale.type, strip // itemsize), builder.and_(size, _INDEX(-strip))
            total = cgutils.alloca_once(builder, kind)
            with cgutils.for_range_slice(builder, done, end, _INDEX(strip)) as (offset, _):
                builder.store(kind(None), total)
                with cgutils.for_range_slice(builder, start, stop, _INDEX(1)) as (place, _):
                    soon = builder.add(place, _INDEX(AHEAD))
                    _, later = row_at(builder.select(builder.icmp_signed("<", soon, last), soon, last), offset)
                    for line in range(0, strip, LINE):
                        _prefetch(builder, builder.add(later, _INDEX(line)))
                    position, row = row_at(place, offset)
                    factor = _splat(builder, kind, builder.fmul(scale, if_given(weights, position, scale.type(1))))
                    values = builder.load(builder.inttoptr(row, kind.as_pointer()), align=itemsize)
                    builder.store(builder.fadd(builder.load(total), builder.fmul(values, factor)), total)
                pointer = builder.inttoptr(builder.add(target, offset), kind.as_pointer())
                builder.store(builder.load(total), pointer, align=itemsize)
            done = end

    return types.void(addresses, numbers, scale), emit


def _along_rows(formula: Callable[..., list[Any]]) -> Any:
    """An intrinsic of (addresses of rows, numbers, bytes in a row). The first number's type is that of the rows.

    `formula` gets the builder, a square root, each row's values and each number. It returns the first rows' new values.
    """

    def typed(_: Any, rows: Any, numbers: Any, size: Any) -> Any:
        itemsize = numbers.dtype.bitwidth // 8

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            addresses, scalars = (cgutils.unpack_tuple(builder, argument) for argument in arguments[:2])
            size = arguments[2]
            middle = builder.and_(size, size.type(-LINE))
            for start, stop, step in ((size.type(0), middle, LINE), (middle, size, itemsize)):
                kind = ir.VectorType(scalars[0].type, step // itemsize)
                name = f"llvm.sqrt.v{kind.count}f{8 * itemsize}"
                root = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind]), name)
                constants = [_splat(builder, kind, scalar) for scalar in scalars]
                with cgutils.for_range_slice(builder, start, stop, size.type(step)) as (offset, _):
                    pointers = [builder.inttoptr(builder.add(x, offset), kind.as_pointer()) for x in addresses]
                    values = [builder.load(pointer, align=itemsize) for pointer in pointers]
                    for pointer, value in zip(pointers, formula(builder, root, *values, *constants), strict=False):
                        builder.store(value, pointer, align=itemsize)

        return types.void(rows, numbers, types.intp), emit

    typed.__name__ = formula.__name__
    return intrinsic(typed)


def _splat(builder: Any, kind: Any, scalar: Any) -> Any:
    first = builder.insert_element(kind(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), kind.count)(None))


@_along_rows
def copy(builder: Any, root: Any, target: Any, source: Any, _: Any) -> list[Any]:
    return [source]


@_along_rows
def add_scaled(builder: Any, root: Any, target: Any, source: Any, factor: Any) -> list[Any]:
    return [builder.fadd(target, builder.fmul(source, factor))]


@_along_rows
def adagrad(builder: Any, root: Any, weight: Any, squares: Any, gradient: Any, lr: Any, eps: Any) -> list[Any]:
    squares = builder.fadd(squares, builder.fmul(gradient, gradient))
    spread = builder.fadd(builder.call(root, [squares]), eps)
    return [builder.fsub(weight, builder.fdiv(builder.fmul(lr, gradient), spread)), squares]
