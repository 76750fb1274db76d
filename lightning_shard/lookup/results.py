"""From a round's answers to its lookups' results, made only when they are needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_shard.compat import profiler_label
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.routed_ids import RoutedIds
from lightning_shard.tensors.arrays import cast, join, own_storage


class LookupQueue:
    """Lookups that share a round. They do not refer back to it, so all is freed with the last pending result."""

    def __init__(self, flush: Callable[[], None]) -> None:
        """`flush` runs the round, and so calls `receive`."""
        self._flush = flush
        self.lookups: list[Lookup] = []
        self.answers: dict[RoutedIds, Tensor] | None = None  # emptied once every lookup has its value

    def receive(self, answers: dict[RoutedIds, Tensor]) -> None:
        self.answers = answers
        for lookup in self.lookups:
            if lookup.mode == "max" or lookup.pooling is not None:  # backward needs what pooling leaves behind
                self.value(lookup)
                return

    def value(self, lookup: Lookup) -> Tensor:
        self._wait(lookup)
        if self.answers:
            with torch.no_grad(), profiler_label("expand"):
                self._fill(self.answers)
            self.answers = {}
        assert lookup.value is not None
        return lookup.value

    def side_by_side(self, lookups: Sequence[Lookup | None]) -> Tensor | None:
        """[bags, len(lookups), cols], straight from the fetched rows, or None where that cannot be done.

        Most models join their results at once, and this spares them a copy of everything. The caller fills the
        places of the Nones.
        """
        self._wait(next(lookup for lookup in lookups if lookup is not None))
        with profiler_label("expand"):
            joined = (route.side_by_side(rows, lookups) for route, rows in (self.answers or {}).items())
            return next((result for result in joined if result is not None), None)

    def _wait(self, lookup: Lookup) -> None:
        if self.answers is None:
            self._flush()
        if self.answers is None:
            raise RuntimeError(f"This lookup in table '{lookup.table.name}' has no result, because its round failed.")

    def _fill(self, answers: dict[RoutedIds, Tensor]) -> None:
        # The routes tell how each table was cut, which a reshard may have changed by now.
        bands: dict[Lookup, dict[int, Tensor]] = {lookup: {} for lookup in self.lookups}  # by their first column
        for route, rows in answers.items():
            for (lookup, band), result in zip(route.pieces, route.expand(rows), strict=True):
                bands[lookup][band.cols.start] = result
        alike: dict[tuple[Any, ...], list[Lookup]] = {}
        for lookup, own in bands.items():
            alike.setdefault((*sorted(own), lookup.table.cols, own[0].dtype), []).append(lookup)
        for (*starts, _, _), lookups in alike.items():
            values = _whole_rows([[bands[lookup][start] for lookup in lookups] for start in starts])
            for lookup, value in zip(lookups, values, strict=True):
                if lookup.pooling is not None:
                    lookup.rows, value = value, lookup.pooling(value, lookup.learned_weights)
                # Autograd places an in-place change to a view by its storage offset, which is 0 for a pending result.
                lookup.value = own_storage(cast(value.view(lookup.shape), lookup.device, lookup.table.dtype))


def _whole_rows(bands: list[list[Tensor]]) -> Sequence[Tensor]:
    """Put together several results, which are given one column band at a time."""
    if len(bands) == 1:
        return bands[0]
    return torch.cat([join(band) for band in bands], dim=1).split_with_sizes([piece.shape[0] for piece in bands[0]])
