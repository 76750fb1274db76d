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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_shard.deferred.replay import Replay
from lightning_shard.deferred.steps import Copy, Step, Stream, with_copied_steps


@dataclass
class Recipe:
    shape: tuple[int, int]
    steps: list[Step] = field(default_factory=list)
    dtype: torch.dtype | None = None  # of the arithmetic. If None: float32, or float64 for a float64 target
    stream: Stream = field(default_factory=Stream)  # for the steps to come

    # For a table that was asked for on the meta device.
    stands_for_meta: bool = False  # the steps are only those of its module's `reset_parameters`
    meta_initializer: str | None = None  # what gave it these steps, for the log
    missed_writes: int = 0  # to the meta tensor, which no step repeats. See Note [Writes to meta tables are counted]

    @property
    def misses_a_write(self) -> bool:
        return self.missed_writes > 0

    def add(self, step: Step) -> None:
        if step.overwrites and len(step.rows) == self.shape[0]:
            self.steps = []
            self.stream = Stream()
        self.steps.append(replace(step, stream=self.stream))
        self.stands_for_meta = False
        self.meta_initializer = None
        # Set-up runs a parent's `reset_parameters` again, which repeats what that wrote to the meta tensor.
        self.missed_writes = max(0, self.missed_writes - 1)

    def copy(self) -> Recipe:
        return replace(self, steps=list(self.steps), stream=Stream())

    def as_source(self, dtype: torch.dtype, first_row: int) -> Copy:
        """The action that copies its present values, as a table of `dtype` holds them, from `first_row` on."""
        return Copy(self.shape, tuple(self.steps), self.dtype, dtype, first_row)

    def all_steps(self) -> list[Step]:
        """Its own, and those of the tables that it copies."""
        return with_copied_steps(self.steps)

    @property
    def needs_seed(self) -> bool:
        return any(step.needs_seed for step in self.all_steps())

    def seeded(self, seed: int, name: str = "") -> Recipe:
        """Seed the streams that no copy of this recipe has seeded."""
        unseeded = dict.fromkeys(step.stream for step in self.all_steps() if step.needs_seed)
        for index, stream in enumerate(unseeded):
            stream.seed = seed + zlib.crc32(name.encode() + b"/" * index)
        return self

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        """Fill `target`, which is [len(rows), len(cols)]."""
        replay = Replay(self.shape, self.steps, self.dtype, target.dtype)
        is_inference = torch.is_inference_mode_enabled()  # which, like `no_grad`, is per thread

        def fill(index: int, generator: torch.Generator | None = None) -> None:
            with torch.inference_mode(is_inference), torch.no_grad():
                replay.read_block_into(target, rows, cols, index, generator or torch.Generator())

        blocks = replay.blocks(rows)
        threads = min(torch.get_num_threads(), len(blocks))
        if threads > 1 and all(step.is_thread_safe for step in self.all_steps()):
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(fill, blocks))  # torch draws a tensor's random values on one thread
        elif any(callable(step.action) for step in self.steps):
            with torch.random.fork_rng(devices=[]):  # a function of the user's draws from the default generator
                for index in blocks:
                    fill(index, torch.default_generator)
        else:
            for index in blocks:
                fill(index)
