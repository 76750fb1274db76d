"""The limits on plan files, table lists and arguments, which docs/planner.md lists.

They are far above real use, and low enough that a slip or the wrong file is refused at once.
"""

from __future__ import annotations

import os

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
MOST_CHARACTERS = 200  # of a number, or of an initializer


def read_limited(path: str | os.PathLike, most: int, what: str) -> bytes:
    with open(path, "rb") as stream:
        content = stream.read(most + 1)
    if len(content) > most:
        raise ValueError(f"The file is larger than the limit of {most >> 20} MiB for {what}. Is it the right file?")
    return content


def check_size(rows: int, cols: int) -> None:
    if rows * cols > MOST_VALUES:
        raise ValueError(f"It has {rows:,} x {cols:,} values, and the limit is {MOST_VALUES:,}.")


def check_table_count(count: int) -> None:
    if count > MOST_TABLES:
        raise ValueError(f"It has {count:,} tables, and the limit is {MOST_TABLES:,}.")
