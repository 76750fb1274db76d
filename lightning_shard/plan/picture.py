"""A plan as a picture: one bar a rank, made of the shards that it holds, beside a bar for its load."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

from lightning_shard.plan.messages import printable
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.report import TABLE_COLUMNS, headline, share_of_limit, table_row, weight_bytes
from lightning_shard.plan.sizes import format_size

_COLOURS = (
    *("#8ab8e6", "#f5b971", "#94d19a", "#ee9a9a", "#bfa8e0", "#e6d870"),
    *("#7fd0cc", "#efa9d2", "#c9a88a", "#b5cf6b", "#9fa8f0", "#f59c74"),
)
_SHARED = "#dde1e6"
# In pixels.
_WIDTH = 1000
_MEMORY_LEFT = 84
_MEMORY_WIDTH = 620
_LOAD_LEFT = 790
_LOAD_WIDTH = 120
_CHARACTER = 6.6  # the width of an average character


def render_svg(plan: ShardingPlan) -> str:
    """A standalone SVG. The largest tables get a colour each; hovering over a shard shows its rows and columns."""
    bars = _Bars(plan)
    # The bars are scaled to the fullest rank, so that small shards show. The heading says how full that is.
    memory_heading = "Memory: weights, optimizer state, caches and buffers"
    if plan.cluster.memory:
        memory_heading += f". Longest bar: {share_of_limit(bars.fullest, plan.cluster.memory)}"
    parts = [
        _text(16, 24, headline(plan), 'font-size="16" font-weight="bold"'),
        _text(_MEMORY_LEFT, 54, memory_heading),
        _text(_LOAD_LEFT, 54, "Modelled time a step"),
    ]

    y = 66
    for rank in range(plan.cluster.world_size):
        if rank and rank % plan.cluster.ranks_per_host == 0:
            y += 10  # a gap between hosts
        parts += bars.memory_bar(rank, y)
        parts += bars.load_bar(rank, y)
        y += bars.height + 3

    for index, (colour, caption) in enumerate(bars.legend()):
        row, column = divmod(index, 2)
        left = 16 + column * _WIDTH // 2
        top = y + 16 + row * 20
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


class _Bars:
    """The scales and colours that all ranks' bars share."""

    def __init__(self, plan: ShardingPlan) -> None:
        ranks = range(plan.cluster.world_size)
        largest_first = sorted(plan.tables, key=lambda name: -weight_bytes(plan, name))
        self.plan = plan
        self.colours = dict(zip(largest_first, _COLOURS, strict=False))
        self.usages = {name: plan.usage(name) for name in self.colours}
        self.shards = {name: {shard.rank: shard for shard in plan.tables[name].shards} for name in self.colours}
        self.fullest = max(plan.memory(rank).total for rank in ranks) or 1
        self.busiest = max(map(plan.load, ranks)) or 1
        self.height = 34 if len(ranks) <= 16 else 15

    def memory_bar(self, rank: int, y: int) -> Iterator[str]:
        middle = y + self.height / 2
        total = self.plan.memory(rank).total
        total_width = _MEMORY_WIDTH * total / self.fullest
        yield _text(16, middle, f"rank {rank}")
        yield _box(_MEMORY_LEFT, y, total_width, self.height, _SHARED, "everything else")
        x = float(_MEMORY_LEFT)
        for name, colour in self.colours.items():
            shard = self.shards[name].get(rank)
            if shard is None:
                continue
            _, memory = self.usages[name].shards[rank]
            width = _MEMORY_WIDTH * memory.total / self.fullest
            span = f"[{shard.rows.start}:{shard.rows.stop}, {shard.cols.start}:{shard.cols.stop}]"
            yield _box(x, y, width, self.height, colour, f"{name}{span}: {format_size(memory.total)}")
            labels_that_fit = [label for label in (f"{name} {span}", name) if len(label) * _CHARACTER + 10 < width]
            if labels_that_fit:
                yield _text(x + 5, middle, labels_that_fit[0], 'pointer-events="none"')
            x += width
        yield _text(_MEMORY_LEFT + total_width + 6, middle, format_size(total))

    def load_bar(self, rank: int, y: int) -> Iterator[str]:
        load = self.plan.load(rank)
        width = _LOAD_WIDTH * load / self.busiest
        yield _box(_LOAD_LEFT, y, width, self.height, "#64748b", "load")
        yield _text(_LOAD_LEFT + width + 6, y + self.height / 2, f"{load * 1e3:.2f} ms")

    def legend(self) -> Iterator[tuple[str, str]]:
        """Each colour, with its caption."""
        for name, colour in self.colours.items():
            yield colour, _caption(self.plan, name)
        rest = "dense model and receive buffers"
        if uncoloured := len(self.plan.tables) - len(self.colours):
            rest = f"{uncoloured:,} smaller tables, {rest}"
        yield _SHARED, rest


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
    if len(name) > 28:
        name = f"...{name[-25:]}"
    caption = f"{name}: {table.rows:,} x {table.cols}, {table.sharding}"
    if table.storage != "device":
        caption += f", on {table.storage}"
    return caption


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
