"""Fabric's strategy: its arguments, its methods, and the hooks that Fabric calls."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.fabric.plugins import MixedPrecision, Precision, TorchCheckpointIO
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_shard.checkpoint.destinations import destination_for, local_path
from lightning_shard.checkpoint.optimizers import adapters_of
from lightning_shard.comm.mesh import Mesh
from lightning_shard.fabric import checkpoints, ddp
from lightning_shard.fabric.launchers import launcher_for
from lightning_shard.fabric.module import LoopModule, SyncControl, unwrapped
from lightning_shard.fabric.run import Run
from lightning_shard.kinds import deferring_tables
from lightning_shard.optim.clipping import clip_grad_norm_, clip_grad_value_
from lightning_shard.phase import Phase
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.reshard.moves import ReshardResult
from lightning_shard.runtime import gathering, shards
from lightning_shard.runtime.arguments import refuse_unknown_options, runtime_for
from lightning_shard.trainer import collectives, reductions, shapes
from lightning_shard.trainer.workers import watch_workers

_DEFAULT_TIMEOUT = timedelta(minutes=30)

_T = TypeVar("_T")


class ShardedEmbeddingStrategy(DDPStrategy):
    """Shards every `nn.Embedding` and `nn.EmbeddingBag` of the model that is given to `fabric.setup`.

    The arguments are those of `lightning_shard.ShardedEmbeddingStrategy`, except for `log_traffic`. Without
    `storage_dir`, tables on disk keep their files in the working directory. `ddp_options` are DDPStrategy's own, such
    as `timeout` and `start_method`, and DDP's `find_unused_parameters`, `bucket_cap_mb`, `gradient_as_bucket_view` and
    `broadcast_buffers`.
    """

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
        tune_process: bool = True,
        async_checkpoints: bool = False,
        incremental_checkpoints: bool = False,
        storage_options: dict[str, Any] | None = None,
        state_dict_type: str = "sharded",
        pad_evaluation: bool = False,
        shard_dense: bool | Sequence[str | type[nn.Module]] = False,
        **ddp_options: Any,
    ) -> None:
        named = [name for kind in (ShardedEmbeddingStrategy, DDPStrategy) for name in _named_arguments(kind)]
        refuse_unknown_options(ddp_options, [*named, *ddp.OPTIONS])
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
        directory = local_path(storage_dir or os.getcwd()) or Path(tempfile.gettempdir())
        for_ddp = {name: value for name, value in ddp_options.items() if name in ddp.OPTIONS}
        self._run = Run(self.runtime, directory, for_ddp)
        self._backward_sync_control = SyncControl()

    @property
    def plan(self) -> ShardingPlan:
        """Which rank holds which part of each table."""
        return self.runtime.plan

    @property
    def at_step_boundary(self) -> bool:
        """Whether `reshard` would move the tables at once."""
        return self.runtime.at_step_boundary

    @torch.compiler.disable
    def full_state_dict(self) -> dict[str, Any]:
        """A collective. The state dict of the plain module, with whole tables, on CPU, on every rank."""
        return gathering.full_state_dict(self.runtime)

    def local_shards(self) -> AbstractContextManager[None]:
        """Inside it, each table's `weight`, `weight.grad`, `state_dict()` entry and optimizer state are shards."""
        return shards.local_shards(self.runtime.sharded, self.runtime.adapters)

    def wait_for_checkpoints(self) -> None:
        """A collective. Returns once every background save has been committed, or raises its error on all ranks."""
        self.runtime.saver.wait(self.runtime.channel)

    def unshard(self) -> None:
        """A collective, for after training. Turns the model back into the plain one, with whole tables on CPU."""
        self._run.end()
        gathering.unshard(self.runtime, range(self.world_size))
        self._run.forget_model()

    @torch.compiler.disable
    def reshard(self, tables: Mapping[str, TableOptions | Mapping[str, Any]] | ShardingPlan) -> ReshardResult:
        """A collective. Moves the named tables, or all to a whole new plan, with their optimizer state.

        While gradients wait for an optimizer, the move is checked now and made after its step.
        """
        with self._together():
            return self.runtime.reshard(tables)

    @override
    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("sharded_embedding", cls, description="Sharded embedding tables", override=True)

    def _together(self) -> AbstractContextManager[None]:
        """Around a call that all ranks make. An error in it is raised on all of them."""
        self._run.open()
        return self._run.reporting()

    # Set-up

    @override
    def _configure_launcher(self) -> None:
        self._launcher = launcher_for(self, self._run)

    @override
    def _setup_distributed(self) -> None:
        watch_workers()
        self._set_world_ranks()
        timeout = self._timeout or _DEFAULT_TIMEOUT
        if self.world_size > 1:
            super()._setup_distributed()
            self._run.mesh = Mesh.join(self.root_device, self.num_processes, timeout)
        else:
            self._run.mesh = Mesh(device=self.root_device, timeout=timeout)
        self._run.precision = self.precision
        self._run.open()

    @override
    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().module_init_context(empty_init), deferring_tables():
            yield

    @override
    def module_to_device(self, module: nn.Module) -> None:
        """`fabric.setup` calls it before the tables have been taken over, when they would move whole."""
        if not _is_called_by("_move_model_to_device"):
            super().module_to_device(module)

    @override
    def setup_module(self, module: nn.Module) -> Any:
        self._run.add_module(module, [])
        return LoopModule(module, self._run)

    @override
    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], *scheduler: Any) -> Any:
        """Together, so that the first plan counts the optimizers' state. Older releases pass no scheduler."""
        self._run.add_module(module, optimizers)
        return LoopModule(module, self._run), optimizers, *scheduler

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._run.add_optimizers([optimizer])
        return optimizer

    @override
    def process_dataloader(self, dataloader: DataLoader) -> Any:
        return dataloader if self.world_size == 1 else self._run.loaders.wrap(dataloader)

    # A step

    @override
    @torch.compiler.disable
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: object, **kwargs: object) -> None:
        runtime = self.runtime
        if runtime.model is None:
            super().backward(tensor, module, *args, **kwargs)
            return
        # Another plugin's `backward` may run autograd several times.
        is_one_pass = type(self.precision).backward in (Precision.backward, MixedPrecision.backward)
        others = dict(self._run.dense)
        own = others.pop(runtime.model)
        with self._together(), runtime.flush_and_enter(Phase.BACKWARD), runtime.backward(tensor, is_one_pass, own):
            self._run.backward_passes += 1
            for dense in others.values():
                dense.before_backward(tensor)
            super().backward(tensor, module, *args, **kwargs)

    @override
    @torch.compiler.disable
    def optimizer_step(self, optimizer: Any, **kwargs: object) -> object:
        runtime = self.runtime
        with self._together():
            self._run.check_step(optimizer)
            if runtime.model is None:
                return super().optimizer_step(optimizer, **kwargs)
            runtime.follow_optimizers(self._run.optimizers)
            adapters = adapters_of(optimizer, runtime.adapters)
            try:
                with runtime.flush_and_enter(Phase.STEPPING):
                    output = super().optimizer_step(optimizer, **kwargs)
            finally:
                for adapter in adapters:
                    adapter.restore_parameters()  # after a step that raised
            for adapter in adapters:
                adapter.mark_stepped()  # also when a GradScaler skipped the step
            self._run.count_step()
        return output

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        with self._together():
            self.precision.unscale_gradients(optimizer)
            return clip_grad_norm_(self.precision.main_params(optimizer), max_norm, norm_type, error_if_nonfinite)

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        with self._together():
            self.precision.unscale_gradients(optimizer)
            clip_grad_value_(self.precision.main_params(optimizer), clip_val)

    # Collectives, which answer the other ranks' lookups while they wait

    def _meet(self, point: str, group: ProcessGroup | None = None) -> None:
        if self.world_size > 1 and shapes.is_default(group):
            self.runtime.flush()
            self._run.loaders.meet(self.runtime.channel, point)

    @override
    @torch.compiler.disable
    def barrier(self, *args: object, **kwargs: object) -> None:
        with self._together():
            self._meet("a barrier")

    @override
    @torch.compiler.disable
    def broadcast(self, obj: _T, src: int = 0) -> _T:
        if self.world_size == 1:
            return obj
        with self._together():
            self._meet(collectives.BROADCAST)
            return collectives.broadcast(self.runtime, super().broadcast, obj, src, self.global_rank)

    @override
    @torch.compiler.disable
    def all_gather(self, tensor: Tensor, group: ProcessGroup | None = None, sync_grads: bool = False) -> Tensor:
        with self._together():
            self._meet(collectives.ALL_GATHER, group)
            return collectives.all_gather(self.runtime, super().all_gather, tensor, group, sync_grads, self.world_size)

    @override
    @torch.compiler.disable
    def all_reduce(
        self, tensor: Tensor, group: ProcessGroup | None = None, reduce_op: ReduceOp | str | None = "mean"
    ) -> Tensor:
        if self.world_size == 1 or not isinstance(tensor, Tensor):
            return tensor
        with self._together():
            self._meet(reductions.REDUCTION, group)
            return collectives.reduce(self.runtime, super().all_reduce, tensor, group, reduce_op, needs_all_ranks=True)

    # Checkpoints

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(unwrapped(module))

    @override
    def save_checkpoint(
        self,
        path: str | Path,
        state: dict[str, Any],
        storage_options: dict[str, Any] | None = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        """Without a sharded model it writes Fabric's ordinary file."""
        if self.runtime.model is None:
            super().save_checkpoint(path, state, storage_options, filter)
            return
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            raise ValueError(
                "ShardedEmbeddingStrategy writes its own checkpoints and would ignore the plugin "
                f"{type(self.checkpoint_io).__name__}. Remove the plugin."
            )
        options = {**(self.runtime.options.storage_options or {}), **(storage_options or {})}
        convert = partial(self._convert_stateful_objects_in_state, filter=filter or {})
        with self._together():
            checkpoints.save(self._run, destination_for(path, options), state, convert)

    @override
    def load_checkpoint(
        self,
        path: str | Path,
        state: nn.Module | Optimizer | dict[str, Any] | None = None,
        strict: bool = True,
        weights_only: bool | None = None,
    ) -> Any:
        with self._together():
            if isinstance(state, nn.Module | Optimizer):
                checkpoints.load_raw(self._run, path, state, strict, weights_only)
                return {}
            return checkpoints.load(self._run, path, state or {}, strict, weights_only)

    @override
    def teardown(self) -> None:
        self._run.end()
        super().teardown()


def _named_arguments(kind: type) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]


def _is_called_by(function: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None
