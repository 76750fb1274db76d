"""What is patched while a loop has a model. `tests/trainer/private_names.py` lists every patch, with its reason."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from lightning.fabric.plugins import Precision
from lightning.fabric.wrappers import _FabricModule, _FabricOptimizer
from torch import Tensor

from lightning_shard.comm.channel import Channel
from lightning_shard.nn.patching import replacing
from lightning_shard.scoring.tensor import LAZY_CLASSES
from lightning_shard.trainer import patches, torch_patches
from lightning_shard.trainer.precision import unscale_and_agree

_Register = Callable[[_FabricModule, Tensor], Tensor]


@contextmanager
def installed(precision: Precision, channel: Channel) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch_patches.hiding_from_compiler())
        stack.enter_context(torch_patches.passing_whole_tables())
        stack.enter_context(replacing(_FabricModule, "_register_backward_hook", _skipping_lazy_tensors))
        stack.enter_context(patch.object(_FabricOptimizer, "zero_grad", _zero_grad, create=True))
        scaler = getattr(precision, "scaler", None)
        if scaler is not None:
            stack.enter_context(patches.around(scaler, "_unscale_grads_", partial(unscale_and_agree, channel)))
        yield


def _skipping_lazy_tensors(register: _Register) -> _Register:
    """Fabric puts a hook on each output of a model, which would build lazy scores and stay on a table's `weight`."""

    def register_unless_lazy(module: _FabricModule, tensor: Tensor) -> Tensor:
        if isinstance(tensor, LAZY_CLASSES):
            return tensor
        return register(module, tensor)

    return register_unless_lazy


def _zero_grad(wrapper: _FabricOptimizer, *args: bool, **kwargs: bool) -> None:
    """The wrapper inherits the method of the optimizer's class, and would miss the adapter's on the object."""
    wrapper.optimizer.zero_grad(*args, **kwargs)
