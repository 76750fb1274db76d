"""DDP as the `DenseBackend` of a hand-written loop.

Note [DDP joins at the backward pass]
DDP's forward is a collective, and expects one backward pass for each call. A loop may call its model twice, call only a
part of it, or call it on one rank. So the wrapper is never called: its reducer is prepared in `fabric.backward`, where
all ranks have met, and rank 0's buffers are sent after each optimizer step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch.overrides.distributed import _sync_module_states, prepare_for_backward
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_shard import compat
from lightning_shard.phase import Phase
from lightning_shard.runtime.dense import DenseBackend
from lightning_shard.runtime.runtime import Runtime

# Those of DDP's options that do not rely on its forward.
OPTIONS = ("find_unused_parameters", "bucket_cap_mb", "gradient_as_bucket_view", "broadcast_buffers")
OWN_GRADIENTS = (
    "These gradients are each rank's own, since they did not come from `fabric.backward(loss)`. Call that instead of "
    "`loss.backward()`."
)


class LoopDDP(DenseBackend):
    """For one module. On one rank it does nothing."""

    def __init__(self, module: nn.Module, runtime: Runtime, options: Mapping[str, Any]) -> None:
        self.syncs_gradients = True  # false inside `no_backward_sync`
        self._has_skipped_sync = False  # in the latest backward pass
        self._own_gradients: set[int] = set()  # the positions of parameters that another backward pass reached last
        self._hooks = ExitStack()
        self._module = module
        self._runtime = runtime
        self._options = options
        self._parameters: list[nn.Parameter] = []
        self._trainable: list[bool] = []  # when DDP was built
        self._wrapper: DistributedDataParallel | None = None

    @override
    def set_up(self, trains: bool) -> None:
        self.release()
        if self._runtime.mesh.size == 1:
            return
        ignored = set(getattr(self._module, compat.DDP_IGNORE, ()))
        self._parameters = [parameter for name, parameter in self._module.named_parameters() if name not in ignored]
        self._trainable = self._requires_grad()
        self._runtime.channel.exchange_headers("DDP to be set up")
        with _keeping_graphs_valid([*self._parameters, *self._module.buffers()]):
            if any(self._trainable):
                self._wrapper = DistributedDataParallel(self._module, **self._options)
            else:
                _sync_module_states(self._module)
        for position, parameter in enumerate(self._parameters):
            if parameter.requires_grad:
                accumulator = get_gradient_edge(parameter).node  # which DDP keeps alive
                self._hooks.enter_context(accumulator.register_hook(partial(self._note_gradient, position)))

    def _note_gradient(self, position: int, *_: object) -> None:
        if Phase.BACKWARD not in self._runtime.phases:
            self._own_gradients.add(position)

    @override
    def before_batch(self, global_step: int) -> None:
        wrapper = self._wrapper
        if wrapper is not None and wrapper.will_sync_module_buffers():
            self._runtime.channel.exchange_headers("rank 0's buffers")
            with _keeping_graphs_valid(self._module.buffers()):
                compat.sync_ddp_buffers(wrapper)

    @override
    def before_backward(self, loss: Tensor) -> None:
        # DDP reduces the parameters that were trainable when it was built, and silently no others.
        if self._trainable != self._requires_grad():
            self.set_up(trains=True)
        wrapper = self._wrapper
        if wrapper is None:
            return
        self._has_skipped_sync = not self.syncs_gradients
        self._own_gradients.clear()  # DDP averages what has accumulated so far too
        wrapper.require_backward_grad_sync = self.syncs_gradients
        prepare_for_backward(wrapper, loss)
        if loss.requires_grad:
            loss.register_hook(partial(_check_after_reduction, wrapper))

    @override
    def release(self) -> None:
        self._hooks.close()
        self._own_gradients.clear()
        if self._wrapper is not None:
            compat.release_ddp(self._wrapper)
            self._wrapper = None

    def refuse_unreduced(self, stepped: Collection[Tensor]) -> None:
        """Before an optimizer steps these parameters."""
        reached = (self._parameters[position] for position in self._own_gradients)
        if any(own in stepped and own.grad is not None and own.grad.any() for own in reached):
            raise RuntimeError(OWN_GRADIENTS)
        if self._has_skipped_sync and any(own in stepped and own.grad is not None for own in self._parameters):
            raise RuntimeError(
                "The last `fabric.backward` before this step was inside `no_backward_sync`, so each rank would step "
                "the dense parameters by its own gradients. Run the last backward pass of a step outside it."
            )

    def _requires_grad(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]


def _keeping_graphs_valid(tensors: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Around a broadcast from rank 0. Autograd would take it for a change to what a forward pass has saved."""
    versioned = tuple(tensor for tensor in tensors if not tensor.is_inference())
    return torch.autograd._unsafe_preserve_version_counter(versioned)


def _check_after_reduction(wrapper: DistributedDataParallel, _: Tensor) -> None:
    """A hook on the loss. DDP reports an unused parameter only in the next step, for which the others may not come."""
    # A callback that is queued by a callback runs last, and so after DDP's own.
    compat.after_backward(partial(compat.after_backward, wrapper._check_reducer_finalized))
