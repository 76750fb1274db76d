"""Keys that are grouped on the device, before the host knows how many groups there are."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from lightning_shard.tensors.grouping import KeyOrder, SortedKeys

Spans = tuple[tuple[int, ...], ...]  # for runs of ids: their counts, their tables' rows, and the keys of their id 0
ShardMap = tuple[Tensor, Tensor]  # where each shard but the first begins, and what each adds to its rows' keys


class DeviceOrder(KeyOrder):
    """Is never packed, and costs only the sort until `numbers` is asked for."""

    def __init__(self, keys: Tensor, limit: int = 0) -> None:
        self.ordered, self.order = keys.contiguous().sort(stable=True)

    @cached_property
    def numbers(self) -> Tensor:  # type: ignore[override]
        return self.ordered.diff(prepend=self.ordered[:1]).bool().cumsum(0)


class Routing(NamedTuple):
    """The host reads only `summary`. The other tensors have an entry for each key, and can be used before that."""

    summary: Tensor  # [2 * edges + 1]: the keys below each edge, the distinct keys below each, and 1 for any fault
    order: KeyOrder
    inverse: Tensor  # each key's group
    keys: Tensor  # the distinct ones, and then the last of them again and again
    offsets: Tensor  # where each group begins in `order`. Those past the last are empty

    def groups(self, count: int) -> SortedKeys:
        """`count` is that of the distinct keys."""
        return _RoutedKeys(self, count)


class _RoutedKeys(SortedKeys):
    def __init__(self, routing: Routing, count: int) -> None:
        self.keys = routing.keys[:count]
        self.order = routing.order.order
        self.offsets = routing.offsets[:count]
        self.inverse = routing.inverse
