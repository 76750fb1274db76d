"""A plan as a picture: one bar a rank, made of the shards that it holds, beside a bar for its load."""

from __future__ import annotations

from html import escape

from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.report import TABLE_COLUMNS, headline, share_of_limit, table_row, weight_bytes
from lightning_shard.plan.sizes import format_size
from lightning_shard.plan.typed_values import printable

_COLOURS = (
    *("#8ab8e6", "#f5b971", "#94d19a", "#ee9a9a", "#bfa8e0", "#e6d870"),
    *("#7fd0cc", "#efa9d2", "#c9a88a", "#b5cf6b", "#9fa8f0", "#f59c74"),
)
_SHARED = "#dde1e6"
_WIDTH, _LEFT, _MEMORY, _LOAD_LEFT, _LOAD = 1000, 84, 620, 790, 120  # pixels
_CHARACTER = 6.6  # the width of an average character


def render_svg(plan: ShardingPlan) -> str:
    """A standalone SVG. The largest tables get a colour each; hovering over a shard shows its rows and columns."""
    cluster, ranks = plan.cluster, range(plan.cluster.world_size)
    names = sorted(plan.tables, key=lambda name: -weight_bytes(plan, name))
    colours = dict(zip(names, _COLOURS, strict=False))
    usages = {name: plan.usage(name) for name in colours}
    shards = {name: {shard.rank: shard for shard in plan.tables[name].shards} for name in colours}
    fullest, busiest = max(plan.memory(rank).total for rank in ranks) or 1, max(map(plan.load, ranks)) or 1
    height = 34 if len(ranks) <= 16 else 15
    # The bars are scaled to the fullest rank, so that small shards show. The heading says how full that is.
    limit = f". Longest bar: {share_of_limit(fullest, cluster.memory)}" if cluster.memory else ""
    parts = [
        _text(16, 24, headline(plan), 'font-size="16" font-weight="bold"'),
        _text(_LEFT, 54, f"Memory: weights, optimizer state, caches and buffers{limit}"),
        _text(_LOAD_LEFT, 54, "Modelled time a step"),
    ]
    y = 66
    for rank in ranks:
        y += 10 if rank and rank % cluster.ranks_per_host == 0 else 0
        middle, total, x = y + height / 2, plan.memory(rank).total, float(_LEFT)
        parts.append(_text(16, middle, f"rank {rank}"))
        parts.append(_box(x, y, _MEMORY * total / fullest, height, _SHARED, "everything else"))
        for name, usage in usages.items():
            if shard := shards[name].get(rank):
                size = usage.shards[rank][1].total
                width = _MEMORY * size / fullest
                span = f"[{shard.rows.start}:{shard.rows.stop}, {shard.cols.start}:{shard.cols.stop}]"
                parts.append(_box(x, y, width, height, colours[name], f"{name}{span}: {format_size(size)}"))
                if labels := [label for label in (f"{name} {span}", name) if len(label) * _CHARACTER + 10 < width]:
                    parts.append(_text(x + 5, middle, labels[0], 'pointer-events="none"'))
                x += width
        parts.append(_text(_LEFT + _MEMORY * total / fullest + 6, middle, format_size(total)))
        width = _LOAD * plan.load(rank) / busiest
        parts.append(_box(_LOAD_LEFT, y, width, height, "#64748b", "load"))
        parts.append(_text(_LOAD_LEFT + width + 6, middle, f"{plan.load(rank) * 1e3:.2f} ms"))
        y += height + 3

    legend = [(colour, _caption(plan, name)) for name, colour in colours.items()]
    smaller = f"{len(names) - len(colours):,} smaller tables, " if len(names) > len(colours) else ""
    legend.append((_SHARED, f"{smaller}dense model and receive buffers"))
    for index, (colour, caption) in enumerate(legend):
        left, top = 16 + index % 2 * _WIDTH // 2, y + 16 + index // 2 * 20
        parts += [_box(left, top, 14, 14, colour, caption), _text(left + 20, top + 7, caption)]
    bottom = top + 30
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom}" '
            f'viewBox="0 0 {_WIDTH} {bottom}" font-family="sans-serif" font-size="12" fill="#1f2933">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def render_html(plan: ShardingPlan) -> str:
    """A standalone page: the picture, then every table."""
    rows = ["".join(f"<th>{column}</th>" for column in TABLE_COLUMNS)]
    rows += ["".join(f"<td>{_safe(cell)}</td>" for cell in table_row(plan, name)) for name in plan.tables]
    rows += [
        f'<td>{_safe(name)}</td><td colspan="7">left with DDP: {_safe(reason)}</td>'
        for name, reason in plan.unsharded.items()
    ]
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n<title>Sharding plan</title>\n'
        "<style>body{font:13px sans-serif;color:#1f2933}table{border-collapse:collapse;margin:16px}"
        "td,th{padding:3px 18px 3px 0;text-align:left;border-bottom:1px solid #e9ebee}</style>\n"
        f"{render_svg(plan)}<table>\n{body}\n</table>\n</html>\n"
    )


def _caption(plan: ShardingPlan, name: str) -> str:
    table = plan.tables[name]
    storage = "" if table.storage == "device" else f", on {table.storage}"
    shown = name if len(name) <= 28 else f"...{name[-25:]}"
    return f"{shown}: {table.rows:,} x {table.cols}, {table.sharding}{storage}"


def _box(x: float, y: float, width: float, height: float, colour: str, title: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}" stroke="white" '
        f'stroke-width="0.5"><title>{_safe(title)}</title></rect>'
    )


def _text(x: float, middle: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{middle + 4:.1f}" {attributes}>{_safe(text)}</text>'


def _safe(text: str) -> str:
    """Escaped and in ASCII, so that the file reads the same in any encoding."""
    return escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()
