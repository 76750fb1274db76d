"""Checking the `torch.distributed` collectives that the user's code starts during evaluation.

The ranks' evaluation batches can differ in size and number. A collective that one rank never starts would then hang
the others, and one with tensors of unequal sizes would abort the process. So while an evaluation loop runs, each is
announced by a header like the strategy's own: see Note [Headers come before collectives].

The methods of `ProcessGroup` are patched, since the functions that call them may have been imported by name.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_shard import compat
from lightning_shard.nn.patching import replacing
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer import shapes

RAW_COLLECTIVE = "a `torch.distributed` collective"

# For each method, the position of the argument whose sizes must be equal on all ranks, if there is one.
# Some have two names, of which a release of torch may have only one.
METHODS = {
    "allreduce": 0,
    "broadcast": 0,
    "reduce": 0,
    "allgather": 0,
    "_allgather_base": 0,
    "all_gather_single": 0,
    "_reduce_scatter_base": 0,
    "reduce_scatter_single": 0,
    "scatter": 0,
    "gather": 1,
    "reduce_scatter": None,
    "alltoall": None,
    "alltoall_base": None,
    "all_to_all_single": None,
    "barrier": None,
    "monitored_barrier": None,
}
# A collective that is started under a function of these modules has been announced already. SLURM's save is left
# alone too, because a rank that has finished its loader makes it from inside a header exchange.
_ANNOUNCING_MODULES = (
    "lightning_shard.comm.",
    "lightning_shard.fsdp.collectives",
    "lightning_shard.fsdp.sharding",
    "lightning_shard.trainer.collectives",
    "lightning_shard.trainer.signals",
)


@contextmanager
def announced(runtime: Runtime, meet: Callable[[], None] = lambda: None) -> Iterator[None]:
    """For the collectives of this thread, on any process group that has all ranks. `meet` comes before each."""
    thread = threading.get_ident()

    def announcing(position: int | None, method: Callable[..., object]) -> Callable[..., object]:
        @torch.compiler.disable
        def call(group: ProcessGroup, *args: object, **kwargs: object) -> object:
            if threading.get_ident() == thread and not _is_announced() and group.size() == runtime.mesh.size:
                runtime.flush()
                meet()
                shapes.announce(runtime.channel, RAW_COLLECTIVE, _describe(args, position))
            return method(group, *args, **kwargs)

        return call

    with ExitStack() as stack:
        for name, position in METHODS.items():
            if hasattr(ProcessGroup, name):
                stack.enter_context(replacing(ProcessGroup, name, partial(announcing, position)))
        yield


def _is_announced() -> bool:
    if compat.in_backward():  # which all ranks have entered together, and in which none answers
        return True
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_ANNOUNCING_MODULES):
            return True
        frame = frame.f_back
    return False


def _describe(args: tuple[object, ...], position: int | None) -> str:
    """Only the counts of elements, since torch does not need equal shapes."""
    compared = args[position] if position is not None and position < len(args) else None
    tensors = [leaf for leaf in compat.tree_leaves(compared) if isinstance(leaf, Tensor)]
    if not tensors:
        return "no tensor of a fixed size"
    return f"{[tensor.numel() for tensor in tensors]} elements of {tensors[0].dtype}"
