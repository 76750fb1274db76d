"""Recording initialisers: a table's `init` option, and torch's `trunc_normal_`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from lightning_shard.deferred.recipes import Recipe
from lightning_shard.deferred.steps import Initializer, Step
from lightning_shard.deferred.tensor import Deferred
from lightning_shard.plan.options import parse_init


def initializer(init: str | Initializer) -> Initializer:
    """The function that fills a block of rows in place, for a value of `TableOptions.init`."""
    if callable(init):
        return init
    name, arguments = parse_init(init)
    return partial(getattr(nn.init, f"{name}_"), **arguments)


def recipe_from(init: Initializer, shape: tuple[int, int], padding_idx: int | None) -> Recipe:
    """The recipe for a table's `init` option."""
    recipe = Recipe(shape)
    function = getattr(init, "func", init)  # of a `partial`
    needs_whole_shape = getattr(function, "__name__", "").startswith(("xavier", "kaiming"))
    if needs_whole_shape:
        init(Deferred.of(recipe, torch.float32, torch.device("cpu")))
    else:
        recipe.add(Step(init, range(shape[0])))
    if padding_idx is not None:
        recipe.add(Step("zero_", range(padding_idx, padding_idx + 1)))
    return recipe


def recording_truncated_normal(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap the function behind `trunc_normal_`, so that a deferred tensor records it as one step."""

    def truncated_normal(
        tensor: Tensor, mean: float, std: float, a: float, b: float, generator: torch.Generator | None = None
    ) -> Tensor:
        if isinstance(tensor, Deferred):
            if tensor.unbuilt_view.record("trunc_normal_", (mean, std, a, b), {"generator": generator}):
                return tensor
            tensor.make_ordinary("`trunc_normal_`")
        return stock(tensor, mean, std, a, b, generator=generator)

    return truncated_normal
