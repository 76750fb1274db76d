"""Tensor subclasses that have a shape and no memory, and what keeps torch from reading the memory that they lack.

Note [Assigning to `data`]
`ordinary.data = wrapper` and `ordinary.set_(wrapper)` ask neither tensor's class. They would leave `ordinary` without
memory, and its next use would crash the process. So both are patched to take the wrapper's `as_data()`. The patches
stay for good, because wrappers outlive every run.
"""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

from torch import Tensor


class Wrapper(Tensor):
    """The base class of the tensors that have no memory of their own."""

    def __init_subclass__(cls) -> None:
        cls.__module__ = "torch"  # libraries such as tensorboardX and opt_einsum tell a tensor by this

    def as_data(self) -> Tensor:
        """The ordinary tensor that `other.data = self` assigns."""
        raise NotImplementedError

    def share_with(self, other: Tensor) -> bool:
        """Do `other.data = self` so that the two stay aliases. Returns False if `as_data` serves as well."""
        return False


class PackedWeight(Tensor):
    """The base class of weights that are packed for serving in one process, which discovery must refuse."""


class DataProperty(property):
    __name__ = "data"  # by which `__torch_function__` knows it


@cache
def guard_data_assignment() -> None:
    """Call it before a user can get a `Wrapper`. See Note [Assigning to `data`]."""
    stock_data, stock_set = Tensor.data, Tensor.set_

    def assign(tensor: Tensor, value: Tensor) -> None:
        if isinstance(value, Wrapper) and not isinstance(tensor, Wrapper):
            if value.share_with(tensor):
                return
            value = value.as_data()
        stock_data.__set__(tensor, value)  # type: ignore[attr-defined]

    @wraps(stock_set)
    def set_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        plain_kwargs = {name: _with_memory(value) for name, value in kwargs.items()}
        return stock_set(tensor, *map(_with_memory, args), **plain_kwargs)

    Tensor.data = DataProperty(stock_data.__get__, assign)  # type: ignore[assignment, attr-defined]
    Tensor.set_ = set_  # type: ignore[method-assign, assignment]


def _with_memory(value: Any) -> Any:
    return value.as_data() if isinstance(value, Wrapper) else value
