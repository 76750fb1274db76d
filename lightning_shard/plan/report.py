"""A plan as text. It is plain ASCII, so that any terminal or log can show it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from lightning_shard.plan.demand import ELEMENT_SIZES
from lightning_shard.plan.estimate import EstimatedPlan, imbalance_of
from lightning_shard.plan.layout import bands
from lightning_shard.plan.messages import printable
from lightning_shard.plan.placement import TablePlan
from lightning_shard.plan.sizes import format_size

TABLE_COLUMNS = ("table", "shape", "size", "sharding", "ranks", "shard", "storage", "kernel")
_MOST_TABLES = 40
_MOST_RANKS = 16
_BAR = 16


def render_text(plan: EstimatedPlan) -> str:
    """The report. Of many tables it lists the largest, and of many ranks the busiest, fullest and idlest."""
    sections = [[headline(plan)], _tables(plan), _ranks(plan), _unsharded(plan), _hint(plan)]
    return "\n\n".join("\n".join(map(_ascii, lines)) for lines in sections if lines)


def share_of_limit(size: int, limit: int) -> str:
    """Such as "1.0 GiB of 8.0 GiB (12%)"."""
    share = "under 1%" if 0 < 100 * size < limit else f"{size / limit:.0%}"
    return f"{format_size(size)} of {format_size(limit)} ({share})"


def headline(plan: EstimatedPlan) -> str:
    cluster = plan.cluster
    hosts = -(-cluster.world_size // cluster.ranks_per_host)
    size = format_size(sum(weight_bytes(plan, name) for name in plan.tables))
    ranks = _count(cluster.world_size, f"{cluster.device} rank")
    if hosts > 1:
        ranks += f" of {hosts} hosts"
    return f"Sharding plan: {_count(len(plan.tables), 'table')} ({size}) on {ranks}"


def weight_bytes(plan: EstimatedPlan, name: str) -> int:
    spec = plan.specs[name]
    return spec.rows * spec.cols * ELEMENT_SIZES[spec.stored_dtype or spec.dtype]


def table_row(plan: EstimatedPlan, name: str) -> list[str]:
    table = plan.tables[name]
    shape = f"{table.rows:,} x {table.cols}"
    if plan.specs[name].stored_dtype:
        shape += " bf16"
    size = format_size(weight_bytes(plan, name))
    return [name, shape, size, table.sharding, _rank_list(table), _shard_shape(table), table.storage, table.kernel]


def _tables(plan: EstimatedPlan) -> list[str]:
    names = list(plan.tables)
    if not names:
        return []
    smaller = []
    if len(names) > _MOST_TABLES:
        names.sort(key=lambda name: -weight_bytes(plan, name))
        names, smaller = names[: _MOST_TABLES // 2], names[_MOST_TABLES // 2 :]
    lines = _aligned([TABLE_COLUMNS, *(table_row(plan, name) for name in names)], right=(1, 2))
    if smaller:
        size = sum(weight_bytes(plan, name) for name in smaller)
        tables = [plan.tables[name] for name in smaller]
        kinds = Counter((table.sharding, table.storage, table.kernel) for table in tables)
        lines.append(f"and {len(smaller):,} smaller tables ({format_size(size)}):")
        lines += [f"  {count:,} {', '.join(kind)}" for kind, count in kinds.most_common()]
    return lines


def _ranks(plan: EstimatedPlan) -> list[str]:
    ranks = range(plan.cluster.world_size)
    memories = [plan.memory(rank) for rank in ranks]
    loads = [plan.load(rank) for rank in ranks]
    fullest = max(memory.total for memory in memories)
    limit = plan.cluster.memory
    parts = ["weights", "optimizer_state", "buffers"]
    parts += [part for part in ("cache", "host", "disk") if any(getattr(memory, part) for memory in memories)]

    listed = _listed_ranks(plan)
    rows = [["rank", "memory", "", *(part.removeprefix("optimizer_") for part in parts), "load", ""]]
    for rank in listed:
        memory = memories[rank]
        total = [_bar(memory.total, max(fullest, limit or 0)), format_size(memory.total)]
        sizes = [format_size(getattr(memory, part)) for part in parts]
        load = [_bar(loads[rank], max(loads)), f"{loads[rank] * 1e3:.2f} ms"]
        rows.append([str(rank), *total, *sizes, *load])
    bar_columns = (1, 3 + len(parts))
    lines = _aligned(rows, right=[column for column in range(len(rows[0])) if column not in bar_columns])
    if len(listed) < len(ranks):
        lines.append(f"and {len(ranks) - len(listed)} ranks between these in memory and load")

    share = share_of_limit(fullest, limit) if limit else format_size(fullest)
    return [*lines, f"Fullest rank: {share}. Busiest rank: {imbalance_of(loads):.2f} x the mean load."]


def _listed_ranks(plan: EstimatedPlan) -> Sequence[int]:
    """All of them, or of many, the extremes in load and in memory."""
    ranks = range(plan.cluster.world_size)
    if len(ranks) <= _MOST_RANKS:
        return ranks
    by_load = sorted(ranks, key=plan.load)
    by_memory = sorted(ranks, key=lambda rank: plan.memory(rank).total)
    return sorted({*by_load[:2], *by_load[-4:], *by_memory[:2], *by_memory[-4:]})


def _unsharded(plan: EstimatedPlan) -> list[str]:
    if not plan.unsharded:
        return []
    lines = [f"  {name}: {reason}" for name, reason in plan.unsharded.items()]
    if len(lines) > _MOST_TABLES:
        lines[_MOST_TABLES:] = [f"  and {len(lines) - _MOST_TABLES:,} more, listed in plan.unsharded"]
    return ["Not sharded, left with DDP:", *lines]


def _hint(plan: EstimatedPlan) -> list[str]:
    count = sum(table.storage != "device" and plan.specs[name].gains_by_bf16 for name, table in plan.tables.items())
    if not count:
        return []
    return [f"dtype='bf16' would halve the rows of {_count(count, 'offloaded table')}."]


def _rank_list(table: TablePlan) -> str:
    """Such as "0-3,6", or only a count if that is too long."""
    runs: list[list[int]] = []  # of consecutive ranks
    for shard in table.shards:
        if runs and runs[-1][-1] + 1 == shard.rank:
            runs[-1].append(shard.rank)
        else:
            runs.append([shard.rank])
    items = []
    for run in runs:
        if len(run) > 2:
            items.append(f"{run[0]}-{run[-1]}")
        else:
            items += map(str, run)
    text = ",".join(items)
    return text if len(text) <= 16 else f"{len(table.shards)} ranks"


def _shard_shape(table: TablePlan) -> str:
    if bands(table.shards) == (1, 1):
        return "whole"
    heights = _span([len(shard.rows) for shard in table.shards])
    widths = _span([len(shard.cols) for shard in table.shards])
    return f"{heights} x {widths}"


def _span(lengths: Sequence[int]) -> str:
    if min(lengths) == max(lengths):
        return f"{max(lengths):,}"
    return f"{min(lengths):,}..{max(lengths):,}"


def _bar(value: float, full: float) -> str:
    filled = round(_BAR * value / full) if full else 0
    return f"[{'#' * filled}{'.' * (_BAR - filled)}]"


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _ascii(text: str) -> str:
    return printable(text).encode("ascii", "backslashreplace").decode()


def _aligned(rows: Sequence[Sequence[str]], right: Sequence[int]) -> list[str]:
    """One line for each row. The columns in `right` are aligned to the right."""
    rows = [list(map(_ascii, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    justify = [str.rjust if column in right else str.ljust for column in range(len(widths))]
    lines = []
    for row in rows:
        cells = [justify[column](cell, widths[column]) for column, cell in enumerate(row)]
        lines.append("  ".join(cells).rstrip())
    return lines
