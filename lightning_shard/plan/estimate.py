"""A whole model's placement, with the memory and time that it is expected to take."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from lightning_shard.plan.cost import replica_seconds, request_seconds, serve_seconds
from lightning_shard.plan.demand import Demand
from lightning_shard.plan.layout import bands
from lightning_shard.plan.memory import Memory, dense_memory, hash_bytes, request_bytes, saved_bytes, shard_memory
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.plan.specs import Cluster, TableSpec, Traffic


@dataclass(frozen=True)
class Usage:
    """What one table costs: something on every rank, and more on each rank that holds a shard."""

    request_seconds: float
    request_bytes: int
    shards: dict[int, tuple[float, Memory]]  # by rank

    @classmethod
    def of(cls, demand: Demand, table: TablePlan) -> Usage:
        if table.replicated:
            each = replica_seconds(demand), shard_memory(demand, table, table.shards[0], 1)
            return cls(0.0, 0, {shard.rank: each for shard in table.shards})
        row_bands, col_bands = bands(table.shards)
        shards = {
            shard.rank: (
                serve_seconds(demand, shard.rows, len(shard.cols), row_bands, table.storage),
                shard_memory(demand, table, shard, row_bands),
            )
            for shard in table.shards
        }
        return cls(request_seconds(demand, row_bands, col_bands), request_bytes(demand, row_bands), shards)


@dataclass(frozen=True, repr=False)
class EstimatedPlan:
    """The data of a `ShardingPlan`, which adds its report and its file."""

    tables: dict[str, TablePlan]
    specs: dict[str, TableSpec]
    cluster: Cluster
    unsharded: dict[str, str] = field(default_factory=dict)  # tables left with DDP, and why
    ids_per_sample: dict[str, float] = field(default_factory=dict)  # the user's hints
    traffic: dict[str, Traffic] = field(default_factory=dict)  # measurements, which replace the hints

    def memory(self, rank: int) -> Memory:
        """The bytes that `rank` is expected to hold."""
        return self._figures[self._checked(rank)][1]

    def load(self, rank: int) -> float:
        """The modelled seconds a step that `rank` spends on the tables."""
        return self._figures[self._checked(rank)][0]

    def snapshot_bytes(self, rank: int) -> int:
        """The host memory that a background save takes on `rank`: at most this, since dense state may be rank 0's."""
        dense = self.cluster.dense_optimizer_state + (self.cluster.dense_weights if rank == 0 else 0)
        return dense + sum(saved_bytes(demand, shard) for demand, shard in self._saved_shards(rank))

    def row_hash_bytes(self, rank: int) -> int:
        """The host memory that incremental saves take on `rank`, which holds old and new hashes during one."""
        return 2 * sum(hash_bytes(demand, shard) for demand, shard in self._saved_shards(rank))

    def spare_host_memory(self, rank: int) -> float:
        """The bytes of the host's budget that the plan leaves on `rank`. On CPU that is the device's budget too."""
        memory, on_cpu = self.memory(rank), self.cluster.device == "cpu"
        limits = [self.cluster.host_memory, self.cluster.memory if on_cpu else None]
        limit = min((size for size in limits if size is not None), default=math.inf)
        return max(0, limit - memory.host - (memory.total if on_cpu else 0))

    def _saved_shards(self, rank: int) -> Iterator[tuple[Demand, Shard]]:
        for name, table in self.tables.items():
            if (shard := table.shard_on(rank)) and not (table.replicated and rank > 0):
                yield self.demand(name), shard

    def demand(self, name: str) -> Demand:
        return Demand(self.specs[name], self.cluster, self.ids_per_sample.get(name), self.traffic.get(name))

    def usage(self, name: str) -> Usage:
        return Usage.of(self.demand(name), self.tables[name])

    def _checked(self, rank: int) -> int:
        if not 0 <= rank < self.cluster.world_size:
            raise ValueError(f"There is no rank {rank}; the ranks are 0 to {self.cluster.world_size - 1}.")
        return rank

    @cached_property
    def _figures(self) -> list[tuple[float, Memory]]:
        usages = [self.usage(name) for name in self.tables]
        shared = dense_memory(self.cluster) + Memory(buffers=sum(usage.request_bytes for usage in usages))
        figures = [(sum((usage.request_seconds for usage in usages), 0.0), shared)] * self.cluster.world_size
        for usage in usages:
            for rank, (seconds, memory) in usage.shards.items():
                figures[rank] = figures[rank][0] + seconds, figures[rank][1] + memory
        return figures
