"""Replacing an attribute for a while, and the patches of torch that training and serving share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn

from lightning_shard import deferred
from lightning_shard.keyed.base import KeyedModule


@contextmanager
def replacing(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Set `owner.name` to `wrap(its present value)`."""
    earlier, was_own = vars(owner).get(name), name in vars(owner)
    setattr(owner, name, wrap(getattr(owner, name)))
    try:
        yield
    finally:
        setattr(owner, name, earlier) if was_own else delattr(owner, name)


def recording_initializers() -> AbstractContextManager[None]:
    """`trunc_normal_` reads its samples back to reject some, so a deferred table must record it as one step."""
    return replacing(nn.init, "_no_grad_trunc_normal_", deferred.recording_truncated_normal)


@contextmanager
def deferring_tables(draws: bool = True) -> Iterator[None]:
    """A table's constructor would allocate all of it, so it is given a deferred weight.

    Args:
        draws: Whether to spend the time to match plain torch's random values. See Note [Exact draws].
    """
    constructor = partial(deferred.deferring_constructor, draws=draws)
    with (
        recording_initializers(),
        replacing(nn.Parameter, "data", deferred.counting_meta_writes),
        replacing(nn.Embedding, "__init__", constructor),
        replacing(nn.EmbeddingBag, "__init__", constructor),
        replacing(KeyedModule, "_allocate", deferred.deferring_keyed_memory),
    ):
        yield
