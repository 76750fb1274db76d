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
        self.spec = spec
        self.cluster = cluster
        self.element_size = ELEMENT_SIZES[spec.dtype]  # in lookups, gradients and optimizer state
        self.stored_size = ELEMENT_SIZES[spec.stored_dtype or spec.dtype]  # in the table's rows
        self.measured = traffic is not None

        # The rows between two edges form a bin, which has the three counts that `within` returns.
        if traffic is not None:
            self.ids = traffic.ids
            self.bags = traffic.bags
            self.queries = traffic.queries
            self._edges = traffic.edges
            bins = self._measured_bins(traffic)
        else:
            self.ids = (ids_per_sample or 1) * cluster.batch_size
            self.bags = cluster.batch_size if spec.poolable else self.ids
            self.queries = spec.queries_per_sample * cluster.batch_size
            self._edges = (0, spec.rows)
            touched = distinct_rows(self.ids * cluster.world_size, spec.rows)
            bins = [(self.ids, distinct_rows(self.ids, spec.rows), touched)]
        self._sums = [list(accumulate(counts, initial=0.0)) for counts in zip(*bins, strict=True)]  # [count, edge]
        self.distinct = self._sums[1][-1]  # the rows that one rank asks for
        self._touched = self._sums[2][-1]  # the rows that any rank asks for

        self.is_trained = spec.update.rule != "none"
        # Whether every row has a gradient in every step.
        self.is_dense = spec.steps_every_row or (self.queries > 0 and self.is_trained)

    def pooled(self, row_bands: int) -> bool:
        return self.spec.poolable and pools_on_owner(self.ids, self.bags, self.spec.rows, row_bands)

    def borderline(self, row_bands: int) -> bool:
        """Whether a tenth more or fewer ids than were measured would switch between pooling and fetching."""
        low, high = (pools_on_owner(self.ids * scale, self.bags, self.spec.rows, row_bands) for scale in (0.9, 1.1))
        return self.measured and self.spec.poolable and low != high

    def within(self, rows: range) -> tuple[float, float, float]:
        """In `rows`: one rank's ids, one rank's distinct rows, and the distinct rows of all ranks together."""
        if self.measured:
            ids, distinct, touched = (self._below(x, rows.stop) - self._below(x, rows.start) for x in self._sums)
            return ids, distinct, touched
        share = len(rows) / self.spec.rows
        return share * self.ids, share * self.distinct, share * self._touched

    def received(self, row_bands: int) -> float:
        """The whole rows that come back to each rank."""
        return self.bags * row_bands if self.pooled(row_bands) else self.distinct

    def served(self, rows: range, row_bands: int) -> float:
        """The rows that the owner of `rows` sends to all ranks, itself included."""
        if self.pooled(row_bands):
            return self.cluster.world_size * self.bags
        _, distinct, _ = self.within(rows)
        return self.cluster.world_size * distinct

    def _below(self, sums: list[float], row: int) -> float:
        """One of the counts for the rows before `row`, interpolated within its bin."""
        edges = self._edges
        at = min(bisect_right(edges, row), len(edges) - 1) - 1
        return sums[at] + (sums[at + 1] - sums[at]) * (row - edges[at]) / max(edges[at + 1] - edges[at], 1)

    def _measured_bins(self, traffic: Traffic) -> list[tuple[float, float, float]]:
        ranks = self.cluster.world_size
        total = sum(traffic.rows)
        if not total or not self.ids:
            return [(0.0, 0.0, 0.0)] * len(traffic.rows)
        # Pooled traffic hides duplicates. Assuming the fewest that chance allows keeps fetching from looking better
        # than it would turn out, which would have a table flip between the two.
        counts_duplicates = self.pooled(1) and total > 0.999 * self.ids
        growth = distinct_rows(self.ids * ranks, self.spec.rows) / distinct_rows(self.ids, self.spec.rows)
        bins = []
        for (start, stop), count in zip(pairwise(traffic.edges), traffic.rows, strict=True):
            size = max(stop - start, 1)
            distinct = count
            if counts_duplicates:
                distinct = -size * math.expm1(-count / size)
            touched_if_independent = size * (1 - (1 - min(distinct / size, 1)) ** ranks)
            touched = min(touched_if_independent, distinct * growth)
            bins.append((count * self.ids / total, distinct, touched))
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
