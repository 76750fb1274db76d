"""The step-time model: the seconds that a table adds to a rank's step.

All tables share each round, so a round's latency is the same under every plan and is left out. What remains has two
parts: every rank pays to ask (`request_seconds`), and a shard's owner pays to answer and update (`serve_seconds`).
"""

from __future__ import annotations

from dataclasses import dataclass

from lightning_shard.plan.demand import Demand
from lightning_shard.plan.specs import Cluster

_ROW_BYTES = 256  # the constants are for rows of 64 float32 values
_ROW_OVERHEAD = 0.25  # the part of a row's cost that does not shrink with its width


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """Nanoseconds that one kind of device spends on each unit of work."""

    route: float  # an id: sort and remove duplicates
    search: float  # an id: find its row band
    pool: float  # an id: add its row to a bag, or its gradient to a row
    read: float  # a row: gather it from a shard
    copy: float  # a row: a sequential copy, or adding it to a sum
    find: float  # a key of a keyed table: search its bucket, and record its use
    update: float  # a distinct row: the optimizer's update
    dense_update: float  # every row of a shard whose optimizer needs a dense gradient
    score: float  # a row and a query: one product
    within_host: float  # a row, one way, shared between sender and receiver
    between_hosts: float
    host: float  # a distinct row of a shard in host memory: the cache's upkeep and misses
    disk: float
    shard: float  # a shard, on its owner
    column_band: float  # a column band, on every rank
    replica: float  # a data-parallel table, on every rank


SPEEDS = {
    "cpu": Speeds(
        route=40,
        search=3,
        pool=30,
        read=80,
        copy=50,
        find=250,
        update=350,
        dense_update=250,
        score=2.5,
        within_host=250,
        between_hosts=500,
        host=400,
        disk=2000,
        shard=60_000,
        column_band=100_000,
        replica=1_000_000,
    ),
    # Estimates from data sheets (2 TB/s memory, NVLink, 200 Gb/s between hosts, PCIe 4, NVMe), never measured.
    "cuda": Speeds(
        route=0.5,
        search=0.05,
        pool=0.2,
        read=0.4,
        copy=0.3,
        find=1.0,
        update=1.5,
        dense_update=1.2,
        score=0.005,
        within_host=1.5,
        between_hosts=12,
        host=25,
        disk=1000,
        shard=10_000,
        column_band=20_000,
        replica=100_000,
    ),
}


def request_seconds(demand: Demand, row_bands: int, col_bands: int) -> float:
    """What every rank spends on its own lookups in a table that is cut into this grid."""
    speeds = SPEEDS[demand.cluster.device]
    ways = _ways(demand)
    scale = col_bands * _scale(demand.spec.cols / col_bands * demand.element_size)
    received = demand.received(row_bands)

    route = speeds.route
    if row_bands > 1:
        route += speeds.search
    time = col_bands * (speeds.column_band + demand.ids * route)
    time += ways * scale * received * _wire(demand.cluster) / 2
    if demand.pooled(row_bands):
        time += ways * scale * (received * speeds.copy)
    else:
        time += ways * scale * (demand.ids * speeds.pool)
    if col_bands > 1:  # the column shards are joined
        time += ways * scale * received * 2 * speeds.copy
    return time * 1e-9


def serve_seconds(demand: Demand, rows: range, width: int, row_bands: int, storage: str) -> float:
    """What the owner of a shard spends on all ranks' lookups in it, and on its update."""
    cluster = demand.cluster
    speeds = SPEEDS[cluster.device]
    scale = _scale(width * demand.element_size)
    trained = demand.is_trained  # as a factor, it drops the terms for gradients
    ways = _ways(demand)
    ids, distinct, touched = demand.within(rows)
    wire = ways * _wire(cluster) / 2

    if demand.pooled(row_bands):
        for_each_rank = trained * ids * speeds.route + scale * (ways * ids * speeds.pool + demand.bags * wire)
    else:
        for_each_rank = scale * distinct * (speeds.read + wire + trained * speeds.copy)
    if demand.spec.is_keyed:
        for_each_rank += distinct * speeds.find
    time = speeds.shard + cluster.world_size * for_each_rank

    if demand.is_dense:
        time += scale * (len(rows) * speeds.dense_update)
    elif trained:
        time += scale * (touched * speeds.update)

    time += cluster.world_size * _scoring(demand, len(rows) * width / demand.spec.cols)
    if demand.queries and width < demand.spec.cols:  # the column shards swap rows for each pass, and their gradients
        time += scale * len(rows) * (1 + 2 * trained) * _wire(cluster)

    if storage == "host":
        time += scale * touched * speeds.host
    elif storage == "disk":
        time += scale * touched * speeds.disk
    return time * 1e-9


def replica_seconds(demand: Demand) -> float:
    """What every rank spends on a data-parallel table: a local lookup, the reduction and the whole update."""
    spec, cluster = demand.spec, demand.cluster
    speeds = SPEEDS[cluster.device]
    time = demand.ids * speeds.read
    if demand.is_dense:
        time += demand.ids * speeds.pool + spec.rows * (2 * _wire(cluster) + speeds.dense_update)
    elif demand.is_trained:
        time += demand.ids * speeds.pool + cluster.world_size * demand.distinct * (_wire(cluster) + speeds.copy)
        _, _, touched = demand.within(range(spec.rows))
        time += touched * speeds.update
    return (speeds.replica + _scoring(demand, spec.rows) + time * _scale(spec.cols * demand.element_size)) * 1e-9


def transfer_seconds(size: int, cluster: Cluster) -> float:
    """The time for one rank to send or receive `size` bytes and put them in place."""
    speeds = SPEEDS[cluster.device]
    has_several_hosts = cluster.world_size > cluster.ranks_per_host
    link = speeds.between_hosts if has_several_hosts else speeds.within_host
    return size / _ROW_BYTES * (link + speeds.copy) * 1e-9


def _ways(demand: Demand) -> int:
    """Rows travel one way, and a trained table's gradients travel back."""
    return 2 if demand.is_trained else 1


def _scoring(demand: Demand, rows: float) -> float:
    """Nanoseconds for one rank's queries. Training takes four products where evaluation takes one."""
    products = 4 if demand.is_trained else 1
    return products * demand.queries * rows * SPEEDS[demand.cluster.device].score * demand.spec.cols / 64


def _scale(row_bytes: float) -> float:
    """The cost of a row of this size, as a multiple of the constants' row."""
    return _ROW_OVERHEAD + (1 - _ROW_OVERHEAD) * row_bytes / _ROW_BYTES


def _wire(cluster: Cluster) -> float:
    """Nanoseconds a row one way, averaged over a rank's peers. Rows that it sends to itself are free."""
    speeds = SPEEDS[cluster.device]
    on_host = min(cluster.ranks_per_host, cluster.world_size)
    elsewhere = cluster.world_size - on_host
    return ((on_host - 1) * speeds.within_host + elsewhere * speeds.between_hosts) / cluster.world_size
