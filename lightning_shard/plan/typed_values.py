"""Values as people type them, and the limits on what is read. Every file and argument of a plan goes through here."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from lightning_shard.plan.options import TableOptions

# Far above real use, and low enough that a slip or the wrong file is refused at once. docs/planner.md lists them.
MOST_YAML_BYTES = 4 << 20
MOST_JSON_BYTES = 256 << 20
MOST_NESTING = 32
MOST_TABLES = 100_000
MOST_RANKS = 65_536
MOST_PLANNED_RANKS = 16_384  # the planner's time and memory grow with their square
MOST_ROWS = 10**13
MOST_COLS = 10**8
MOST_VALUES = 10**15  # of one table
MOST_COUNT = 10**9  # of samples in a batch, and of ids or queries in a sample
_MOST_WHOLE = 2**63 - 1
_MOST_CHARACTERS = 200  # of a number or an option

# 40.000 is forty thousand in half the world, and forty in the rest.
POINT_OR_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.'’\s])\d{3}(\1\d{3})*")
FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MOST_OF_OPTION = {"ids_per_sample": MOST_COUNT, "queries_per_sample": MOST_COUNT, "max_l1_cache_size": 10**30}


def read_limited(path: str | os.PathLike, most: int, what: str) -> bytes:
    with open(path, "rb") as stream:
        content = stream.read(most + 1)
    if len(content) > most:
        raise ValueError(f"The file is larger than the limit of {most >> 20} MiB for {what}. Is it the right file?")
    return content


def whole_number(what: str, value: Any, least: int | None = 1, most: int = _MOST_WHOLE) -> int:
    """An integer, however it was typed: 1000000, 1e6, "1_000_000", "1,000,000"."""
    if isinstance(value, str) and POINT_OR_THOUSANDS.fullmatch(text := value.strip()):
        raise ValueError(
            f"{what} is {text}, whose point could mark thousands or decimals. Write {text.replace('.', '')}, or a "
            "whole number without the point."
        )
    number = _exactly(value)
    if number is None or number != number.to_integral_value() or (least is not None and number < least):
        limit = "" if least is None else f" of at least {least}"
        comma = " A comma may only separate thousands." if isinstance(value, str) and "," in value else ""
        raise ValueError(f"{what} must be a whole number{limit}, not {shown(value)}.{comma}")
    if not -most <= number <= most:
        raise ValueError(f"{what} is {shown(value)}, and the limit is {most:,}.")
    return int(number)


def _exactly(value: Any) -> Decimal | None:
    if isinstance(value, bool) or (isinstance(value, str) and len(value) > _MOST_CHARACTERS):
        return None
    try:
        if isinstance(value, str):
            grouped = _GROUPED.fullmatch(value.strip())
            number = Decimal(value.replace(grouped[1], "") if grouped else value)
        else:
            number = Decimal(value if isinstance(value, int) else float(value))
    except (InvalidOperation, TypeError, ValueError):
        return None
    return number if number.is_finite() else None


def rank_number(value: Any, least: int | None = 0) -> int:
    return whole_number("A rank", value, least, MOST_RANKS - 1)


def check_size(rows: int, cols: int) -> None:
    if rows * cols > MOST_VALUES:
        raise ValueError(f"It has {rows:,} x {cols:,} values, and the limit is {MOST_VALUES:,}.")


def check_table_count(count: int) -> None:
    if count > MOST_TABLES:
        raise ValueError(f"It has {count:,} tables, and the limit is {MOST_TABLES:,}.")


def flag(what: str, value: Any) -> bool:
    found = FLAGS.get(value.strip().lower()) if isinstance(value, str) else value
    if not isinstance(found, bool):
        raise ValueError(f"{what} must be true or false, not {shown(value)}.")
    return found


def table_options(given: Mapping[str, Any]) -> TableOptions:
    """From fields of `TableOptions` whose values may still be text."""
    values = dict(given)
    for key, value in given.items():
        if isinstance(value, str) and len(value) > _MOST_CHARACTERS:
            raise ValueError(f"{key} has {len(value):,} characters, and the limit is {_MOST_CHARACTERS}.")
        if isinstance(value, int) and key != "sparse_updates":
            values[key] = whole_number(key, value, None)  # one beyond a float's range cannot even be compared
    if isinstance(values.get("ranks"), list):
        values["ranks"] = [rank_number(rank) for rank in values["ranks"]]
    if "sparse_updates" in values:
        values["sparse_updates"] = flag("sparse_updates", values["sparse_updates"])
    options = TableOptions(**values)
    for key, most in _MOST_OF_OPTION.items():
        if (getattr(options, key) or 0) > most:
            raise ValueError(f"{key} is {shown(given[key])}, and the limit is {most:,}.")
    return options


def shown(value: Any) -> str:
    """A value for an error message, of a length that fits one."""
    return reprlib.repr(str(value) if isinstance(value, str) else value)


def printable(text: str) -> str:
    """With escapes for control characters and the like, which a terminal would obey and XML forbids."""
    if text.isprintable():
        return text
    return "".join(x if x.isprintable() else x.encode("unicode_escape").decode() for x in text)


def brief(error: BaseException) -> str:
    """An error's message as one short line. It may quote a value of any length, so the middle goes."""
    text = " ".join(line.strip() for line in str(error).splitlines())
    return printable(text if len(text) <= 600 else f"{text[:250]} ... {text[-300:]}")
