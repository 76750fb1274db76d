"""Giving tables' modules deferred weights, and taking their recipes when a run takes the model over."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import wraps

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.deferred import meta_writes
from lightning_shard.deferred.ordinary import replace_contents
from lightning_shard.deferred.recipes import Recipe
from lightning_shard.deferred.storage import META, UnbuiltStorage, extent
from lightning_shard.deferred.tensor import Deferred
from lightning_shard.store.table import TableModule

_CPU = torch.device("cpu")


def deferring_constructor(init: Callable[..., None], draws: bool = True) -> Callable[..., None]:
    """The `__init__` of a table that gets a deferred weight. `deferring_tables` explains `draws`."""
    signature = inspect.signature(init)

    @wraps(init)
    def build(*args: object, **kwargs: object) -> None:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        if given.get("_weight") is not None:
            init(*args, **kwargs)
            return
        # Torch checks the sizes, and says what the present defaults make of `dtype` and `device`.
        like = torch.empty((given["num_embeddings"], given["embedding_dim"]), dtype=given.get("dtype"), device=META)
        home = torch.empty(0, device=given.get("device")).device
        if not like.numel() or not like.is_floating_point():
            init(*args, **kwargs)
            return
        recipe = Recipe((like.shape[0], like.shape[1]))
        given["_weight"] = Deferred.whole(UnbuiltStorage(recipe, like.dtype, _CPU, home if draws else META))
        init(*bound.args, **bound.kwargs)
        given["self"].reset_parameters()
        if home == META:
            _mark_as_meta(recipe, given["self"])

    return build


def swap_data(parameter: Tensor, value: Tensor) -> None:
    """Give a meta or deferred parameter other data, where assigning to `.data` cannot. The object stays the same."""
    if isinstance(parameter, Deferred) and parameter.unbuilt_storage.values is None:
        parameter.unbuilt_storage.placed.append(extent(parameter))
    replace_contents(parameter, nn.Parameter(value, parameter.requires_grad))


def restore(parameter: Tensor, recipe: Recipe) -> None:
    """Make a parameter deferred again."""
    swap_data(parameter, Deferred.of(recipe, parameter.dtype, _CPU))


def recipe_of(module: TableModule) -> Recipe | None:
    """How to build a meta or deferred table, or None if it has values. Call it under `recording_initializers`."""
    defer_meta_tables([module])
    weight = module.weight
    if not isinstance(weight, Deferred):
        return None
    recipe = weight.recipe
    if recipe is None:
        weight.make_ordinary("Keeping a view that is not a run of whole rows")
    return recipe


def defer_meta_tables(modules: Iterable[TableModule]) -> None:
    """Replace each meta weight by a deferred one, which records the module's `reset_parameters`."""
    # Of modules that share a weight, the one that initialised it goes first. The others then find it deferred.
    for module in sorted(modules, key=lambda module: meta_writes.writes_since_reset(module) is None):
        weight = module.weight
        if weight.is_meta:
            missed_writes = _count_missed_writes(module)
            recipe = Recipe((weight.shape[0], weight.shape[1]))
            swap_data(weight, Deferred.of(recipe, weight.dtype, _CPU))
            module.reset_parameters()
            _mark_as_meta(recipe, module)
            recipe.missed_writes = missed_writes
        meta_writes.stop_watching(module)


def _count_missed_writes(module: TableModule) -> int:
    """See Note [Writes to meta tables are counted]."""
    writes = meta_writes.writes_since_reset(module)
    if writes is not None:
        return writes
    if isinstance(module, TableModule):  # whatever gave it this weight is unknown, and may have initialised it
        return 1
    return compat.version(module.weight)  # a keyed table's constructor writes nothing


def _mark_as_meta(recipe: Recipe, module: nn.Module) -> None:
    recipe.stands_for_meta = True
    if not isinstance(module, TableModule):
        return  # a keyed table's rows get their values with their keys
    reset = type(module).reset_parameters
    recipe.meta_initializer = f"`{getattr(reset, '__qualname__', 'reset_parameters')}`"
    if reset in (nn.Embedding.reset_parameters, nn.EmbeddingBag.reset_parameters):
        recipe.meta_initializer += ", which is normal(mean=0, std=1)"
