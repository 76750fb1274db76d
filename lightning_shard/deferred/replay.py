"""Computing a recipe's values, one block of rows at a time. See Note [Initial values by row block]."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_shard.deferred import draws
from lightning_shard.deferred.steps import Copy, Step
from lightning_shard.plan.placement import overlap

_BLOCK_VALUES = 1 << 18


class Replay:
    """One pass over a table's blocks of rows. If it has exact draws, the blocks must be read in ascending order."""

    def __init__(
        self, shape: tuple[int, int], steps: Sequence[Step], dtype: torch.dtype | None, target_dtype: torch.dtype
    ) -> None:
        self._num_rows, self._width = shape
        self._steps = steps
        self._dtype = dtype or torch.promote_types(target_dtype, torch.float32)
        self._block_rows = max(1, _BLOCK_VALUES // self._width)
        self._latest: tuple[int, Tensor] | None = None  # two blocks of a shifted copy need the same block of its source
        # Both are by the step's position.
        self._sources: dict[int, Replay] = {}
        self._exact_draws: dict[int, Callable[[Tensor, int], None]] = {}
        for position, step in enumerate(steps):
            if isinstance(step.action, Copy):
                copy = step.action
                self._sources[position] = Replay(copy.shape, copy.steps, copy.compute_dtype, copy.dtype)
            elif step.exact is not None:
                count = len(step.rows) * self._width
                draw = draws.replayer(step.apply, count, self._dtype, step.exact, step.rejects_samples)
                self._exact_draws[position] = draw

    def blocks(self, rows: range) -> range:
        """The indices of the blocks that have any of these rows."""
        return range(rows.start // self._block_rows, (rows.stop + self._block_rows - 1) // self._block_rows)

    def read_block_into(self, target: Tensor, rows: range, cols: range, index: int, generator: torch.Generator) -> None:
        """Fill the part of `target`, which holds `rows` and `cols`, that lies in one block."""
        first = index * self._block_rows
        span = range(first, min(first + self._block_rows, self._num_rows))
        latest = self._latest  # read once, since other threads replace it
        if latest is None or latest[0] != index:
            latest = self._latest = (index, self._compute(span, index, generator))
        _, block = latest
        part = overlap(rows, span)
        target[_relative(part, rows)] = block[_relative(part, span), cols.start : cols.stop]

    def _compute(self, span: range, index: int, generator: torch.Generator) -> Tensor:
        """[len(span), width]: the block with this index."""
        block = torch.zeros(len(span), self._width, dtype=self._dtype, device="cpu")
        stream = None
        for position, step in enumerate(self._steps):
            if step.stream is not stream:
                stream = step.stream
                generator.manual_seed(((stream.seed or 0) + index) % 2**32)
            part = overlap(step.rows, span)
            if not part:
                continue
            values = block[_relative(part, span)]
            skipped_rows = part.start - step.rows.start
            if isinstance(step.action, Copy):
                first = step.action.first_row + skipped_rows
                values.copy_(self._sources[position]._read(range(first, first + len(part)), step.action.dtype))
            elif step.exact is not None:
                self._exact_draws[position](values, skipped_rows * self._width)
            else:
                step.apply(values, generator)
        return block

    def _read(self, rows: range, dtype: torch.dtype) -> Tensor:
        values = torch.empty(len(rows), self._width, dtype=dtype, device="cpu")
        for index in self.blocks(rows):
            self.read_block_into(values, rows, range(self._width), index, torch.Generator())
        return values


def _relative(part: range, whole: range) -> slice:
    """Where `part` lies in a tensor that holds the rows `whole`."""
    return slice(part.start - whole.start, part.stop - whole.start)
