"""A plan as text. It is plain ASCII, so that any terminal or log can show it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from lightning_shard.plan.demand import ELEMENT_SIZES
from lightning_shard.plan.estimate import EstimatedPlan
from lightning_shard.plan.layout import bands
from lightning_shard.plan.placement import TablePlan
from lightning_shard.plan.sizes import format_size
from lightning_shard.plan.typed_values import printable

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
    ranks = _count(cluster.world_size, f"{cluster.device} rank") + (f" of {hosts} hosts" if hosts > 1 else "")
    return f"Sharding plan: {_count(len(plan.tables), 'table')} ({size}) on {ranks}"


def weight_bytes(plan: EstimatedPlan, name: str) -> int:
    spec = plan.specs[name]
    return spec.rows * spec.cols * ELEMENT_SIZES[spec.stored_dtype or spec.dtype]


def table_row(plan: EstimatedPlan, name: str) -> list[str]:
    table = plan.tables[name]
    shape, size = f"{table.rows:,} x {table.cols}", format_size(weight_bytes(plan, name))
    shape += " bf16" if plan.specs[name].stored_dtype else ""
    return [name, shape, size, table.sharding, _rank_list(table), _shard_shape(table), table.storage, table.kernel]


TABLE_COLUMNS = ("table", "shape", "size", "sharding", "ranks", "shard", "storage", "kernel")


def _tables(plan: EstimatedPlan) -> list[str]:
    names, rest = list(plan.tables), []
    if len(names) > _MOST_TABLES:
        names.sort(key=lambda name: -weight_bytes(plan, name))
        names, rest = names[: _MOST_TABLES // 2], names[_MOST_TABLES // 2 :]
    lines = _aligned([TABLE_COLUMNS, *(table_row(plan, name) for name in names)], right=(1, 2)) if names else []
    if rest:
        kinds = Counter((table.sharding, table.storage, table.kernel) for table in map(plan.tables.__getitem__, rest))
        lines.append(f"and {len(rest):,} smaller tables ({format_size(sum(weight_bytes(plan, n) for n in rest))}):")
        lines += [f"  {count:,} {', '.join(kind)}" for kind, count in kinds.most_common()]
    return lines


def _ranks(plan: EstimatedPlan) -> list[str]:
    ranks = range(plan.cluster.world_size)
    memories, loads = [plan.memory(rank) for rank in ranks], [plan.load(rank) for rank in ranks]
    fullest, limit = max(memory.total for memory in memories), plan.cluster.memory
    shown = set(ranks)
    if len(ranks) > _MOST_RANKS:
        by_load, by_memory = sorted(ranks, key=plan.load), sorted(ranks, key=lambda rank: memories[rank].total)
        shown = {*by_load[:2], *by_load[-4:], *by_memory[:2], *by_memory[-4:]}
    parts = ["weights", "optimizer_state", "buffers"]
    parts += [part for part in ("cache", "host", "disk") if any(getattr(memory, part) for memory in memories)]
    rows = [["rank", "memory", "", *(part.removeprefix("optimizer_") for part in parts), "load", ""]]
    for rank in sorted(shown):
        memory = memories[rank]
        sizes = [format_size(getattr(memory, part)) for part in parts]
        load = [_bar(loads[rank], max(loads)), f"{loads[rank] * 1e3:.2f} ms"]
        rows.append([str(rank), _bar(memory.total, max(fullest, limit or 0)), format_size(memory.total), *sizes, *load])
    lines = _aligned(rows, right=(0, *range(2, 3 + len(parts)), 4 + len(parts)))
    if len(shown) < len(ranks):
        lines.append(f"and {len(ranks) - len(shown)} ranks between these in memory and load")
    imbalance = max(loads) * len(loads) / sum(loads) if any(loads) else 1
    share = share_of_limit(fullest, limit) if limit else format_size(fullest)
    return [*lines, f"Fullest rank: {share}. Busiest rank: {imbalance:.2f} x the mean load."]


def _unsharded(plan: EstimatedPlan) -> list[str]:
    lines = [f"  {name}: {reason}" for name, reason in plan.unsharded.items()]
    if len(lines) > _MOST_TABLES:
        lines[_MOST_TABLES:] = [f"  and {len(lines) - _MOST_TABLES:,} more, listed in plan.unsharded"]
    return ["Not sharded, left with DDP:", *lines] if lines else []


def _hint(plan: EstimatedPlan) -> list[str]:
    names = [
        name for name, table in plan.tables.items() if table.storage != "device" and plan.specs[name].gains_by_bf16
    ]
    return [f"dtype='bf16' would halve the rows of {_count(len(names), 'offloaded table')}."] if names else []


def _rank_list(table: TablePlan) -> str:
    runs: list[list[int]] = []
    for shard in table.shards:
        if runs and runs[-1][-1] + 1 == shard.rank:
            runs[-1].append(shard.rank)
        else:
            runs.append([shard.rank])
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)
    return text if len(text) <= 16 else f"{len(table.shards)} ranks"


def _shard_shape(table: TablePlan) -> str:
    if bands(table.shards) == (1, 1):
        return "whole"
    sides = [len(shard.rows) for shard in table.shards], [len(shard.cols) for shard in table.shards]
    return " x ".join(f"{max(s):,}" if min(s) == max(s) else f"{min(s):,}..{max(s):,}" for s in sides)


def _bar(value: float, full: float) -> str:
    return f"[{'#' * round(_BAR * value / full) if full else '':.<{_BAR}}]"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _ascii(text: str) -> str:
    return printable(text).encode("ascii", "backslashreplace").decode()


def _aligned(rows: Sequence[Sequence[str]], right: Sequence[int]) -> list[str]:
    rows = [list(map(_ascii, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{'>' if at in right else '<'}{widths[at]}}" for at, cell in enumerate(row)).rstrip()
        for row in rows
    ]
