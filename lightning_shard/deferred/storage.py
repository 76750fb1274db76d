"""The memory that a deferred table and its views share: a recipe at first, and values once something needs them."""

from __future__ import annotations

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import psutil
import torch
from torch import Tensor

from lightning_shard.deferred import draws
from lightning_shard.deferred.recipes import Recipe
from lightning_shard.deferred.steps import RANDOM_FILLS, Copy, Step, Stream
from lightning_shard.plan.placement import overlap

META = torch.device("meta")
_MOST_COPIES = 16  # in a recipe. Each replays its source, and copies within one table double the count
_MOST_EXACT_STEPS = 1024  # each keeps 5 KB of a generator's state
_ADVICE = "Use element-wise initialisers, or the table's `init` option."


def extent(view: Tensor) -> range:
    """From the first to the last element of its storage that a tensor uses."""
    if not view.numel():
        return range(0)
    first = int(view.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return range(first, last + 1)


@dataclass(eq=False)
class UnbuiltStorage:
    recipe: Recipe
    dtype: torch.dtype
    device: torch.device
    home: torch.device = META  # where plain torch would have built it, and so whose generator it draws from
    values: Tensor | None = None  # once they are built, the recipe is no longer used
    placed: list[range] = field(default_factory=list)  # the elements that have moved into shards

    def __post_init__(self) -> None:
        if self.draws_exactly:
            self.recipe.dtype = self.dtype

    @property
    def nbytes(self) -> int:
        return self.recipe.shape[0] * self.recipe.shape[1] * self.dtype.itemsize

    @property
    def draws_exactly(self) -> bool:
        """See Note [Exact draws]."""
        return self.home != META and self.nbytes <= draws.LARGEST_DRAW

    def copy(self) -> UnbuiltStorage:
        return replace(self, recipe=self.recipe.copy(), placed=list(self.placed))

    def rows_of(self, view: Tensor) -> range | None:
        """The rows that a view covers, if it covers whole rows, in order."""
        elements = extent(view)
        width = self.recipe.shape[1]
        if not view.is_contiguous() or not elements or elements.start % width or elements.stop % width:
            return None
        return range(elements.start // width, elements.stop // width)

    def record(self, step: Step, generator: torch.Generator | None = None) -> bool:
        """False if the step has to be computed instead."""
        if self.draws_exactly and len(self.recipe.steps) >= _MOST_EXACT_STEPS:
            return False
        # Torch refuses bad arguments now, and not when the table is filled.
        step.apply(torch.zeros(1, dtype=self.dtype, device="cpu"), torch.Generator())
        if step.action in RANDOM_FILLS and self.draws_exactly:
            generator = generator or draws.default_generator(self.home)
            if generator is not None:
                step = replace(step, exact=draws.DrawStart.of(generator))
                count = len(step.rows) * self.recipe.shape[1]
                draws.skip_draw(step.apply, count, self.dtype, generator, step.rejects_samples)
        self.recipe.add(step)
        return True

    def record_copy(self, rows: range, source: UnbuiltStorage, first_row: int) -> bool:
        """False if the copy has to be computed instead."""
        steps = [*self.recipe.all_steps(), *source.recipe.all_steps()]
        if sum(isinstance(step.action, Copy) for step in steps) >= _MOST_COPIES:
            return False
        self.recipe.add(Step(source.recipe.as_source(source.dtype, first_row), rows))
        return True

    def recipe_for(self, rows: range, dtype: torch.dtype) -> Recipe:
        """A recipe of its own for some of the rows, cast to `dtype`."""
        recipe = self.recipe.copy()
        if len(rows) == recipe.shape[0] and dtype == self.dtype:
            return recipe
        step = Step(recipe.as_source(self.dtype, rows.start), range(len(rows)))
        return replace(recipe, shape=(len(rows), recipe.shape[1]), steps=[step], dtype=None, stream=Stream())

    def check_not_placed(self, view: Tensor) -> None:
        if any(overlap(elements, extent(view)) for elements in self.placed):
            raise RuntimeError(
                f"This tensor is a view of a {self.recipe.shape} table's weight that was taken before the table was "
                "sharded, so it cannot follow the table. Take it from the module's `weight` when you need it or, for "
                "the initial values, keep `weight.detach().clone()`."
            )

    def build(self, cause: str | None = None) -> Tensor:
        """The values. `cause` names the user's operation that needs them, for a warning."""
        if self.values is not None:
            return self.values
        if self.nbytes > draws.LARGEST_DRAW and self.nbytes > psutil.virtual_memory().available:
            raise MemoryError(
                f"{cause or 'The model'} needs a {self.recipe.shape} table whole, and its {self.nbytes:,} bytes do not "
                f"fit in host memory. {_ADVICE}"
            )
        if cause is not None:
            warnings.warn(
                f"{cause} on the weight of a {self.recipe.shape} table cannot be replayed block by block, so the table "
                f"is built whole in host memory. {_ADVICE}",
                stacklevel=2,
            )
        if self.recipe.needs_seed:
            self.recipe.seeded(int(torch.randint(2**31, (), device="cpu")))
        with ThreadPoolExecutor(1) as pool:  # a new thread has none of the caller's modes, such as `inference_mode`
            self.values = pool.submit(self._replay).result()
        return self.values

    def _replay(self) -> Tensor:
        rows, cols = self.recipe.shape
        values = torch.empty(rows, cols, dtype=self.dtype, device=self.device)
        with torch.cuda.device(self.home if self.home.type == "cuda" else -1):  # -1 changes nothing
            self.recipe.read_into(values, range(rows), range(cols))
        return values
