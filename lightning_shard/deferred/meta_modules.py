"""Giving values to a model's meta and deferred tensors, other than the weights of sharded tables."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from lightning_shard.deferred.modules import swap_data
from lightning_shard.deferred.tensor import Deferred


def materialize(model: nn.Module, tables: Collection[nn.Module] = ()) -> None:
    """Build whatever is still meta or deferred, on CPU, apart from the modules in `tables`."""
    table_weights = {id(table.weight) for table in tables}
    for name, module in reversed(list(model.named_modules())):  # a parent may reset its children's parameters
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if isinstance(tensor, Deferred) and id(tensor) not in table_weights:
                tensor.make_ordinary()
        initializer = _transformers_initializer(model, name)
        if module not in tables or initializer is not None:  # a table of Gemma's has a scale, as a buffer
            _build_meta_tensors(name, module, table_weights, initializer)


def _transformers_initializer(model: nn.Module, name: str) -> Callable[[], object] | None:
    """How the nearest transformers model around a module initialises it. Since release 5, that includes its buffers."""
    module = model.get_submodule(name)
    path = name.split(".")
    for depth in range(len(path), -1, -1):
        outer = model.get_submodule(".".join(path[:depth]))
        if "all_tied_weights_keys" in vars(outer):
            return partial(outer._init_weights, module)  # type: ignore[arg-type]
    return None


def _build_meta_tensors(
    name: str, module: nn.Module, table_weights: Collection[int], initializer: Callable[[], object] | None
) -> None:
    """`table_weights` has the `id` of each weight that stays unbuilt."""
    parameters = [parameter for parameter in module.parameters(recurse=False) if parameter.is_meta]
    buffers = [key for key, buffer in module.named_buffers(recurse=False) if buffer.is_meta]
    if not parameters and not buffers:
        return
    resets = _reset_methods(name, module, initializer)
    for parameter in parameters:
        swap_data(parameter, torch.empty_like(parameter, device="cpu"))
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


def _reset_methods(name: str, module: nn.Module, initializer: Callable[[], object] | None) -> list[Callable]:
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    resets = [method for method in (reset, initializer) if method is not None]
    if not resets:
        raise ValueError(
            f"Module '{name}' has tensors on the meta device and no `reset_parameters` to initialise them. "
            "Build it on a real device; only the tables need to be meta."
        )
    return resets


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
