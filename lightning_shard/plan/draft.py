"""A plan under construction: each rank's load and free memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightning_shard.plan.cost import serve_seconds
from lightning_shard.plan.demand import Demand
from lightning_shard.plan.estimate import Usage
from lightning_shard.plan.layout import even_shards, sharding_of
from lightning_shard.plan.memory import Memory, dense_memory, request_bytes, shard_memory
from lightning_shard.plan.placement import Shard, TablePlan, in_buckets
from lightning_shard.plan.specs import Cluster

_TIE_BREAK = 1e-9  # seconds a whole table, so that rows which cost nothing still divide evenly
DEVICE, HOST, DISK = range(3)  # the tiers of memory, in the order of every array over them


@dataclass(frozen=True, eq=False)
class Job:
    """One table to place, with the choices that the user's options leave open."""

    demand: Demand
    table: TablePlan  # its storage and cache; its sharding, or "auto"; its shards, if they are settled
    ranks: tuple[int, ...]  # those it may use
    home: tuple[int, ...] = ()  # those that hold it now, in shard order
    col_bands: int = 0  # of a grid that follows the hosts

    @property
    def name(self) -> str:
        return self.demand.spec.name

    def seconds(self, rows: range, width: int, row_bands: int) -> float:
        """What such a shard adds to its owner's step."""
        tie_break = _TIE_BREAK * len(rows) / self.table.rows
        return serve_seconds(self.demand, rows, width, row_bands, self.table.storage) + tie_break

    def needs(self, rows: range, width: int, row_bands: int) -> np.ndarray:
        """[tier]: the bytes that such a shard takes on its owner."""
        return tiers(shard_memory(self.demand, self.table, Shard(0, rows, range(width)), row_bands))

    @cached_property
    def whole_seconds(self) -> float:
        return self.seconds(range(self.table.rows), self.table.cols, 1)

    @cached_property
    def whole_needs(self) -> np.ndarray:
        return self.needs(range(self.table.rows), self.table.cols, 1)

    @cached_property
    def allowed(self) -> np.ndarray:
        """[rank]: whether the table may use it."""
        return np.bincount(self.ranks, minlength=self.demand.cluster.world_size) > 0

    @cached_property
    def settled_usage(self) -> Usage:
        return Usage.of(self.demand, self.table)

    @cached_property
    def whole_usage(self) -> Usage:
        """With the whole table on rank 0."""
        return Usage.of(self.demand, replace(self.table, shards=self.whole_on(0)))

    def even_shards(self) -> Sequence[Shard]:
        table = self.table
        return self.aligned(even_shards(table.rows, table.cols, table.sharding, self.ranks, self.col_bands))

    def aligned(self, shards: Sequence[Shard]) -> Sequence[Shard]:
        return in_buckets(shards) if self.demand.spec.is_keyed else shards

    def whole_on(self, rank: int) -> Sequence[Shard]:
        return (Shard(int(rank), range(self.table.rows), range(self.table.cols)),)


def tiers(memory: Memory) -> np.ndarray:
    return np.array([memory.total, memory.host, memory.disk], dtype=float)


def limits(cluster: Cluster) -> np.ndarray:
    sizes = (cluster.memory, cluster.host_memory, cluster.disk)
    return np.array([math.inf if size is None else size for size in sizes])


class DraftPlan:
    """Tables placed so far. Requests cost every rank alike, so only the owners' costs are balanced."""

    def __init__(self, cluster: Cluster, request_reserve: int) -> None:
        """`request_reserve` is set aside on each rank for the buffers of all tables, placed or not."""
        self.cluster = cluster
        self.limits = limits(cluster)  # [tier]
        self._usable = self.limits - (request_reserve, 0, 0)
        self.load = np.zeros(cluster.world_size)  # [rank]: seconds as an owner
        self.used = np.tile(tiers(dense_memory(cluster)), (cluster.world_size, 1))  # [rank, tier]
        self.request_seconds = 0.0
        self.request_bytes = 0
        self.tables: dict[str, TablePlan] = {}
        self.usages: dict[str, Usage] = {}

    @property
    def free(self) -> np.ndarray:
        return self._usable - self.used

    @property
    def excess(self) -> np.ndarray:
        """[rank, tier]: the bytes beyond the limit, once every table is placed."""
        return np.maximum(self.used + np.array([self.request_bytes, 0, 0]) - self.limits, 0)

    @property
    def fits(self) -> bool:
        return not self.excess.any()

    @property
    def busiest(self) -> float:
        """The seconds that the busiest rank spends in a step."""
        return float(self.load.max()) + self.request_seconds

    def add(self, job: Job, shards: Sequence[Shard]) -> None:
        """Place a table, or move it if it has a place already."""
        if job.name in self.usages:
            self._count(self.usages[job.name], -1)
        if shards is job.table.shards:
            table, usage = job.table, job.settled_usage
        else:
            shards = job.aligned(shards)
            sharding = sharding_of(shards) if job.table.sharding == "auto" else job.table.sharding
            table = replace(job.table, sharding=sharding, shards=shards)
            if len(shards) == 1:  # a whole table costs the same on any rank
                whole = job.whole_usage
                usage = Usage(whole.request_seconds, whole.request_bytes, {shards[0].rank: whole.shards[0]})
            else:
                usage = Usage.of(job.demand, table)
        self.tables[job.name] = table
        self.usages[job.name] = usage
        self._count(usage, 1)

    def fitting(self, job: Job) -> np.ndarray:
        """The ranks that can take the whole table, the idlest first."""
        order = np.lexsort((self.used[:, DEVICE], self.load))
        can_take = job.allowed & (self.free >= job.whole_needs).all(1)
        return order[can_take[order]]

    def spread(self, job: Job, largest_whole: float) -> None:
        """Place a table for even memory alone, whether or not it fits."""
        table = job.table
        if table.sharding != "auto" or job.whole_needs.max() <= largest_whole:
            emptiest = np.where(job.allowed, self.used[:, DEVICE], np.inf).argmin()
            shards = job.whole_on(int(emptiest))
        elif job.demand.spec.is_keyed or table.rows >= min(len(job.ranks), table.cols):
            shards = even_shards(table.rows, table.cols, "row_wise", job.ranks)
        else:
            shards = even_shards(table.rows, table.cols, "column_wise", job.ranks)
        self.add(job, shards)

    def _count(self, usage: Usage, sign: int) -> None:
        self.request_seconds += sign * usage.request_seconds
        self.request_bytes += sign * usage.request_bytes
        for rank, (seconds, memory) in usage.shards.items():
            self.load[rank] += sign * seconds
            self.used[rank] += sign * tiers(memory)


def least_request_bytes(jobs: Sequence[Job]) -> int:
    """Every rank's buffers for its requests, if no table is split further than it is already."""
    total = 0
    for job in jobs:
        if job.table.shards:
            total += job.settled_usage.request_bytes
        else:
            total += request_bytes(job.demand, row_bands=1)
    return total


def total_shortfall(jobs: Sequence[Job], cluster: Cluster) -> np.ndarray:
    """For each tier, the bytes by which the tables exceed all ranks' memory together; negative if they do not."""
    needed = sum((job.whole_needs for job in jobs), np.zeros(3))
    empty = DraftPlan(cluster, least_request_bytes(jobs))
    return needed - empty.free.sum(0)
