"""Adding one number a row to a product, in such a way that its gradient can be computed where the rows are."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.lookup import regions
from lightning_shard.lookup.pending import plain
from lightning_shard.scoring.product import DenseParameter, Product
from lightning_shard.weight.reads import read
from lightning_shard.weight.remote.service import Service
from lightning_shard.weight.views import View


def add_bias(product: Product, bias: Tensor | View) -> Product | None:
    """None if the product cannot take it. Beside sharded rows, a learned bias must be sharded too, or a parameter."""
    if math.prod(bias.shape) != product.num_rows:
        return None
    service = None  # of the rows, if they are sharded
    if isinstance(product.rows, View) and not product.rows.is_here:
        service = product.rows.service

    if isinstance(bias, View):
        column = bias.viewed_as(bias.twin().view(-1))
        if column.is_row_first and column.storage.real is None and column.service is service:
            return product.with_bias(column.derive(column.as_node()))
        bias = read(column)

    values = plain(bias).reshape(-1)  # [rows]
    may_be_learned = service is not None and regions.is_reentrant()
    if not (may_be_learned or (bias.requires_grad and torch.is_grad_enabled())):
        return _add_constant(product, values.detach())
    if service is None:
        return product.with_bias(values.clone())
    parameter = _find_parameter(service, bias)
    if parameter is None:
        return None
    return product.with_bias(values.clone(), parameter)


def _add_constant(product: Product, values: Tensor) -> Product | None:
    """Minus infinity becomes a mask, which leaves room for another bias and keeps the matrix product finite."""
    is_masked = values == -torch.inf
    if is_masked.any():
        product = product.mask_columns(is_masked.nonzero().squeeze(1), -torch.inf)
        values = values.masked_fill(is_masked, 0)
    return product.with_bias(values.clone()) if values.any() else product


def _find_parameter(service: Service, bias: Tensor) -> DenseParameter | None:
    """Its gradient is added after the backward pass, which is too late for a hook or an optimizer inside that pass."""
    if not bias.is_leaf or compat.with_gradient_hooks([bias]) or compat.in_backward_optimizers(bias):
        return None
    for name, parameter in service.arrays.dense_parameters().items():
        if parameter is bias:
            return DenseParameter(name)
    return None
