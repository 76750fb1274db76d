"""Byte counts as people type and read them."""

from __future__ import annotations

import math
import re

from lightning_shard.plan.typed_values import POINT_OR_THOUSANDS, shown

_PREFIXES = "kmgtp"
_MOST_BYTES = 1e30
_SIZE = re.compile(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?:([kmgtp])(i?)b?|b|bytes?)?")


def parse_size(size: int | float | str) -> int:
    """Bytes, from a number or from text such as "8GiB" (powers of 1024) or "8 GB" (powers of 1000)."""
    value = math.nan
    if isinstance(size, str):
        if len(size) < 100 and (match := _SIZE.fullmatch(size.strip().lower())):
            number, prefix, binary = match.groups()
            if not prefix and POINT_OR_THOUSANDS.fullmatch(number):
                raise ValueError(f"{size!r} is not a size: its point could mark thousands or decimals. Leave it out.")
            power = _PREFIXES.index(prefix) + 1 if prefix else 0
            value = float(number.replace("_", "")) * (1024 if binary else 1000) ** power
    elif isinstance(size, int | float) and not isinstance(size, bool):
        value = size
    if not 1 <= value < math.inf:
        comma = " Leave out the comma, or write a decimal point." if isinstance(size, str) and "," in size else ""
        raise ValueError(
            f"{shown(size)} is not a size. Give a positive number of bytes, or text such as '8GiB' or '8 GB'.{comma}"
        )
    if value > _MOST_BYTES:
        raise ValueError(f"{shown(size)} is over the limit of {_MOST_BYTES:.0e} bytes for a size.")
    return round(value)


def format_size(size: int) -> str:
    """`size` in the largest binary unit that it reaches, such as "1.5 GiB"."""
    for power in range(len(_PREFIXES), 0, -1):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"
    return f"{size} B"
