"""Numbers and flags as people type them."""

from __future__ import annotations

import math
import re
from decimal import Decimal, InvalidOperation
from typing import SupportsFloat

from lightning_shard.plan.limits import MOST_CHARACTERS
from lightning_shard.plan.messages import shown

# 40.000 is forty thousand in half the world, and forty in the rest.
POINT_OR_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<separator>[,.'’\s])\d{3}((?P=separator)\d{3})*")


def whole_number(what: str, value: object, least: int | None = 1, most: int = 2**63 - 1) -> int:
    """An integer, however it was typed: 1000000, 1e6, "1_000_000", "1,000,000"."""
    if isinstance(value, str) and POINT_OR_THOUSANDS.fullmatch(value.strip()):
        text = value.strip()
        raise ValueError(
            f"{what} is {text}, whose point could mark thousands or decimals. Write {text.replace('.', '')}, or a "
            "whole number without the point."
        )
    number = _integral_value(value)
    if number is None or (least is not None and number < least):
        limit = "" if least is None else f" of at least {least}"
        message = f"{what} must be a whole number{limit}, not {shown(value)}."
        if isinstance(value, str) and "," in value:
            message += " A comma may only separate thousands."
        raise ValueError(message)
    if not -most <= number <= most:
        raise ValueError(f"{what} is {shown(value)}, and the limit is {most:,}.")
    return int(number)


def _integral_value(value: object) -> int | Decimal | None:
    """None unless `value` is a whole number. A Decimal holds 1e999999999 without building its digits."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if not isinstance(value, str):
        number = Decimal(as_float(value))
    elif len(value) > MOST_CHARACTERS:
        return None
    else:
        if grouped := _GROUPED.fullmatch(value.strip()):
            value = value.replace(grouped["separator"], "")
        try:
            number = Decimal(value)
        except InvalidOperation:
            return None
    is_whole = number.is_finite() and number == number.to_integral_value()
    return number if is_whole else None


def as_float(value: object) -> float:
    """NaN if `value` is no number, so that it fails any check of its range."""
    if isinstance(value, bool) or not isinstance(value, (str, float, SupportsFloat)):
        return math.nan
    try:
        return float(value)
    except (OverflowError, TypeError, ValueError):
        return math.nan


def flag(what: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in FLAGS:
        return FLAGS[value.strip().lower()]
    raise ValueError(f"{what} must be true or false, not {shown(value)}.")
