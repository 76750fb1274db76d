"""Helpers for error messages that quote what a user typed."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager


def shown(value: object) -> str:
    """A `repr` that is short enough for an error message."""
    if isinstance(value, str):
        value = str(value)  # reprlib shortens a subclass of str differently
    return reprlib.repr(value)


def printable(text: str) -> str:
    """Escape control characters and the like, which a terminal would obey and XML forbids."""
    if text.isprintable():
        return text
    return "".join(x if x.isprintable() else x.encode("unicode_escape").decode() for x in text)


def brief(error: BaseException) -> str:
    """An error's message as one short line. It may quote a value of any length, so the middle is left out."""
    text = " ".join(line.strip() for line in str(error).splitlines())
    if len(text) > 600:
        text = f"{text[:250]} ... {text[-300:]}"
    return printable(text)


@contextmanager
def errors_about(subject: str) -> Iterator[None]:
    """Put `subject`, such as a file's name, before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{printable(subject)}: {brief(error)}") from None
