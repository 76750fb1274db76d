"""When the tables do not fit: which to offload, and what to say if that is not enough."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_shard.plan.draft import DEVICE, HOST, DraftPlan, Job, limits, tiers, total_shortfall
from lightning_shard.plan.memory import dense_memory
from lightning_shard.plan.sizes import format_size

_PACKING_ROOM = 0.04  # the share of memory that offloading frees beyond the shortfall, since no packing is perfect


class DoesNotFitError(ValueError):
    """The planner found no placement within the ranks' memory."""


def offload(jobs: Sequence[Job], undecided: set[str], draft: DraftPlan | None) -> list[Job]:
    """Move `undecided` tables off the device: enough to cover the excess of `draft`, or all without one.

    Tables that save the most bytes for each row that a step touches go first.
    """
    if not jobs:
        return []
    cluster = jobs[0].demand.cluster
    host_left = limits(cluster)[HOST] * cluster.world_size - sum(job.whole_needs[HOST] for job in jobs)
    wanted = math.inf
    candidates = [job for job in jobs if job.name in undecided]
    if draft is not None:
        wanted = _bytes_to_free(jobs, draft)
        overfull_ranks = set(np.flatnonzero(draft.excess[:, DEVICE]).tolist())
        candidates = [job for job in candidates if not overfull_ranks.isdisjoint(draft.usages[job.name].shards)]

    moved = {}
    for job in sorted(candidates, key=lambda job: -job.whole_needs[DEVICE] / (job.demand.distinct + 1)):
        if wanted <= 0:
            break
        if job.table.storage != "device" or job.table.replicated:
            continue
        offloaded = _offloaded(job, host_left)
        saved = job.whole_needs[DEVICE] - offloaded.whole_needs[DEVICE]
        if saved > 0:
            moved[job.name] = offloaded
            wanted -= saved
            host_left -= offloaded.whole_needs[HOST]
    return [moved.get(job.name, job) for job in jobs]


def _bytes_to_free(jobs: Sequence[Job], draft: DraftPlan) -> float:
    excess = draft.excess[:, DEVICE].sum()
    shortfall = total_shortfall(jobs, draft.cluster)[DEVICE]
    if shortfall <= 0:
        return excess
    return min(excess, shortfall + _PACKING_ROOM * draft.cluster.world_size * draft.limits[DEVICE])


def _offloaded(job: Job, host_left: float) -> Job:
    """The table in host memory if that helps and has room, or else on disk if it can be, or else as it is."""
    cluster = job.demand.cluster
    on_host = replace(job, table=replace(job.table, storage="host"))
    most_ranks = 1 if job.table.sharding == "table_wise" else len(job.ranks)
    room = min(host_left, limits(cluster)[HOST] * most_ranks)
    if cluster.device != "cpu" and on_host.whole_needs[HOST] <= room:
        return on_host
    if job.demand.spec.steps_every_row:
        return job
    return replace(job, table=replace(job.table, storage="disk"))


def explain(jobs: Sequence[Job], draft: DraftPlan, as_asked: DraftPlan) -> str:
    """The shortfall of `draft`, which offloads all it may. `as_asked` offloads only what the user asked for."""
    cluster = draft.cluster
    tier = int(np.flatnonzero(draft.excess.any(0))[0])
    rank = int(draft.excess[:, tier].argmax())
    shortfall = int(draft.excess[rank, tier])
    limit = int(draft.limits[tier])
    needed = limit + shortfall
    device_memory = "RAM" if cluster.device == "cpu" else "device memory"
    what = (device_memory, "host memory", "disk")[tier]
    lines = [
        f"The model does not fit: rank {rank} needs {format_size(needed)} of {what} and has {format_size(limit)}, "
        f"a shortfall of {format_size(shortfall)}."
    ]

    held = _bytes_held(draft, rank, tier)
    largest = sorted(held, key=lambda name: -held[name])[:5]
    if largest:
        lines.append("The largest tables on that rank, with their optimizer state and buffers:")
    for name in largest:
        table = draft.tables[name]
        lines.append(
            f"  {name}: {format_size(held[name])} ({table.rows:,} x {table.cols}, {table.sharding}, {table.storage})"
        )
    dense = dense_memory(cluster).total
    if tier == DEVICE and dense:
        lines.append(f"The rest of the model takes {format_size(dense)} on every rank.")

    # Advice on a table of under a hundredth of the largest would not help.
    worth_advice = [name for name in largest if 100 * held[name] >= held[largest[0]]]
    remedies = _cluster_remedies(draft, as_asked, tier, needed)
    remedies += _table_remedies([job for job in jobs if job.name in worth_advice], draft, tier)
    return "\n".join([*lines, "What would help it fit:", *(f"  - {remedy}" for remedy in remedies)])


def _bytes_held(draft: DraftPlan, rank: int, tier: int) -> dict[str, int]:
    """By table, for those that take any of this tier on this rank."""
    held = {}
    for name, usage in draft.usages.items():
        if rank in usage.shards:
            _, memory = usage.shards[rank]
            if size := int(tiers(memory)[tier]):
                held[name] = size
    return held


def _cluster_remedies(draft: DraftPlan, as_asked: DraftPlan, tier: int, needed: int) -> list[str]:
    cluster = draft.cluster
    setting = ("memory_per_rank", "host memory a rank", "free disk a rank under storage_dir")[tier]
    more_memory = f"{setting} of at least {_rounded_up(needed)}"
    dense = request_bytes = 0  # what every rank holds, however many there are
    if tier == DEVICE:
        dense = dense_memory(cluster).total
        request_bytes = draft.request_bytes
        without_offloading = int(as_asked.used[:, DEVICE].max()) + as_asked.request_bytes
        if without_offloading > needed:
            more_memory += f", or {_rounded_up(without_offloading)} to offload nothing more than you asked for"
    remedies = [more_memory]

    room_for_shards = draft.limits[tier] - dense - request_bytes
    if room_for_shards > 0:
        shard_bytes = draft.used[:, tier].sum() - cluster.world_size * dense
        ranks = math.ceil(shard_bytes / room_for_shards)
        if ranks > cluster.world_size:
            remedies.append(f"more ranks: about {ranks} instead of {cluster.world_size}")
    if 20 * request_bytes > needed:
        remedies.append(f"a batch smaller than {cluster.batch_size}, for smaller exchange buffers")
    return remedies


def _table_remedies(jobs: Sequence[Job], draft: DraftPlan, tier: int) -> list[str]:
    """Each option that would help, with the tables that it would help."""
    names: dict[str, list[str]] = {}
    for job in jobs:
        for advice, applies in _advice(job, draft, tier).items():
            names.setdefault(advice, [])
            if applies:
                names[advice].append(job.name)
    return [f"{advice} for {', '.join(helped)}" for advice, helped in names.items() if helped]


def _advice(job: Job, draft: DraftPlan, tier: int) -> dict[str, bool]:
    """Every piece of advice, and whether it applies to this table."""
    spec = job.demand.spec
    placed = draft.tables[job.name]
    ranks = draft.cluster.world_size
    if draft.cluster.device == "cpu":  # where host memory is the device's
        storage = "disk"
        can_offload = job.table.storage != "disk" and not spec.steps_every_row
    else:
        storage = "host"
        can_offload = job.table.storage == "device"
    return {
        "sharding='row_wise' over all ranks": ranks > 1 and (placed.replicated or len(placed.shards) < ranks),
        f"storage={storage!r}": tier == DEVICE and can_offload,
        "sparse_updates=True with Adam or AdamW, which needs no dense gradient and allows storage='disk',": (
            spec.steps_every_row
        ),
        "a lower cache_load_factor or max_l1_cache_size": tier == DEVICE and job.table.storage != "device",
        "RowWiseAdagrad, whose state is one value a row,": spec.update.state_per_element > 0,
        "dtype='bf16' (in a table list, stored_dtype), which halves the rows,": spec.gains_by_bf16,
    }


def _rounded_up(size: int) -> str:
    """As `format_size`, but never less than `size`, so that the figure can be used as it is printed."""
    unit = 1024 ** ((size.bit_length() - 1) // 10)
    return format_size(math.ceil(math.ceil(size / unit * 10) / 10 * unit))
