"""The public strategy: its arguments and methods. Its hooks start in `trainer/hooks.py`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_shard.checkpoint.restore import Restore
from lightning_shard.fsdp.sharding import device_mesh
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.reshard.moves import ReshardResult
from lightning_shard.runtime import gathering, shards
from lightning_shard.runtime.arguments import refuse_unknown_options, runtime_for
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer.checkpoint_patches import find_only_whole_checkpoints
from lightning_shard.trainer.hooks import StrategyHooks
from lightning_shard.trainer.packages import PACKAGES, package_of
from lightning_shard.trainer.padding import Padding


class ShardedEmbeddingMixin(StrategyHooks):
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
        kernel: One of auto, numba, fbgemm and torch.
        partition_optimizer: Split the dense parameters' optimizer state over the ranks.
        wire_dtype: bf16 or fp16, to send rows and gradients at half size. This rounds them.
        storage_dir: Where tables with storage "disk" keep their files. Unset, the Trainer's `default_root_dir`.
        batch_size: Samples a rank a step, as a hint to the planner.
        lazy_lookups: Let lookups wait for each other and share a round. Turn it off if their results go straight
            into a kernel that reads raw pointers.
        log_traffic: Log lookups, unique ids, bytes and rounds a step.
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
        _check_ddp_options(ddp_options, package_of(self).get("strategies.DDPStrategy"))
        super().__init__(**ddp_options)
        self.runtime = runtime_for(
            tables=tables,
            plan=plan,
            memory_per_rank=memory_per_rank,
            kernel=kernel,
            partition_optimizer=partition_optimizer,
            shard_dense=shard_dense,
            wire_dtype=wire_dtype,
            batch_size=batch_size,
            lazy_lookups=lazy_lookups,
            tune_process=tune_process,
            async_checkpoints=async_checkpoints,
            incremental_checkpoints=incremental_checkpoints,
            storage_options=storage_options,
            state_dict_type=state_dict_type,
            pad_evaluation=pad_evaluation,
        )
        self._storage_dir = storage_dir
        self._log_traffic = log_traffic
        self._restore = Restore()
        self._logged_messages = set()
        self._padding = Padding(pad_evaluation)
        find_only_whole_checkpoints(package_of(self))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        find_only_whole_checkpoints(package_of(self))  # in a spawned rank

    def __copy__(self) -> Self:
        """Copies, as for several Trainers, must not share a runtime."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), runtime=Runtime(self.runtime.settings, self.runtime.options), _restore=Restore())
        return twin

    def __repr__(self) -> str:
        """A Trainer of the other Lightning package refuses the strategy as invalid, and shows only this text."""
        own = package_of(self)
        (other,) = set(PACKAGES) - {own}
        return f"<{type(self).__name__} for {own.name}; a {other.name}.Trainer needs {other.import_line(self)}>"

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

    def unshard(self) -> None:
        """A collective, for after training. Turns the model back into the plain one, with whole tables on CPU."""
        if self.runtime.phases.is_running:
            raise RuntimeError("`unshard()` is for after the Trainer has returned. Until then use `full_state_dict()`.")
        gathering.unshard(self.runtime, range(self.world_size))

    @torch.compiler.disable
    def reshard(self, tables: Mapping[str, TableOptions | Mapping[str, Any]] | ShardingPlan) -> ReshardResult:
        """A collective. Moves the named tables, or all to a whole new plan, with their optimizer state.

        Inside a step or an accumulation window, the move is checked now and made before the first batch after it.
        """
        self.runtime.follow_optimizers(self.optimizers)
        return self.runtime.reshard(tables)

    @override
    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description="Sharded embedding tables", override=True)


class ShardedEmbeddingStrategy(ShardedEmbeddingMixin, DDPStrategy):  # see Note [Two Lightning packages]
    __doc__ = ShardedEmbeddingMixin.__doc__


def _check_ddp_options(options: Mapping[str, object], ddp_strategy: type) -> None:
    """DDPStrategy keeps unknown arguments for DDP, which sees them only once the ranks are running, if at all."""
    kinds = (ShardedEmbeddingMixin, ddp_strategy, DistributedDataParallel)
    valid = [name for kind in kinds for name in inspect.signature(kind).parameters]
    valid = [name for name in valid if name not in ("ddp_options", "kwargs", "module", "device_ids")]
    if options.get("model_averaging_period") is not None:  # LightningCLI passes every default, this one too
        raise ValueError("model_averaging_period is not supported: it would average different ranks' shards.")
    refuse_unknown_options(options, valid)
