"""DDP as the `DenseBackend`: it averages the gradients of the dense parameters that are outside FSDP2's blocks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import torch
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_shard import compat
from lightning_shard.runtime.dense import DenseBackend
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.store.table import table_of
from lightning_shard.trainer.drift import DriftCheck


class DDPBackend(DenseBackend):
    def __init__(self, strategy: DDPStrategy, runtime: Runtime) -> None:
        assert strategy.lightning_module is not None
        self._strategy = strategy
        self._runtime = runtime
        self._module = strategy.lightning_module
        self._parameters = [
            parameter
            for parameter in self._module.parameters()
            if table_of(parameter) is None and not isinstance(parameter, DTensor)
        ]
        self._trainable: list[bool] | None = None  # when DDP was built; None if a subclass did that its own way
        self._drift = DriftCheck(runtime)
        self._hooks = ExitStack()

    @property
    def _wrapper(self) -> DistributedDataParallel | None:
        """None on one rank, outside a fit, and if no dense parameter is trained."""
        model = self._strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    @override
    def set_up(self, trains: bool) -> None:
        if trains:
            self._strategy.configure_ddp()  # which users override, and which calls `configure`
            self._announce_batch_norms()
        else:
            self._broadcast_from_rank_0()

    def configure(self, wrap: Callable[[], None]) -> None:
        """`wrap` is DDPStrategy's own `configure_ddp`, which fails if there is nothing to reduce."""
        self._trainable = self._requires_grad()
        if self._runtime.mesh.size == 1 or not any(self._trainable):
            self._broadcast_from_rank_0()
            return
        self._runtime.channel.exchange_headers("DDP to be set up")
        # Lightning builds DDP on a new stream, which neither waits for the last step's kernels nor is waited for.
        self._wait_for_device()
        wrap()
        self._wait_for_device()

    @override
    def before_batch(self, global_step: int) -> None:
        if self._runtime.mesh.size == 1:
            return
        self._drift.begin_batch(global_step)
        # DDP reduces the parameters that were trainable when it was built, and silently no others.
        if self._trainable is not None and self._trainable != self._requires_grad():
            self._rebuild()

    @override
    def before_forward(self) -> None:
        wrapper = self._wrapper
        if wrapper is not None and compat.ddp_forward_may_wait(wrapper):
            self._runtime.exchange_headers("the training step")

    @override
    def before_backward(self, loss: Tensor) -> None:
        self._strategy.pre_backward(loss)  # under manual optimization, this prepares DDP's reduction

    @override
    def before_validation(self) -> None:
        """DDP would broadcast rank 0's buffers in its first evaluation step."""
        wrapper = self._wrapper
        if wrapper is not None and wrapper.will_sync_module_buffers():
            self._runtime.channel.exchange_headers("rank 0's buffers")
            compat.sync_ddp_buffers(wrapper)

    @override
    def after_training(self, global_step: int) -> None:
        self._drift.compare("the end of training", global_step)

    @override
    def release(self) -> None:
        self._hooks.close()
        self._stop_reducing()

    def _requires_grad(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]

    def _wait_for_device(self) -> None:
        device = self._runtime.mesh.device
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def _broadcast_from_rank_0(self) -> None:
        if self._runtime.mesh.size > 1:
            self._runtime.channel.exchange_headers("rank 0's dense parameters")
            _sync_module_states(self._module)

    def _rebuild(self) -> None:
        syncs_gradients = self._wrapper is None or self._wrapper.require_backward_grad_sync
        self._stop_reducing()
        self._strategy.model = self._module
        self._strategy.configure_ddp()
        if self._wrapper is not None:
            self._wrapper.require_backward_grad_sync = syncs_gradients

    def _stop_reducing(self) -> None:
        """A traceback can keep the wrapper alive, and expecting gradients, into the next fit."""
        if self._wrapper is not None:
            compat.release_ddp(self._wrapper)

    def _announce_batch_norms(self) -> None:
        """A rank that waits in a SyncBatchNorm would not answer the lookups that another needs to get there."""
        if self._runtime.mesh.size == 1:
            return

        @torch.compiler.disable
        def announce(module: nn.Module, _: object) -> None:
            if module.training and not compat.in_backward():
                self._runtime.exchange_headers("a SyncBatchNorm")

        for module in self._module.modules():
            if isinstance(module, nn.SyncBatchNorm) and module.process_group is None:
                self._hooks.enter_context(module.register_forward_pre_hook(announce))
