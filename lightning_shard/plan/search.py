"""The search for a fast placement: a few greedy passes over the tables, of which the best is kept."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from lightning_shard.plan.board import Board, Job, least_request_bytes, total_shortfall
from lightning_shard.plan.layout import bands, by_host, even_shards
from lightning_shard.plan.specs import Cluster
from lightning_shard.plan.splitting import cut, place

# Whole tables win unless splitting is faster by this share. They do not depend on where in a table the hot rows are.
SPLIT_MARGIN = 0.03


def search(jobs: Sequence[Job], cluster: Cluster) -> Board:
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
        best = min(best, evenly(jobs, cluster), key=lambda board: board.excess.sum())
        if best.excess.any():
            return best

    for weight in (_size, _lookups):
        best = _faster(best, _greedy(jobs, cluster, reserve, weight))
    if best.load.max() - best.load.mean() <= SPLIT_MARGIN * best.busiest:
        return best

    # Pouring the largest table over the others often spares them a split, but cuts that one finer.
    boards = []
    for slack, largest_last in ((1.005, True), (1.005, False), (1.03, False), (1.1, False), (1.25, False)):
        board = _balanced(jobs, cluster, reserve, slack, largest_last)
        if board.excess.any() and board.request_bytes > reserve:
            reserve = board.request_bytes * 21 // 20
            board = _balanced(jobs, cluster, reserve, slack, largest_last)
        boards += [] if board.excess.any() else [board]
        if boards and not largest_last and board.load.max() <= (slack + 0.03) * board.load.mean():
            break
    fastest = min((board.busiest for board in boards), default=0)
    close = [board for board in boards if board.busiest <= 1.01 * fastest]
    return _faster(best, min(close, key=_shard_count, default=best), SPLIT_MARGIN)


def evenly(jobs: Sequence[Job], cluster: Cluster) -> Board:
    """A placement for even memory that ignores the limits, so its peak is a size in which the model surely fits."""
    board, free = _start(jobs, cluster, 0, follow_traffic=False)
    largest_whole = sum(job.whole_needs.max() for job in jobs) / cluster.world_size / 32
    for job in sorted(free, key=lambda job: (job.table.sharding == "auto", -job.whole_needs[0])):
        board.spread(job, largest_whole)
    return board


def _start(jobs: Sequence[Job], cluster: Cluster, reserve: int, follow_traffic: bool = True) -> tuple[Board, list[Job]]:
    """A board with the tables whose layout is given, and the other tables."""
    board = Board(cluster, reserve)
    for job in jobs:
        if job.table.shards:
            board.add(job, job.table.shards)
    unsettled = sorted((job for job in jobs if not job.table.shards), key=lambda job: (-job.whole_seconds, -_size(job)))
    for job in unsettled:
        if job.table.sharding == "table_row_wise":
            hosts = by_host(job.ranks, cluster)
            roomy = [ranks for ranks in hosts if (board.free[ranks] >= job.whole_needs / len(ranks)).all()]
            ranks = min(roomy or hosts, key=lambda ranks: (ranks[0] not in job.home, board.load[ranks].max()))
            shards = even_shards(job.table.rows, job.table.cols, "row_wise", ranks)
        elif job.table.sharding in ("row_wise", "grid"):
            shards = job.even_shards()
        else:
            continue
        if job.demand.measured and follow_traffic:
            shards = cut(board, job, np.array([shard.rank for shard in shards]).reshape(bands(shards))) or shards
        board.add(job, shards)
    return board, [job for job in unsettled if job.name not in board.tables]


def _balanced(jobs: Sequence[Job], cluster: Cluster, reserve: int, slack: float, largest_last: bool = False) -> Board:
    """The costliest table first, each on the idlest rank, and split if it takes that past `slack` × the mean load."""
    board, free = _start(jobs, cluster, reserve)
    waiting = sum(job.whole_seconds for job in free)
    largest = free[0] if free and largest_last else None
    tight = sum(job.whole_needs[0] for job in free) > board.free[:, 0].min()

    def order(job: Job) -> tuple[int, bool, bool]:
        """Tables with fewer choices go before the others."""
        splittable = job.table.sharding == "auto"
        return len(job.ranks), tight and splittable, splittable and job is largest

    for job in sorted(free, key=order):
        place(board, job, slack * (board.load.sum() + waiting) / cluster.world_size)  # splits raise the mean
        waiting -= job.whole_seconds
    _swap(board, [job for job in free if len(board.tables[job.name].shards) == 1])
    return board


def _greedy(jobs: Sequence[Job], cluster: Cluster, reserve: int, weight: Callable[[Job], float]) -> Board:
    """The textbook placement by one weight, so that a plan is never worse than it."""
    board, free = _start(jobs, cluster, reserve)
    totals, position = np.zeros(cluster.world_size), {job: index for index, job in enumerate(jobs)}
    for job in sorted(free, key=lambda job: (-weight(job), position[job])):
        ranks = np.sort(board.fitting(job))
        if len(ranks):
            rank = ranks[totals[ranks].argmin()]
            totals[rank] += weight(job)
            board.add(job, job.whole_on(rank))
        else:
            place(board, job, math.inf)
    return board


def _swap(board: Board, jobs: Sequence[Job]) -> None:
    """Relieve the busiest rank by moving one of its whole tables, or trading it for another, while that helps."""
    if not jobs:
        return
    # Each rank also gets an empty table, so that a move is a trade like any other.
    count = len(board.load)
    owner = np.array([board.tables[job.name].shards[0].rank for job in jobs] + list(range(count)))
    seconds = np.array([job.whole_seconds for job in jobs] + [0.0] * count)
    needs = np.vstack([job.whole_needs for job in jobs] + [np.zeros((count, 3))])
    allowed = np.vstack([job.allowed for job in jobs] + [np.ones((count, count), dtype=bool)])
    for _ in range(2 * count + 16):
        busiest, free = int(board.load.argmax()), board.free
        mine = np.flatnonzero(owner[: len(jobs)] == busiest)
        if not len(mine) or board.load[busiest] <= 1.002 * board.load.mean():
            return
        relief, growth = seconds[mine, None] - seconds, needs[mine, None] - needs  # [mine, other], [mine, other, tier]
        legal = allowed[mine][:, owner] & allowed[:, busiest] & (growth <= free[owner]).all(2)
        legal &= (-growth <= free[busiest]).all(2)
        after = np.where(legal, np.maximum(board.load[busiest] - relief, board.load[owner] + relief), np.inf)
        row, other = divmod(int(after.argmin()), len(owner))
        if after[row, other] >= 0.9995 * board.load[busiest]:
            return
        for index, rank in ((mine[row], owner[other]), (other, busiest)):
            if index < len(jobs):
                owner[index] = rank
                board.add(jobs[index], jobs[index].whole_on(rank))


def _faster(first: Board, second: Board, margin: float = 1e-9) -> Board:
    return second if not second.excess.any() and second.busiest < (1 - margin) * first.busiest else first


def _shard_count(board: Board) -> int:
    return sum(len(table.shards) for table in board.tables.values())


def _size(job: Job) -> float:
    return job.table.rows * job.table.cols * job.demand.element_size


def _lookups(job: Job) -> float:
    return job.demand.ids
