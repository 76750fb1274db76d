"""Byte counts as people type and read them."""

from __future__ import annotations

import math
import re

_PREFIXES = "kmgtp"
_SIZE = re.compile(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?:([kmgtp])(i?)b?|b|bytes?)?")


def parse_size(size: int | float | str) -> int:
    """Bytes, from a number or from text such as "8GiB" (powers of 1024) or "8 GB" (powers of 1000)."""
    value = math.nan
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower()):
            number, prefix, binary = match.groups()
            power = _PREFIXES.index(prefix) + 1 if prefix else 0
            value = float(number.replace("_", "")) * (1024 if binary else 1000) ** power
    elif isinstance(size, int | float) and not isinstance(size, bool):
        value = size
    if not 1 <= value < math.inf:
        raise ValueError(f"{size!r} is not a size. Give a positive number of bytes, or text such as '8GiB' or '8 GB'.")
    return round(value)


def format_size(size: int) -> str:
    """`size` in the largest binary unit that it reaches, such as "1.5 GiB"."""
    for power in range(len(_PREFIXES), 0, -1):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"
    return f"{size} B"
