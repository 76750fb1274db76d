"""Torch's `_foreach_` functions, which optimizers and clipping call on lists of tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def call_on_each(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """A `_foreach_` function, one tensor at a time. None if it has no such form."""
    name = {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}.get(name, name)
    function = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name, None)
    if function is None or not args or not isinstance(args[0], list | tuple):
        return None
    if name.startswith("addc") and len(args) > 3:
        args, kwargs = args[:3], kwargs | {"value": args[3].tolist() if isinstance(args[3], Tensor) else args[3]}

    def pick(value: Any, index: int) -> Any:
        return value[index] if isinstance(value, list | tuple) else value

    return [
        function(*(pick(value, index) for value in args), **{key: pick(value, index) for key, value in kwargs.items()})
        for index in range(len(args[0]))
    ]
