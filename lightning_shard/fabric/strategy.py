"""Fabric's strategy: the hooks that Fabric calls. Its arguments are in `runtime/interface.py`."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from lightning.fabric.plugins import MixedPrecision, Precision, TorchCheckpointIO
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp
from torch.distributed.device_mesh import DeviceMesh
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
from lightning_shard.fsdp.sharding import device_mesh
from lightning_shard.kinds import deferring_tables
from lightning_shard.optim.clipping import clip_grad_norm_, clip_grad_value_
from lightning_shard.phase import Phase
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.reshard.moves import ReshardResult
from lightning_shard.runtime import gathering
from lightning_shard.runtime.interface import StrategyInterface, refuse_unknown_options
from lightning_shard.trainer import collectives, reductions, shapes
from lightning_shard.trainer.workers import watch_workers

_DEFAULT_TIMEOUT = timedelta(minutes=30)

_T = TypeVar("_T")


class ShardedEmbeddingStrategy(StrategyInterface, DDPStrategy):
    """Shards every `nn.Embedding` and `nn.EmbeddingBag` of the model that is given to `fabric.setup`.

    It takes the arguments of `lightning_shard.ShardedEmbeddingStrategy`, except for `log_traffic`. Of DDP's own, it
    takes `find_unused_parameters`, `bucket_cap_mb`, `gradient_as_bucket_view` and `broadcast_buffers`.
    """

    @override
    def _finish_init(self, ddp_options: Mapping[str, Any]) -> None:
        named = [name for kind in (StrategyInterface, DDPStrategy) for name in inspect.signature(kind).parameters]
        named = [name for name in named if name not in ("log_traffic", "ddp_options", "kwargs")]
        refuse_unknown_options(ddp_options, [*named, *ddp.OPTIONS])
        if self._log_traffic:
            raise ValueError("log_traffic needs a Trainer's loggers, so it cannot be used with Fabric.")
        directory = local_path(self._storage_dir or os.getcwd()) or Path(tempfile.gettempdir())
        for_ddp = {name: value for name, value in ddp_options.items() if name in ddp.OPTIONS}
        self._run = Run(self.runtime, directory, for_ddp)
        self._backward_sync_control = SyncControl()

    def __deepcopy__(self, memo: object) -> Self:
        """Fabric's wrapper refers to the strategy, so a copy of a model that has been set up would copy it."""
        return self

    @property
    @override
    def device_mesh(self) -> DeviceMesh:
        """All ranks, for `fully_shard`, once they have been launched."""
        return device_mesh(self._run.open().mesh.device)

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
        with self._together():
            self._run.count_backward()
            with runtime.flush_and_enter(Phase.BACKWARD), runtime.backward(tensor, is_one_pass, self._run):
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


def _is_called_by(function: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None
