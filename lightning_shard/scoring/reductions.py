"""Each query's highest scores, and its mean score. Products here are `flat`, and autocast is off."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.lookup import regions
from lightning_shard.scoring.product import Product, whole
from lightning_shard.scoring.sharded_rows import ShardedRows
from lightning_shard.scoring.tiles import TiledScores, TopK
from lightning_shard.weight.reads import reduce_rows
from lightning_shard.weight.views import View


def top_scores(product: Product, k: int) -> tuple[Tensor, Tensor]:
    """The `k` highest scores and their ids, each [queries, k], highest first. Ties go to the lower id."""
    if not 0 <= k <= product.num_rows:
        raise RuntimeError(
            f"selected index k out of range: {k}, and table '{product.name}' has {product.num_rows} rows."
        )
    with torch.no_grad():
        vectors = product.vectors()
        masks = product.tile_masks()
        sharded = ShardedRows.of(product, masks)
        if sharded is None:
            running = TopK(TiledScores(vectors, masks), k)
            running.add(product.all_rows(), 0)
            values, ids = running.partial()
        else:
            values, ids = sharded.score(vectors, k=k)
    if (product.requires_grad and torch.is_grad_enabled()) or regions.is_reentrant():
        # The winners are scored again with autograd. Adding a zero keeps the tiles' values and takes that gradient.
        again = product.pick(ids)
        values = values + torch.where(again.isfinite(), again - again.detach(), 0)
    return values.contiguous(), ids.contiguous()


def mean_score(product: Product) -> Tensor:
    """[queries]: the mean over all rows. Without a cap, it is the score of the mean row, corrected for the masks."""
    assert product.cap is None
    summed_row = _sum_over_rows(product.rows, product.sum_dtype)  # [width]
    if product.bias is not None:
        summed_bias = _sum_over_rows(product.bias.values, product.sum_dtype)
        summed_row = torch.cat([summed_row, summed_bias[None]])
    sums = product.vectors().to(product.sum_dtype) @ summed_row
    if product.masks:
        sums = sums + _change_by_masks(product)
    return sums / product.num_rows


def _sum_over_rows(values: Tensor | View, dtype: torch.dtype) -> Tensor:
    if isinstance(values, View) and not values.is_here:
        return reduce_rows(values, "sum").to(dtype)
    return whole(values).sum(0, dtype=dtype)


def _change_by_masks(product: Product) -> Tensor:
    """[queries]: what masking adds to the sum of each query's scores."""
    of_each_mask = [mask.ids.expand(len(product.queries), -1) for mask in product.masks]
    ids = torch.cat(of_each_mask, 1).sort(dim=1).values  # [queries, masked]
    previous = F.pad(ids, (1, 0), value=-1)[:, :-1]
    is_padding_or_repeat = (ids < 0) | (ids == previous)
    ids = ids.clamp(min=0)
    changes = product.pick(ids) - product.pick_unmasked(ids)
    return changes.masked_fill(is_padding_or_repeat, 0).sum(1)
