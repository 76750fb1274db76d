"""Decide from measured traffic whether another placement is worth moving to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from lightning_shard.plan.cost import transfer_seconds
from lightning_shard.plan.estimate import imbalance_of
from lightning_shard.plan.layout import bands
from lightning_shard.plan.memory import saved_row_bytes, shard_memory
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.placement import TablePlan, overlap
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.planner import DoesNotFitError, make_plan
from lightning_shard.plan.sizes import format_size
from lightning_shard.plan.specs import Traffic

NOISE_MARGIN = 0.05  # a smaller share of the busiest rank's load is no reason to move
_AS_GOOD = 0.02  # plans this close in load count as equally fast, and the smaller move wins
_MOVE_OVERHEAD = 0.005  # seconds for the ranks to agree on a move, however small


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A plan to move to, or `None` to stay. The figures are those of the best move found, made or not."""

    plan: ShardingPlan | None
    imbalance: float  # the busiest rank's modelled load over the mean, before any move
    gain: float = 0.0  # seconds a step
    move_bytes: int = 0
    move_seconds: float = 0.0
    reason: str = ""


def propose(
    plan: ShardingPlan, options: Mapping[str, TableOptions], traffic: Mapping[str, Traffic], horizon: int
) -> Proposal:
    """Propose a move if `horizon` steps of `traffic` repay it.

    `options` holds what must stay fixed; a table that is fixed as row-wise may still have its boundaries shifted.
    Storage never changes, and a data-parallel table stays so, because the model may read its weight directly. A table
    that is missing from `traffic` counts as unused.
    """
    unused = {name: Traffic(ids=0, bags=0, edges=(0, spec.rows), rows=(0,)) for name, spec in plan.specs.items()}
    now = replace(plan, traffic={name: traffic.get(name, unused[name]) for name in plan.tables})
    loads = _loads(now)
    busiest = max(loads)
    imbalance = imbalance_of(loads)
    stay = f"staying at imbalance {imbalance:.2f}"

    moves = []
    if imbalance > 1 + NOISE_MARGIN:
        for other in _candidates(now, options):
            gain = busiest - max(_loads(other))
            if gain > NOISE_MARGIN * busiest and _fits_while_moving(now, other):
                size, seconds = _move(now, other)
                move = Proposal(plan=other, imbalance=imbalance, gain=gain, move_bytes=size, move_seconds=seconds)
                moves.append(move)
    if not moves:
        return Proposal(plan=None, imbalance=imbalance, reason=f"{stay}: no move that fits gains {NOISE_MARGIN:.0%}")

    repaid = [move for move in moves if move.gain * horizon > move.move_seconds]
    best = max(repaid or moves, key=lambda move: move.gain * horizon - move.move_seconds)
    about_as_fast = [move for move in repaid if move.gain >= best.gain - _AS_GOOD * (busiest - best.gain)]
    best = min(about_as_fast or [best], key=lambda move: move.move_bytes)
    figures = (
        f"moving {format_size(best.move_bytes)} in about {best.move_seconds:.2g} s saves {best.gain * 1e3:.3g} ms a "
        f"step ({best.gain / busiest:.0%} of the busiest rank's load)"
    )
    if not repaid:
        return replace(best, plan=None, reason=f"{stay}: {figures}, which {horizon} steps do not repay")
    return replace(best, reason=f"imbalance {imbalance:.2f}: {figures}")


def _candidates(now: ShardingPlan, options: Mapping[str, TableOptions]) -> Iterator[ShardingPlan]:
    """A fresh plan, and plans that move only what the overloaded ranks must shed."""
    fixed = {}
    for name, table in now.tables.items():
        given = options.get(name, TableOptions())
        if table.replicated:
            given = TableOptions(sharding="data_parallel")
        fixed[name] = replace(
            given,
            storage=table.storage,
            cache_load_factor=table.cache_load_factor,
            max_l1_cache_size=table.max_l1_cache_size,
            ids_per_sample=now.ids_per_sample.get(name),
        )
    specs = list(now.specs.values())
    for names in _sets_to_keep(now):
        keep = {name: now.tables[name] for name in names}
        try:
            yield make_plan(
                specs, now.cluster, fixed, unsharded=now.unsharded, keep=keep, traffic=now.traffic, previous=now.tables
            )
        except DoesNotFitError:
            continue


def _sets_to_keep(now: ShardingPlan) -> list[tuple[str, ...]]:
    """For each candidate, the tables that stay where they are. No set is repeated."""
    idle = [name for name in now.tables if _is_idle(now, name)]
    in_one_row_band = [name for name, table in now.tables.items() if bands(table.shards)[0] == 1]
    sets = [idle, [], in_one_row_band]
    loads = _loads(now)
    mean = sum(loads) / len(loads)
    for level in (mean, 1.03 * mean, (mean + max(loads)) / 2):
        sets.append(_staying(now, level, dearest_first=True))
        sets.append(_staying(now, level, dearest_first=False))
    return list(dict.fromkeys(tuple(sorted(names)) for names in sets))


def _is_idle(plan: ShardingPlan, name: str) -> bool:
    return not (plan.traffic[name].ids or plan.traffic[name].queries or plan.specs[name].steps_every_row)


def _staying(now: ShardingPlan, level: float, dearest_first: bool) -> list[str]:
    """Tables that can stay with no rank's load above `level`: first those dearest to move, or else the busiest."""
    usages = {name: now.usage(name) for name in now.tables}
    loads = [sum(usage.request_seconds for usage in usages.values())] * now.cluster.world_size

    def priority(name: str) -> float:
        seconds = sum(seconds for seconds, _ in usages[name].shards.values())
        if dearest_first:
            return now.tables[name].rows * now.tables[name].cols / seconds
        return seconds

    staying = []
    for name in sorted(usages, key=priority, reverse=True):
        if all(loads[rank] + seconds <= level for rank, (seconds, _) in usages[name].shards.items()):
            staying.append(name)
            for rank, (seconds, _) in usages[name].shards.items():
                loads[rank] += seconds
    return staying


def _move(old: ShardingPlan, new: ShardingPlan) -> tuple[int, float]:
    """The bytes that change owner, and the time that the busiest sender or receiver needs."""
    sent = [0] * old.cluster.world_size
    received = [0] * old.cluster.world_size
    for name, table in _changed(old, new):
        demand = old.demand(name)
        before = old.tables[name]
        for target in table.shards:
            sources = before.shards
            if before.replicated:  # one copy is enough
                sources = (before.shard_on(target.rank) or before.shards[0],)
            for source in sources:
                rows = len(overlap(source.rows, target.rows))
                cols = len(overlap(source.cols, target.cols))
                if source.rank != target.rank and cols:
                    size = rows * saved_row_bytes(demand, cols)
                    sent[source.rank] += size
                    received[target.rank] += size
    return sum(sent), _MOVE_OVERHEAD + transfer_seconds(max(sent + received), old.cluster)


def _fits_while_moving(old: ShardingPlan, new: ShardingPlan) -> bool:
    """Whether each rank can hold its new shards before it has let go of the old ones."""
    if old.cluster.memory is None:
        return True
    peaks = [old.memory(rank).total for rank in range(old.cluster.world_size)]
    for name, table in _changed(old, new):
        demand = new.demand(name)
        row_bands, _ = bands(table.shards)
        for shard in table.shards:
            if shard != old.tables[name].shard_on(shard.rank):
                memory = shard_memory(demand, table, shard, row_bands)
                peaks[shard.rank] += memory.total - memory.buffers + len(shard.rows) * demand.spec.bookkeeping
    return max(peaks) <= old.cluster.memory


def _changed(old: ShardingPlan, new: ShardingPlan) -> list[tuple[str, TablePlan]]:
    return [(name, table) for name, table in new.tables.items() if table.shards != old.tables[name].shards]


def _loads(plan: ShardingPlan) -> list[float]:
    return [plan.load(rank) for rank in range(plan.cluster.world_size)]
