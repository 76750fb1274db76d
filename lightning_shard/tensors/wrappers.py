"""Tensor subclasses that have a shape and no memory, and what keeps torch from reading the memory that they lack.

Note [Assigning to `data`]
`ordinary.data = wrapper` asks neither tensor's class. It would leave `ordinary` without memory, and its next use would
crash the process. So `Tensor.data` is patched to assign the wrapper's `as_data()`. The patch stays for good, because
wrappers outlive every run.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor


class Wrapper(Tensor):
    def __init_subclass__(cls) -> None:
        cls.__module__ = "torch"  # libraries such as tensorboardX and opt_einsum tell a tensor by this

    def as_data(self) -> Tensor:
        """The ordinary tensor that `other.data = self` assigns."""
        raise NotImplementedError


class _DataProperty(property):
    __name__ = "data"  # by which `__torch_function__` knows it


@cache
def guard_data_assignment() -> None:
    """Call it before a user can get a `Wrapper`. See Note [Assigning to `data`]."""
    stock = torch.Tensor.data

    def assign(tensor: Tensor, value: Tensor) -> None:
        if isinstance(value, Wrapper) and not isinstance(tensor, Wrapper):
            value = value.as_data()
        stock.__set__(tensor, value)  # type: ignore[attr-defined]

    torch.Tensor.data = _DataProperty(stock.__get__, assign)  # type: ignore[assignment, attr-defined]
