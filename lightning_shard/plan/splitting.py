"""Placing one table in a draft plan: whole if it can be, or else in the grid that levels the ranks best."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from lightning_shard.plan.cost import request_seconds
from lightning_shard.plan.draft import DraftPlan, Job
from lightning_shard.plan.placement import Shard, grid, split_evenly

_DOUBLING = 0.01  # twice as many shards must shorten the step by this share of the target


def place(draft: DraftPlan, job: Job, target: float) -> None:
    """Keep the table whole if that leaves a rank's load near `target`; otherwise split it if that is faster."""
    ranks, splittable = draft.fitting(job), job.table.sharding == "auto"
    near = draft.load + job.whole_seconds <= max(target * (1 + _DOUBLING), draft.load.max())
    if math.isfinite(target) and len(job.home) == 1 and job.home[0] in ranks and near[job.home[0]]:
        return draft.add(job, job.whole_on(job.home[0]))
    if len(ranks) and (near[ranks[0]] or not splittable):
        return draft.add(job, job.whole_on(ranks[0]))
    for _, cells in sorted(_grids(draft, job, target), key=lambda found: found[0]) if splittable else ():
        if shards := cut(draft, job, cells):
            return draft.add(job, shards)
    draft.spread(job, draft.limits[0] / 32)


def cut(draft: DraftPlan, job: Job, cells: np.ndarray) -> tuple[Shard, ...] | None:
    """Row boundaries that level the load of `cells`, ranks by [row band, column band], if their memory allows."""
    count, size = len(cells), job.table.rows
    columns = split_evenly(job.table.cols, cells.shape[1])
    width, free = len(columns[0]), draft.free[cells].min(1)

    def fits(band: int, start: int, stop: int) -> bool:
        shards = job.aligned((Shard(0, range(start, stop), range(width)),))  # a keyed table's may grow, or vanish
        return all((job.needs(shard.rows, width, count) <= free[band]).all() for shard in shards)

    def overflows(band: int, start: int, last: int) -> bool:
        return not fits(band, start, last + 1)

    def seconds(stop: int) -> float:
        return job.seconds(range(stop), width, count)

    # The first row that each band can start at, if it and the bands after it are to hold the rest of the table.
    earliest = [*range(count), size]
    for band in reversed(range(count)):
        if not fits(band, band, stop := earliest[band + 1]):
            earliest[band] = bisect_left(range(stop), True, band, key=partial(fits, band, stop=stop))
        if earliest[band] == band:
            break
    if earliest[0]:
        return None

    shares, edges = _level(draft, job, cells, width)[1], [0]
    for band, share in enumerate(np.cumsum(shares)[:-1] / shares.sum()):
        start, stop = edges[-1], round(share * size)
        if job.demand.measured:
            stop = bisect_left(range(size), seconds(0) + share * (seconds(size) - seconds(0)), start, key=seconds)
        stop = min(max(stop, start + 1, earliest[band + 1]), size - (count - 1 - band))
        if not fits(band, start, stop):
            stop = bisect_left(range(stop), True, start, key=partial(overflows, band, start))
        edges.append(stop)
    row_bands = [range(start, stop) for start, stop in pairwise([*edges, size])]
    if not all(rows and fits(band, rows.start, rows.stop) for band, rows in enumerate(row_bands)):
        return None
    return grid(row_bands, columns, cells.ravel().tolist())


def _grids(draft: DraftPlan, job: Job, target: float) -> Iterator[tuple[float, np.ndarray]]:
    """Grids of ranks that could hold the table, each with what it would add to the step."""
    rows, cols, ranks = job.table.rows, job.table.cols, np.array(job.ranks)
    load, room = draft.load[ranks], _room(job, draft.free[ranks], cols, 1)
    most_held = np.cumsum(np.sort(room)[::-1])  # roughly the share of the table that so many ranks could hold
    # The best ranks can take the largest part of the table without running out of memory or time.
    best = ranks[np.lexsort((load, -np.minimum(room, (target - load) / job.whole_seconds), room <= 0))]
    roomiest = ranks[np.lexsort((load, -room))]
    doubling = _DOUBLING * (target if math.isfinite(target) else draft.load.mean() + job.whole_seconds)
    lowest = math.inf
    for col_bands in _ladder(1 if job.demand.spec.bookkeeping else min(len(ranks), cols)):
        if col_bands > 1 and cols % (4 * col_bands) and rows >= len(ranks):
            continue  # widths that are multiples of four keep every kernel usable
        width, before = -(-cols // col_bands), lowest
        for row_bands in _ladder(min(len(ranks) // col_bands, rows)):
            if most_held[row_bands * col_bands - 1] < 0.5:
                continue
            fixed, work = _work(job, width, row_bands)
            added = (work + row_bands * fixed) * col_bands / len(draft.load)
            added += request_seconds(job.demand, row_bands, col_bands) + doubling * math.log2(row_bands * col_bands)
            if added >= lowest and not job.demand.pooled(row_bands):
                break
            if row_bands > 1 and job.demand.borderline(row_bands):
                added += _work(job, width, 1)[1] / 4  # boundaries that level one way of answering do not suit the other
            for order in (best, roomiest) if added < lowest else ():
                cells = _arranged(order[: row_bands * col_bands], col_bands, job.home)
                level, shares = _level(draft, job, cells, width)
                if level < math.inf and shares.min() > 0:
                    lowest = min(lowest, score := added + max(level - target, 0))
                    yield score, cells
                    break
        if lowest == before < math.inf:
            return  # narrower columns have stopped helping


def _level(draft: DraftPlan, job: Job, cells: np.ndarray, width: int) -> tuple[float, np.ndarray]:
    """Water-filling: the load that evens out the row bands, and each band's share of the table's work."""
    fixed, work = _work(job, width, len(cells))
    room = _room(job, draft.free[cells].min(1), width, len(cells))
    if room.sum() < 1:
        return math.inf, room + 1e-9
    floor = draft.load[cells].max(1) + fixed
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
        return np.sort(ranks).reshape(-1, 1) if col_bands == 1 else np.sort(ranks.reshape(-1, col_bands))
    chosen = ranks.tolist()
    staying = [rank for rank in home if rank in chosen]
    return np.array(staying + [rank for rank in chosen if rank not in home]).reshape(-1, col_bands)
