"""Turn tables, machines and options into a plan, or explain why there is none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lightning_shard.plan.demand import Demand
from lightning_shard.plan.draft import DraftPlan, Job
from lightning_shard.plan.fit import DoesNotFitError, explain, offload
from lightning_shard.plan.kernels import choose_kernel
from lightning_shard.plan.layout import bands, by_host, check_table, even_shards
from lightning_shard.plan.memory import cache_rows
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.placement import TablePlan, in_buckets
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.search import evenly, search
from lightning_shard.plan.specs import Cluster, TableSpec, Traffic

__all__ = ["DoesNotFitError", "adopt_plan", "make_plan"]

_UNSET = TableOptions()


def make_plan(
    specs: Sequence[TableSpec],
    cluster: Cluster,
    options: Mapping[str, TableOptions],
    *,
    unsharded: Mapping[str, str] = {},
    keep: Mapping[str, TablePlan] = {},
    traffic: Mapping[str, Traffic] | None = None,
    previous: Mapping[str, TablePlan] = {},
) -> ShardingPlan:
    """Place every table so that the busiest rank's modelled step is short, within memory and `options`.

    Tables in `keep` stay exactly as they are. Those in `previous` may move, but stay where that is as good. With
    `traffic` for a table, its row boundaries follow the traffic instead of being even. The same arguments always give
    the same plan.
    """
    specs = [
        replace(spec, queries_per_sample=hint) if (hint := options.get(spec.name, _UNSET).queries_per_sample) else spec
        for spec in specs
    ]
    hints = {spec.name: hint for spec in specs if (hint := options.get(spec.name, _UNSET).ids_per_sample)}
    measured = {spec.name: traffic[spec.name] for spec in specs if traffic and spec.name in traffic}
    jobs = []
    for spec in specs:
        demand = Demand(spec, cluster, hints.get(spec.name), measured.get(spec.name))
        if spec.name in keep:
            _check(spec, keep[spec.name], cluster)
            jobs.append(Job(demand, keep[spec.name], tuple(shard.rank for shard in keep[spec.name].shards)))
        else:
            jobs.append(_job(demand, options.get(spec.name, _UNSET), previous.get(spec.name)))

    undecided = {job.name for job in jobs if job.name not in keep and options.get(job.name, _UNSET).storage is None}
    draft, tables = _fit(jobs, cluster, undecided), {}
    for job in jobs:
        table, spec = draft.tables[job.name], job.demand.spec
        _check_storage(job.demand, table)
        tables[job.name] = keep.get(job.name) or replace(table, kernel=choose_kernel(spec, table.shards, cluster))
    return ShardingPlan(tables, {spec.name: spec for spec in specs}, cluster, dict(unsharded), hints, measured)


def adopt_plan(
    plan: ShardingPlan,
    specs: Sequence[TableSpec],
    cluster: Cluster,
    options: Mapping[str, TableOptions],
    *,
    unsharded: Mapping[str, str] = {},
) -> ShardingPlan:
    """The placements of `plan` for the present model, optimizer and cluster. Of `options`, only the hints count."""
    names = {spec.name for spec in specs}
    for name in plan.tables:
        if name not in names:
            cause = f"cannot be sharded: {unsharded[name]}" if name in unsharded else "is not in the model"
            raise ValueError(f"The plan has a table {name!r}, which {cause}. Remove it from the plan, or plan again.")
    keep, hints = {}, {}
    for spec in specs:
        if spec.name in plan.unsharded:  # as 0.1.0 left tied tables, which were then whole on every rank too
            hints[spec.name] = TableOptions(sharding="data_parallel")
            continue
        if spec.name not in plan.tables:
            raise ValueError(f"The plan has no place for the model's table {spec.name!r}. Add it, or plan again.")
        table = plan.tables[spec.name]
        if spec.bookkeeping and table.rows == spec.rows:
            table = replace(table, shards=in_buckets(table.shards))
        if table.replicated:
            table = replace(
                table, shards=even_shards(table.rows, table.cols, table.sharding, range(cluster.world_size))
            )
        keep[spec.name] = replace(table, kernel=choose_kernel(spec, table.shards, cluster))
        hint = options.get(spec.name, _UNSET).ids_per_sample or plan.ids_per_sample.get(spec.name)
        queries = options.get(spec.name, _UNSET).queries_per_sample or plan.specs[spec.name].queries_per_sample
        hints[spec.name] = TableOptions(ids_per_sample=hint, queries_per_sample=queries or None)
    traffic = {
        spec.name: seen for spec in specs if (seen := plan.traffic.get(spec.name)) and seen.edges[-1] == spec.rows
    }
    return make_plan(specs, cluster, hints, unsharded=unsharded, keep=keep, traffic=traffic)


def _fit(jobs: list[Job], cluster: Cluster, undecided: set[str]) -> DraftPlan:
    """Search, offloading more of the `undecided` tables each time that nothing fits."""
    tried = jobs
    while (draft := search(tried, cluster)).excess.any():
        if (more := offload(tried, undecided, draft)) == tried:
            break
        tried = more
    else:
        return draft
    smallest = offload(jobs, undecided, None)
    last = evenly(smallest, cluster)
    if last.excess.any():
        raise DoesNotFitError(explain(smallest, last, evenly(jobs, cluster)))
    return last


def _job(demand: Demand, options: TableOptions, previous: TablePlan | None) -> Job:
    spec, cluster, sharding = demand.spec, demand.cluster, options.sharding
    ranks = options.ranks or list(range(cluster.world_size))
    hosts = by_host(ranks, cluster) if sharding in ("table_row_wise", "grid") else []
    if spec.rows < 1 or spec.cols < 1:
        raise ValueError(f"Table {spec.name!r} is empty ({spec.rows} x {spec.cols}), so there is nothing to place.")
    _check_keyed(spec, sharding)
    if max(ranks) >= cluster.world_size:
        raise ValueError(
            f"Table {spec.name!r} asks for rank {max(ranks)}, but the ranks are 0 to {cluster.world_size - 1}."
        )
    if sharding == "data_parallel" and len(ranks) < cluster.world_size:
        raise ValueError(f"Table {spec.name!r} is data_parallel, so it is on every rank, not only {ranks}. Drop ranks.")
    if sharding == "table_row_wise" and options.ranks and len(hosts) > 1:
        raise ValueError(
            f"Table {spec.name!r} is table_row_wise, but ranks {ranks} are on several hosts. Name ranks of one host "
            f"({cluster.ranks_per_host} to a host), or use row_wise."
        )

    col_bands = 0
    if sharding == "grid" and len(hosts) > 1 and len({len(host) for host in hosts}) == 1:
        col_bands = len(hosts)
        if not options.ranks:
            ranks = [rank for band in zip(*hosts, strict=True) for rank in band]
    table = TablePlan(
        rows=spec.rows,
        cols=spec.cols,
        sharding=sharding,
        shards=(),
        storage=options.storage or "device",
        cache_load_factor=options.cache_load_factor or TablePlan.cache_load_factor,
        max_l1_cache_size=options.max_l1_cache_size,
    )
    job = Job(
        demand, table, tuple(ranks), tuple(shard.rank for shard in previous.shards) if previous else (), col_bands
    )
    _check_storage(demand, table)
    if sharding in ("column_wise", "data_parallel") or (sharding in ("row_wise", "grid") and not demand.measured):
        return replace(job, table=replace(table, shards=job.even_shards()))
    return job


def _check(spec: TableSpec, table: TablePlan, cluster: Cluster) -> None:
    if (table.rows, table.cols) != (spec.rows, spec.cols):
        raise ValueError(
            f"The plan has table {spec.name!r} as {table.rows} x {table.cols}, but in the model it is "
            f"{spec.rows} x {spec.cols}. Correct the plan, or plan again."
        )
    check_table(spec.name, table, cluster.world_size)
    if table.replicated or bands(table.shards)[1] > 1:
        _check_keyed(spec, table.sharding)


def _check_keyed(spec: TableSpec, sharding: str) -> None:
    reason = {
        "data_parallel": "each rank's copy would admit other keys",
        **dict.fromkeys(("column_wise", "grid"), "a key's row must stay whole, beside the record of which key it is"),
    }.get(sharding)
    if spec.bookkeeping and reason:
        raise ValueError(
            f"Table {spec.name!r} is keyed, so it cannot be {sharding}: {reason}. Use row_wise, table_wise or "
            "table_row_wise."
        )


def _check_storage(demand: Demand, table: TablePlan) -> None:
    spec = demand.spec
    if table.storage == "disk" and spec.update.rule == "dense":
        raise ValueError(
            f"Table {spec.name!r} cannot have storage='disk': its optimizer steps every row on every step. Use Adam or "
            "AdamW with sparse=True on the module or sparse_updates=True in its options, or use Adagrad, SGD (both "
            "without momentum or weight decay) or RowWiseAdagrad."
        )
    for shard in table.shards if table.storage != "device" else ():
        if not cache_rows(table, shard, demand.stored_size):
            row_bytes = len(shard.cols) * demand.stored_size
            raise ValueError(
                f"Table {spec.name!r} has max_l1_cache_size={table.max_l1_cache_size:g} MiB, which is less than one "
                f"row of {row_bytes} bytes. Raise it, or leave it unset."
            )
