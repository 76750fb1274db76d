"""Counting what is asked of each table and each range of its rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lightning_shard.lookup.routed_ids import RoutedIds
from lightning_shard.plan.specs import Traffic
from lightning_shard.store.base import RowStore
from lightning_shard.store.layout import BandLayout
from lightning_shard.store.table import Table

_SAMPLE = 1024  # a pooled route's keys are many and unsorted, so only about this many are counted


def row_edges(rows: int) -> np.ndarray:
    """Boundaries that are fine at both ends, where ids sorted by frequency put their hot rows."""
    ends = np.geomspace(1, rows, 48).astype(np.int64)
    even = np.linspace(0, rows, 33).astype(np.int64)
    return np.unique(np.concatenate([ends, rows - ends, even]))


class _Bin(NamedTuple):
    first_key: int
    table: Table | None  # None for keys that are not counted
    row_range: int  # its place among the table's `row_edges`


def _bins_of(band: BandLayout, table: Table, edges: np.ndarray) -> list[_Bin]:
    bins = []
    for shard, first_key in zip(band.shards, band.first_keys, strict=True):
        rows = shard.rows
        inner_edges = edges[(edges > rows.start) & (edges < rows.stop)]
        for start in [rows.start, *inner_edges.tolist()]:
            row_range = int(np.searchsorted(edges, start, side="right")) - 1
            bins.append(_Bin(first_key + start - rows.start, table, row_range))
    return bins


class _StoreCounter:
    """A histogram over a store's keys, whose bins never straddle a row range or a shard."""

    def __init__(self, store: RowStore, edges: dict[Table, np.ndarray]) -> None:
        bins: list[_Bin] = []
        for table, bands in store.layout.bands.items():
            for band in bands:
                # Later column bands repeat the rows of the first.
                if isinstance(table, Table) and table in edges and band.cols.start == 0:
                    bins += _bins_of(band, table, edges[table])
                else:
                    bins += [_Bin(first_key, None, 0) for first_key in band.first_keys]
        self.bins = sorted(bins, key=lambda entry: entry.first_key)
        first_keys = [entry.first_key for entry in self.bins]
        self._edges = torch.tensor([*first_keys, store.layout.key_limit], device=store.device)
        self.counts = torch.zeros(len(self.bins), dtype=torch.float64, device=store.device)

    def add(self, keys: Tensor, ascending: bool, offset: int) -> None:
        """Keys that are not ascending are sampled. `offset` varies the sample."""
        weight = 1.0
        if not ascending and len(keys):
            stride = (len(keys) // _SAMPLE) | 1
            sample = keys[offset % stride :: stride]
            weight = len(keys) / len(sample)
            keys = sample.sort().values
        self.counts.add_(torch.searchsorted(keys, self._edges).diff(), alpha=weight)


class TrafficCounter:
    """Watches this rank's rounds. Its totals do not depend on the plan, and add up over ranks and across a resume."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._edges = {table: row_edges(table.rows) for table in tables}
        self._totals = {table: np.zeros(len(edges) + 1) for table, edges in self._edges.items()}  # ids, bags, ranges
        self._shapes = {table: [0, 0] for table in tables}  # the ids and bags that are not in the totals yet
        # A reshard must be able to free the stores, while their counters last until the next `take`.
        self._stores: WeakKeyDictionary[RowStore, _StoreCounter] = WeakKeyDictionary()
        self._counters: list[_StoreCounter] = []
        self._rounds = 0

    def __call__(self, routes: Sequence[RoutedIds]) -> None:
        self._rounds += 1
        for route in routes:
            if route.store not in self._stores:
                self._stores[route.store] = _StoreCounter(route.store, self._edges)
                self._counters.append(self._stores[route.store])
            self._stores[route.store].add(route.keys, not route.kind.pooled, self._rounds)
            for lookup, band in route.pieces:
                if band.cols.start == 0:
                    shape = self._shapes[lookup.table]
                    shape[0] += lookup.ids.numel()
                    shape[1] += lookup.bags

    def take(self) -> dict[str, list[float]]:
        """For each table since the last call: ids, bags, then the rows requested in each range."""
        self._fold()
        totals = {table.name: counts.tolist() for table, counts in self._totals.items()}
        for counts in self._totals.values():
            counts[:] = 0
        return totals

    def _fold(self) -> None:
        """Move what has been counted into the totals."""
        for table, shape in self._shapes.items():
            self._totals[table][:2] += shape
            shape[:] = 0, 0
        for counter in self._counters:
            for (_, owner, index), count in zip(counter.bins, counter.counts.tolist(), strict=True):
                if count and owner is not None:
                    self._totals[owner][2 + index] += count
            counter.counts.zero_()
        self._counters = list(self._stores.values())


def average_traffic(rows: int, totals: Sequence[float], rank_steps: int, queries: float = 0) -> Traffic:
    ids, bags, *ranges = (total / rank_steps for total in totals)
    edges = tuple(row_edges(rows).tolist())
    return Traffic(ids=ids, bags=bags, edges=edges, rows=tuple(ranges), queries=queries / rank_steps)
