"""What `fabric.setup` wraps a module in, as it would wrap it in DDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import nn
from typing_extensions import override

from lightning_shard.fabric.run import ONE_MODEL, Run
from lightning_shard.fsdp.blocks import DenseBlocks
from lightning_shard.nn.model import ShardedModel


class LoopModule(nn.Module):
    """Lets the lookups of one forward pass share a round. It is no collective, so one rank may call it alone."""

    def __init__(self, module: nn.Module, run: Run) -> None:
        super().__init__()
        self.module = module
        self.run = run

    @torch.compiler.disable(recursive=False)  # the module inside is still compiled
    def forward(self, *args: object, **kwargs: object) -> Any:
        with _ForwardPass(self.module, self.run) as blocks:
            if blocks is None:
                return self.module(*args, **kwargs)
            return blocks.run(lambda: self.module(*args, **kwargs))


class _ForwardPass:
    """A class, so that each way into the package can be hidden from the compiler."""

    @torch.compiler.disable
    def __init__(self, module: nn.Module, run: Run) -> None:
        self._module = module
        self._run = run
        self._stack = ExitStack()

    @torch.compiler.disable
    def __enter__(self) -> DenseBlocks | None:
        """Returns the blocks whose root is to run the pass."""
        runtime = self._run.runtime
        sharded = ShardedModel.of(self._module)
        if sharded is not None and sharded is not runtime.attached and torch.is_grad_enabled():
            for table in sharded.tables.values():
                if table.weight.requires_grad:
                    raise RuntimeError(f"Table '{table.name}' belongs to a module that was set up earlier. {ONE_MODEL}")
        with ExitStack() as stack:
            stack.enter_context(self._run.reporting())
            if self._module is runtime.model and runtime.phases.is_running:
                stack.enter_context(runtime.forward())
            blocks = sharded.blocks if sharded is not None and sharded.blocks else None
            if blocks and not torch.is_grad_enabled():
                stack.callback(blocks.reshard)  # no backward pass will
                # FSDP2 keeps the buffers of a block's first call, and those of inference mode could not be trained.
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
            self._stack = stack.pop_all()
        # Under manual optimization the backward pass comes inside the step, which FSDP2's root does not allow.
        return blocks if getattr(self._module, "automatic_optimization", True) else None

    @torch.compiler.disable
    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)


class SyncControl(_BackwardSyncControl):
    """Only the dense gradients wait. Those of the tables go to their owners in every backward pass."""

    @override
    @contextmanager
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Iterator[None]:
        assert isinstance(module, LoopModule)
        dense = module.run.dense.get(module.module)
        with ExitStack() as stack:
            if enabled and dense is not None:
                stack.callback(setattr, dense, "syncs_gradients", dense.syncs_gradients)
                dense.syncs_gradients = False
            yield


def unwrapped(value: Any) -> Any:
    return value.module if isinstance(value, LoopModule) else value
