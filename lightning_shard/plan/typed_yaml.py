"""YAML that people type, in a file or an argument.

YAML guesses a value's type from its spelling, and so reads a table named `no` as False, `010` as eight and `1e6` as
text. Here every unquoted value stays `Unquoted` text until its use is known.
"""

from __future__ import annotations

import re
from itertools import chain
from typing import Any

import yaml
from yaml.composer import Composer

from lightning_shard.plan.limits import MOST_NESTING, MOST_YAML_BYTES
from lightning_shard.plan.messages import brief, shown

_LEAST_BYTES = 8  # A value counts as at least this size, so that the limit on size also bounds the number of values.
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # PyYAML may be built without libyaml


class Unquoted(str):
    """A value as it was typed."""

    __slots__ = ()


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in ("", "~", "null", "Null", "NULL"))


def load(content: bytes | str) -> object:
    """Lists, dicts and text. Any fault is a ValueError."""
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # some builds of libyaml look ahead and stop first
            raise ValueError(f"It is nested deeper than the limit of {MOST_NESTING} levels.") from None
        parts = [(error.context, error.context_mark), (error.problem, error.problem_mark)]
        why = ", ".join(f"{text} (line {mark.line + 1})" if mark else text for text, mark in parts if text)
        raise ValueError(f"This is not valid YAML: {why}.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"This is not YAML in UTF-8: {brief(error)}.") from None
    except (AttributeError, IndexError, KeyError) as error:  # from a tag, such as !!bool, on text that does not fit
        raise ValueError(f"A value does not fit its tag: {brief(error)}.") from None


class _CheckingComposer(Composer):
    """Checks each node as PyYAML reads it. Aliases count in full, since a few lines of them can stand for billions."""

    _size = 0
    _depth = 0
    _last_scalar: yaml.ScalarNode | None = None

    def compose_node(self: Any, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            anchored = self.anchors.get(event.anchor)
            if anchored is None or anchored.end_mark is None:  # without an end, the alias is inside its own anchor
                raise ValueError(f"Line {line} has the alias *{event.anchor}, but no earlier value has that anchor.")
            self._count_tree(anchored, self._depth, line)
            return super().compose_node(parent, index)

        if isinstance(event, yaml.ScalarEvent):
            self._count(len(event.value), self._depth, line)
            scalar = super().compose_node(parent, index)
            assert isinstance(scalar, yaml.ScalarNode)
            _refuse_split_number(self._last_scalar, scalar, parent)
            self._last_scalar = scalar
            return scalar

        self._depth += 1
        self._count(0, self._depth, line)
        collection = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(collection, yaml.MappingNode):
            _refuse_repeated_keys(collection)
        return collection

    def _count_tree(self, node: yaml.Node, depth: int, line: int) -> None:
        if isinstance(node, yaml.ScalarNode):
            return self._count(len(node.value), depth, line)
        self._count(0, depth + 1, line)
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        for child in children:
            self._count_tree(child, depth + 1, line)

    def _count(self, size: int, depth: int, line: int) -> None:
        self._size += max(size, _LEAST_BYTES)
        if depth > MOST_NESTING:
            raise ValueError(f"Line {line} is nested deeper than the limit of {MOST_NESTING} levels.")
        if self._size > MOST_YAML_BYTES:
            raise ValueError(
                f"By line {line}, with its aliases written out, it is over the limit of {MOST_YAML_BYTES >> 20} MiB or "
                f"{MOST_YAML_BYTES // _LEAST_BYTES:,} values."
            )


class _Loader(_CheckingComposer, _SafeLoader):
    def __init__(self, content: bytes | str) -> None:
        _SafeLoader.__init__(self, content)
        Composer.__init__(self)

    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and implicit[0] and value != "<<":  # `<<` merges another mapping
            return "!unquoted"
        return super().resolve(kind, value, implicit)


_Loader.add_constructor("!unquoted", lambda loader, node: Unquoted(node.value))


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    """YAML keeps the last value of a repeated key, so a forgotten dash would drop a table."""
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise ValueError(f"Line {key.start_mark.line + 1} repeats the key {shown(key.value)}.")
            seen.add(key.value)


def _refuse_split_number(left: yaml.ScalarNode | None, right: yaml.ScalarNode, parent: yaml.Node | None) -> None:
    """In braces and brackets a comma ends a value, so `40,000` is two. But `[0,100]` may well be meant as two."""
    if left is None or left.style or right.style or not left.value[-1:].isdigit():
        return
    end, start = left.end_mark, right.start_mark
    is_adjacent = (end.line, end.column + 1) == (start.line, start.column)
    in_braces = isinstance(parent, yaml.MappingNode) and parent.flow_style
    rest_of_a_number = r"\d+ ?\w{0,3}" if in_braces else r"0\d\d"
    if is_adjacent and re.fullmatch(rest_of_a_number, right.value):
        raise ValueError(
            f"Line {start.line + 1} has {left.value},{right.value}, whose comma splits the number in two. Write "
            "thousands as in 40000 or 40_000, and decimals as in 0.5."
        )
