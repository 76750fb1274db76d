"""Drawing the pool of values that a keyed table's initial rows are made of. See `hashing.initial_rows`."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.deferred import initializer
from lightning_shard.keyed.hashing import SEGMENTS

Init = str | Callable[[Tensor], object]


def draw_pool(init: Init, width: int) -> Tensor:
    """[rows, SEGMENTS, columns] of float64, on CPU. Tables may share it, so it must not be changed."""
    draw = _draw_cached if isinstance(init, str) else _draw_in_new_thread
    return draw(init, width)


def _draw_in_new_thread(init: Init, width: int) -> Tensor:
    """A new thread is outside the caller's modes: `init_module(empty_init=True)` would skip the initialiser."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_draw, init, width).result()


_draw_cached = lru_cache(maxsize=16)(_draw_in_new_thread)  # a function may be unhashable, or give other values later


def _draw(init: Init, width: int) -> Tensor:
    # About 2**18 values, in 2**10 to 2**16 rows. Checkpoints depend on this shape.
    rows = 1 << min(16, max(10, 18 - (width - 1).bit_length()))
    columns = -(-width // SEGMENTS)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        block = torch.zeros(rows, width, dtype=torch.float32, device="cpu")
        result = initializer(init)(block)
        if isinstance(result, Tensor) and result.shape == block.shape:  # the function may not work in place
            block = result
        padded = F.pad(block.double(), (0, SEGMENTS * columns - width))
        return padded.view(rows, SEGMENTS, columns)
