"""Replacing an attribute for a while, and the patches of torch that training and serving share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from lightning_shard import deferred


@contextmanager
def replacing(owner: object, name: str, wrap: Callable[[Any], object]) -> Iterator[None]:
    """Set `owner.name` to `wrap(its present value)`."""
    was_own = name in vars(owner)  # and not inherited
    earlier = vars(owner).get(name)
    setattr(owner, name, wrap(getattr(owner, name)))
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, earlier)
        else:
            delattr(owner, name)


def recording_initializers() -> AbstractContextManager[None]:
    """`trunc_normal_` reads its samples back to reject some, so a deferred table must record it as one step."""
    return replacing(nn.init, "_no_grad_trunc_normal_", deferred.recording_truncated_normal)
