"""The asking side of a request for scores. `requests.py` has the side that answers."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from lightning_shard.lookup import regions
from lightning_shard.scoring.product import Product, whole, with_column
from lightning_shard.scoring.requests import Queries, Score, Setting
from lightning_shard.scoring.tiles import TileMasks
from lightning_shard.weight import replay
from lightning_shard.weight.maps import operand
from lightning_shard.weight.remote.nodes import Local, Map, Node, detached
from lightning_shard.weight.views import View


@dataclass(frozen=True)
class ShardedRows:
    """The rows of a product, where other ranks hold some of them."""

    view: View
    node: Node  # [rows, width], and the bias as one more column
    masks: TileMasks
    setting: Setting

    @staticmethod
    def of(product: Product, masks: TileMasks) -> ShardedRows | None:
        """None if this rank has all the rows."""
        rows = product.rows
        if not isinstance(rows, View) or rows.is_here:
            return None
        node = rows.base
        if product.bias is not None:
            shape = (product.num_rows, rows.shape[1] + 1)
            node = Map(shape, rows.dtype, with_column, (node, _bias_node(product.bias.values)))
        setting = Setting(rows.storage.table.name, product.dtype, masks.columns, masks.column_values, masks.cap)
        return ShardedRows(rows, node, masks, setting)

    def score(self, vectors: Tensor, k: int | None = None, with_gradient: bool = False) -> tuple[Tensor, Tensor]:
        """Have all ranks score their rows for `vectors`, which is [queries, width]. See `Score` for the result."""
        queries = Queries(vectors.detach(), self.masks, extras=vectors.new_empty(len(vectors), 0))
        service = self.view.service
        inside = regions.current()
        if inside is None or inside.replaying is None:
            service.queries[self.setting.table] += len(vectors)
        with_gradient |= k is None and inside is not None and inside.is_reentrant
        request = Score(detached(self.node), self.setting, Local(queries), k, with_gradient)
        return replay.ask(service, self.view.storage.table, request)


def _bias_node(values: Tensor | View) -> Node:
    if isinstance(values, View) and values.storage.real is None:
        return values.base
    return operand(whole(values).detach())
