"""Scaling, shifting, casting and normalising scores. Each function gives a new formula, or None if it needs values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lightning_shard.lookup import regions
from lightning_shard.lookup.pending import plain
from lightning_shard.scoring.bias import add_bias
from lightning_shard.scoring.calls import aligned, call_on
from lightning_shard.scoring.formula import Formula
from lightning_shard.scoring.masking import with_boolean_mask
from lightning_shard.weight.views import Call, View


def convert(formula: Formula, call: Call) -> Formula | None:
    """A cast to a floating-point dtype, on the same device."""
    sample = formula.sample(0)
    result = call_on(call, sample)
    if not isinstance(result, Tensor) or result.device != sample.device or not result.is_floating_point():
        return None
    if result.dtype.itemsize < formula.product.dtype.itemsize:  # the product is then computed in the narrower dtype
        product = replace(formula.product, dtype=result.dtype)
        return replace(formula.with_new_values(), product=product, dtype=result.dtype)
    return formula if result is sample else replace(formula, dtype=result.dtype)


def log_softmax(formula: Formula, call: Call) -> Formula | None:
    dim = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim")
    if formula.after_log_softmax or not formula.is_row_dim(dim):
        return None
    sample = formula.sample(*[1] * len(formula.shape))
    return replace(formula.with_new_values(), dtype=call_on(call, sample).dtype, is_log_softmax=True)


def softmax(formula: Formula, call: Call) -> Formula | None:
    logarithms = log_softmax(formula, call)
    if logarithms is None:
        return None
    return replace(logarithms, after_log_softmax=(torch.exp,))


def exp(formula: Formula, call: Call) -> Formula | None:
    if not formula.is_log_softmax or call.kwargs:
        return None
    dtype = call.func(formula.sample(1)).dtype  # which depends on autocast
    return replace(formula.with_new_values(), after_log_softmax=(*formula.after_log_softmax, torch.exp), dtype=dtype)


def tanh(formula: Formula, call: Call) -> Formula | None:
    """As in `cap * tanh(scores / cap)`."""
    if formula.is_log_softmax or formula.product.cap is not None or call.kwargs:
        return None
    product = replace(formula.product.map_masks(lambda mask: mask.values.tanh()), cap=1.0)
    return replace(formula.with_new_values(), product=product)


def negate(formula: Formula, call: Call) -> Formula | None:
    if call.kwargs:
        return None
    if formula.is_log_softmax:
        return replace(formula.with_new_values(), after_log_softmax=(*formula.after_log_softmax, torch.neg))
    return _scale(formula, call, Tensor.mul, -1)


def multiply(formula: Formula, call: Call) -> Formula | None:
    return _scale(formula, call, Tensor.mul, _other_operand(formula, call))


def divide(formula: Formula, call: Call) -> Formula | None:
    return _scale(formula, call, Tensor.div, _other_operand(formula, call))


def _scale(formula: Formula, call: Call, operator: Callable[..., Tensor], operand: object) -> Formula | None:
    """By a temperature: one number, or one a query, learned or not."""
    if formula.is_log_softmax:
        return None
    factor = operand
    if not isinstance(operand, Real):
        factors = _factor_of_each_query(formula, operand)
        if factors is None:
            return None
        needs_constant = formula.product.masks or formula.product.cap is not None  # both hold plain numbers
        if needs_constant and (factors.dim() or factors.requires_grad or regions.is_reentrant()):
            return None
        factor = factors
    product = formula.product.scaled(lambda tensor: operator(tensor, factor).to(tensor.dtype))
    return replace(formula.with_new_values(), product=product, dtype=_result_dtype(formula, call, operand))


def _factor_of_each_query(formula: Formula, operand: object) -> Tensor | None:
    """[..., 1], or a scalar. None if the operand differs between rows."""
    factors = aligned(formula, operand)
    if factors is None or factors.shape[-1] != 1 or factors.is_complex():
        return None
    if factors.numel() == 1:
        factors = factors.reshape(())
    return factors.to(formula.product.queries.device, copy=True)


def add(formula: Formula, call: Call) -> Formula | None:
    return _shift(formula, call, _other_operand(formula, call))


def subtract(formula: Formula, call: Call) -> Formula | None:
    """A constant bias, such as the logarithm of each item's popularity."""
    operand = _other_operand(formula, call)
    if not isinstance(operand, Tensor) or not operand.is_floating_point():
        return None
    return _shift(formula, call, -plain(operand))


def _shift(formula: Formula, call: Call, operand: object) -> Formula | None:
    """By a bias for each row, or by a mask of zeros and minus infinities."""
    if formula.is_log_softmax or not isinstance(operand, Tensor | View):
        return None
    if _is_bias(formula, operand):
        shifted = _with_bias(formula, operand)
    else:
        shifted = _with_added_mask(formula, operand)
    if shifted is None:
        return None
    return replace(shifted, dtype=_result_dtype(formula, call, operand))


def _is_bias(formula: Formula, operand: Tensor | View) -> bool:
    """Whether it runs along the rows' dimension and no other."""
    if isinstance(operand, View):
        has_fitting_dims = formula.has_rows_last and 1 <= len(operand.shape) <= len(formula.shape)
        return has_fitting_dims and operand.numel == operand.shape[-1]
    values = aligned(formula, operand)
    return values is not None and values.shape[-1] == values.numel() == formula.product.num_rows


def _with_bias(formula: Formula, bias: Tensor | View) -> Formula | None:
    product = add_bias(formula.product, bias)
    if product is None:
        return None
    if product.bias is not formula.product.bias:  # otherwise it was only a mask, and the other scores are as before
        formula = formula.with_new_values()
    return replace(formula, product=product)


def _with_added_mask(formula: Formula, operand: Tensor | View) -> Formula | None:
    values = aligned(formula, operand)
    if values is None or values.shape[-1] != formula.product.num_rows or values.requires_grad:
        return None
    if not ((values == 0) | (values == -torch.inf)).all():
        return None
    return with_boolean_mask(formula, values != 0, -torch.inf)


def _other_operand(formula: Formula, call: Call) -> object:
    """Of a binary function. None if the call has options too, or the scores twice."""
    others = [argument for argument in call.args if argument is not formula]
    if call.kwargs or len(call.args) != 2 or len(others) != 1:
        return None
    return others[0]


def _result_dtype(formula: Formula, call: Call, operand: Any) -> torch.dtype:
    is_in_place_method = call.name.endswith("_") and not call.name.endswith("__")
    if is_in_place_method:
        return formula.dtype
    if isinstance(operand, View | Tensor):
        operand = torch.empty(operand.shape, dtype=operand.dtype, device="meta")
    return torch.result_type(torch.empty(1, dtype=formula.dtype, device="meta"), operand)
