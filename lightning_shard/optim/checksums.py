"""Telling whether an optimizer that failed had written anything. Version counters miss writes through `.data`."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.optim.table_state import TableState
from lightning_shard.optim.wrappers import parameters_of
from lightning_shard.store.table import local_of, table_of

_INTEGERS = {1: torch.int8, 2: torch.int16}  # by the size of a value. Larger ones are read as int32


def checksum(value: object) -> object:
    """For a plain tensor, the sum of its bits as integers, so that rounding hides no change and NaN equals NaN.

    A number is its own checksum. Anything else gets a new object, which equals no other checksum.
    """
    if isinstance(value, int | float | None):
        return value
    if not isinstance(value, Tensor) or value.layout != torch.strided or type(value.data) is not Tensor:
        return object()
    if not value.numel():
        return 0
    dtype = _INTEGERS.get(value.itemsize, torch.int32)
    return int(value.data.flatten().contiguous().view(dtype).sum(dtype=dtype))


def checksums_of_step(optimizer: Optimizer, table_state: TableState) -> list[object]:
    """Of all that the next step may write on this rank: the parameters that have a gradient, and their state."""
    values: list[object] = []
    for parameter in parameters_of(optimizer):
        local = local_of(parameter)
        if local.grad is None:
            continue
        entries = optimizer.state.get(parameter, {})
        table = table_of(parameter)
        if table is not None:
            entries = entries | table_state.arrays_for_read(table)
        values += [local, *entries.values()]
    return [checksum(value) for value in values]
