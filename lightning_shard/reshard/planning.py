"""From a live model, its optimizers and the machines to a plan that every rank agrees on."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from lightning_shard.comm.channel import Channel
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.rules import FBGEMM_RULES
from lightning_shard.plan.kernels import choose_kernel, wants_fbgemm, wants_numba
from lightning_shard.plan.options import TableOptions, parse_tables, resolve_options
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.planner import DoesNotFitError, adopt_plan, make_plan
from lightning_shard.plan.specs import Cluster, TableSpec, UpdateSpec
from lightning_shard.reshard import machine
from lightning_shard.store.codec import BFLOAT16, EXACT
from lightning_shard.store.kernels.compiled import numba_problem
from lightning_shard.store.kernels.fbgemm import fbgemm_problem
from lightning_shard.store.table import Table, table_of

log = logging.getLogger("lightning.pytorch.lightning_shard")
_USABLE = 0.9  # of a device's memory; the rest is for activations and the runtime, which no plan counts


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The strategy's arguments that bear on the plan."""

    tables: dict[str, TableOptions]
    plan: ShardingPlan | None = None
    memory_per_rank: int | None = None
    kernel: str = "auto"
    partition_optimizer: bool = False
    batch_size: int = Cluster.batch_size


def assign_options(sharded: ShardedModel, settings: Settings) -> None:
    """Give each table its options, after checking that all ranks have the same tables and settings."""
    tables = sharded.tables
    own: dict[str, Any] = {
        f"table '{n}'": (t.rows, t.cols, t.padding_idx, t.weight.requires_grad) for n, t in tables.items()
    }
    for name, table in tables.items():
        own[f"the settings of table '{name}'"] = table.module_settings
    own["the order of the tables"] = list(tables)
    require_agreement(sharded.channel, own | _plain_settings(settings))
    options = resolve(sharded, settings.tables)
    for name, table in tables.items():
        table.set_options(options.get(name, TableOptions()))
        if table.options.dtype:
            table.wanted_codec = BFLOAT16
        elif settings == Settings(tables={}):  # a strategy that asks for nothing takes the tables as they are
            table.wanted_codec = table.codec
        else:
            table.wanted_codec = EXACT
        planned = settings.plan.specs.get(name) if settings.plan else None
        if planned and planned.stored_dtype and table.wanted_codec is EXACT:
            raise ValueError(
                f"The plan counts on table '{name}' being stored in bf16, which changes results and so is not a plan's "
                f"to decide. Also pass tables={{{name!r}: {{'dtype': 'bf16'}}}}, or plan again."
            )


def resolve(sharded: ShardedModel, tables: dict[str, TableOptions]) -> dict[str, TableOptions]:
    aliases = {alias: name for name, table in sharded.tables.items() for alias in table.modules if alias != name}
    return resolve_options(tables, list(sharded.tables), sharded.unsharded, aliases)


def require_agreement(channel: Channel, own: dict[str, Any]) -> None:
    point = "the ranks to compare their models and options"
    if len(set(channel.all_gather_int(point, xxhash.xxh3_64_intdigest(repr(own).encode()) >> 1))) == 1:
        return
    first, *others = channel.all_gather_object(point, own)  # equal values can differ in their `repr`
    for rank, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise ValueError(
                    f"The ranks differ in {key}: rank 0 has {first.get(key)} and rank {rank} has {other.get(key)}. "
                    "Every rank must have the same model and give the same options."
                )


def _plain_settings(settings: Settings) -> dict[str, Any]:
    plain = {f"the option {name}": value for name, value in vars(settings).items()}
    plain["the option tables"] = {key: asdict(replace(options, init=None)) for key, options in settings.tables.items()}
    for options in plain["the option tables"].values():  # so that a fingerprint from before these options still matches
        for name in ("queries_per_sample", "dtype"):
            if options[name] is None:
                del options[name]
    plain["the option plan"] = settings.plan and settings.plan.tables
    return plain


def table_specs(sharded: ShardedModel, adapters: Sequence[OptimizerAdapter]) -> list[TableSpec]:
    updates: dict[str, UpdateSpec] = {}
    for adapter in adapters:
        for table, group in adapter.groups().items():
            update, other = adapter.describe(table, group), updates.get(table.name, UpdateSpec())
            updates[table.name] = UpdateSpec(
                rule=other.rule if other.rule == "dense" else update.rule,
                state_per_element=update.state_per_element + other.state_per_element,
                state_per_row=update.state_per_row + other.state_per_row,
            )
    return [
        TableSpec(
            name=name,
            rows=table.rows,
            cols=table.cols,
            dtype=str(table.dtype).removeprefix("torch."),
            poolable=any(isinstance(m, nn.EmbeddingBag) and m.mode != "max" for m in table.modules.values()),
            update=updates.get(name, UpdateSpec()),
            queries_per_sample=_queries_per_sample(sharded.model, table),
            bookkeeping=sum(dtype.itemsize for dtype in table.bookkeeping_layout.values()),
            stored_dtype=_stored_dtype(table),
        )
        for name, table in sharded.tables.items()
    ]


def _stored_dtype(table: Table) -> str | None:
    if table.options.dtype and table.dtype != torch.float32:
        raise ValueError(
            f"Table '{table.name}' has dtype='bf16', which stores the rows of a float32 table at half size, but the "
            f"table is {str(table.dtype).removeprefix('torch.')}. Drop the option, or keep the table float32, with "
            "precision='32-true' or 'bf16-mixed'."
        )
    return "bfloat16" if table.stored_dtype != table.dtype else None


def _queries_per_sample(model: nn.Module, table: Table) -> float:
    """An output layer that is tied to a table mostly gets one query for each id that the table looked up."""
    has_head = any(isinstance(model.get_submodule(key.rpartition(".")[0]), nn.Linear) for key in table.tied)
    return table.options.queries_per_sample or ((table.options.ids_per_sample or 1.0) if has_head else 0.0)


def with_dense_model(cluster: Cluster, model: nn.Module, adapters: Sequence[OptimizerAdapter]) -> Cluster:
    dense = [tensor for tensor in chain(model.parameters(), model.buffers()) if table_of(tensor) is None]

    def size(tensors: Iterable[torch.Tensor]) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    gradients = size(tensor for tensor in dense if tensor.requires_grad) if adapters else 0
    return replace(
        cluster,
        dense_weights=size(dense),
        dense_optimizer_state=sum(adapter.dense_state_bytes() for adapter in adapters),
        dense_buffers=gradients * (2 if cluster.world_size > 1 else 1),  # DDP's buckets are a second copy
    )


def measure_cluster(sharded: ShardedModel, settings: Settings, directory: Path) -> Cluster:
    """A collective: the least that any rank has."""
    channel = sharded.channel
    ranks_per_host = channel.mesh.ranks_per_host
    ram = machine.host_memory() // ranks_per_host
    memory = machine.gpu_memory(channel.mesh.device) if channel.mesh.device.type == "cuda" else ram
    disk = shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free
    disk = disk // ranks_per_host + (sharded.plan.memory(channel.mesh.rank).disk if sharded.plan else 0)
    problem = None
    if is_fbgemm := wants_fbgemm(settings.kernel, channel.mesh.device.type):
        problem = fbgemm_problem(channel.mesh.device, FBGEMM_RULES)
    elif wants_numba(settings.kernel, channel.mesh.device.type):
        problem = numba_problem()
    elif settings.kernel == "numba":
        problem = f"it runs on CPU, and the tables are on {channel.mesh.device.type}."
    memories, rams, disks, problems = zip(
        *channel.all_gather_object("the ranks' sizes", (memory, ram, disk, problem)), strict=True
    )
    problem = next(filter(None, problems), None)
    if problem and settings.kernel != "auto":
        raise RuntimeError(f"kernel={settings.kernel!r} cannot be used: {problem}")
    if problem and is_fbgemm and channel.mesh.rank == 0:
        _say_once(f"The tables run on the torch kernel, because {problem}")
    return Cluster(
        world_size=channel.mesh.size,
        ranks_per_host=ranks_per_host,
        device=channel.mesh.device.type,
        memory=int(min(memories) * _USABLE) if settings.memory_per_rank is None else settings.memory_per_rank,
        host_memory=int(min(rams) * _USABLE),
        disk=min(disks),
        batch_size=settings.batch_size,
        kernel="torch" if problem else settings.kernel,
    )


@cache
def _say_once(message: str) -> None:
    log.warning(message)


def choose_plan(
    sharded: ShardedModel,
    settings: Settings,
    cluster: Cluster,
    adapters: Sequence[OptimizerAdapter],
    earlier: tuple[ShardingPlan, str] | None,
) -> tuple[ShardingPlan, str]:
    """The plan to run, and a fingerprint of what was asked for.

    `earlier` is the same pair from a checkpoint or an earlier stage. Its plan is kept if the same is asked for now,
    so a layout that resharding reached outlives a restart. Otherwise the options given now win.
    """
    specs, options = table_specs(sharded, adapters), {name: table.options for name, table in sharded.tables.items()}
    asked = (_plain_settings(settings), [replace(spec, update=UpdateSpec()) for spec in specs])
    fingerprint = xxhash.xxh3_64_hexdigest(repr((asked, cluster.world_size, cluster.ranks_per_host)).encode())
    plan = None
    if earlier is not None:
        old, old_fingerprint = earlier
        if not adapters and old is sharded.plan:  # evaluation must not make the plan forget its optimizers
            specs = [replace(spec, update=old.specs[spec.name].update) for spec in specs]
        asks_nothing = old is sharded.plan and settings == Settings(tables={})
        if (asks_nothing or old_fingerprint == fingerprint) and (not adapters or specs == list(old.specs.values())):
            try:
                plan, fingerprint = (
                    adopt_plan(old, specs, cluster, options, unsharded=sharded.unsharded),
                    old_fingerprint,
                )
            except DoesNotFitError:
                plan = None
    if plan is None and settings.plan is not None:
        plan = adopt_plan(settings.plan, specs, cluster, options, unsharded=sharded.unsharded)
    elif plan is None:
        plan = make_plan(
            specs, cluster, options, unsharded=sharded.unsharded, previous=sharded.plan.tables if sharded.plan else {}
        )
    return plan, fingerprint


def advise_on_dense_updates(plan: ShardingPlan) -> None:
    names = [
        name
        for name, spec in plan.specs.items()
        if spec.update.rule == "dense" and not (plan.tables[name].replicated or spec.queries_per_sample)
    ]
    if names:
        listed = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        _say_once(
            f"The optimizer steps every row of {listed} on every step. That is exact, but its cost grows with the "
            "table. To touch only the used rows, use Adam or AdamW with sparse=True on the module or "
            "sparse_updates=True in its options, or Adagrad, RowWiseAdagrad or SGD without momentum and weight decay."
        )


def retarget(
    sharded: ShardedModel,
    base: ShardingPlan,
    tables: Mapping[str, Any] | ShardingPlan,
    adapters: Sequence[OptimizerAdapter],
) -> ShardingPlan:
    """`base`, with the named tables placed as asked. What is not asked for stays as it is."""
    specs, cluster = table_specs(sharded, adapters) if adapters else list(base.specs.values()), base.cluster
    options = {name: table.options for name, table in sharded.tables.items()}
    if isinstance(tables, ShardingPlan):
        return adopt_plan(tables, specs, cluster, options, unsharded=sharded.unsharded)
    keep, named = dict(base.tables), resolve(sharded, parse_tables(tables))
    for spec in (spec for spec in specs if spec.name in named):
        given, now = named[spec.name], keep.pop(spec.name)
        if given.init is not None or given.sparse_updates not in (None, options[spec.name].sparse_updates):
            raise ValueError(f"Resharding moves table '{spec.name}'; it cannot change its `init` or `sparse_updates`.")
        if given.dtype and not spec.stored_dtype:
            raise ValueError(
                f"Resharding moves table '{spec.name}'; it cannot change its `dtype`. Save a checkpoint, and resume it "
                "with the new option."
            )
        storage: dict[str, Any] = {
            "storage": given.storage or ("device" if given.sharding == "data_parallel" else now.storage),
            "cache_load_factor": given.cache_load_factor or now.cache_load_factor,
            "max_l1_cache_size": given.max_l1_cache_size or now.max_l1_cache_size,
        }
        sharding = given.sharding
        if sharding == "auto" and given.ranks and now.sharding in ("row_wise", "column_wise"):
            sharding = now.sharding
        elif sharding == "auto" and not given.ranks and given != TableOptions() and not now.replicated:
            keep[spec.name] = replace(now, kernel=choose_kernel(spec, now.shards, cluster), **storage)
        hint = given.ids_per_sample or options[spec.name].ids_per_sample
        queries = given.queries_per_sample or options[spec.name].queries_per_sample
        options[spec.name] = replace(
            given, sharding=sharding, ids_per_sample=hint, queries_per_sample=queries, **storage
        )
    return make_plan(specs, cluster, options, unsharded=sharded.unsharded, keep=keep)
