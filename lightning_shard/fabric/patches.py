"""What is patched during a loop's run. `tests/trainer/private_names.py` lists every patch, with its reason."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from lightning.fabric.plugins import Precision
from lightning.fabric.wrappers import _FabricModule, _FabricOptimizer
from torch import Tensor, nn

from lightning_shard.comm.channel import Channel
from lightning_shard.fsdp.internals import leaving_out
from lightning_shard.kinds import is_table
from lightning_shard.nn.patching import replacing
from lightning_shard.scoring.tensor import LAZY_CLASSES
from lightning_shard.trainer import patches, torch_patches
from lightning_shard.trainer.precision import unscale_and_agree

_TAKEN = "_taken_by_fsdp"  # an attribute of a parameter

_Register = Callable[[_FabricModule, Tensor], Tensor]


@contextmanager
def installed(precision: Precision, channel: Channel) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch_patches.hiding_from_compiler())
        stack.enter_context(torch_patches.passing_whole_tables())
        stack.enter_context(replacing(_FabricModule, "_register_backward_hook", _skipping_lazy_tensors))
        if "zero_grad" not in vars(_FabricOptimizer):
            _FabricOptimizer.zero_grad = _zero_grad  # type: ignore[attr-defined]
            stack.callback(delattr, _FabricOptimizer, "zero_grad")
        scaler = getattr(precision, "scaler", None)
        if scaler is not None:
            stack.enter_context(patches.around(scaler, "_unscale_grads_", partial(unscale_and_agree, channel)))
        yield


def leaving_tables_to_us() -> AbstractContextManager[None]:
    """From the launch on, since a loop calls `fully_shard` before the strategy has seen its model."""

    def choose(taken: list[nn.Module]) -> tuple[Collection[nn.Module], Collection[Tensor]]:
        tables = {module for root in taken for module in root.modules() if is_table(module)}
        weights = {parameter for table in tables for parameter in table.parameters(recurse=False)}
        for module in taken:
            for parameter in set(module.parameters(recurse=False)) - weights:
                vars(parameter)[_TAKEN] = True
        return tables, weights

    return leaving_out(choose)


def refuse_taken_tables(model: nn.Module) -> None:
    """`fully_shard` of a tied head alone cannot tell that it has a table's weight, and unties the two."""
    for name, module in model.named_modules():
        if is_table(module) and any(_TAKEN in vars(weight) for weight in module.parameters(recurse=False)):
            raise ValueError(
                f"`fully_shard` has taken the weight of table '{name}' from a layer that was tied to it. Leave that "
                "layer out, or pass `ignored_params=set(lightning_shard.table_parameters(model))`."
            )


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
