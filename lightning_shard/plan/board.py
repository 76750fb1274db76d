"""A plan under construction: each rank's load and free memory, and the moves that add one table to it."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from lightning_shard.plan.cost import request_seconds, serve_seconds
from lightning_shard.plan.demand import Demand
from lightning_shard.plan.layout import even_shards, sharding_of
from lightning_shard.plan.memory import Memory, dense_memory, request_bytes, shard_memory
from lightning_shard.plan.placement import Shard, TablePlan, grid, split_evenly
from lightning_shard.plan.plan import Usage
from lightning_shard.plan.specs import Cluster

_TIE_BREAK = 1e-9  # seconds a whole table, so that rows which cost nothing still divide evenly


@dataclass(frozen=True, eq=False)
class Job:
    """One table to place, and the freedom that the user left."""

    demand: Demand
    table: TablePlan  # its storage and cache; its sharding, or "auto"; its shards, if they are settled
    ranks: tuple[int, ...]  # those it may use
    home: tuple[int, ...] = ()  # those that hold it now, in shard order
    col_bands: int = 0  # of a grid that follows the hosts

    @property
    def name(self) -> str:
        return self.demand.spec.name

    def seconds(self, rows: range, width: int, row_bands: int) -> float:
        tie_break = _TIE_BREAK * len(rows) / self.table.rows
        return serve_seconds(self.demand, rows, width, row_bands, self.table.storage) + tie_break

    def needs(self, rows: range, width: int, row_bands: int) -> np.ndarray:
        return tiers(shard_memory(self.demand, self.table, Shard(0, rows, range(width)), row_bands))

    @cached_property
    def whole_seconds(self) -> float:
        return self.seconds(range(self.table.rows), self.table.cols, 1)

    @cached_property
    def whole_needs(self) -> np.ndarray:
        return self.needs(range(self.table.rows), self.table.cols, 1)

    @cached_property
    def allowed(self) -> np.ndarray:
        return np.isin(np.arange(self.demand.cluster.world_size), self.ranks)

    @cached_property
    def settled_usage(self) -> Usage:
        return Usage.of(self.demand, self.table)

    def even_shards(self) -> tuple[Shard, ...]:
        return even_shards(self.table.rows, self.table.cols, self.table.sharding, self.ranks, self.col_bands)

    def whole_on(self, rank: int) -> tuple[Shard, ...]:
        return (Shard(int(rank), range(self.table.rows), range(self.table.cols)),)


def tiers(memory: Memory) -> np.ndarray:
    return np.array([memory.total, memory.host, memory.disk], dtype=float)


def limits(cluster: Cluster) -> np.ndarray:
    return np.array(
        [math.inf if size is None else size for size in (cluster.memory, cluster.host_memory, cluster.disk)]
    )


class Board:
    """Tables placed so far. What every rank pays to ask is kept apart from what owners pay, which is what balances."""

    def __init__(self, cluster: Cluster, request_reserve: int) -> None:
        """`request_reserve` is set aside on each rank for the buffers of all tables, placed or not."""
        self.cluster, self.limits, self.request_reserve = cluster, limits(cluster), request_reserve
        self.load = np.zeros(cluster.world_size)
        self.used = np.tile(tiers(dense_memory(cluster)), (cluster.world_size, 1))  # [rank, tier]
        self.request_seconds, self.request_bytes = 0.0, 0
        self.tables: dict[str, TablePlan] = {}
        self.usages: dict[str, Usage] = {}

    @property
    def free(self) -> np.ndarray:
        return (self.limits - (self.request_reserve, 0, 0)) - self.used

    @property
    def excess(self) -> np.ndarray:
        """[rank, tier]: the bytes beyond the limit, once every table is placed."""
        return np.maximum(self.used + np.array([self.request_bytes, 0, 0]) - self.limits, 0)

    @property
    def busiest(self) -> float:
        return float(self.load.max()) + self.request_seconds

    def add(self, job: Job, shards: tuple[Shard, ...]) -> None:
        """Place a table, or move it if it has a place already."""
        if job.name in self.usages:
            self._count(self.usages[job.name], -1)
        if shards is job.table.shards:
            table, usage = job.table, job.settled_usage
        else:
            sharding = sharding_of(shards) if job.table.sharding == "auto" else job.table.sharding
            table = replace(job.table, sharding=sharding, shards=shards)
            usage = Usage.of(job.demand, table)
        self.tables[job.name], self.usages[job.name] = table, usage
        self._count(usage, 1)

    def fitting(self, job: Job) -> np.ndarray:
        """The ranks that can take the whole table, the idlest first."""
        order = np.lexsort((self.used[:, 0], self.load))
        return order[(job.allowed & (self.free >= job.whole_needs).all(1))[order]]

    def place(self, job: Job, target: float) -> None:
        """Keep the table whole if that leaves a rank's load within `target`; otherwise split it if that is faster."""
        ranks, splittable = self.fitting(job), job.table.sharding == "auto"
        if len(job.home) == 1 and job.home[0] in ranks and self.load[job.home[0]] + job.whole_seconds <= target < 1e9:
            return self.add(job, job.whole_on(job.home[0]))
        if len(ranks) and (not splittable or self.load[ranks[0]] + job.whole_seconds <= target):
            return self.add(job, job.whole_on(ranks[0]))
        for _, cells in sorted(self._grids(job, target), key=lambda found: found[0]) if splittable else ():
            if shards := self.cut(job, cells):
                return self.add(job, shards)
        self.spread(job, self.limits[0] / 32)

    def spread(self, job: Job, largest_whole: float) -> None:
        """Place a table for even memory alone, whether or not it fits."""
        ranks = sorted(job.ranks, key=self.used[:, 0].tolist().__getitem__)
        if job.table.sharding != "auto" or job.whole_needs.max() <= largest_whole:
            return self.add(job, job.whole_on(ranks[0]))
        sharding = "row_wise" if job.table.rows >= min(len(ranks), job.table.cols) else "column_wise"
        self.add(job, even_shards(job.table.rows, job.table.cols, sharding, job.ranks))

    def cut(self, job: Job, cells: np.ndarray) -> tuple[Shard, ...] | None:
        """Row boundaries that level the load of `cells` [row band, column band] of ranks, if their memory allows."""
        count, size = len(cells), job.table.rows
        columns = split_evenly(job.table.cols, cells.shape[1])
        width, free = len(columns[0]), self.free[cells].min(1)

        def fits(band: int, start: int, stop: int) -> bool:
            return bool((job.needs(range(start, stop), width, count) <= free[band]).all())

        earliest = [0] * count + [size]  # where each band must start for it and those after it to hold the rest
        for band in reversed(range(count)):
            stop = max(earliest[band + 1], band + 1)
            if not fits(band, band, stop):
                earliest[band] = bisect_left(range(stop), True, band, key=lambda start: fits(band, start, stop))
            earliest[band] = max(earliest[band], band)
        if earliest[0]:
            return None

        shares = self._level(job, cells, width)[1]
        fixed = job.seconds(range(0), width, count)
        work = job.seconds(range(size), width, count) - fixed
        edges = [0]
        for band, share in enumerate(np.cumsum(shares)[:-1] / shares.sum()):
            start, wanted = edges[-1], fixed + share * work * (1 - 1e-12)
            stop = bisect_left(range(size), wanted, start, key=lambda row: job.seconds(range(row), width, count))
            stop = min(max(stop, start + 1, earliest[band + 1]), size - (count - 1 - band))
            if not fits(band, start, stop):
                stop = bisect_left(range(stop), True, start, key=lambda row: not fits(band, start, row + 1))
            edges.append(stop)
        row_bands = [range(start, stop) for start, stop in pairwise([*edges, size])]
        if not all(rows and fits(band, rows.start, rows.stop) for band, rows in enumerate(row_bands)):
            return None
        return grid(row_bands, columns, cells.ravel().tolist())

    def _grids(self, job: Job, target: float) -> Iterator[tuple[float, np.ndarray]]:
        """Ways to split a table, each with the step time that it would lead to."""
        rows, cols, ranks = job.table.rows, job.table.cols, np.array(job.ranks)
        # The best ranks are those that can take the largest part of the table, by memory and then by time.
        by_memory = self._room(job, self.free[ranks], cols, 1)
        by_time = (target - self.load[ranks]) / job.whole_seconds
        best = ranks[np.lexsort((self.load[ranks], -np.minimum(by_memory, by_time), by_memory <= 0))]
        roomiest = ranks[np.lexsort((self.load[ranks], -by_memory))]
        for col_bands in _ladder(min(len(ranks), cols)):
            if col_bands > 1 and cols % (4 * col_bands) and rows >= len(ranks):
                continue  # widths that are multiples of four keep every kernel usable
            width, reached = -(-cols // col_bands), False
            for row_bands in _ladder(min(len(ranks) // col_bands, rows)):
                for order in (best, roomiest):
                    cells = _staying(order[: row_bands * col_bands], job.home).reshape(row_bands, col_bands)
                    level, shares = self._level(job, cells, width)
                    if level < math.inf:
                        break
                else:
                    continue
                if shares.min() > 0:
                    work = job.seconds(range(rows), width, row_bands)
                    work += (row_bands - 1) * job.seconds(range(0), width, row_bands)
                    added = work * col_bands / len(self.load) + request_seconds(job.demand, row_bands, col_bands)
                    yield added + max(level - target, 0), cells
                    if reached := level <= target:
                        break
            if reached and (row_bands == 1 or not job.demand.pooled(1)):
                return

    def _level(self, job: Job, cells: np.ndarray, width: int) -> tuple[float, np.ndarray]:
        """Pour the table's work over the row bands like water: the level that it reaches, and each band's share."""
        fixed = job.seconds(range(0), width, len(cells))
        work = job.seconds(range(job.table.rows), width, len(cells)) - fixed
        room = self._room(job, self.free[cells].min(1), width, len(cells))
        if room.sum() < 1:
            return math.inf, room + 1e-9
        floor = self.load[cells].max(1) + fixed
        levels = np.sort(np.concatenate([floor, floor + room * work]))
        held = np.clip((levels[:, None] - floor) / work, 0, room).sum(1)
        above = min(int(np.searchsorted(held, 1 - 1e-6)), len(held) - 1)
        level = float(np.interp(1, held[above - 1 : above + 1], levels[above - 1 : above + 1]))
        return level, np.clip((level - floor) / work, 0, room)

    def _room(self, job: Job, free: np.ndarray, width: int, row_bands: int) -> np.ndarray:
        """About what share of the table's rows fits in each row of `free`."""
        least = job.needs(range(0), width, row_bands)
        growth = job.needs(range(job.table.rows), width, row_bands) - least
        return np.clip(((free - least + 1e-3) / (growth + 1e-3)).min(1), 0, 1)

    def _count(self, usage: Usage, sign: int) -> None:
        self.request_seconds += sign * usage.request_seconds
        self.request_bytes += sign * usage.request_bytes
        for rank, (seconds, memory) in usage.shards.items():
            self.load[rank] += sign * seconds
            self.used[rank] += sign * tiers(memory)


def least_request_bytes(jobs: Sequence[Job]) -> int:
    return sum(job.settled_usage.request_bytes if job.table.shards else request_bytes(job.demand, 1) for job in jobs)


def _ladder(most: int) -> Iterator[int]:
    """1, 2, 3, ... `most`, in steps of about a quarter."""
    count = 1
    while count < most:
        yield count
        count += max(1, count // 4)
    yield most


def _staying(ranks: np.ndarray, home: tuple[int, ...]) -> np.ndarray:
    """Keep the present owners in their order, so that only rows near a boundary change hands."""
    if not home:
        return ranks
    chosen = ranks.tolist()
    return np.array([rank for rank in home if rank in chosen] + [rank for rank in chosen if rank not in home])
