"""How a typed header becomes the integers that travel, and back.

A header is a `NamedTuple`. Each field is an `int`, a `bool` or an `IntEnum`, or a `Sequence` of integers. A sequence
is sent after its length, unless it is the last field.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar, get_origin, get_type_hints

Header = TypeVar("Header", bound=tuple[object, ...])


class _Field(NamedTuple):
    number_class: Callable[[int], object] | None  # None for a sequence
    is_last: bool


@cache
def _fields_of(header_class: type) -> list[_Field]:
    annotations = list(get_type_hints(header_class).values())
    fields = []
    for position, annotation in enumerate(annotations, start=1):
        is_sequence = get_origin(annotation) is Sequence
        fields.append(_Field(None if is_sequence else annotation, is_last=position == len(annotations)))
    return fields


def encode(header: tuple[Any, ...]) -> list[int]:
    header_class: type = type(header)
    integers: list[int] = []
    for field, value in zip(_fields_of(header_class), header, strict=True):
        if field.number_class is not None:
            integers.append(value)
        elif field.is_last:
            integers += value
        else:
            integers += len(value), *value
    return integers


def decode(header_class: type[Header], integers: Sequence[int]) -> Header:
    values: list[object] = []
    position = 0
    for field in _fields_of(header_class):
        if field.number_class is not None:
            values.append(field.number_class(integers[position]))
            position += 1
        elif field.is_last:
            values.append(integers[position:])
        else:
            start = position + 1
            position = start + integers[position]
            values.append(integers[start:position])
    return header_class(*values)  # type: ignore[arg-type]
