"""From a round's answers to its lookups' results, made only when they are needed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_shard.internals import phase
from lightning_shard.tables.arrays import own_storage
from lightning_shard.tables.lookups import Lookup
from lightning_shard.tables.routing import Parcel


class Batch:
    """Lookups that share a round. They do not refer back to it, so all is freed with the last pending result."""

    def __init__(self) -> None:
        self.lookups: list[Lookup] = []
        self.answers: dict[Parcel, Tensor] | None = None  # emptied once every lookup has its value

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
        if self.answers is None:
            lookup.table.exchange.flush()
        if self.answers is None:
            raise RuntimeError(f"This lookup in table '{lookup.table.name}' has no result, because its round failed.")

    def _fill(self, answers: dict[Parcel, Tensor]) -> None:
        results: dict[Lookup, dict[int, Tensor]] = {lookup: {} for lookup in self.lookups}
        for parcel, rows in answers.items():
            for (lookup, lane), result in zip(parcel.pieces, parcel.expand(rows), strict=True):
                results[lookup][lane.cols.start] = result
        for lookup, by_column in results.items():
            bands = [by_column[start] for start in sorted(by_column)]
            value = bands[0] if len(bands) == 1 else torch.cat(bands, dim=1)
            if lookup.pooling is not None:
                lookup.rows, value = value, lookup.pooling(value, lookup.learned_factors)
            # Autograd places an in-place change to a view by its storage offset, which a pending result reports as 0.
            lookup.value = own_storage(value.view(lookup.shape).to(lookup.device, lookup.table.dtype))
