"""One recorded write to some rows of a table that has no values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.init import trunc_normal_  # bound here, since libraries replace `nn.init`'s functions while they build

from lightning_shard.deferred.draws import DrawStart

RANDOM_FILLS = {"normal_", "uniform_", "trunc_normal_"}
_OVERWRITES = RANDOM_FILLS | {"fill_", "zero_"}
ELEMENT_WISE = _OVERWRITES | {"mul_", "div_", "add_", "sub_", "clamp_", "erfinv_"}

Initializer = Callable[..., object]  # fills a block of rows in place, or returns its values


@dataclass(eq=False)
class Stream:
    """The random numbers of consecutive steps. The first table that needs them sets the seed."""

    seed: int | None = None


_DEFAULT_STREAM = Stream(0)  # until `Recipe.add` gives the step its recipe's


@dataclass(frozen=True, eq=False)
class Copy:
    """Rows of another table, as they were when they were copied."""

    shape: tuple[int, int]  # of that table
    steps: Sequence[Step]
    compute_dtype: torch.dtype | None  # see `Recipe.dtype`
    dtype: torch.dtype
    first_row: int


@dataclass(frozen=True, eq=False)
class Step:
    action: str | Copy | Initializer  # a name in `ELEMENT_WISE`, a copy, or the user's `init`
    rows: range
    args: tuple[Any, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)
    stream: Stream = _DEFAULT_STREAM
    exact: DrawStart | None = None  # if set, the step repeats torch's own draw and does not use its stream

    @property
    def rejects_samples(self) -> bool:
        return self.action == "trunc_normal_"

    @property
    def overwrites(self) -> bool:
        """Whether its rows' earlier values are known not to matter."""
        if isinstance(self.action, str):
            return self.action in _OVERWRITES
        return isinstance(self.action, Copy)

    @property
    def needs_seed(self) -> bool:
        may_be_random = callable(self.action) or self.action in RANDOM_FILLS
        return may_be_random and self.exact is None and self.stream.seed is None

    @property
    def is_thread_safe(self) -> bool:
        """Whether blocks can be computed at once and in any order, each with a generator of its own."""
        if callable(self.action):
            return _takes_generator(self.action)
        return self.exact is None

    def apply(self, block: Tensor, generator: torch.Generator | None = None) -> None:
        action = self.action
        assert not isinstance(action, Copy)
        if action == "trunc_normal_":
            mean, std, lowest, highest = self.args
            trunc_normal_(block, mean, std, lowest, highest, generator=generator)
        elif isinstance(action, str) and action in RANDOM_FILLS:
            getattr(block, action)(*self.args, **self.kwargs, generator=generator)
        elif isinstance(action, str):
            getattr(block, action)(*self.args, **self.kwargs)
        elif _takes_generator(action):
            action(block, generator=generator)
        else:
            result = action(block)
            if isinstance(result, Tensor) and result.shape == block.shape:
                block.copy_(result)


def with_copied_steps(steps: Sequence[Step]) -> list[Step]:
    """The steps, and before each copy, those of the table that it copies."""
    found = []
    for step in steps:
        if isinstance(step.action, Copy):
            found += with_copied_steps(step.action.steps)
        found.append(step)
    return found


def _takes_generator(init: Initializer) -> bool:
    """Whether it is one of torch's random initialisers, or a `partial` of one, and has no generator yet."""
    function = getattr(init, "func", init)
    is_random = function in (nn.init.normal_, nn.init.uniform_, nn.init.trunc_normal_)
    return is_random and "generator" not in getattr(init, "keywords", ())
