"""YAML that people type, in a file or an argument.

YAML guesses a value's type from its spelling, and so reads a table named `no` as False, `010` as eight and `1e6` as
text. Here every unquoted value stays `Unquoted` text until its use is known.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import yaml

from lightning_shard.plan.typed_values import FLAGS, MOST_NESTING, MOST_YAML_BYTES, brief, shown, whole_number

_UNQUOTED = "!unquoted"
_LEAST_BYTES = 8  # that a value counts as, so that the limit on size also bounds their number
_INTEGER = re.compile(r"[-+]?\d[\d_]*|[-+]?[1-9]\d{0,2}(,\d{3})+|[-+]?\d+[eE]\+?\d{1,2}|[-+]?[1-9]\d{0,2}\.000")
_REAL = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SPECIAL = re.compile(r"[-+]?(0x[\da-fA-F]+|0b[01]+|\.(inf|Inf|INF))|\.(nan|NaN|NAN)")

_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Unquoted(str):
    """A value as it was typed."""

    __slots__ = ()


class _Loader(_Base):
    def resolve(self, kind: type, value: str, implicit: Any) -> str:
        is_unquoted = kind is yaml.ScalarNode and implicit[0] and value != "<<"  # which merges another mapping
        return _UNQUOTED if is_unquoted else super().resolve(kind, value, implicit)

    def flatten_mapping(self, node: Any) -> None:
        """Refuses a repeated key, where YAML keeps the last: a forgotten dash would otherwise drop a table."""
        if not hasattr(node, "is_checked"):  # merging adds keys that may repeat, and an alias comes here again
            node.is_checked, seen = True, set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    raise ValueError(f"Line {key.start_mark.line + 1} repeats the key {shown(key.value)}.")
                seen.add(key.value)
        super().flatten_mapping(node)


_Loader.add_constructor(_UNQUOTED, lambda loader, node: Unquoted(node.value))


def load(content: bytes | str) -> Any:
    """Lists, dicts and text. Any fault is a ValueError."""
    try:
        _check_events(content)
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


@dataclass
class _Extent:
    """Of a value, with its aliases written out."""

    size: int = _LEAST_BYTES
    depth: int = 0
    anchor: str | None = None
    in_braces: bool = False


def _check_events(content: bytes | str) -> None:
    """Before anything is built: a few lines of aliases can stand for billions of values."""
    stack, anchors, size = [_Extent()], dict[str, _Extent](), 0
    previous: Any = None
    events: Any = yaml.parse(content, _Base)
    for event in events:
        ended, line = None, event.start_mark.line + 1
        if isinstance(event, yaml.CollectionStartEvent):
            in_braces = isinstance(event, yaml.MappingStartEvent) and bool(event.flow_style)
            stack.append(_Extent(anchor=event.anchor, in_braces=in_braces))
            size += _LEAST_BYTES
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = stack.pop()
            ended.depth += 1
        elif isinstance(event, yaml.ScalarEvent):
            _refuse_split_number(previous, event, stack[-1].in_braces)
            ended = _Extent(max(_LEAST_BYTES, len(event.value)), anchor=event.anchor)
            size += ended.size
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError(f"Line {line} has the alias *{event.anchor}, but no earlier value has that anchor.")
            ended = anchors[event.anchor]
            size += ended.size
        if ended is not None:
            stack[-1].size, stack[-1].depth = stack[-1].size + ended.size, max(stack[-1].depth, ended.depth)
            if ended.anchor is not None:
                anchors[ended.anchor] = ended
        if len(stack) - 1 + stack[-1].depth > MOST_NESTING:
            raise ValueError(f"Line {line} is nested deeper than the limit of {MOST_NESTING} levels.")
        if size > MOST_YAML_BYTES:
            raise ValueError(
                f"By line {line}, with its aliases written out, it is over the limit of {MOST_YAML_BYTES >> 20} MiB or "
                f"{MOST_YAML_BYTES // _LEAST_BYTES:,} values."
            )
        previous = event


def _refuse_split_number(before: Any, event: Any, in_braces: bool) -> None:
    """In braces and brackets a comma ends a value, so `40,000` is two. But `[0,100]` may well be meant as two."""
    if not isinstance(before, yaml.ScalarEvent) or before.style or event.style:
        return
    left: Any = before.end_mark
    right = event.start_mark
    is_adjacent = (left.line, left.column + 1) == (right.line, right.column) and before.value[-1:].isdigit()
    if is_adjacent and re.fullmatch(r"\d+ ?\w{0,3}" if in_braces else r"0\d\d", event.value):
        raise ValueError(
            f"Line {right.line + 1} has {before.value},{event.value}, whose comma splits the number in two. Write "
            "thousands as in 40000 or 40_000, and decimals as in 0.5."
        )


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in ("", "~", "null", "Null", "NULL"))


def python_value(what: str, value: Any, kind: type | None = None) -> Any:
    """For an argument of the user's own code. `kind` is the type that it is known to have, if any."""
    if isinstance(value, list):
        return [python_value(what, item) for item in value]
    if isinstance(value, dict):
        return {_key(key): python_value(f"{what}.{key}", item) for key, item in value.items()}
    if is_empty(value) or not isinstance(value, Unquoted):
        return None if is_empty(value) else value
    if kind is str:
        return str(value)
    if kind is float and _REAL.fullmatch(value):
        return float(value.replace("_", ""))
    if _SPECIAL.fullmatch(value):
        return yaml.safe_load(str(value))
    if _INTEGER.fullmatch(value) or (kind is int and value[0].isdigit()):
        return whole_number(what, value, None, 2**64)
    return float(value.replace("_", "")) if _REAL.fullmatch(value) else FLAGS.get(value.lower(), str(value))


def _key(key: Any) -> Any:
    if not isinstance(key, Unquoted):
        return key
    return int(key) if re.fullmatch(r"0|-?[1-9]\d*", key) else str(key)
