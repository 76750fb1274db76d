"""The record of what was done to a table that has no values, from which any rank can compute any rectangle of it.

Note [Initial values by row block]
Each rank replays the record for the blocks of rows that its shard touches, at full width. So no rank holds the whole
table, and every plan gives the same values. A random step either repeats torch's own draw (see Note [Exact draws]) or,
in a large or meta table, draws from a seed that depends only on the table and the block.

That seed belongs to a `Stream`. A copy of a weight shares the streams of the steps recorded so far, and so gets the
same values. Its own later steps draw from a new stream, and so do either weight's once it has been overwritten.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.init import trunc_normal_  # bound here, since libraries replace `nn.init`'s functions while they build

from lightning_shard.deferred import draws
from lightning_shard.plan.placement import overlap

_BLOCK_VALUES = 1 << 18
RANDOM_FILLS = {"normal_", "uniform_", "trunc_normal_"}
_OVERWRITES = RANDOM_FILLS | {"fill_", "zero_"}
ELEMENT_WISE = _OVERWRITES | {"mul_", "div_", "add_", "sub_", "clamp_", "erfinv_"}


@dataclass(eq=False)
class Stream:
    """The random numbers of consecutive steps. The first table that needs them sets the seed."""

    seed: int | None = None


@dataclass(frozen=True, eq=False)
class Copy:
    """Rows of another table, as they were when they were copied."""

    recipe: Recipe
    dtype: torch.dtype
    first_row: int


class Step(NamedTuple):
    action: str | Copy | Callable[[Tensor], Any]  # a name in `ELEMENT_WISE`, a copy, or the user's `init`
    rows: range
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    stream: Stream = Stream(0)
    exact: draws.DrawStart | None = None  # if set, the step does not use its stream

    @property
    def rejects_samples(self) -> bool:
        return self.action == "trunc_normal_"

    @property
    def uses_stream(self) -> bool:
        return self.exact is None and (callable(self.action) or self.action in RANDOM_FILLS)

    def apply(self, block: Tensor, generator: torch.Generator | None = None) -> None:
        assert not isinstance(self.action, Copy)
        if self.action == "trunc_normal_":
            trunc_normal_(block, *self.args, generator=generator)  # type: ignore[misc]
        elif self.action in ("normal_", "uniform_"):
            getattr(block, self.action)(*self.args, **self.kwargs, generator=generator)
        elif isinstance(self.action, str):
            getattr(block, self.action)(*self.args, **self.kwargs)
        elif _is_stock(self.action):
            self.action(block, generator=generator)  # type: ignore[call-arg]
        elif isinstance(result := self.action(block), Tensor) and result.shape == block.shape:
            block.copy_(result)


@dataclass
class Recipe:
    shape: tuple[int, int]
    steps: list[Step] = field(default_factory=list)
    dtype: torch.dtype | None = None  # of the arithmetic. Unset, float32, or float64 for a float64 target
    stream: Stream = field(default_factory=Stream)  # for the steps to come
    stands_for_meta: bool = False  # the table was asked for on the meta device, and has only its module's own values
    misses_a_write: bool = False  # and the meta tensor was written to, which these steps do not repeat
    meta_initializer: str | None = None  # what gave a meta table these steps, for the log

    def add(self, step: Step) -> None:
        overwrites = isinstance(step.action, Copy) or (isinstance(step.action, str) and step.action in _OVERWRITES)
        if overwrites and len(step.rows) == self.shape[0]:
            self.steps, self.stream = [], Stream()
        self.steps.append(step._replace(stream=self.stream))
        self.stands_for_meta = self.misses_a_write = False
        self.meta_initializer = None

    def copy(self) -> Recipe:
        return replace(self, steps=list(self.steps), stream=Stream())

    def all_steps(self) -> Iterator[Step]:
        """Those of the tables that it copies too."""
        for step in self.steps:
            if isinstance(step.action, Copy):
                yield from step.action.recipe.all_steps()
            yield step

    @property
    def needs_seed(self) -> bool:
        return any(step.uses_stream and step.stream.seed is None for step in self.all_steps())

    def seeded(self, seed: int, name: str = "") -> Recipe:
        """Seed the streams that no copy of this recipe has seeded."""
        unseeded = [step.stream for step in self.all_steps() if step.uses_stream and step.stream.seed is None]
        for index, stream in enumerate(dict.fromkeys(unseeded)):
            stream.seed = seed + zlib.crc32(name.encode() + b"/" * index)
        return self

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        replay = _Replay(self, target.dtype)
        is_inference = torch.is_inference_mode_enabled()  # which, like `no_grad`, is per thread

        def fill(index: int, generator: torch.Generator | None = None) -> None:
            with torch.inference_mode(is_inference), torch.no_grad():
                replay.read_block_into(target, rows, cols, index, generator or torch.Generator())

        blocks = replay.blocks(rows)
        threads = min(torch.get_num_threads(), len(blocks))
        if threads > 1 and all(map(_suits_threads, self.all_steps())):
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(fill, blocks))  # torch draws a tensor's random values on one thread
        elif any(callable(step.action) for step in self.steps):
            with torch.random.fork_rng(devices=[]):  # a function of the user's draws from the default generator
                for index in blocks:
                    fill(index, torch.default_generator)
        else:
            for index in blocks:
                fill(index)


def _is_stock(init: Callable[..., Any]) -> bool:
    """Whether it is one of torch's random initialisers, which can be given a generator."""
    is_random = getattr(init, "func", init) in (nn.init.normal_, nn.init.uniform_, nn.init.trunc_normal_)
    return is_random and "generator" not in getattr(init, "keywords", ())


def _suits_threads(step: Step) -> bool:
    if callable(step.action):
        return _is_stock(step.action)
    return step.exact is None


class _Replay:
    """One pass over a recipe's blocks of rows. If it has exact draws, the blocks must be read in ascending order."""

    def __init__(self, recipe: Recipe, target_dtype: torch.dtype) -> None:
        self._recipe = recipe
        self._dtype = recipe.dtype or torch.promote_types(target_dtype, torch.float32)
        self._height = max(1, _BLOCK_VALUES // recipe.shape[1])
        self._last: tuple[int, Tensor] | None = None  # two blocks of a shifted copy need the same block of its source
        self._sources: dict[int, _Replay] = {}  # by the step's position
        self._draws: dict[int, Callable[[Tensor, int], None]] = {}
        for position, step in enumerate(recipe.steps):
            if isinstance(step.action, Copy):
                self._sources[position] = _Replay(step.action.recipe, step.action.dtype)
            elif step.exact is not None:
                count = len(step.rows) * recipe.shape[1]
                self._draws[position] = draws.replayer(step.apply, count, self._dtype, step.exact, step.rejects_samples)

    def blocks(self, rows: range) -> range:
        return range(rows.start // self._height, -(-rows.stop // self._height))

    def read_block_into(self, target: Tensor, rows: range, cols: range, index: int, generator: torch.Generator) -> None:
        """Fill the part of `target`, which holds `rows` and `cols`, that lies in one block."""
        span = overlap(range(index * self._height, (index + 1) * self._height), range(self._recipe.shape[0]))
        last = self._last
        if last is None or last[0] != index:
            last = self._last = index, self._compute(span, index, generator)
        part = overlap(rows, span)
        wanted = last[1][part.start - span.start : part.stop - span.start, cols.start : cols.stop]
        target[part.start - rows.start : part.stop - rows.start] = wanted

    def _compute(self, span: range, index: int, generator: torch.Generator) -> Tensor:
        width, stream = self._recipe.shape[1], None
        block = torch.zeros(len(span), width, dtype=self._dtype, device="cpu")
        for position, step in enumerate(self._recipe.steps):
            if step.stream is not stream:
                stream = step.stream
                generator.manual_seed(((stream.seed or 0) + index) % 2**32)
            part = overlap(step.rows, span)
            if not part:
                continue
            values = block[part.start - span.start : part.stop - span.start]
            skipped = part.start - step.rows.start
            if isinstance(step.action, Copy):
                first = step.action.first_row + skipped
                values.copy_(self._sources[position].read(range(first, first + len(part)), step.action.dtype))
            elif step.exact is not None:
                self._draws[position](values, skipped * width)
            else:
                step.apply(values, generator)
        return block

    def read(self, rows: range, dtype: torch.dtype) -> Tensor:
        cols = range(self._recipe.shape[1])
        values = torch.empty(len(rows), len(cols), dtype=dtype, device="cpu")
        for index in self.blocks(rows):
            self.read_block_into(values, rows, cols, index, torch.Generator())
        return values
