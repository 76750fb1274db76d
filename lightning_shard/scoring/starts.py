"""The torch functions that multiply queries by a whole table. Importing this adds them to the view's handlers."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard import compat
from lightning_shard.lookup.pending import plain
from lightning_shard.scoring.product import Product
from lightning_shard.scoring.state import State
from lightning_shard.scoring.steps import with_bias
from lightning_shard.scoring.tensor import Scores
from lightning_shard.weight import maps
from lightning_shard.weight.dispatch import HANDLERS
from lightning_shard.weight.reads import read
from lightning_shard.weight.views import Call, View


def product_of(queries: Tensor | View, rows: Tensor | View, bias: Tensor | View | None, name: str) -> Product | None:
    """`F.linear(queries, rows, bias)`. Call it under `plain_torch_functions`."""
    queries = read(queries) if isinstance(queries, View) else queries
    sample = torch.empty(1, rows.shape[1], dtype=rows.dtype, device=rows.device)
    dtype = F.linear(queries.new_zeros(queries.shape[-1:]), sample).dtype  # which also raises torch's own errors
    if isinstance(rows, View):
        rows = read(rows).clone() if rows.is_here else rows.derive(rows.as_node())
    product = Product(name, plain(queries.clone()), rows, dtype)
    return product if bias is None else with_bias(product, bias)


def _scores(queries: Any, rows: Any, bias: Any = None, axis: int = -1) -> Any:
    """`axis` is the dimension of the result that runs over the rows."""
    if not isinstance(rows, View) or not isinstance(queries, View | Tensor) or not queries.shape:
        return NotImplemented
    if len(rows.shape) != 2 or not rows.is_row_first or rows.is_few_rows or rows.storage.real is not None:
        return NotImplemented
    if rows.service.is_stepping_whole:  # an optimizer's products are no scores
        return NotImplemented
    if isinstance(queries, Tensor) and (queries.layout != torch.strided or queries.is_nested):
        return NotImplemented
    # Activation checkpointing repeats its region when no rank is serving. A gathered table is still there then.
    if compat.has_saved_tensor_hooks() or compat.in_backward() or not rows.dtype.is_floating_point:
        return NotImplemented
    if (bias is not None and len(bias.shape) != 1) or not (
        product := product_of(queries, rows, bias, rows.storage.table.name)
    ):
        return NotImplemented
    return Scores.of(State.of(product, axis % len(queries.shape)))


def _transposed(matrix: Any) -> Any:
    if not isinstance(matrix, View | Tensor) or len(matrix.shape) < 2:
        return matrix
    return matrix.viewed_as(matrix.twin().mT) if isinstance(matrix, View) else matrix.mT


def _matmul(call: Call) -> Any:
    if len(call.args) != 2 or call.kwargs or (call.name == "mm" and {len(x.shape) for x in call.args} != {2}):
        return NotImplemented
    left, right = reversed(call.args) if call.name == "__rmatmul__" else call.args
    is_outer = len(left.shape) == len(right.shape) == 2 and left.shape[1] == right.shape[0] == 1
    if is_outer and isinstance(left, View) and left.service.is_stepping_whole:  # a factored second moment
        return maps.apply(maps.Named("torch", "mul"), (left, right), {}) or NotImplemented
    result = _scores(left, _transposed(right)) if isinstance(right, View) else NotImplemented
    return _scores(_transposed(right), left, axis=-2) if result is NotImplemented else result


def _addmm(call: Call) -> Any:
    if len(call.args) != 3 or call.kwargs or len(call.args[1].shape) != 2:
        return NotImplemented
    return _scores(call.args[1], _transposed(call.args[2]), call.args[0])


def _linear(call: Call) -> Any:
    given = dict(zip(("input", "weight", "bias"), call.args, strict=False)) | call.kwargs
    return _scores(given.get("input"), given.get("weight"), given.get("bias"))


def _einsum(call: Call) -> Any:
    """As in "btd,vd->btv" or "bd,dv->bv"."""
    equation, *operands = call.args
    operands = list(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    inputs, _, output = str(equation).replace(" ", "").partition("->")
    if len(operands) != 2 or inputs.count(",") != 1:
        return NotImplemented
    for (own, queries), (other, rows) in (pair := list(zip(inputs.split(","), operands, strict=True))), pair[::-1]:
        if len(other) == 2 and own[-1:] == other[0]:
            other, rows = other[::-1], _transposed(rows)
        letters = own.replace("...", ".") + other[:1]
        if (
            len(other) == 2
            and own[-1:] == other[1]
            and output == own[:-1] + other[0]
            and len(set(letters)) == len(letters)
        ):
            return _scores(queries, rows)
    return NotImplemented


def _linear_cross_entropy(call: Call) -> Any:
    kwargs = {name: value for name, value in call.kwargs.items() if value is not None and name != "options"}
    if len(call.args) != 3 or (scores := _scores(*call.args[:2], kwargs.pop("linear_bias", None))) is NotImplemented:
        return NotImplemented
    return Scores.__torch_function__(F.cross_entropy, (), (scores, call.args[2]), kwargs)


HANDLERS.update(
    dict.fromkeys(("matmul", "mm", "__matmul__", "__rmatmul__"), _matmul),
    addmm=_addmm,
    linear=_linear,
    einsum=_einsum,
    linear_cross_entropy=_linear_cross_entropy,
)
