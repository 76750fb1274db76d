"""Torch's `_foreach_` functions, which optimizers and clipping call on lists of tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

_METHOD_NAMES = {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}


def call_on_each(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor] | None:
    """A `_foreach_` function, one tensor at a time. None if it has no such form."""
    function = getattr(Tensor, _METHOD_NAMES.get(name, name), None)
    if name == "norm":
        function = torch.linalg.vector_norm
    if function is None or not args or not isinstance(args[0], list | tuple):
        return None
    count = len(args[0])
    if name.startswith("addc") and len(args) > 3:  # the methods take the factor only by name
        factors = args[3]
        if isinstance(factors, Tensor):
            factors = factors.tolist()
        args = args[:3]
        kwargs = {**kwargs, "value": factors}

    results = []
    for index in range(count):
        own_args = [_pick(value, index) for value in args]
        own_kwargs = {key: _pick(value, index) for key, value in kwargs.items()}
        results.append(function(*own_args, **own_kwargs))
    return results


def _pick(value: object, index: int) -> object:
    return value[index] if isinstance(value, list | tuple) else value
