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
    planned_specs, hints, measured = {}, {}, {}
    jobs = []
    undecided = set()  # the tables whose storage the planner may choose
    for spec in specs:
        name = spec.name
        given = options.get(name, _UNSET)
        if given.queries_per_sample:
            spec = replace(spec, queries_per_sample=given.queries_per_sample)
        planned_specs[name] = spec
        if given.ids_per_sample:
            hints[name] = given.ids_per_sample
        if traffic and name in traffic:
            measured[name] = traffic[name]
        demand = Demand(spec, cluster, hints.get(name), measured.get(name))
        if name in keep:
            _check_kept(spec, keep[name], cluster)
            jobs.append(Job(demand, keep[name], _holders(keep[name])))
        else:
            jobs.append(_job(demand, given, previous.get(name)))
            if given.storage is None:
                undecided.add(name)

    draft = _fit(jobs, cluster, undecided)
    tables = {}
    for job in jobs:
        table = draft.tables[job.name]
        _check_storage(job.demand, table)
        if job.name in keep:
            tables[job.name] = keep[job.name]
        else:
            tables[job.name] = replace(table, kernel=choose_kernel(job.demand.spec, table.shards, cluster))
    return ShardingPlan(tables, planned_specs, cluster, dict(unsharded), hints, measured)


def adopt_plan(
    plan: ShardingPlan,
    specs: Sequence[TableSpec],
    cluster: Cluster,
    options: Mapping[str, TableOptions],
    *,
    unsharded: Mapping[str, str] = {},
) -> ShardingPlan:
    """The placements of `plan` for the present model, optimizer and cluster.

    For a table that `plan` places, only the hints in `options` count. A table that it lists as unsharded, but that
    can be sharded, follows its options.
    """
    names = {spec.name for spec in specs}
    for name in plan.tables:
        if name not in names:
            cause = f"cannot be sharded: {unsharded[name]}" if name in unsharded else "is not in the model"
            raise ValueError(f"The plan has a table {name!r}, which {cause}. Remove it from the plan, or plan again.")

    keep, wanted, traffic = {}, {}, {}
    for spec in specs:
        name = spec.name
        given = options.get(name, _UNSET)
        if name in plan.tables:
            keep[name] = _adopted(plan.tables[name], spec, cluster)
            wanted[name] = TableOptions(
                ids_per_sample=given.ids_per_sample or plan.ids_per_sample.get(name),
                queries_per_sample=given.queries_per_sample or plan.specs[name].queries_per_sample or None,
            )
        elif name in plan.unsharded:
            wanted[name] = _replicated_unless_placed(given)
        else:
            raise ValueError(f"The plan has no place for the model's table {name!r}. Add it, or plan again.")
        if name in plan.traffic and plan.traffic[name].edges[-1] == spec.rows:
            traffic[name] = plan.traffic[name]
    return make_plan(specs, cluster, wanted, unsharded=unsharded, keep=keep, traffic=traffic)


def _adopted(table: TablePlan, spec: TableSpec, cluster: Cluster) -> TablePlan:
    shards = table.shards
    if table.replicated:
        shards = even_shards(table.rows, table.cols, table.sharding, range(cluster.world_size))
    elif spec.is_keyed and table.rows == spec.rows:  # `_check_kept` refuses another size
        shards = in_buckets(shards)
    return replace(table, shards=shards, kernel=choose_kernel(spec, shards, cluster))


def _replicated_unless_placed(options: TableOptions) -> TableOptions:
    """An unsharded table is whole on every rank, as a data-parallel one is."""
    if options.sharding != "auto" or options.ranks or options.storage in ("host", "disk"):
        return options
    return replace(options, sharding="data_parallel")


def _holders(table: TablePlan) -> tuple[int, ...]:
    return tuple(shard.rank for shard in table.shards)


def _fit(jobs: list[Job], cluster: Cluster, undecided: set[str]) -> DraftPlan:
    """Search, offloading more of the `undecided` tables each time that nothing fits."""
    tried = jobs
    while True:
        draft = search(tried, cluster)
        if draft.fits:
            return draft
        with_more_offloaded = offload(tried, undecided, draft)
        if with_more_offloaded == tried:
            break
        tried = with_more_offloaded

    all_offloaded = offload(jobs, undecided, None)
    last_resort = evenly(all_offloaded, cluster)
    if not last_resort.fits:
        raise DoesNotFitError(explain(all_offloaded, last_resort, evenly(jobs, cluster)))
    return last_resort


def _job(demand: Demand, options: TableOptions, previous: TablePlan | None) -> Job:
    """A table to place. Its shards are settled here if its options leave no choice."""
    spec, cluster = demand.spec, demand.cluster
    sharding = options.sharding
    ranks = options.ranks or list(range(cluster.world_size))
    if spec.rows < 1 or spec.cols < 1:
        raise ValueError(f"Table {spec.name!r} is empty ({spec.rows} x {spec.cols}), so there is nothing to place.")
    _check_keyed(spec, sharding)
    if options.ranks:
        _check_ranks(spec.name, sharding, options.ranks, cluster)

    col_bands = 0
    if sharding == "grid":
        hosts = by_host(ranks, cluster)
        are_hosts_alike = len({len(host) for host in hosts}) == 1
        if len(hosts) > 1 and are_hosts_alike:  # each host gets a column band
            col_bands = len(hosts)
            if not options.ranks:
                ranks = [rank for row_band in zip(*hosts, strict=True) for rank in row_band]
    table = TablePlan(
        rows=spec.rows,
        cols=spec.cols,
        sharding=sharding,
        shards=(),
        storage=options.storage or "device",
        cache_load_factor=options.cache_load_factor or TablePlan.cache_load_factor,
        max_l1_cache_size=options.max_l1_cache_size,
    )
    _check_storage(demand, table)
    home = _holders(previous) if previous else ()
    job = Job(demand, table, tuple(ranks), home, col_bands)
    has_even_rows = sharding in ("row_wise", "grid") and not demand.measured
    if has_even_rows or sharding in ("column_wise", "data_parallel"):
        return replace(job, table=replace(table, shards=job.even_shards()))
    return job


def _check_ranks(name: str, sharding: str, ranks: list[int], cluster: Cluster) -> None:
    if max(ranks) >= cluster.world_size:
        raise ValueError(f"Table {name!r} asks for rank {max(ranks)}, but the ranks are 0 to {cluster.world_size - 1}.")
    if sharding == "data_parallel" and len(ranks) < cluster.world_size:
        raise ValueError(f"Table {name!r} is data_parallel, so it is on every rank, not only {ranks}. Drop ranks.")
    if sharding == "table_row_wise" and len(by_host(ranks, cluster)) > 1:
        raise ValueError(
            f"Table {name!r} is table_row_wise, but ranks {ranks} are on several hosts. Name ranks of one host "
            f"({cluster.ranks_per_host} to a host), or use row_wise."
        )


def _check_kept(spec: TableSpec, table: TablePlan, cluster: Cluster) -> None:
    if (table.rows, table.cols) != (spec.rows, spec.cols):
        raise ValueError(
            f"The plan has table {spec.name!r} as {table.rows} x {table.cols}, but in the model it is "
            f"{spec.rows} x {spec.cols}. Correct the plan, or plan again."
        )
    check_table(spec.name, table, cluster.world_size)
    _, col_bands = bands(table.shards)
    if table.replicated or col_bands > 1:
        _check_keyed(spec, table.sharding)


def _check_keyed(spec: TableSpec, sharding: str) -> None:
    if not spec.is_keyed or sharding not in ("data_parallel", "column_wise", "grid"):
        return
    if sharding == "data_parallel":
        reason = "each rank's copy would admit other keys"
    else:
        reason = "a key's row must stay whole, beside the record of which key it is"
    raise ValueError(
        f"Table {spec.name!r} is keyed, so it cannot be {sharding}: {reason}. Use row_wise, table_wise or "
        "table_row_wise."
    )


def _check_storage(demand: Demand, table: TablePlan) -> None:
    spec = demand.spec
    if table.storage == "device":
        return
    if table.storage == "disk" and spec.steps_every_row:
        raise ValueError(
            f"Table {spec.name!r} cannot have storage='disk': its optimizer steps every row on every step. Use Adam or "
            "AdamW with sparse=True on the module or sparse_updates=True in its options, or use Adagrad, SGD (both "
            "without momentum or weight decay) or RowWiseAdagrad."
        )
    for shard in table.shards:
        if not cache_rows(table, shard, demand.stored_size):
            row_bytes = len(shard.cols) * demand.stored_size
            raise ValueError(
                f"Table {spec.name!r} has max_l1_cache_size={table.max_l1_cache_size:g} MiB, which is less than one "
                f"row of {row_bytes} bytes. Raise it, or leave it unset."
            )
