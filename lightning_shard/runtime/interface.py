"""What the Trainer's strategy and Fabric's both show their users: the arguments, and most of the methods."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_shard.fsdp.choice import parse_shard_dense
from lightning_shard.fsdp.sharding import device_mesh
from lightning_shard.plan.options import KERNELS, TableOptions, choice, parse_tables
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.sizes import parse_size
from lightning_shard.reshard.settings import Settings
from lightning_shard.runtime import gathering, shards
from lightning_shard.runtime.runtime import Options, Runtime

_WIRE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class StrategyInterface:
    """Shards every `nn.Embedding` and `nn.EmbeddingBag` over the ranks, and leaves the rest of the model to DDP.

    Args:
        tables: Options for tables, by their names in `named_modules()` or by globs. An exact name beats a glob.
            Each value is a TableOptions, or a dict of its fields: sharding (auto, table_wise, row_wise, column_wise,
            table_row_wise, grid or data_parallel), ranks (those that hold it, in shard order), storage (device, host
            or disk), cache_load_factor (the share of an offloaded shard that is cached), max_l1_cache_size (a cap on
            that cache, in MiB), ids_per_sample and queries_per_sample (hints to the planner), sparse_updates (whether
            Adam touches only used rows), init (the first values of a table that has none, such as
            "normal(std=0.01)") and dtype (bf16, for rows of half the size).
        plan: A ShardingPlan or the path of its JSON, used as it is.
        memory_per_rank: What the planner may use of each device: bytes, or text such as "8GiB". Unset, nine tenths.
        kernel: One of auto, triton, numba, fbgemm and torch.
        partition_optimizer: Split the dense parameters' optimizer state over the ranks.
        wire_dtype: bf16 or fp16, to send rows and gradients at half size. This rounds them.
        storage_dir: Where tables with storage "disk" keep their files. Unset, the Trainer's `default_root_dir`, or
            under Fabric the working directory.
        batch_size: Samples a rank a step, as a hint to the planner.
        lazy_lookups: Let lookups wait for each other and share a round. Turn it off if their results go straight
            into a kernel that reads raw pointers.
        log_traffic: Log lookups, unique ids, bytes and rounds a step. Only a Trainer can.
        tune_process: Set gloo's thread policy, poll its collectives and keep freed heap memory. These speed up CPU
            steps and affect the whole process.
        async_checkpoints: During training, copy a checkpoint to host memory and write it in the background.
        incremental_checkpoints: After a run's first checkpoint, write only the rows that have changed.
        storage_options: For the fsspec back end of checkpoints at a URL, such as an `endpoint_url` for S3.
        state_dict_type: With sharded, a checkpoint is a directory in which each rank writes its part. With full, it is
            one ordinary file that rank 0 gathers, for tools that open or upload a checkpoint themselves.
        pad_evaluation: Keep the samples that DistributedSampler repeats in validation and testing, so that all ranks
            have equal batches as under DDP, which `self.all_gather` needs. Those samples then count twice.
        shard_dense: Shard the dense part too, with FSDP2. True takes each member of a list of layers, and each other
            layer that has a matrix. A list names the blocks by class, by class name, or by a glob for their names.
        **ddp_options: DDPStrategy's own, such as `timeout` and `start_method`.
    """

    strategy_name = "sharded_embedding"

    def __init__(
        self,
        tables: Mapping[str, Mapping[str, Any] | TableOptions] | None = None,
        plan: str | os.PathLike | ShardingPlan | None = None,
        memory_per_rank: int | str | None = None,
        kernel: str = "auto",
        partition_optimizer: bool = False,
        wire_dtype: str | None = None,
        storage_dir: str | os.PathLike | None = None,
        batch_size: int = 1024,
        lazy_lookups: bool = True,
        log_traffic: bool = False,
        tune_process: bool = True,
        async_checkpoints: bool = False,
        incremental_checkpoints: bool = False,
        storage_options: dict[str, Any] | None = None,
        state_dict_type: str = "sharded",
        pad_evaluation: bool = False,
        shard_dense: bool | Sequence[str | type[nn.Module]] = False,
        **ddp_options: Any,
    ) -> None:
        super().__init__(**ddp_options)
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number above 0, not {batch_size!r}.")
        _require_bools(
            async_checkpoints=async_checkpoints,
            incremental_checkpoints=incremental_checkpoints,
            pad_evaluation=pad_evaluation,
        )
        state_dict_type = choice("state_dict_type", state_dict_type, ["sharded", "full"])
        if state_dict_type == "full" and (async_checkpoints or incremental_checkpoints):
            raise ValueError(
                'state_dict_type="full" writes one whole file while training waits, so it cannot be combined with '
                'async_checkpoints or incremental_checkpoints. Turn those off, or use "sharded".'
            )
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict for fsspec, not a {type(storage_options).__name__}.")
        if plan is not None and not isinstance(plan, ShardingPlan):
            plan = ShardingPlan.read(plan)

        settings = Settings(
            tables=parse_tables(tables),
            plan=plan,
            memory_per_rank=None if memory_per_rank is None else parse_size(memory_per_rank),
            kernel=choice("kernel", kernel, KERNELS),
            partition_optimizer=partition_optimizer,
            shard_dense=parse_shard_dense(shard_dense),
            batch_size=batch_size,
        )
        options = Options(
            wire_dtype=_parse_wire_dtype(wire_dtype),
            lazy_lookups=lazy_lookups,
            tune_process=tune_process,
            async_checkpoints=async_checkpoints,
            incremental_checkpoints=incremental_checkpoints,
            storage_options=storage_options,
            state_dict_type=state_dict_type,
            pad_evaluation=pad_evaluation,
        )
        self.runtime = Runtime(settings, options)
        self._storage_dir = storage_dir
        self._log_traffic = log_traffic
        self._finish_init(ddp_options)

    def _finish_init(self, ddp_options: Mapping[str, Any]) -> None:
        """The rest of a subclass's constructor, which then need not repeat the arguments."""

    @property
    def plan(self) -> ShardingPlan:
        """Which rank holds which part of each table."""
        return self.runtime.plan

    @property
    def device_mesh(self) -> DeviceMesh:
        """All ranks, for `fully_shard`. In `configure_model` it is also the module's `self.device_mesh`."""
        return device_mesh(self.runtime.mesh.device)

    @property
    def at_step_boundary(self) -> bool:
        """Whether `reshard` would move the tables at once."""
        return self.runtime.at_step_boundary

    @torch.compiler.disable
    def full_state_dict(self) -> dict[str, Any]:
        """A collective. The state dict of the plain module, with whole tables, on CPU, on every rank."""
        return gathering.full_state_dict(self.runtime)

    def local_shards(self) -> AbstractContextManager[None]:
        """Inside it, each table's `weight`, `weight.grad`, `state_dict()` entry and optimizer state are shards.

        They may be read and written. `plan.tables[name].shard_on(rank)` says which rows and columns they are.
        """
        return shards.local_shards(self.runtime.sharded, self.runtime.adapters)

    def wait_for_checkpoints(self) -> None:
        """A collective. Returns once every background save has been committed, or raises its error on all ranks."""
        self.runtime.saver.wait(self.runtime.channel)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description="Sharded embedding tables", override=True)


def refuse_unknown_options(given: Collection[str], valid: Collection[str]) -> None:
    for name in given:
        if name not in valid:
            raise TypeError(f"ShardedEmbeddingStrategy has no option {name!r}. Choose from: {', '.join(valid)}.")


def _require_bools(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")


def _parse_wire_dtype(name: str | None) -> torch.dtype | None:
    if not name:
        return None
    return _WIRE_DTYPES[choice("wire_dtype", name, list(_WIRE_DTYPES))]
