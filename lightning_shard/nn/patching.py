"""Replacing an attribute for a while, and the patches of torch that training and serving share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from lightning_shard import deferred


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
