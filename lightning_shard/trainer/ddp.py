"""The dense part of the model under DDP, whose collectives are announced first like the package's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch.overrides.distributed import _sync_module_states
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_shard import compat
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.store.table import table_of


class DenseReplicas:
    def __init__(self, strategy: Any, runtime: Runtime) -> None:
        self._strategy, self._runtime = strategy, runtime
        self._parameters = [p for p in strategy.lightning_module.parameters() if table_of(p) is None]
        self._trainable: list[bool] | None = None  # when DDP was set up; None if a subclass did that its own way

    @property
    def _wrapper(self) -> DistributedDataParallel | None:
        return model if isinstance(model := self._strategy.model, DistributedDataParallel) else None

    def configure(self, wrap: Callable[[], None]) -> None:
        """`wrap` is DDPStrategy's own `configure_ddp`, which fails if there is nothing to reduce."""
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        if self._runtime.mesh.size > 1 and any(self._trainable):
            self._runtime.channel.exchange_headers("DDP to be set up")
            # Lightning builds DDP on a new stream, which neither waits for the last step's kernels nor is waited for.
            self._wait_for_device()
            wrap()
            self._wait_for_device()
        else:
            self.copy_rank_zeros()

    def _wait_for_device(self) -> None:
        device = self._runtime.mesh.device
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def copy_rank_zeros(self) -> None:
        if self._runtime.mesh.size > 1:
            self._runtime.channel.exchange_headers("rank 0's dense parameters")
            _sync_module_states(self._strategy.lightning_module)

    def follow_freezing(self) -> None:
        """DDP reduces the parameters that were trainable when it was built, and silently no others."""
        if self._runtime.mesh.size == 1 or self._trainable in (None, [p.requires_grad for p in self._parameters]):
            return
        syncing = self._wrapper is None or self._wrapper.require_backward_grad_sync
        self.release()
        self._strategy.model = self._strategy.lightning_module
        self._strategy.configure_ddp()
        if self._wrapper is not None:
            self._wrapper.require_backward_grad_sync = syncing

    def release(self) -> None:
        """A traceback can keep the wrapper alive, and expecting gradients, into the next fit."""
        if self._wrapper is not None:
            compat.release_ddp(self._wrapper)

    def share_buffers(self) -> None:
        """What DDP does before its first evaluation step, which a rank without batches would miss."""
        if self._wrapper is not None and self._wrapper.will_sync_module_buffers():
            self._runtime.channel.exchange_headers("rank 0's buffers")
            compat.sync_ddp_buffers(self._wrapper)

    def announce_forward(self) -> None:
        if (wrapper := self._wrapper) is not None and compat.ddp_forward_may_wait(wrapper):
            self._runtime.exchange_headers("the training step")

    @contextmanager
    def announcing_batch_norms(self) -> Iterator[None]:
        """A rank that waits in a SyncBatchNorm would not answer the lookups that another needs to get there."""

        @torch.compiler.disable
        def announce(module: nn.Module, _: Any) -> None:
            if module.training and not compat.in_backward():
                self._runtime.exchange_headers("a SyncBatchNorm")

        with ExitStack() as stack:
            for module in self._strategy.lightning_module.modules() if self._runtime.mesh.size > 1 else ():
                if isinstance(module, nn.SyncBatchNorm) and module.process_group is None:
                    stack.enter_context(module.register_forward_pre_hook(announce))
            yield
