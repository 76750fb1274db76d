"""The search for a fast placement: a few greedy passes over the tables, of which the best is kept."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from lightning_shard.plan.draft import DEVICE, DraftPlan, Job, least_request_bytes, total_shortfall
from lightning_shard.plan.layout import bands, by_host, even_shards
from lightning_shard.plan.placement import Shard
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
        best = _balanced(jobs, cluster, reserve, slack=math.inf)
        if best.fits or best.request_bytes <= reserve:
            break
        reserve = best.request_bytes  # splitting pooled tables made every rank's buffers grow
    if not best.fits:
        best = min(best, evenly(jobs, cluster), key=lambda draft: draft.excess.sum())
        if not best.fits:
            return best

    for weight in (_size, _lookups):
        best = _faster(best, _greedy(jobs, cluster, reserve, weight))
    if best.load.max() - best.load.mean() <= SPLIT_MARGIN * best.busiest:
        return best

    drafts = _drafts_with_splits(jobs, cluster, reserve)
    if not drafts:
        return best
    fastest = min(draft.busiest for draft in drafts)
    about_as_fast = [draft for draft in drafts if draft.busiest <= 1.01 * fastest]
    return _faster(best, min(about_as_fast, key=_shard_count), SPLIT_MARGIN)


def evenly(jobs: Sequence[Job], cluster: Cluster) -> DraftPlan:
    """A placement for even memory that ignores the limits, so its peak is a size in which the model surely fits."""
    draft, unplaced = _start(jobs, cluster, 0, follow_traffic=False)
    largest_whole = sum(job.whole_needs.max() for job in jobs) / cluster.world_size / 32
    for job in sorted(unplaced, key=lambda job: (job.table.sharding == "auto", -job.whole_needs[DEVICE])):
        draft.spread(job, largest_whole)
    return draft


def _drafts_with_splits(jobs: Sequence[Job], cluster: Cluster, reserve: int) -> list[DraftPlan]:
    """Placements that fit, which split tables less and less readily, until one is as even as it set out to be."""
    drafts = []
    # Placing the largest table last, to even out the rest, often spares them a split but cuts that one finer.
    for slack, largest_last in ((1.005, True), (1.005, False), (1.03, False), (1.1, False), (1.25, False)):
        draft = _balanced(jobs, cluster, reserve, slack, largest_last)
        if not draft.fits and draft.request_bytes > reserve:
            reserve = draft.request_bytes * 21 // 20
            draft = _balanced(jobs, cluster, reserve, slack, largest_last)
        if draft.fits:
            drafts.append(draft)
        is_even = draft.load.max() <= (slack + 0.03) * draft.load.mean()
        if drafts and is_even and not largest_last:
            break
    return drafts


def _start(
    jobs: Sequence[Job], cluster: Cluster, reserve: int, follow_traffic: bool = True
) -> tuple[DraftPlan, list[Job]]:
    """A draft with the tables whose layout is given, and the other tables, the costliest first."""
    draft = DraftPlan(cluster, reserve)
    unsettled = []
    for job in jobs:
        if job.table.shards:
            draft.add(job, job.table.shards)
        else:
            unsettled.append(job)
    unsettled.sort(key=lambda job: (-job.whole_seconds, -_size(job)))

    unplaced = []
    for job in unsettled:
        if job.table.sharding == "table_row_wise":
            shards = _on_idlest_host(draft, job)
        elif job.table.sharding in ("row_wise", "grid"):
            shards = job.even_shards()
        else:
            unplaced.append(job)
            continue
        if job.demand.measured and follow_traffic:
            cells = np.array([shard.rank for shard in shards]).reshape(bands(shards))  # [row band, column band]
            shards = cut(draft, job, cells) or shards
        draft.add(job, shards)
    return draft, unplaced


def _on_idlest_host(draft: DraftPlan, job: Job) -> Sequence[Shard]:
    """Even row shards on one host. Hosts with room are preferred, and among them the one that has the table now."""
    hosts = by_host(job.ranks, draft.cluster)
    roomy = [ranks for ranks in hosts if (draft.free[ranks] >= job.whole_needs / len(ranks)).all()]
    chosen = min(roomy or hosts, key=lambda ranks: (ranks[0] not in job.home, draft.load[ranks].max()))
    return even_shards(job.table.rows, job.table.cols, "row_wise", chosen)


def _balanced(
    jobs: Sequence[Job], cluster: Cluster, reserve: int, slack: float, largest_last: bool = False
) -> DraftPlan:
    """The costliest table first, each on the idlest rank, and split if it takes that past `slack` × the mean load."""
    draft, unplaced = _start(jobs, cluster, reserve)
    unplaced_seconds = sum(job.whole_seconds for job in unplaced)
    is_memory_tight = sum(job.whole_needs[DEVICE] for job in unplaced) > draft.free[:, DEVICE].min()

    def order(job: Job) -> tuple[int, bool, bool]:
        """Tables with fewer choices go before the others."""
        splittable = job.table.sharding == "auto"
        goes_last = largest_last and job is unplaced[0]
        return len(job.ranks), is_memory_tight and splittable, goes_last and splittable

    for job in sorted(unplaced, key=order):
        target = slack * (draft.load.sum() + unplaced_seconds) / cluster.world_size  # each split raises the mean
        place(draft, job, target)
        unplaced_seconds -= job.whole_seconds
    _trade(draft, [job for job in unplaced if len(draft.tables[job.name].shards) == 1])
    return draft


def _greedy(jobs: Sequence[Job], cluster: Cluster, reserve: int, weight: Callable[[Job], float]) -> DraftPlan:
    """The textbook placement by one weight, so that a plan is never worse than it."""
    draft, unplaced = _start(jobs, cluster, reserve)
    totals = np.zeros(cluster.world_size)  # [rank]
    position = {job: index for index, job in enumerate(jobs)}
    for job in sorted(unplaced, key=lambda job: (-weight(job), position[job])):
        ranks = np.sort(draft.fitting(job))
        if len(ranks):
            rank = ranks[totals[ranks].argmin()]
            totals[rank] += weight(job)
            draft.add(job, job.whole_on(rank))
        else:
            place(draft, job, math.inf)
    return draft


def _trade(draft: DraftPlan, jobs: Sequence[Job]) -> None:
    """Relieve the busiest rank by moving one of its whole tables, or trading it for another, while that helps."""
    if not jobs:
        return
    # Each rank also gets an empty table, so that a move is a trade like any other.
    ranks = len(draft.load)
    owner = np.array([draft.tables[job.name].shards[0].rank for job in jobs] + list(range(ranks)))  # [table]
    seconds = np.array([job.whole_seconds for job in jobs] + [0.0] * ranks)  # [table]
    needs = np.vstack([job.whole_needs for job in jobs] + [np.zeros((ranks, 3))])  # [table, tier]
    allowed = np.vstack([job.allowed for job in jobs] + [np.ones((ranks, ranks), dtype=bool)])  # [table, rank]
    for _ in range(2 * ranks + 16):
        busiest = int(draft.load.argmax())
        offered = np.flatnonzero(owner[: len(jobs)] == busiest)
        if not len(offered) or draft.load[busiest] <= 1.002 * draft.load.mean():
            return

        # Every trade of an offered table for any table, as [offered, table].
        free = draft.free
        relief = seconds[offered, None] - seconds
        growth = needs[offered, None] - needs  # on the other rank, with a last dimension of tiers
        is_allowed = allowed[offered][:, owner] & allowed[:, busiest]
        has_room = (growth <= free[owner]).all(2) & (-growth <= free[busiest]).all(2)
        higher_load = np.maximum(draft.load[busiest] - relief, draft.load[owner] + relief)
        higher_load = np.where(is_allowed & has_room, higher_load, np.inf)

        row, taken = divmod(int(higher_load.argmin()), len(owner))
        if higher_load[row, taken] >= 0.9995 * draft.load[busiest]:
            return
        for index, rank in ((offered[row], owner[taken]), (taken, busiest)):
            if index < len(jobs):
                owner[index] = rank
                draft.add(jobs[index], jobs[index].whole_on(rank))


def _faster(first: DraftPlan, second: DraftPlan, margin: float = 1e-9) -> DraftPlan:
    if second.fits and second.busiest < (1 - margin) * first.busiest:
        return second
    return first


def _shard_count(draft: DraftPlan) -> int:
    return sum(len(table.shards) for table in draft.tables.values())


def _size(job: Job) -> float:
    return job.table.rows * job.table.cols * job.demand.stored_size


def _lookups(job: Job) -> float:
    return job.demand.ids
