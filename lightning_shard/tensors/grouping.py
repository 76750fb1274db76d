"""Grouping equal keys by one stable sort, which serves routing, expansion and the gradient sum.

Note [Waiting for the device]
The host waits for an accelerator whenever it needs a size that depends on data, such as a count of distinct keys. A
`KeyOrder` needs none. A round reads all its routes' counts at once, with the outcome of their checks (see
`read_together`). Owners never read any: they keep a row for each key, repeated or not. Only their caches wait once
more, to learn which rows to fetch from the host. `tests/lookup/test_waits.py` holds the counts.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_shard.tensors.arrays import bag_of_each, lengths_of, sum_bags
from lightning_shard.tensors.devices import takes_cpu_path

_LONGEST_BAG = 256  # on CUDA one thread walks a whole bag, so a very hot key is summed in pieces


class KeyOrder:
    """Keys, sorted. On CPU that is `packed`: each key, with its position in the low `shift` bits."""

    packed: np.ndarray | None = None
    # These three exist when there is no `packed`.
    ordered: Tensor  # the keys, ascending
    order: Tensor  # the position that each of those had among the keys given
    numbers: Tensor  # for each place in `order`, the count of smaller distinct keys

    def __init__(self, keys: Tensor, limit: int) -> None:
        """`keys` is int64, one-dimensional, and in `range(limit)`."""
        self.shift = keys.shape[0].bit_length()
        if takes_cpu_path(keys) and limit.bit_length() + self.shift < 64:
            self.packed = self._pack(keys.numpy(), limit.bit_length())
        else:
            self.ordered, self.order = keys.sort(stable=True)
            is_new_key = self.ordered.diff(prepend=self.ordered[:1]).bool()
            self.numbers = is_new_key.cumsum(0)

    def _pack(self, keys: np.ndarray, bits: int) -> np.ndarray:
        packed = keys << self.shift  # NumPy's vectorised sort has no stable argsort
        packed |= np.arange(len(keys))
        packed.sort()
        return packed

    def count_below(self, edges: Tensor) -> tuple[Tensor, Tensor]:
        """For each edge, the count of keys below it, and the count of distinct keys below it."""
        places = torch.searchsorted(self.ordered, edges)
        distinct_before = torch.cat([places.new_zeros(1), self.numbers + 1])  # [keys + 1]
        return places, distinct_before.index_select(0, places)

    def offsets(self, count: int) -> Tensor:
        """Where each of the first `count` groups begins. Those past the last are empty."""
        return torch.searchsorted(self.numbers, torch.arange(count, device=self.numbers.device))

    def sum_for_each(self, rows: Tensor, sources: Tensor | None, weights: Tensor | None, scale: float) -> Tensor:
        """For each place in `order`, its whole group's sum. See `SortedKeys.sum`."""
        sums = _sum_groups(self.order, self.offsets(len(self.order)), rows, sources, weights, scale)
        return sums.index_select(0, self.numbers)


class SortedKeys:
    """Keys in groups of equal ones: `torch.unique`, with what is needed to sum by group."""

    keys: Tensor  # distinct, ascending
    order: Tensor  # the positions of the keys given, group after group
    offsets: Tensor  # where each group begins in `order`
    _is_first: np.ndarray | None = None  # of its group, for each place in `order`

    def __init__(self, keys: Tensor | KeyOrder, limit: int = 0, count: int | None = None) -> None:
        """`count` is that of the distinct keys, if it has been read already."""
        given = keys if isinstance(keys, KeyOrder) else KeyOrder(keys, limit)
        if given.packed is not None:
            self._unpack(given.packed, given.shift)
            return
        if count is None:
            count = int(given.numbers[-1]) + 1 if len(given.order) else 0
        self.order = given.order
        self.offsets = given.offsets(count)
        self.keys = given.ordered.index_select(0, self.offsets)

    def _unpack(self, packed: np.ndarray, shift: int) -> None:
        ordered = packed >> shift
        self._is_first = np.ones(len(packed), dtype=bool)
        np.not_equal(ordered[1:], ordered[:-1], out=self._is_first[1:])
        (offsets,) = self._is_first.nonzero()
        self.order = torch.from_numpy(packed & ((1 << shift) - 1))
        self.offsets = torch.from_numpy(offsets)
        self.keys = torch.from_numpy(ordered.take(offsets, mode="clip"))

    @cached_property
    def inverse(self) -> Tensor:
        """The group of each key, in the keys' first order."""
        if self._is_first is None:
            groups = bag_of_each(lengths_of(self.offsets, len(self.order)), len(self.order))
            return torch.empty_like(self.order).scatter_(0, self.order, groups)
        inverse = np.empty(len(self._is_first), dtype=np.int64)
        inverse[self.order.numpy()] = self._is_first.cumsum() - 1
        return torch.from_numpy(inverse)

    def sum(
        self, rows: Tensor, sources: Tensor | None = None, weights: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """One sum a group, where key `i` contributes `rows[sources[i]] * weights[i] * scale`."""
        return _sum_groups(self.order, self.offsets, rows, sources, weights, scale)


def stable_order(keys: Tensor, limit: int) -> Tensor:
    """A stable `argsort` of keys in `range(limit)`."""
    given = KeyOrder(keys, limit)
    if given.packed is None:
        return given.order
    return torch.from_numpy(given.packed & ((1 << given.shift) - 1))


def _sum_groups(
    order: Tensor, offsets: Tensor, rows: Tensor, sources: Tensor | None, weights: Tensor | None, scale: float
) -> Tensor:
    indices = order if sources is None else sources.index_select(0, order)
    if scale != 1 and weights is None and rows.element_size() >= 4:  # 16 bits would bias the factor
        weights = rows.new_full(indices.shape, scale)
        scale = 1
    elif weights is not None:
        weights = weights.index_select(0, order)
    if takes_cpu_path(rows) or len(order) <= _LONGEST_BAG:
        sums = sum_bags(rows, indices, offsets, weights)
    else:
        regular_cuts = torch.arange(0, len(order), _LONGEST_BAG, device=rows.device)
        cuts = torch.cat([offsets, regular_cuts]).sort().values
        pieces = sum_bags(rows, indices, cuts, weights)
        sums = sum_bags(pieces, torch.arange(len(cuts), device=rows.device), torch.searchsorted(cuts, offsets))
    return sums if scale == 1 else sums.mul_(scale)
