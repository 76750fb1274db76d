"""Placing one table in a draft plan: whole if it can be, or else in the grid that levels the ranks best."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from lightning_shard.plan.cost import request_seconds
from lightning_shard.plan.draft import DEVICE, DraftPlan, Job
from lightning_shard.plan.placement import Shard, grid, split_evenly

_DOUBLING = 0.01  # twice as many shards must shorten the step by this share of the target


def place(draft: DraftPlan, job: Job, target: float) -> None:
    """Keep the table whole if that leaves a rank's load near `target`; otherwise split it if that is faster."""
    ranks = draft.fitting(job)
    splittable = job.table.sharding == "auto"
    stays_near = draft.load + job.whole_seconds <= max(target * (1 + _DOUBLING), draft.load.max())  # [rank]
    if math.isfinite(target) and len(job.home) == 1:
        (home,) = job.home
        if home in ranks and stays_near[home]:
            return draft.add(job, job.whole_on(home))
    if len(ranks) and (stays_near[ranks[0]] or not splittable):
        return draft.add(job, job.whole_on(ranks[0]))
    if splittable:
        for _, cells in sorted(_grids(draft, job, target), key=lambda found: found[0]):
            if shards := cut(draft, job, cells):
                return draft.add(job, shards)
    draft.spread(job, draft.limits[DEVICE] / 32)


def cut(draft: DraftPlan, job: Job, cells: np.ndarray) -> Sequence[Shard] | None:
    """Row boundaries that level the load of `cells`, ranks by [row band, column band], if their memory allows."""
    size = job.table.rows
    columns = split_evenly(job.table.cols, cells.shape[1])
    width = len(columns[0])
    bands = _RowBands(job, width, draft.free[cells].min(1))
    earliest = bands.earliest_starts()
    if earliest[0] > 0:
        return None

    _, shares = _level(draft, job, cells, width)
    edges = [0]
    for band, share in enumerate(np.cumsum(shares)[:-1] / shares.sum()):
        start = edges[-1]
        later_bands = bands.count - 1 - band  # each of which needs a row
        stop = max(bands.row_at(share, start), start + 1, earliest[band + 1])
        stop = min(stop, size - later_bands)
        edges.append(bands.stop_that_fits(band, start, stop))
    row_bands = [range(start, stop) for start, stop in pairwise([*edges, size])]
    if not all(rows and bands.fits(band, rows.start, rows.stop) for band, rows in enumerate(row_bands)):
        return None
    return grid(row_bands, columns, cells.ravel().tolist())


class _RowBands:
    """Searches for the boundaries of one grid's row bands. `free` is [row band, tier], of each band's fullest rank."""

    def __init__(self, job: Job, width: int, free: np.ndarray) -> None:
        self.job = job
        self.width = width
        self.free = free
        self.count = len(free)

    def fits(self, band: int, start: int, stop: int) -> bool:
        # A keyed table's shard may grow to whole buckets, or vanish.
        shards = self.job.aligned((Shard(0, range(start, stop), range(self.width)),))
        return all((self.job.needs(shard.rows, self.width, self.count) <= self.free[band]).all() for shard in shards)

    def earliest_starts(self) -> list[int]:
        """The first row that each band can start at, if it and the bands after it are to hold the rest of the table."""
        earliest = [*range(self.count), self.job.table.rows]
        for band in reversed(range(self.count)):
            stop = earliest[band + 1]
            if not self.fits(band, band, stop):
                earliest[band] = bisect_left(range(stop), True, band, key=partial(self.fits, band, stop=stop))
            if earliest[band] == band:
                break
        return earliest

    def stop_that_fits(self, band: int, start: int, stop: int) -> int:
        """`stop`, or else the first row for which the band has no room."""
        if self.fits(band, start, stop):
            return stop
        return bisect_left(range(stop), True, start, key=lambda last: not self.fits(band, start, last + 1))

    def row_at(self, share: float, start: int) -> int:
        """The row before which this share of the table's work falls. It is known not to be before `start`."""
        size = self.job.table.rows
        if not self.job.demand.measured:
            return round(share * size)
        fixed = self._seconds_before(0)
        seconds = fixed + share * (self._seconds_before(size) - fixed)
        return bisect_left(range(size), seconds, start, key=self._seconds_before)

    def _seconds_before(self, row: int) -> float:
        return self.job.seconds(range(row), self.width, self.count)


def _grids(draft: DraftPlan, job: Job, target: float) -> Iterator[tuple[float, np.ndarray]]:
    """Grids of ranks that could hold the table, each with the seconds that it would add to the step."""
    rows, cols = job.table.rows, job.table.cols
    ranks = np.array(job.ranks)
    load = draft.load[ranks]
    room = _room(job, draft.free[ranks], cols, 1)
    most_held = np.cumsum(np.sort(room)[::-1])  # roughly the share of the table that so many ranks could hold
    # The best ranks can take the largest part of the table without running out of memory or time.
    capacity = np.minimum(room, (target - load) / job.whole_seconds)
    best_first = ranks[np.lexsort((load, -capacity, room <= 0))]
    roomiest_first = ranks[np.lexsort((load, -room))]
    step_seconds = target if math.isfinite(target) else draft.load.mean() + job.whole_seconds
    doubling_seconds = _DOUBLING * step_seconds
    most_col_bands = 1 if job.demand.spec.is_keyed else min(len(ranks), cols)

    lowest = math.inf
    for col_bands in _ladder(most_col_bands):
        if col_bands > 1 and cols % (4 * col_bands) and rows >= len(ranks):
            continue  # widths that are multiples of four keep every kernel usable
        width = -(-cols // col_bands)
        lowest_with_wider_columns = lowest
        for row_bands in _ladder(min(len(ranks) // col_bands, rows)):
            shard_count = row_bands * col_bands
            if most_held[shard_count - 1] < 0.5:
                continue
            fixed, work = _work(job, width, row_bands)
            added = (work + row_bands * fixed) * col_bands / len(draft.load)
            added += request_seconds(job.demand, row_bands, col_bands) + doubling_seconds * math.log2(shard_count)
            if added >= lowest and not job.demand.pooled(row_bands):
                break  # more row bands only cost more
            if row_bands > 1 and job.demand.borderline(row_bands):
                # The table may switch between pooling and fetching, and boundaries that suit one do not suit the other.
                _, whole_work = _work(job, width, 1)
                added += whole_work / 4
            if added >= lowest:
                continue
            for order in (best_first, roomiest_first):
                cells = _arranged(order[:shard_count], col_bands, job.home)
                level, shares = _level(draft, job, cells, width)
                if level < math.inf and shares.min() > 0:
                    seconds = added + max(level - target, 0)
                    lowest = min(lowest, seconds)
                    yield seconds, cells
                    break
        if lowest == lowest_with_wider_columns < math.inf:
            return  # narrower columns have stopped helping


def _level(draft: DraftPlan, job: Job, cells: np.ndarray, width: int) -> tuple[float, np.ndarray]:
    """Water-filling: the load that evens out the row bands, and each band's share of the table's work."""
    fixed, work = _work(job, width, len(cells))
    room = _room(job, draft.free[cells].min(1), width, len(cells))
    if room.sum() < 1:
        return math.inf, room + 1e-9
    floor = draft.load[cells].max(1) + fixed  # [row band]
    # The share of the table that the bands hold is linear between the levels at which one starts or is full.
    levels = np.sort(np.concatenate([floor, floor + room * work]))
    held = np.clip((levels[:, None] - floor) / work, 0, room).sum(1)
    above = min(int(np.searchsorted(held, 1 - 1e-6)), len(held) - 1)
    level = float(np.interp(1, held[above - 1 : above + 1], levels[above - 1 : above + 1]))
    return level, np.clip((level - floor) / work, 0, room)


def _work(job: Job, width: int, row_bands: int) -> tuple[float, float]:
    """The seconds that every shard costs, and those that the shards of a column band share."""
    fixed = job.seconds(range(0), width, row_bands)
    return fixed, job.seconds(range(job.table.rows), width, row_bands) - fixed


def _room(job: Job, free: np.ndarray, width: int, row_bands: int) -> np.ndarray:
    """About what share of the table's rows fits in each row of `free`."""
    least = job.needs(range(0), width, row_bands)
    growth = job.needs(range(job.table.rows), width, row_bands) - least
    return np.clip(((free - least + 1e-3) / (growth + 1e-3)).min(1), 0, 1)


def _ladder(most: int) -> Iterator[int]:
    """1, 2, 3, ... `most`, in steps of about a quarter."""
    count = 1
    while count < most:
        yield count
        count += max(1, count // 4)
    yield most


def _arranged(ranks: np.ndarray, col_bands: int, home: tuple[int, ...]) -> np.ndarray:
    """Ranks as a grid. Present owners keep their order, so that only rows near a boundary change hands."""
    if not home:
        if col_bands == 1:
            return np.sort(ranks).reshape(-1, 1)
        return np.sort(ranks.reshape(-1, col_bands))  # within each row band
    chosen = ranks.tolist()
    staying = [rank for rank in home if rank in chosen]
    return np.array(staying + [rank for rank in chosen if rank not in home]).reshape(-1, col_bands)
