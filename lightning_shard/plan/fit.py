"""When the tables do not fit: which to offload, and what to say if that is not enough."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_shard.plan.draft import DraftPlan, Job, limits, tiers, total_shortfall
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
    host_limit = limits(cluster)[1]
    host_left = host_limit * cluster.world_size - sum(job.whole_needs[1] for job in jobs)
    excess = draft.excess[:, 0] if draft else np.ones(cluster.world_size)
    wanted = excess.sum() if draft else math.inf
    if draft and (shortfall := total_shortfall(jobs, cluster)[0]) > 0:
        wanted = min(wanted, shortfall + _PACKING_ROOM * cluster.world_size * draft.limits[0])
    moved = {}
    for job in sorted(jobs, key=lambda job: -job.whole_needs[0] / (job.demand.distinct + 1)):
        holders = list(draft.usages[job.name].shards if draft else job.ranks)
        if job.name not in undecided or job.table.storage != "device" or job.table.replicated:
            continue
        if wanted <= 0 or not excess[holders].any():
            continue
        other = replace(job, table=replace(job.table, storage="host"))
        reach = 1 if job.table.sharding == "table_wise" else len(job.ranks)
        if cluster.device == "cpu" or other.whole_needs[1] > min(host_left, host_limit * reach):
            if job.demand.spec.update.rule == "dense":
                continue
            other = replace(job, table=replace(job.table, storage="disk"))
        if (saved := job.whole_needs[0] - other.whole_needs[0]) > 0:
            moved[job.name] = other
            wanted, host_left = wanted - saved, host_left - other.whole_needs[1]
    return [moved.get(job.name, job) for job in jobs]


def explain(jobs: Sequence[Job], draft: DraftPlan, as_asked: DraftPlan) -> str:
    """The shortfall of `draft`, which offloads all it may. `as_asked` offloads only what the user asked for."""
    cluster = draft.cluster
    tier = int(np.flatnonzero(draft.excess.any(0))[0])
    rank = int(draft.excess[:, tier].argmax())
    short, limit = int(draft.excess[rank, tier]), int(draft.limits[tier])
    what = ("RAM" if cluster.device == "cpu" else "device memory", "host memory", "disk")[tier]
    lines = [
        f"The model does not fit: rank {rank} needs {format_size(limit + short)} of {what} and has "
        f"{format_size(limit)}, a shortfall of {format_size(short)}."
    ]
    held = {name: int(tiers(use.shards[rank][1])[tier]) for name, use in draft.usages.items() if rank in use.shards}
    largest = sorted((name for name in held if held[name]), key=lambda name: -held[name])[:5]
    if largest:
        lines.append("The largest tables on that rank, with their optimizer state and buffers:")
    for name in largest:
        table = draft.tables[name]
        lines.append(
            f"  {name}: {format_size(held[name])} ({table.rows:,} x {table.cols}, {table.sharding}, {table.storage})"
        )
    if tier == 0 and (dense := dense_memory(cluster).total):
        lines.append(f"The rest of the model takes {format_size(dense)} on every rank.")
    matter = [name for name in largest if 100 * held[name] >= held[largest[0]]]  # advice on the rest would not help
    remedies = _remedies([job for job in jobs if job.name in matter], draft, tier, limit + short, as_asked)
    return "\n".join([*lines, "What would help it fit:", *(f"  - {remedy}" for remedy in remedies)])


def _remedies(largest: Sequence[Job], draft: DraftPlan, tier: int, needed: int, as_asked: DraftPlan) -> list[str]:
    cluster = draft.cluster
    setting = ("memory_per_rank", "host memory a rank", "free disk a rank under storage_dir")[tier]
    remedies = [f"{setting} of at least {_rounded_up(needed)}"]
    on_device = int(as_asked.used[:, 0].max()) + as_asked.request_bytes
    if tier == 0 and on_device > needed:
        remedies[0] += f", or {_rounded_up(on_device)} to offload nothing more than you asked for"
    shared = dense_memory(cluster).total + draft.request_bytes if tier == 0 else 0
    if shared < draft.limits[tier]:
        divisible = draft.used[:, tier].sum() + cluster.world_size * (draft.request_bytes * (tier == 0) - shared)
        ranks = math.ceil(divisible / (draft.limits[tier] - shared))
        if ranks > cluster.world_size:
            remedies.append(f"more ranks: about {ranks} instead of {cluster.world_size}")
    if tier == 0 and 20 * draft.request_bytes > needed:
        remedies.append(f"a batch smaller than {cluster.batch_size}, for smaller exchange buffers")

    tables, on_cpu = draft.tables, cluster.device == "cpu"
    unhelpful = ("device", "host") if on_cpu else ("device",)
    advice = {
        "sharding='row_wise' over all ranks": lambda job: (
            cluster.world_size > 1
            and (tables[job.name].replicated or len(tables[job.name].shards) < cluster.world_size)
        ),
        f"storage={'disk' if on_cpu else 'host'!r}": lambda job: (
            tier == 0 and job.table.storage in unhelpful and not (on_cpu and job.demand.spec.update.rule == "dense")
        ),
        "sparse_updates=True with Adam or AdamW, which needs no dense gradient and allows storage='disk',": (
            lambda job: job.demand.spec.update.rule == "dense"
        ),
        "a lower cache_load_factor or max_l1_cache_size": lambda job: tier == 0 and job.table.storage != "device",
        "RowWiseAdagrad, whose state is one value a row,": lambda job: job.demand.spec.update.state_per_element > 0,
        "dtype='bf16' (in a table list, stored_dtype), which halves the rows,": lambda job: (
            job.demand.spec.gains_by_bf16
        ),
    }
    for text, applies in advice.items():
        if names := [job.name for job in largest if applies(job)]:
            remedies.append(f"{text} for {', '.join(names)}")
    return remedies


def _rounded_up(size: int) -> str:
    """As `format_size`, but never less than `size`, so that the figure can be used as it is printed."""
    unit = 1024 ** ((size.bit_length() - 1) // 10)
    return format_size(math.ceil(math.ceil(size / unit * 10) / 10 * unit))
