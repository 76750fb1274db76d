"""Operations on one row, for the numba kernel's loops, written as LLVM's vector instructions.

A row is short and its width is known only at run time. For such loops the compiler adds checks and unrolls so far that
they run at half the speed. These take 64 bytes at a time, and then single values. Rows are given by their addresses.

Each is a numba *intrinsic*: a function that gets its arguments' types while a loop is compiled, and returns a signature
and a function that emits the instructions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import BaseTuple, UniTuple
from numba.extending import intrinsic

LINE = 64  # bytes
AHEAD = 20  # rows between a prefetch and its use
_STRIPS = (256, 128, 64, 32, 16)  # bytes of a row that a sum holds in registers
_INDEX = ir.IntType(64)
_WORD = ir.IntType(32)

_Emit = Callable[[object, ir.IRBuilder, object, Sequence[ir.Value]], None]
_Intrinsic = tuple[object, _Emit]  # a signature, and what emits the code


def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    pointer = cgutils.voidptr_t
    kind = ir.FunctionType(ir.VoidType(), [pointer, _WORD, _WORD, _WORD])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for_reading, into_all_caches, as_data = _WORD(0), _WORD(3), _WORD(1)
    builder.call(function, [builder.inttoptr(address, pointer), for_reading, into_all_caches, as_data])


def _splat(builder: ir.IRBuilder, kind: ir.VectorType, scalar: ir.Value) -> ir.Value:
    """A vector with `scalar` in every lane."""
    first = builder.insert_element(kind(ir.Undefined), scalar, _WORD(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_WORD, kind.count)(None))


def _load_if_given(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, otherwise: ir.Value) -> ir.Value:
    """Element `index` of the array at `address`, or `otherwise` if the address is 0."""
    value = cgutils.alloca_once(builder, otherwise.type)
    builder.store(otherwise, value)
    with builder.if_then(cgutils.is_not_null(builder, address)):
        array = builder.inttoptr(address, otherwise.type.as_pointer())
        builder.store(builder.load(builder.gep(array, [index])), value)
    return builder.load(value)


@intrinsic
def prefetch_line(_: object, address: types.Integer) -> _Intrinsic:
    def emit(context: object, builder: ir.IRBuilder, signature: object, arguments: Sequence[ir.Value]) -> None:
        _prefetch(builder, arguments[0])

    return types.void(types.intp), emit


@intrinsic
def sum_rows(_: object, addresses: BaseTuple, numbers: BaseTuple, scale: types.Float) -> _Intrinsic:
    """`target = sum(rows[sources[i]] * weights[i] * scale for i in order[start:stop] & mask)`.

    `addresses` are those of target, rows, order, sources and weights, of which the last three may be 0. `numbers` are
    the bytes in a row, start, stop, the length of order, and mask. The sum stays in registers, a strip at a time.
    """
    itemsize = scale.bitwidth // 8

    def emit(context: object, builder: ir.IRBuilder, signature: object, arguments: Sequence[ir.Value]) -> None:
        target, rows, order, sources, weights = cgutils.unpack_tuple(builder, arguments[0])
        size, start, stop, length, mask = cgutils.unpack_tuple(builder, arguments[1])
        scale = arguments[2]
        last = builder.sub(length, _INDEX(1))

        def term_at(place: ir.Value, offset: ir.Value) -> tuple[ir.Value, ir.Value]:
            """`i` for a place in `order`, and the address that is `offset` bytes into its row."""
            position = builder.and_(_load_if_given(builder, order, place, place), mask)
            row = _load_if_given(builder, sources, position, position)
            return position, builder.add(builder.add(rows, offset), builder.mul(row, size))

        def prefetch_strip(place: ir.Value, offset: ir.Value, strip: int) -> None:
            ahead = builder.add(place, _INDEX(AHEAD))
            ahead = builder.select(builder.icmp_signed("<", ahead, last), ahead, last)
            _, address = term_at(ahead, offset)
            for line in range(0, strip, LINE):
                _prefetch(builder, builder.add(address, _INDEX(line)))

        done = _INDEX(0)  # bytes of the row
        for strip in (*_STRIPS, itemsize):
            kind = ir.VectorType(scale.type, strip // itemsize)
            end = builder.and_(size, _INDEX(-strip))
            total = cgutils.alloca_once(builder, kind)
            with cgutils.for_range_slice(builder, done, end, _INDEX(strip)) as (offset, _):
                builder.store(kind(None), total)
                with cgutils.for_range_slice(builder, start, stop, _INDEX(1)) as (place, _):
                    prefetch_strip(place, offset, strip)
                    position, address = term_at(place, offset)
                    weight = _load_if_given(builder, weights, position, scale.type(1))
                    factor = _splat(builder, kind, builder.fmul(scale, weight))
                    values = builder.load(builder.inttoptr(address, kind.as_pointer()), align=itemsize)
                    builder.store(builder.fadd(builder.load(total), builder.fmul(values, factor)), total)
                pointer = builder.inttoptr(builder.add(target, offset), kind.as_pointer())
                builder.store(builder.load(total), pointer, align=itemsize)
            done = end

    return types.void(addresses, numbers, scale), emit


def _along_rows(formula: Callable[..., list[ir.Value]]) -> Callable[..., None]:
    """An intrinsic of (addresses of rows, numbers, bytes in a row). The first number's type is that of the rows.

    `formula` gets the builder, a square root, each row's values and each number. It returns the first rows' new values.
    """

    def typed(_: object, rows: UniTuple, numbers: UniTuple, size: types.Integer) -> _Intrinsic:
        itemsize = numbers.dtype.bitwidth // 8

        def emit(context: object, builder: ir.IRBuilder, signature: object, arguments: Sequence[ir.Value]) -> None:
            addresses = cgutils.unpack_tuple(builder, arguments[0])
            scalars = cgutils.unpack_tuple(builder, arguments[1])
            size = arguments[2]
            whole_lines = builder.and_(size, size.type(-LINE))
            for start, stop, step in ((size.type(0), whole_lines, LINE), (whole_lines, size, itemsize)):
                kind = ir.VectorType(scalars[0].type, step // itemsize)
                name = f"llvm.sqrt.v{kind.count}f{8 * itemsize}"
                root = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind]), name)
                constants = [_splat(builder, kind, scalar) for scalar in scalars]
                with cgutils.for_range_slice(builder, start, stop, size.type(step)) as (offset, _):
                    pointers = [builder.inttoptr(builder.add(row, offset), kind.as_pointer()) for row in addresses]
                    values = [builder.load(pointer, align=itemsize) for pointer in pointers]
                    results = formula(builder, root, *values, *constants)
                    for pointer, result in zip(pointers, results, strict=False):
                        builder.store(result, pointer, align=itemsize)

        return types.void(rows, numbers, types.intp), emit

    typed.__name__ = formula.__name__
    return intrinsic(typed)


@_along_rows
def copy(builder: ir.IRBuilder, root: ir.Function, target: ir.Value, source: ir.Value, _: ir.Value) -> list[ir.Value]:
    return [source]


@_along_rows
def add_scaled(
    builder: ir.IRBuilder, root: ir.Function, target: ir.Value, source: ir.Value, factor: ir.Value
) -> list[ir.Value]:
    return [builder.fadd(target, builder.fmul(source, factor))]


@_along_rows
def adagrad(
    builder: ir.IRBuilder,
    root: ir.Function,
    weight: ir.Value,
    squares: ir.Value,
    gradient: ir.Value,
    lr: ir.Value,
    eps: ir.Value,
) -> list[ir.Value]:
    squares = builder.fadd(squares, builder.fmul(gradient, gradient))
    spread = builder.fadd(builder.call(root, [squares]), eps)
    change = builder.fdiv(builder.fmul(lr, gradient), spread)
    return [builder.fsub(weight, change), squares]
