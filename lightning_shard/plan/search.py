"""The search for a fast placement: a few greedy passes over the tables, of which the best is kept."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from lightning_shard.plan.draft import DraftPlan, Job, least_request_bytes, total_shortfall
from lightning_shard.plan.layout import bands, by_host, even_shards
from lightning_shard.plan.specs import Cluster
from lightning_shard.plan.splitting import cut, place

# Whole tables win unless splitting is faster by this share. They do not depend on where in a table the hot rows are.
SPLIT_MARGIN = 0.03


def search(jobs: Sequence[Job], cluster: Cluster) -> DraftPlan:
    """The fastest placement found that fits, or else one that overflows."""
    reserve = least_request_bytes(jobs)
    if (total_shortfall(jobs, cluster) > 0).any():
        return evenly(jobs, cluster)  # too large in sum, so there is nothing to search for
    for _ in range(3):
        best = _balanced(jobs, cluster, reserve, math.inf)
        if not best.excess.any() or best.request_bytes <= reserve:
            break
        reserve = best.request_bytes  # splitting pooled tables made every rank's buffers grow
    if best.excess.any():
        best = min(best, evenly(jobs, cluster), key=lambda draft: draft.excess.sum())
        if best.excess.any():
            return best

    for weight in (_size, _lookups):
        best = _faster(best, _greedy(jobs, cluster, reserve, weight))
    if best.load.max() - best.load.mean() <= SPLIT_MARGIN * best.busiest:
        return best

    # Placing the largest table last, to even out the rest, often spares them a split but cuts that one finer.
    boards = []
    for slack, largest_last in ((1.005, True), (1.005, False), (1.03, False), (1.1, False), (1.25, False)):
        draft = _balanced(jobs, cluster, reserve, slack, largest_last)
        if draft.excess.any() and draft.request_bytes > reserve:
            reserve = draft.request_bytes * 21 // 20
            draft = _balanced(jobs, cluster, reserve, slack, largest_last)
        boards += [] if draft.excess.any() else [draft]
        if boards and not largest_last and draft.load.max() <= (slack + 0.03) * draft.load.mean():
            break
    fastest = min((draft.busiest for draft in boards), default=0)
    close = [draft for draft in boards if draft.busiest <= 1.01 * fastest]
    return _faster(best, min(close, key=_shard_count, default=best), SPLIT_MARGIN)


def evenly(jobs: Sequence[Job], cluster: Cluster) -> DraftPlan:
    """A placement for even memory that ignores the limits, so its peak is a size in which the model surely fits."""
    draft, free = _start(jobs, cluster, 0, follow_traffic=False)
    largest_whole = sum(job.whole_needs.max() for job in jobs) / cluster.world_size / 32
    for job in sorted(free, key=lambda job: (job.table.sharding == "auto", -job.whole_needs[0])):
        draft.spread(job, largest_whole)
    return draft


def _start(
    jobs: Sequence[Job], cluster: Cluster, reserve: int, follow_traffic: bool = True
) -> tuple[DraftPlan, list[Job]]:
    """A draft with the tables whose layout is given, and the other tables."""
    draft = DraftPlan(cluster, reserve)
    for job in jobs:
        if job.table.shards:
            draft.add(job, job.table.shards)
    unsettled = sorted((job for job in jobs if not job.table.shards), key=lambda job: (-job.whole_seconds, -_size(job)))
    for job in unsettled:
        if job.table.sharding == "table_row_wise":
            hosts = by_host(job.ranks, cluster)
            roomy = [ranks for ranks in hosts if (draft.free[ranks] >= job.whole_needs / len(ranks)).all()]
            ranks = min(roomy or hosts, key=lambda ranks: (ranks[0] not in job.home, draft.load[ranks].max()))
            shards = even_shards(job.table.rows, job.table.cols, "row_wise", ranks)
        elif job.table.sharding in ("row_wise", "grid"):
            shards = job.even_shards()
        else:
            continue
        if job.demand.measured and follow_traffic:
            shards = cut(draft, job, np.array([shard.rank for shard in shards]).reshape(bands(shards))) or shards
        draft.add(job, shards)
    return draft, [job for job in unsettled if job.name not in draft.tables]


def _balanced(
    jobs: Sequence[Job], cluster: Cluster, reserve: int, slack: float, largest_last: bool = False
) -> DraftPlan:
    """The costliest table first, each on the idlest rank, and split if it takes that past `slack` × the mean load."""
    draft, free = _start(jobs, cluster, reserve)
    waiting = sum(job.whole_seconds for job in free)
    largest = free[0] if free and largest_last else None
    tight = sum(job.whole_needs[0] for job in free) > draft.free[:, 0].min()

    def order(job: Job) -> tuple[int, bool, bool]:
        """Tables with fewer choices go before the others."""
        splittable = job.table.sharding == "auto"
        return len(job.ranks), tight and splittable, splittable and job is largest

    for job in sorted(free, key=order):
        place(draft, job, slack * (draft.load.sum() + waiting) / cluster.world_size)  # splits raise the mean
        waiting -= job.whole_seconds
    _swap(draft, [job for job in free if len(draft.tables[job.name].shards) == 1])
    return draft


def _greedy(jobs: Sequence[Job], cluster: Cluster, reserve: int, weight: Callable[[Job], float]) -> DraftPlan:
    """The textbook placement by one weight, so that a plan is never worse than it."""
    draft, free = _start(jobs, cluster, reserve)
    totals, position = np.zeros(cluster.world_size), {job: index for index, job in enumerate(jobs)}
    for job in sorted(free, key=lambda job: (-weight(job), position[job])):
        ranks = np.sort(draft.fitting(job))
        if len(ranks):
            rank = ranks[totals[ranks].argmin()]
            totals[rank] += weight(job)
            draft.add(job, job.whole_on(rank))
        else:
            place(draft, job, math.inf)
    return draft


def _swap(draft: DraftPlan, jobs: Sequence[Job]) -> None:
    """Relieve the busiest rank by moving one of its whole tables, or trading it for another, while that helps."""
    if not jobs:
        return
    # Each rank also gets an empty table, so that a move is a trade like any other.
    count = len(draft.load)
    owner = np.array([draft.tables[job.name].shards[0].rank for job in jobs] + list(range(count)))
    seconds = np.array([job.whole_seconds for job in jobs] + [0.0] * count)
    needs = np.vstack([job.whole_needs for job in jobs] + [np.zeros((count, 3))])
    allowed = np.vstack([job.allowed for job in jobs] + [np.ones((count, count), dtype=bool)])
    for _ in range(2 * count + 16):
        busiest, free = int(draft.load.argmax()), draft.free
        mine = np.flatnonzero(owner[: len(jobs)] == busiest)
        if not len(mine) or draft.load[busiest] <= 1.002 * draft.load.mean():
            return
        relief, growth = seconds[mine, None] - seconds, needs[mine, None] - needs  # [mine, other], [mine, other, tier]
        legal = allowed[mine][:, owner] & allowed[:, busiest] & (growth <= free[owner]).all(2)
        legal &= (-growth <= free[busiest]).all(2)
        after = np.where(legal, np.maximum(draft.load[busiest] - relief, draft.load[owner] + relief), np.inf)
        row, other = divmod(int(after.argmin()), len(owner))
        if after[row, other] >= 0.9995 * draft.load[busiest]:
            return
        for index, rank in ((mine[row], owner[other]), (other, busiest)):
            if index < len(jobs):
                owner[index] = rank
                draft.add(jobs[index], jobs[index].whole_on(rank))


def _faster(first: DraftPlan, second: DraftPlan, margin: float = 1e-9) -> DraftPlan:
    return second if not second.excess.any() and second.busiest < (1 - margin) * first.busiest else first


def _shard_count(draft: DraftPlan) -> int:
    return sum(len(table.shards) for table in draft.tables.values())


def _size(job: Job) -> float:
    return job.table.rows * job.table.cols * job.demand.stored_size


def _lookups(job: Job) -> float:
    return job.demand.ids
