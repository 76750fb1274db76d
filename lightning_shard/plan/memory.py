"""The memory estimate: the bytes that tables take on each rank."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lightning_shard.plan.demand import Demand
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.plan.specs import Cluster

# Queries and rows in a tile of scores. On CPU it stays in a core's cache; on a GPU it outlasts its kernels' launches.
SCORE_TILES = {"cpu": (512, 256), "cuda": (4096, 4096)}
_INDEX_BYTES_A_ROW = 4
_INDEX_BYTES_A_SLOT = 17


@dataclass(frozen=True, slots=True)
class Memory:
    """Bytes on one rank. `total` is what its compute device holds (RAM on CPU); `host` and `disk` are beyond it."""

    weights: int = 0
    optimizer_state: int = 0
    cache: int = 0
    buffers: int = 0
    host: int = 0
    disk: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.optimizer_state + self.cache + self.buffers

    def __add__(self, other: Memory) -> Memory:
        return Memory(
            self.weights + other.weights,
            self.optimizer_state + other.optimizer_state,
            self.cache + other.cache,
            self.buffers + other.buffers,
            self.host + other.host,
            self.disk + other.disk,
        )


def cache_rows(table: TablePlan, shard: Shard, element_size: int) -> int:
    """The rows in an offloaded shard's cache: its share by the load factor, within the cap. Zero on the device."""
    if table.storage == "device":
        return 0
    # Rounding first keeps 100 × 0.07, which is 7.000000000000001, at 7 rows.
    rows = max(1, math.ceil(round(len(shard.rows) * table.cache_load_factor, 6)))
    if table.max_l1_cache_size is None:
        return rows
    return min(rows, int(table.max_l1_cache_size * 2**20) // (len(shard.cols) * element_size))


def dense_memory(cluster: Cluster) -> Memory:
    return Memory(cluster.dense_weights, cluster.dense_optimizer_state, buffers=cluster.dense_buffers)


def saved_bytes(demand: Demand, shard: Shard) -> int:
    """A shard's weights, optimizer state and bookkeeping, wherever they are stored."""
    return len(shard.rows) * saved_row_bytes(demand, len(shard.cols))


def saved_row_bytes(demand: Demand, cols: int) -> int:
    state = cols * demand.spec.update.state_per_element + demand.spec.update.state_per_row
    return cols * demand.stored_size + state * demand.element_size + demand.spec.bookkeeping


def hash_bytes(demand: Demand, shard: Shard) -> int:
    """Incremental checkpoints keep 8 bytes a row of each array, or the row itself if that is less."""
    update = demand.spec.update
    per_row = 8 * (1 + update.state_per_element) + update.state_per_row * demand.element_size
    return len(shard.rows) * (per_row + demand.spec.bookkeeping)


def request_bytes(demand: Demand, row_bands: int) -> int:
    """Every rank's buffers for the rows that it receives and the gradients that it returns."""
    return int(2 * demand.received(row_bands) * demand.spec.cols * demand.element_size) + _scoring_bytes(demand)


def _scoring_bytes(demand: Demand) -> int:
    """A tile of scores with its temporaries, a band of rows with its gradient, and all ranks' queries with theirs."""
    queries = demand.queries * demand.cluster.world_size
    if not queries:
        return 0
    rows, cols = demand.spec.rows, demand.spec.cols
    most_queries, most_rows = SCORE_TILES[demand.cluster.device]
    tile = min(queries, most_queries) * min(rows, most_rows) * 4
    band = min(4 << 20, rows * cols * 4)
    return int(3 * tile + 4 * band + 5 * queries * cols * 4)


def shard_memory(demand: Demand, table: TablePlan, shard: Shard, row_bands: int) -> Memory:
    """What the owner of `shard` holds for it."""
    spec = demand.spec
    rows = len(shard.rows)
    # Bytes a row: as it is looked up, as it is stored, and of its optimizer state.
    row_bytes = len(shard.cols) * demand.element_size
    stored_bytes = len(shard.cols) * demand.stored_size
    state_bytes = spec.update.state_per_element * row_bytes + spec.update.state_per_row * demand.element_size

    weights = rows * stored_bytes
    state = rows * state_bytes
    gradient = rows * row_bytes if demand.is_dense else 0
    if spec.stored_dtype and spec.steps_every_row:
        gradient *= 2  # beside it is the float32 copy that the optimizer steps
    if table.replicated:
        return Memory(weights, state, buffers=gradient or int(2 * demand.distinct * row_bytes))

    buffers = int(2 * demand.served(shard.rows, row_bands) * row_bytes) + rows * spec.bookkeeping
    if spec.stored_dtype and demand.pooled(row_bands):  # each id's row is made float32 before bags are summed
        ids, _, _ = demand.within(shard.rows)
        buffers += int(demand.cluster.world_size * ids * (stored_bytes + row_bytes))
    if table.storage == "device":
        return Memory(weights, state, buffers=buffers + gradient)

    slots = cache_rows(table, shard, demand.stored_size)
    buffers += rows * _INDEX_BYTES_A_ROW + slots * _INDEX_BYTES_A_SLOT
    cache = slots * stored_bytes
    # An optimizer that steps the whole shard does so in host memory, and needs none of its state in the cache.
    cached_state = 0 if spec.steps_every_row else slots * state_bytes
    on_cpu = demand.cluster.device == "cpu"  # where host memory is the device's
    if table.storage == "disk" and on_cpu:
        return Memory(0, cached_state, cache, buffers + gradient, disk=weights + state)
    if table.storage == "disk":
        return Memory(0, cached_state, cache, buffers, host=gradient, disk=weights + state)
    if on_cpu:
        return Memory(weights, state + cached_state, cache, buffers + gradient)
    return Memory(0, cached_state, cache, buffers, host=weights + state + gradient)
