"""From a live model, its optimizers and the machines to a plan that every rank agrees on."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

import xxhash
from torch import Tensor, nn

from lightning_shard.comm.channel import Channel
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.sizes import dense_state_bytes
from lightning_shard.plan.kernels import choose_kernel
from lightning_shard.plan.options import TableOptions, parse_tables, resolve_options
from lightning_shard.plan.placement import TablePlan
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.planner import DoesNotFitError, adopt_plan, make_plan
from lightning_shard.plan.specs import Cluster, TableSpec
from lightning_shard.reshard import machine
from lightning_shard.reshard.kernels import agree_on_kernel
from lightning_shard.reshard.settings import Settings, fingerprint_of
from lightning_shard.reshard.table_specs import table_specs
from lightning_shard.store.codec import BFLOAT16, EXACT
from lightning_shard.store.table import table_of
from lightning_shard.tensors.dtensors import bytes_on_a_rank

log = logging.getLogger("lightning.pytorch.lightning_shard")
_USABLE = 0.9  # of a device's memory; the rest is for activations and the runtime, which no plan counts
# The whole blocks that FSDP2 holds at once: the one that runs, and the next as it arrives. In training, also the
# first one's gradient and the buffer in which that is reduced.
_BLOCKS_IN_EVALUATION = 2
_BLOCKS_IN_TRAINING = 4
_LARGE_TABLE = 1 << 24  # values, from which a table beside blocks is spread over the ranks


def assign_options(sharded: ShardedModel, settings: Settings) -> None:
    """Give each table its options, after checking that all ranks have the same tables and settings."""
    tables = sharded.tables
    own: dict[str, object] = {}
    for name, table in tables.items():
        own[f"table '{name}'"] = (table.rows, table.cols, table.padding_idx, table.weight.requires_grad)
    for name, table in tables.items():
        own[f"the settings of table '{name}'"] = table.module_settings
    own["the order of the tables"] = list(tables)
    require_agreement(sharded.channel, own | settings.for_comparison())

    options = resolve(sharded, settings.tables)
    for name, table in tables.items():
        table.set_options(options.get(name, TableOptions()))
        if table.options.dtype:
            table.wanted_codec = BFLOAT16
        elif settings.are_defaults:  # a strategy that asks for nothing takes the tables as they are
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


def require_agreement(channel: Channel, own: Mapping[str, object]) -> None:
    """A collective. Raises on every rank unless all pass equal values. The keys name the values in the error."""
    point = "the ranks to compare their models and options"
    digest = xxhash.xxh3_64_intdigest(repr(own).encode()) >> 1  # which fits an int64
    if len(set(channel.all_gather_int(point, digest))) == 1:
        return
    first, *others = channel.all_gather_object(point, dict(own))  # equal values can differ in their `repr`
    for rank, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise ValueError(
                    f"The ranks differ in {key}: rank 0 has {first.get(key)} and rank {rank} has {other.get(key)}. "
                    "Every rank must have the same model and give the same options."
                )


def with_dense_model(
    cluster: Cluster, model: nn.Module, adapters: Sequence[OptimizerAdapter], blocks: Sequence[Sequence[Tensor]]
) -> Cluster:
    """Add what every rank holds besides the tables. `blocks` has the parameters of each block under FSDP2."""
    ranks = cluster.world_size
    in_blocks = set(chain(*blocks))
    dense = [tensor for tensor in chain(model.parameters(), model.buffers()) if table_of(tensor) is None]
    shares = {tensor: bytes_on_a_rank(tensor, ranks if tensor in in_blocks else 1) for tensor in dense}

    trained = [tensor for tensor in dense if tensor.requires_grad and adapters]
    buffers = sum(shares[tensor] for tensor in trained)
    if ranks > 1:  # DDP's buckets are a second copy of its gradients
        buffers += sum(shares[tensor] for tensor in trained if tensor not in in_blocks)
    largest_block = max((sum(tensor.nbytes for tensor in block) for block in blocks), default=0)
    buffers += largest_block * (_BLOCKS_IN_TRAINING if adapters else _BLOCKS_IN_EVALUATION)

    state = sum(dense_state_bytes(adapter.optimizer, adapter.partition, ranks, in_blocks) for adapter in adapters)
    return replace(cluster, dense_weights=sum(shares.values()), dense_optimizer_state=state, dense_buffers=buffers)


def measure_cluster(sharded: ShardedModel, settings: Settings, directory: Path) -> Cluster:
    """A collective. The least memory and disk that any rank has, and a kernel that works on all of them."""
    mesh = sharded.channel.mesh
    ram = machine.host_memory() // mesh.ranks_per_host
    memory = machine.gpu_memory(mesh.device) if mesh.device.type == "cuda" else ram
    disk = machine.free_disk(directory) // mesh.ranks_per_host
    if sharded.plan:  # the space that its shards take now can be used again
        disk += sharded.plan.memory(mesh.rank).disk
    sizes = sharded.channel.all_gather_object("the ranks' sizes", (memory, ram, disk))
    memories, rams, disks = zip(*sizes, strict=True)

    kernel = agree_on_kernel(sharded.channel, settings.kernel)
    if kernel.warning and mesh.rank == 0:
        _say_once(kernel.warning)
    return Cluster(
        world_size=mesh.size,
        ranks_per_host=mesh.ranks_per_host,
        device=mesh.device.type,
        memory=settings.memory_per_rank or int(min(memories) * _USABLE),
        host_memory=int(min(rams) * _USABLE),
        disk=min(disks),
        batch_size=settings.batch_size,
        kernel=kernel.name,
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
    specs = table_specs(sharded, adapters)
    options = {name: table.options for name, table in sharded.tables.items()}
    fingerprint = fingerprint_of(settings, options, specs, cluster)

    if earlier is not None:
        old, old_fingerprint = earlier
        is_in_place = old is sharded.plan
        if is_in_place and not adapters:  # evaluation must not make the plan forget its optimizers
            specs = [replace(spec, update=old.specs[spec.name].update) for spec in specs]
        asks_the_same = old_fingerprint == fingerprint or (is_in_place and settings.are_defaults)
        if asks_the_same and (not adapters or _without_hints(specs) == _without_hints(old.specs.values())):
            with suppress(DoesNotFitError):
                return adopt_plan(old, specs, cluster, options, unsharded=sharded.unsharded), old_fingerprint

    if settings.plan is not None:
        return adopt_plan(settings.plan, specs, cluster, options, unsharded=sharded.unsharded), fingerprint
    previous = sharded.plan.tables if sharded.plan else {}
    if sharded.blocks:
        options = spreading_large_tables(specs, options)
    return make_plan(specs, cluster, options, unsharded=sharded.unsharded, previous=previous), fingerprint


def spreading_large_tables(specs: Sequence[TableSpec], options: Mapping[str, TableOptions]) -> dict[str, TableOptions]:
    """For a model with blocks. Its activations, which no plan counts, need the same room on every rank."""
    spread = dict(options)
    for spec in specs:
        given = options[spec.name]
        if given.sharding == "auto" and spec.rows * spec.cols >= _LARGE_TABLE and spec.rows >= spec.cols:
            spread[spec.name] = replace(given, sharding="row_wise")
    return spread


def _without_hints(specs: Iterable[TableSpec]) -> list[TableSpec]:
    """A plan file or a reshard may have given a table a hint that the model's options lack."""
    return [replace(spec, queries_per_sample=0.0) for spec in specs]


def advise_on_dense_updates(plan: ShardingPlan) -> None:
    names = [
        name
        for name, spec in plan.specs.items()
        if spec.steps_every_row and not (plan.tables[name].replicated or spec.queries_per_sample)
    ]
    if not names:
        return
    listed = ", ".join(map(repr, names[:5]))
    if len(names) > 5:
        listed += f" and {len(names) - 5} more"
    _say_once(
        f"The optimizer steps every row of {listed} on every step. That is exact, but its cost grows with the "
        "table. To touch only the used rows, use Adam or AdamW with sparse=True on the module or "
        "sparse_updates=True in its options, or Adagrad, RowWiseAdagrad or SGD without momentum and weight decay."
    )


def retarget(
    sharded: ShardedModel,
    base: ShardingPlan,
    tables: Mapping[str, TableOptions | Mapping] | ShardingPlan,
    adapters: Sequence[OptimizerAdapter],
) -> ShardingPlan:
    """`base`, with the named tables placed as asked. What is not asked for stays as it is."""
    specs = table_specs(sharded, adapters) if adapters else list(base.specs.values())
    options = {name: table.options for name, table in sharded.tables.items()}
    if isinstance(tables, ShardingPlan):
        return adopt_plan(tables, specs, base.cluster, options, unsharded=sharded.unsharded)

    named = resolve(sharded, parse_tables(tables))
    keep = dict(base.tables)
    for spec in specs:
        if spec.name not in named:
            continue
        given = named[spec.name]
        now = keep.pop(spec.name)
        _refuse_changes_to_training(spec, given, options[spec.name])
        options[spec.name] = _completed(given, options[spec.name], now)
        # Storage options or hints alone leave the shards on their ranks. No options at all ask for a new place.
        stays = given.sharding == "auto" and not given.ranks and given != TableOptions()
        if stays and not now.replicated:
            keep[spec.name] = replace(
                now,
                kernel=choose_kernel(spec, now.shards, base.cluster),
                storage=given.storage or now.storage,
                cache_load_factor=given.cache_load_factor or now.cache_load_factor,
                max_l1_cache_size=given.max_l1_cache_size or now.max_l1_cache_size,
            )
    return make_plan(specs, base.cluster, options, unsharded=sharded.unsharded, keep=keep)


def _refuse_changes_to_training(spec: TableSpec, given: TableOptions, original: TableOptions) -> None:
    if given.init is not None or given.sparse_updates not in (None, original.sparse_updates):
        raise ValueError(f"Resharding moves table '{spec.name}'; it cannot change its `init` or `sparse_updates`.")
    if given.dtype and not spec.stored_dtype:
        raise ValueError(
            f"Resharding moves table '{spec.name}'; it cannot change its `dtype`. Save a checkpoint, and resume it "
            "with the new option."
        )


def _completed(given: TableOptions, original: TableOptions, now: TablePlan) -> TableOptions:
    """A reshard's options for a table, with its present storage and its original hints where they name none."""
    sharding = given.sharding
    if sharding == "auto" and given.ranks and now.sharding in ("row_wise", "column_wise"):
        sharding = now.sharding
    default_storage = "device" if sharding == "data_parallel" else now.storage
    return replace(
        given,
        sharding=sharding,
        storage=given.storage or default_storage,
        cache_load_factor=given.cache_load_factor or now.cache_load_factor,
        max_l1_cache_size=given.max_l1_cache_size or now.max_l1_cache_size,
        ids_per_sample=given.ids_per_sample or original.ids_per_sample,
        queries_per_sample=given.queries_per_sample or original.queries_per_sample,
    )
