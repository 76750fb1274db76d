"""Entries of `optimizer.state` that are not in a block yet: which of them are to move into one, and how.

See Note [State stays the optimizer's].
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.optim.state_shapes import array_shape, read_array
from lightning_shard.store.source import read_shard
from lightning_shard.store.table import Table
from lightning_shard.weight import writes
from lightning_shard.weight.lazy import real, unwrap
from lightning_shard.weight.remote.nodes import Generated
from lightning_shard.weight.remote.service import service_of
from lightning_shard.weight.tensors import ShardedTensor
from lightning_shard.weight.views import View


def select(table: Table, entries: Mapping[str, Tensor], layout: Mapping[str, int] | None) -> dict[str, Tensor]:
    """Those of a table's loose entries that are to be packed. `layout` is None for an optimizer that is not known."""
    if layout is not None:
        arrays = {name: entries[name] for name in layout if name in entries}
        for name, array in arrays.items():
            _check_shape(table, name, tuple(array.shape), layout[name])
        return arrays
    arrays = {name: value for name, value in entries.items() if array_shape(table, value.shape)}
    if not table.has_fixed_rows:  # a new key must not inherit the state of the one that it evicts
        return arrays
    # Such an optimizer may refer to its tensors elsewhere too, so only those that can stay the same object move.
    return {name: array for name, array in arrays.items() if derived_view(table, array)}


def _check_shape(table: Table, name: str, shape: tuple[int, ...], dimensions: int) -> None:
    whole = (table.rows, table.cols)[:dimensions]
    if shape != whole:
        raise ValueError(
            f"The optimizer's state {name!r} for table '{table.name}' has shape {shape}, and needs the whole table's, "
            f"{whole}. A rank's shard can be assigned only inside `strategy.local_shards()`."
        )


def derived_view(table: Table, value: Tensor) -> View | None:
    """The view behind a tensor that is derived from a table and laid out in its rows, and that no rank holds whole."""
    if not isinstance(value, ShardedTensor):
        return None
    with compat.plain_torch_functions(), torch.no_grad():
        lazy_view = unwrap(value)
    if not isinstance(lazy_view, View) or lazy_view.service is not service_of(table):
        return None
    if lazy_view.storage.is_alias or not lazy_view.is_reshaped:
        return None
    shape = lazy_view.storage.node.shape
    return lazy_view if array_shape(table, shape) == shape else None


class Arrival(NamedTuple):
    """A loose entry on its way into an array."""

    value: Tensor
    target: View  # the whole array
    local_target: Tensor  # this rank's part of it
    stays: bool  # `value` is to stand for the array afterwards

    def fill(self) -> None:
        """Copy the entry's values into the array. Every rank calls it."""
        table = self.target.storage.table
        with compat.plain_torch_functions():
            lazy_view = unwrap(self.value)
            is_sharded = isinstance(lazy_view, View) and lazy_view.service is self.target.service
            if not (is_sharded and lazy_view.is_reshaped and lazy_view.storage.node.shape == self.target.shape):
                read_array(table, real(self.value), self.local_target, table.shard)
            elif isinstance(lazy_view.storage.node, Generated):
                read_shard(lazy_view.storage.node.source, self.local_target, table.shard)
            else:
                writes.replace_values(self.target, lazy_view.storage.node)
        if self.stays:  # its storage becomes an alias of the array, and so its views follow
            lazy_view.storage.node = self.target.storage.node
            lazy_view.storage.table = table
            lazy_view.storage.is_alias = True
            lazy_view.service.storages.discard(lazy_view.storage)
