"""From a round's answers to its lookups' results, made only when they are needed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_shard.internals import phase
from lightning_shard.tables.arrays import cast, join, own_storage
from lightning_shard.tables.banks import Bank
from lightning_shard.tables.lookups import Lookup
from lightning_shard.tables.routing import Parcel, Piece


class Batch:
    """Lookups that share a round. They do not refer back to it, so all is freed with the last pending result."""

    def __init__(self) -> None:
        self.lookups: list[Lookup] = []
        self.answers: dict[Parcel, Tensor] | None = None  # emptied once every lookup has its value

    def receive(self, answers: dict[Parcel, Tensor]) -> None:
        self.answers = answers
        for lookup in self.lookups:
            if lookup.mode == "max" or lookup.pooling is not None:  # backward needs what pooling leaves behind
                self.value(lookup)
                return

    def value(self, lookup: Lookup) -> Tensor:
        self._wait(lookup)
        if self.answers:
            with torch.no_grad(), phase("expand"):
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
        with phase("expand"):
            joined = (parcel.side_by_side(rows, lookups) for parcel, rows in (self.answers or {}).items())
            return next((result for result in joined if result is not None), None)

    def _wait(self, lookup: Lookup) -> None:
        if self.answers is None and lookup.table.replicated:
            lookup.table.exchange.flush_replicas()
        elif self.answers is None:
            lookup.table.exchange.flush()
        if self.answers is None:
            raise RuntimeError(f"This lookup in table '{lookup.table.name}' has no result, because its round failed.")

    def _fill(self, answers: dict[Parcel, Tensor]) -> None:
        results: dict[Piece, Tensor] = {}
        for parcel, rows in answers.items():
            results.update(zip(parcel.pieces, parcel.expand(rows), strict=True))
        alike: dict[tuple[Bank, ...], list[Lookup]] = {}
        for lookup in self.lookups:
            alike.setdefault(tuple(lane.bank for lane in lookup.table.lanes), []).append(lookup)
        for lookups in alike.values():
            for lookup, value in zip(lookups, _whole_rows(lookups, results), strict=True):
                if lookup.pooling is not None:
                    lookup.rows, value = value, lookup.pooling(value, lookup.learned_factors)
                # Autograd places an in-place change to a view by its storage offset, which is 0 for a pending result.
                lookup.value = own_storage(cast(value.view(lookup.shape), lookup.device, lookup.table.dtype))


def _whole_rows(lookups: list[Lookup], results: dict[Piece, Tensor]) -> Sequence[Tensor]:
    """Put together the column bands of lookups whose tables are cut alike."""
    bands = list(zip(*([results[lookup, lane] for lane in lookup.table.lanes] for lookup in lookups), strict=True))
    if len(bands) == 1:
        return bands[0]
    return torch.cat([join(band) for band in bands], dim=1).split_with_sizes([lookup.bags for lookup in lookups])
