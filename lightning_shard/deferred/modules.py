"""Giving modules deferred weights, and turning those into recipes or values when a run takes the model over."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.deferred.ordinary import replace_contents
from lightning_shard.deferred.recipes import Recipe, Step
from lightning_shard.deferred.storage import META, UnbuiltStorage, extent
from lightning_shard.deferred.tensor import Deferred
from lightning_shard.plan.options import parse_init

_CPU = torch.device("cpu")


def recording_truncated_normal(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def truncated_normal(
        tensor: Tensor, mean: float, std: float, a: float, b: float, generator: torch.Generator | None = None
    ) -> Tensor:
        if isinstance(tensor, Deferred):
            if tensor.record("trunc_normal_", (mean, std, a, b), {"generator": generator}):
                return tensor
            tensor.make_ordinary("`trunc_normal_`")
        elif tensor.is_meta:  # which torch leaves alone
            torch.autograd.graph.increment_version(tensor)
        return stock(tensor, mean, std, a, b, generator=generator)

    return truncated_normal


def counting_meta_writes(_: Any) -> property:
    """`Parameter.data`, through which writes to a meta parameter show in its version, as others do."""

    def get(parameter: nn.Parameter) -> Tensor:
        if type(parameter) is nn.Parameter and parameter.is_meta:
            return parameter.detach()
        return Tensor.data.__get__(parameter)  # type: ignore[attr-defined]

    def assign(parameter: nn.Parameter, value: Tensor) -> None:
        Tensor.data.__set__(parameter, value)  # type: ignore[attr-defined]

    return property(get, assign)


def deferring_constructor(init: Callable[..., None], draws: bool = True) -> Callable[..., None]:
    """The `__init__` of a table that gets a deferred weight. `deferring_tables` explains `draws`."""
    signature = inspect.signature(init)

    @wraps(init)
    def build(*args: Any, **kwargs: Any) -> None:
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
            _note_meta(recipe, given["self"])

    return build


def swap_data(parameter: Tensor, value: Tensor) -> None:
    """Give a meta or deferred parameter other data, where assigning to `.data` cannot. The object stays the same."""
    if isinstance(parameter, Deferred) and parameter.unbuilt_storage.values is None:
        parameter.unbuilt_storage.placed.append(extent(parameter))
    replace_contents(parameter, nn.Parameter(value, parameter.requires_grad))


def recipe_of(module: nn.Embedding | nn.EmbeddingBag) -> Recipe | None:
    """How to build a meta or deferred table, or None if it has values. Call it under `recording_initializers`."""
    weight = module.weight
    if weight.is_meta:
        _defer_meta_table(module)
    if not isinstance(weight, Deferred):
        return None
    recipe = weight.recipe
    if recipe is None:
        weight.make_ordinary("Keeping a view that is not a run of whole rows")
    return recipe


def _defer_meta_table(module: nn.Embedding | nn.EmbeddingBag) -> None:
    """A meta tensor keeps no values, but its version counts the writes to it. Its constructor explains some."""
    weight = module.weight
    writes = compat.version(weight)
    recipe = Recipe((weight.shape[0], weight.shape[1]))
    swap_data(weight, Deferred.of(recipe, weight.dtype, _CPU))
    before = compat.version(weight)
    module.reset_parameters()
    writes_of_a_reset = compat.version(weight) - before
    _note_meta(recipe, module)
    recipe.misses_a_write = writes > writes_of_a_reset * _resets_in_constructors(type(module))


def _resets_in_constructors(module_class: type) -> int:
    """A subclass's `__init__` may call `reset_parameters` again."""
    constructors = [inspect.unwrap(vars(cls)["__init__"]) for cls in module_class.__mro__ if "__init__" in vars(cls)]
    return sum("reset_parameters" in x.__code__.co_names for x in constructors if inspect.isfunction(x))


def _note_meta(recipe: Recipe, module: nn.Module) -> None:
    recipe.stands_for_meta = True
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return  # a keyed table's rows get their values with their keys
    reset = type(module).reset_parameters
    recipe.meta_initializer = f"`{getattr(reset, '__qualname__', 'reset_parameters')}`"
    if reset in (nn.Embedding.reset_parameters, nn.EmbeddingBag.reset_parameters):
        recipe.meta_initializer += ", which is normal(mean=0, std=1)"


def initializer(init: str | Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """The function that fills a block of rows in place, for a value of `TableOptions.init`."""
    if callable(init):
        return init
    name, arguments = parse_init(init)
    return partial(getattr(nn.init, f"{name}_"), **arguments)


def recipe_from(init: Callable[[Tensor], Any], shape: tuple[int, int], padding_idx: int | None) -> Recipe:
    """The recipe for a table's `init` option."""
    recipe = Recipe(shape)
    if getattr(getattr(init, "func", init), "__name__", "").startswith(("xavier", "kaiming")):
        init(Deferred.of(recipe, torch.float32, _CPU))  # these read the whole table's shape
    else:
        recipe.add(Step(init, range(shape[0])))
    if padding_idx is not None:
        recipe.add(Step("zero_", range(padding_idx, padding_idx + 1)))
    return recipe


def materialize(model: nn.Module, tables: Collection[Any] = ()) -> None:
    """Build whatever is still meta or deferred, on CPU, apart from the modules in `tables`."""
    weights = {id(table.weight) for table in tables}
    for name, module in reversed(list(model.named_modules())):  # a parent may reset its children's parameters
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if isinstance(tensor, Deferred) and id(tensor) not in weights:
                tensor.make_ordinary()
        if module not in tables:
            _build_meta_tensors(name, module, weights)


def _build_meta_tensors(name: str, module: nn.Module, weights: Collection[int]) -> None:
    """`weights` has the ids of the tables' weights, which are left as they are."""
    parameters = [parameter for parameter in module.parameters(recurse=False) if parameter.is_meta]
    buffers = [key for key, buffer in module.named_buffers(recurse=False) if buffer.is_meta]
    if not parameters and not buffers:
        return
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is None:
        raise ValueError(
            f"Module '{name}' has tensors on the meta device and no `reset_parameters` to initialise them. "
            "Build it on a real device; only the tables need to be meta."
        )
    for parameter in parameters:
        swap_data(parameter, torch.empty_like(parameter, device="cpu"))
    for key in buffers:
        setattr(module, key, torch.zeros_like(getattr(module, key), device="cpu"))
    recipes = [x.unbuilt_storage.recipe for x in module.parameters() if isinstance(x, Deferred)]
    of_meta_tables = [recipe for recipe in recipes if recipe.meta_initializer is not None]
    tied = {key: x for key, x in module._parameters.items() if x is not None and id(x) in weights}
    module._parameters.update({key: nn.Parameter(torch.empty(x.shape, device="meta")) for key, x in tied.items()})
    try:
        reset()  # a tied layer takes the table's values, and not the table its
    finally:
        module._parameters.update(tied)
    for recipe in of_meta_tables:
        if recipe.meta_initializer is None:  # the reset has written to the table
            recipe.meta_initializer = f"`{type(module).__name__}.reset_parameters`"


def restore(parameter: Tensor, recipe: Recipe) -> None:
    """Make a parameter deferred again."""
    swap_data(parameter, Deferred.of(recipe, parameter.dtype, _CPU))
