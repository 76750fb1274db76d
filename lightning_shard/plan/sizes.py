"""Byte counts as people type and read them."""

from __future__ import annotations

import math
import re

from lightning_shard.plan.messages import shown
from lightning_shard.plan.typed_values import POINT_OR_THOUSANDS

_PREFIXES = "kmgtp"
_MOST_BYTES = 1e30
_SIZE = re.compile(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?:([kmgtp])(i?)b?|b|bytes?)?")


def parse_size(size: object) -> int:
    """Bytes, from a number or from text such as "8GiB" (powers of 1024) or "8 GB" (powers of 1000)."""
    value = math.nan
    if isinstance(size, str):
        value = _bytes_in_text(size)
    elif isinstance(size, int | float) and not isinstance(size, bool):
        value = size
    if not 1 <= value < math.inf:
        message = f"{shown(size)} is not a size. Give a positive number of bytes, or text such as '8GiB' or '8 GB'."
        if isinstance(size, str) and "," in size:
            message += " Leave out the comma, or write a decimal point."
        raise ValueError(message)
    if value > _MOST_BYTES:
        raise ValueError(f"{shown(size)} is over the limit of {_MOST_BYTES:.0e} bytes for a size.")
    return round(value)


def _bytes_in_text(text: str) -> float:
    """NaN if the text is no size."""
    if len(text) >= 100:
        return math.nan
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        return math.nan
    digits, prefix, is_binary = match.groups()
    number = float(digits.replace("_", ""))
    if prefix:
        base = 1024 if is_binary else 1000
        return number * base ** (_PREFIXES.index(prefix) + 1)
    if POINT_OR_THOUSANDS.fullmatch(digits):
        raise ValueError(f"{text!r} is not a size: its point could mark thousands or decimals. Leave it out.")
    return number


def format_size(size: int) -> str:
    """`size` in the largest binary unit that it reaches, such as "1.5 GiB"."""
    for power in range(len(_PREFIXES), 0, -1):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"
    return f"{size} B"
