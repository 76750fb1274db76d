"""A progress bar for filling a plan's shards. One rank shows it, and only once the work has turned out to be long."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Protocol, Self, TypeVar

from tqdm import tqdm

from lightning_shard.plan.placement import BUCKET, Shard, TablePlan

DELAY = 2.0  # seconds before the bar appears
STRETCH_BYTES = 128 << 20  # the least that is filled between two updates
_MOST_STRETCHES = 25  # of one array: each looks through a checkpoint's index, and reads a chunk at its edge twice
_is_hidden = ContextVar("progress_is_hidden", default=False)


class _Array(Protocol):
    """What this module needs of a tensor, without importing torch."""

    @property
    def nbytes(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Self: ...


_ArrayT = TypeVar("_ArrayT", bound=_Array)


class _Bar(tqdm):
    monitor_interval = 0  # no thread


@contextmanager
def hidden(is_hidden: bool) -> Iterator[None]:
    token = _is_hidden.set(is_hidden)
    try:
        yield
    finally:
        _is_hidden.reset(token)


@contextmanager
def filling(label: str, arrays: Iterable[tuple[TablePlan, int, int]], rank: int) -> Iterator[Progress]:
    """`arrays` has each array's placement, dimensions and bytes a value, the same on every rank."""
    sizes: Counter[int] = Counter()
    for plan, dimensions, itemsize in arrays:
        for shard in plan.shards:
            width = len(shard.cols) if dimensions > 1 else 1
            sizes[shard.rank] += len(shard.rows) * width * itemsize
    # Rank 0's output is the one that people watch, but a rank with little to fill has nothing to show.
    most = max(sizes.values(), default=0)
    shown_on = min((other for other, size in sizes.items() if 2 * size > most), default=None)
    if rank != shown_on or most < STRETCH_BYTES or _is_hidden.get():
        yield Progress(None)
        return
    description = f"{label} on rank {rank}"
    with _Bar(desc=description, total=sizes[rank], delay=DELAY, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        yield Progress(bar)


class Progress:
    def __init__(self, bar: _Bar | None) -> None:
        self._bar = bar

    def add(self, size: int) -> None:
        if self._bar is not None:
            self._bar.update(size)

    def stretches(self, array: _ArrayT, shard: Shard | None) -> Iterator[tuple[_ArrayT, Shard]]:
        """Parts of a shard's array to fill in turn, each with its rectangle. A keyed table's buckets stay whole."""
        if shard is None:
            return
        count = 1
        if self._bar is not None:
            count = max(1, min(_MOST_STRETCHES, array.nbytes // STRETCH_BYTES))
        buckets = -(-len(shard.rows) // (count * BUCKET))
        height = buckets * BUCKET
        for start in range(0, len(shard.rows), height):
            part = array[start : start + height]
            yield part, replace(shard, rows=shard.rows[start : start + height])
            self.add(part.nbytes)
