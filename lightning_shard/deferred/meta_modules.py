"""Giving values to a model's meta and deferred tensors, other than the weights of sharded tables."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_shard.deferred import library_modules
from lightning_shard.deferred.modules import swap_data
from lightning_shard.deferred.tensor import Deferred


def materialize(
    model: nn.Module, tables: Collection[nn.Module] = (), on_built: Callable[[nn.Module], None] | None = None
) -> None:
    """Build whatever is still meta or deferred, on CPU, apart from the modules in `tables`.

    `on_built` is called for every module, once it and all that is inside it have their values.
    """
    table_weights = {id(table.weight) for table in tables}
    initializers = library_modules.initializers_of(model)
    for name, module in reversed(list(model.named_modules())):  # a parent may reset its children's parameters
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if isinstance(tensor, Deferred) and id(tensor) not in table_weights:
                tensor.make_ordinary()
        if module in tables and module in initializers:
            initializers[module]()
            module.weight.unbuilt_storage.recipe.meta_initializer = "the model's `_init_weights`"
        elif module not in tables:
            _build_meta_tensors(name, module, table_weights, initializers.get(module))
        if on_built is not None:
            on_built(module)


def _build_meta_tensors(
    name: str, module: nn.Module, table_weights: Collection[int], initializer: Callable[[], None] | None
) -> None:
    """`table_weights` has the `id` of each weight that stays unbuilt. A library's `initializer` follows the reset."""
    parameters = [parameter for parameter in module.parameters(recurse=False) if parameter.is_meta]
    buffers = [key for key, buffer in module.named_buffers(recurse=False) if buffer.is_meta]
    resets = [] if initializer is None else [initializer]
    if parameters or buffers:
        own_reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if own_reset is not None:
            resets.insert(0, own_reset)
        if not resets:
            raise ValueError(
                f"Module '{name}' has tensors on the meta device and no `reset_parameters` to initialise them. "
                "Build it on a real device; only the tables need to be meta."
            )
    if not resets:
        return
    for parameter in parameters:
        swap_data(parameter, torch.zeros_like(parameter, device="cpu"))
    for key in buffers:
        setattr(module, key, torch.zeros_like(getattr(module, key), device="cpu"))

    recipes = [weight.unbuilt_storage.recipe for weight in module.parameters() if isinstance(weight, Deferred)]
    of_meta_tables = [recipe for recipe in recipes if recipe.meta_initializer is not None]
    with _without_tied_weights(module, table_weights):
        for reset in resets:
            reset()
    for recipe in of_meta_tables:
        if recipe.meta_initializer is None:  # the reset has written to the table
            recipe.meta_initializer = f"`{type(module).__name__}.reset_parameters`"


@contextmanager
def _without_tied_weights(module: nn.Module, table_weights: Collection[int]) -> Iterator[None]:
    """A layer that is tied to a table takes the table's values, so its own reset must not reach them."""
    tied = {key: weight for key, weight in module.named_parameters(recurse=False) if id(weight) in table_weights}
    for key, weight in tied.items():
        module._parameters[key] = nn.Parameter(torch.empty(weight.shape, device="meta"))
    try:
        yield
    finally:
        module._parameters.update(tied)
