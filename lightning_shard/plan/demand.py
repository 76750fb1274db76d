"""How many ids and rows a step asks of a table, and where in the table they fall."""

from __future__ import annotations

import math
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate, pairwise

from lightning_shard.plan.placement import pools_on_owner
from lightning_shard.plan.specs import Cluster, TableSpec, Traffic

ELEMENT_SIZES = {"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2}
_ZIPF = 1.05


class Demand:
    """One table's traffic in one step: as measured, or else skewed ids scattered evenly over the rows."""

    def __init__(
        self, spec: TableSpec, cluster: Cluster, ids_per_sample: float | None = None, traffic: Traffic | None = None
    ) -> None:
        self.spec, self.cluster = spec, cluster
        self.element_size = ELEMENT_SIZES[spec.dtype]  # in lookups, gradients and optimizer state
        self.stored_size = ELEMENT_SIZES[spec.stored_dtype or spec.dtype]  # in the table's rows
        self.measured = traffic is not None
        self.ids = traffic.ids if traffic else (ids_per_sample or 1) * cluster.batch_size
        self.bags = traffic.bags if traffic else cluster.batch_size if spec.poolable else self.ids
        self.queries = traffic.queries if traffic else spec.queries_per_sample * cluster.batch_size
        # Whether every row has a gradient in every step.
        self.is_dense = spec.update.rule == "dense" or (self.queries > 0 and spec.update.rule != "none")
        if traffic:
            self._edges, bins = traffic.edges, self._measured_bins(traffic)
        else:
            touched = distinct_rows(self.ids * cluster.world_size, spec.rows)
            self._edges, bins = (0, spec.rows), [(self.ids, distinct_rows(self.ids, spec.rows), touched)]
        self._sums = [list(accumulate(counts, initial=0.0)) for counts in zip(*bins, strict=True)]
        self.distinct = self._sums[1][-1]

    def pooled(self, row_bands: int) -> bool:
        return self.spec.poolable and pools_on_owner(self.ids, self.bags, self.spec.rows, row_bands)

    def borderline(self, row_bands: int) -> bool:
        """Whether a tenth more or fewer ids than were measured would switch between pooling and fetching."""
        low, high = (pools_on_owner(self.ids * scale, self.bags, self.spec.rows, row_bands) for scale in (0.9, 1.1))
        return self.measured and self.spec.poolable and low != high

    def within(self, rows: range) -> tuple[float, float, float]:
        """In `rows`: one rank's ids, one rank's distinct rows, and the distinct rows of all ranks together."""
        if self.measured:
            ids, asked, touched = (self._below(sums, rows.stop) - self._below(sums, rows.start) for sums in self._sums)
            return ids, asked, touched
        share = len(rows) / self.spec.rows
        return share * self.ids, share * self.distinct, share * self._sums[2][-1]

    def received(self, row_bands: int) -> float:
        """The whole rows that come back to each rank."""
        return self.bags * row_bands if self.pooled(row_bands) else self.distinct

    def served(self, rows: range, row_bands: int) -> float:
        """The rows that the owner of `rows` sends to all ranks, itself included."""
        return self.cluster.world_size * (self.bags if self.pooled(row_bands) else self.within(rows)[1])

    def _below(self, sums: list[float], row: int) -> float:
        edges = self._edges
        at = min(bisect_right(edges, row), len(edges) - 1) - 1
        return sums[at] + (sums[at + 1] - sums[at]) * (row - edges[at]) / max(edges[at + 1] - edges[at], 1)

    def _measured_bins(self, traffic: Traffic) -> list[tuple[float, float, float]]:
        ranks, rows, total = self.cluster.world_size, self.spec.rows, sum(traffic.rows)
        if not total or not self.ids:
            return [(0.0, 0.0, 0.0)] * len(traffic.rows)
        # Pooled traffic hides duplicates. Assuming the fewest that chance allows keeps fetching from looking better
        # than it would turn out, which would have a table flip between the two.
        counts_duplicates = self.pooled(1) and total > 0.999 * self.ids
        growth = distinct_rows(self.ids * ranks, rows) / distinct_rows(self.ids, rows)
        bins = []
        for (start, stop), count in zip(pairwise(traffic.edges), traffic.rows, strict=True):
            size = max(stop - start, 1)
            asked = -size * math.expm1(-count / size) if counts_duplicates else count
            independent = size * (1 - (1 - min(asked / size, 1)) ** ranks)
            bins.append((count * self.ids / total, asked, min(independent, asked * growth)))
        return bins


def distinct_rows(ids: float, rows: int) -> float:
    """The expected number of different rows among `ids` draws from a Zipf law over `rows`."""
    return sum(-size * math.expm1(-ids * chance) for size, chance in _zipf_bins(rows))


@lru_cache(maxsize=2048)
def _zipf_bins(rows: int) -> list[tuple[int, float]]:
    """Groups of about equally popular rows: how many there are, and the chance that a draw hits a given one."""
    edges = sorted({round((rows + 1) ** (step / 32)) for step in range(33)})
    bins = [(stop - start, (start * (stop - 1)) ** (-_ZIPF / 2)) for start, stop in pairwise(edges)]
    total = sum(size * weight for size, weight in bins)
    return [(size, weight / total) for size, weight in bins]
