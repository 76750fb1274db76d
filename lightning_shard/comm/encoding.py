"""How a typed header becomes the integers that travel, and back.

A header is a `NamedTuple`. Each field is an `int`, a `bool` or an `IntEnum`, or a `Sequence` of integers or of
`NamedTuple`s of integers. A sequence is sent after its length, unless it is the last field.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

Header = TypeVar("Header", bound=tuple[object, ...])


class _Field(NamedTuple):
    item_class: Callable[..., object]
    item_length: int  # the integers in one item
    is_sequence: bool
    is_last: bool


@cache
def _fields_of(header_class: type) -> list[_Field]:
    annotations = list(get_type_hints(header_class).values())
    fields = []
    for position, annotation in enumerate(annotations, start=1):
        is_sequence = get_origin(annotation) is Sequence
        item_class = get_args(annotation)[0] if is_sequence else annotation
        item_length = 1 if issubclass(item_class, int) else len(item_class._fields)
        fields.append(_Field(item_class, item_length, is_sequence, is_last=position == len(annotations)))
    return fields


def encode(header: tuple[Any, ...]) -> list[int]:
    header_class: type = type(header)
    integers: list[int] = []
    for field, value in zip(_fields_of(header_class), header, strict=True):
        if not field.is_sequence:
            integers.append(value)
            continue
        if not field.is_last:
            integers.append(len(value))
        if field.item_class is int:
            integers.extend(value)
        else:
            integers.extend(chain.from_iterable(value))
    return integers


def decode(header_class: type[Header], integers: Sequence[int]) -> Header:
    values: list[object] = []
    position = 0
    for field in _fields_of(header_class):
        if not field.is_sequence:
            values.append(field.item_class(integers[position]))
            position += 1
            continue
        if field.is_last:
            stop = len(integers)
        else:
            stop = position + 1 + integers[position] * field.item_length
            position += 1
        values.append(_decode_items(field, integers[position:stop]))
        position = stop
    return header_class(*values)  # type: ignore[arg-type]


def _decode_items(field: _Field, integers: Sequence[int]) -> Sequence[object]:
    if field.item_class is int:
        return integers
    starts = range(0, len(integers), field.item_length)
    return [field.item_class(*integers[start : start + field.item_length]) for start in starts]
