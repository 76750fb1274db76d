"""A whole model's placement, with the memory and time that it is expected to take."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from lightning_shard.plan.cost import replica_seconds, request_seconds, serve_seconds
from lightning_shard.plan.demand import Demand
from lightning_shard.plan.layout import bands
from lightning_shard.plan.memory import Memory, dense_memory, hash_bytes, request_bytes, saved_bytes, shard_memory
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.plan.specs import Cluster, TableSpec, Traffic


def imbalance_of(loads: Sequence[float]) -> float:
    """The busiest rank's load over the mean."""
    return max(loads) * len(loads) / sum(loads) if any(loads) else 1.0


@dataclass(frozen=True)
class Usage:
    """What one table costs: something on every rank, and more on each rank that holds a shard."""

    request_seconds: float
    request_bytes: int
    shards: dict[int, tuple[float, Memory]]  # by rank: its seconds a step, and its memory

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
        _, memory = self._figures[self._checked(rank)]
        return memory

    def load(self, rank: int) -> float:
        """The modelled seconds a step that `rank` spends on the tables."""
        seconds, _ = self._figures[self._checked(rank)]
        return seconds

    def snapshot_bytes(self, rank: int) -> int:
        """The host memory that a background save takes on `rank`: at most this, since dense state may be rank 0's."""
        dense = self.cluster.dense_optimizer_state
        if rank == 0:
            dense += self.cluster.dense_weights
        return dense + sum(saved_bytes(demand, shard) for demand, shard in self._saved_shards(rank))

    def row_hash_bytes(self, rank: int) -> int:
        """The host memory that incremental saves take on `rank`, which holds old and new hashes during one."""
        return 2 * sum(hash_bytes(demand, shard) for demand, shard in self._saved_shards(rank))

    def spare_host_memory(self, rank: int) -> float:
        """The bytes of the host's budget that the plan leaves on `rank`. On CPU that is the device's budget too."""
        memory = self.memory(rank)
        used = memory.host
        limits = [self.cluster.host_memory]
        if self.cluster.device == "cpu":
            used += memory.total
            limits.append(self.cluster.memory)
        limit = min((size for size in limits if size is not None), default=math.inf)
        return max(0, limit - used)

    def _saved_shards(self, rank: int) -> Iterator[tuple[Demand, Shard]]:
        """The shards that `rank` writes to a checkpoint. Rank 0 writes the data-parallel tables."""
        for name, table in self.tables.items():
            shard = table.shard_on(rank)
            if shard is not None and (rank == 0 or not table.replicated):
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
        """Each rank's load and memory."""
        usages = [self.usage(name) for name in self.tables]
        shared_seconds = sum((usage.request_seconds for usage in usages), 0.0)
        shared_memory = dense_memory(self.cluster) + Memory(buffers=sum(usage.request_bytes for usage in usages))
        loads = [shared_seconds] * self.cluster.world_size
        memories = [shared_memory] * self.cluster.world_size
        for usage in usages:
            for rank, (seconds, memory) in usage.shards.items():
                loads[rank] += seconds
                memories[rank] += memory
        return list(zip(loads, memories, strict=True))
