"""From a round's answers to its lookups' results, made only when they are needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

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
        self._expanded: dict[RoutedIds, Tensor] = {}

    def receive(self, answers: dict[RoutedIds, Tensor]) -> None:
        """`answers` has the rows that the owners returned for each route."""
        self.answers = answers
        for lookup in self.lookups:
            if lookup.mode == "max" or lookup.pooling is not None:  # backward needs what pooling leaves behind
                self.value(lookup)
                return

    def value(self, lookup: Lookup) -> Tensor:
        """The lookup's result. The first call makes those of the whole queue."""
        self._wait(lookup)
        if self.answers:
            with torch.no_grad(), profiler_label("expand"):
                self._fill(self.answers)
            self.answers = {}
            self._expanded = {}
        assert lookup.value is not None
        return lookup.value

    def side_by_side(self, lookups: Sequence[Lookup | None]) -> Tensor | None:
        """[bags, len(lookups), cols], straight from the fetched rows, or None where that cannot be done.

        Most models join their results at once, and this spares them a copy of everything. The caller fills the
        places of the Nones.
        """
        filler = next(lookup for lookup in lookups if lookup is not None)  # is read in the places of the Nones
        self._wait(filler)
        if not self.answers or not filler.bags:
            return None
        wanted = [lookup or filler for lookup in lookups]
        with profiler_label("expand"):
            for route, rows in self.answers.items():
                bags = route.bags_side_by_side(wanted)
                if bags is None:
                    continue
                source = self._expand(route, rows) if route.row_of_bag is None else rows
                joined = route.store.kernel.gather("joined", source, bags, route.row_of_bag)
                return joined.view(filler.bags, len(lookups), filler.table.cols)
        return None

    def _expand(self, route: RoutedIds, rows: Tensor) -> Tensor:
        if route not in self._expanded:
            self._expanded[route] = route.expand(rows)
        return self._expanded[route]

    def _wait(self, lookup: Lookup) -> None:
        if self.answers is None:
            self._flush()
        if self.answers is None:
            raise RuntimeError(f"This lookup in table '{lookup.table.name}' has no result, because its round failed.")

    def _fill(self, answers: dict[RoutedIds, Tensor]) -> None:
        # The routes tell how each table was cut, which a reshard may have changed by now.
        bands: dict[Lookup, dict[int, Tensor]] = {lookup: {} for lookup in self.lookups}  # by their first column
        for route, rows in answers.items():
            own_results = self._expand(route, rows).split_with_sizes(route.bag_counts)
            for (lookup, band), result in zip(route.pieces, own_results, strict=True):
                bands[lookup][band.cols.start] = result

        # Lookups whose tables are cut into the same columns are put together by the same operators.
        alike: dict[tuple[tuple[int, ...], int, torch.dtype], list[Lookup]] = {}
        for lookup, results in bands.items():
            starts = tuple(sorted(results))
            alike.setdefault((starts, lookup.table.cols, results[0].dtype), []).append(lookup)
        for (starts, _, _), lookups in alike.items():
            by_band = [[bands[lookup][start] for lookup in lookups] for start in starts]
            for lookup, value in zip(lookups, _whole_rows(by_band), strict=True):
                if lookup.pooling is not None:
                    lookup.rows = value
                    value = lookup.pooling(value, lookup.learned_weights)
                value = cast(value.view(lookup.shape), lookup.device, lookup.table.dtype)
                # Autograd places an in-place change to a view by its storage offset, which is 0 for a pending result.
                lookup.value = own_storage(value)


def _whole_rows(by_band: list[list[Tensor]]) -> Sequence[Tensor]:
    """Put together several results, which are given one column band at a time."""
    if len(by_band) == 1:
        return by_band[0]
    whole = torch.cat([join(results) for results in by_band], dim=1)  # [all bags, cols]
    return whole.split_with_sizes([result.shape[0] for result in by_band[0]])
