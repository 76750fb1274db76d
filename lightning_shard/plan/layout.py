"""The named layouts: building them evenly, naming a grid, and checking that shards form one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from lightning_shard.plan.placement import Shard, TablePlan, grid, split_evenly
from lightning_shard.plan.specs import Cluster


def bands(shards: Sequence[Shard]) -> tuple[int, int]:
    """The numbers of row bands and of column bands."""
    return len({shard.rows for shard in shards}), len({shard.cols for shard in shards})


def sharding_of(shards: Sequence[Shard]) -> str:
    row_bands, col_bands = bands(shards)
    if row_bands > 1 and col_bands > 1:
        return "grid"
    if row_bands > 1:
        return "row_wise"
    if col_bands > 1:
        return "column_wise"
    return "table_wise"


def by_host(ranks: Sequence[int], cluster: Cluster) -> list[list[int]]:
    hosts: dict[int, list[int]] = {}
    for rank in ranks:
        hosts.setdefault(rank // cluster.ranks_per_host, []).append(rank)
    return list(hosts.values())


def even_shards(rows: int, cols: int, sharding: str, ranks: Sequence[int], col_bands: int = 0) -> Sequence[Shard]:
    """Split a table evenly over `ranks`, in their order. A grid is as square as possible, unless given `col_bands`."""
    if sharding == "data_parallel":
        return tuple(Shard(rank, range(rows), range(cols)) for rank in sorted(ranks))
    if sharding == "column_wise":
        col_bands = len(ranks)
    elif sharding != "grid":
        col_bands = 1
    elif not col_bands:
        col_bands = max(count for count in range(1, math.isqrt(len(ranks)) + 1) if len(ranks) % count == 0)
    columns = split_evenly(cols, col_bands)
    row_bands = 1 if sharding in ("table_wise", "column_wise") else len(ranks) // len(columns)
    return grid(split_evenly(rows, row_bands), columns, ranks)


def check_table(name: str, table: TablePlan, world_size: int) -> None:
    """Raise unless the shards cover the table exactly once, as a grid, on ranks that exist."""
    problem = _rank_problem(table, world_size) or _cover_problem(table)
    if problem:
        raise ValueError(f"The plan for table {name!r} is not valid: {problem}.")


def _rank_problem(table: TablePlan, world_size: int) -> str | None:
    seen = set()
    for shard in table.shards:
        if not 0 <= shard.rank < world_size:
            return f"there is no rank {shard.rank}; the ranks are 0 to {world_size - 1}"
        if shard.rank in seen:
            return f"rank {shard.rank} has two shards, and a rank may hold only one shard of a table"
        seen.add(shard.rank)
    return None if seen else "it has no shards"


def _cover_problem(table: TablePlan) -> str | None:
    row_bands = {shard.rows for shard in table.shards}
    col_bands = {shard.cols for shard in table.shards}
    if table.replicated:
        if (row_bands, col_bands) != ({range(table.rows)}, {range(table.cols)}) or table.storage != "device":
            return "a data_parallel table is whole on the device of every rank"
        return None
    problem = _band_problem("rows", row_bands, table.rows) or _band_problem("columns", col_bands, table.cols)
    if problem:
        return problem
    cells = {(shard.rows, shard.cols) for shard in table.shards}
    if len(cells) < len(table.shards):
        return "two shards overlap entirely; use data_parallel for a copy on every rank"
    if len(cells) < len(row_bands) * len(col_bands):
        return "there is a gap: the shards do not fill every cell of their grid"
    return None


def _band_problem(what: str, found: set[range], size: int) -> str | None:
    """Why the bands do not cover 0 to `size` exactly once."""
    spans = sorted((band.start, band.stop) for band in found)
    for start, stop in spans:
        if not 0 <= start < stop <= size:
            return f"{what} [{start}, {stop}) are empty or outside its {size} {what}"
    for (start, stop), (next_start, next_stop) in pairwise([(0, 0), *spans, (size, size)]):
        if stop < next_start:
            return f"there is a gap: no shard holds {what} [{stop}, {next_start})"
        if stop > next_start:
            return (
                f"{what} [{start}, {stop}) and [{next_start}, {next_stop}) overlap; shards must form a grid, "
                "with the same column boundaries in every row band"
            )
    return None
