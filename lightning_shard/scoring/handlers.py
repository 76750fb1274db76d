"""The torch functions that multiply queries by a whole table, and give lazy `Scores`.

Each handler returns `NotImplemented` for a call that is no such product, which then gathers the table.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.lookup.pending import plain
from lightning_shard.scoring.bias import add_bias
from lightning_shard.scoring.formula import Formula
from lightning_shard.scoring.product import Product, whole
from lightning_shard.scoring.tensor import Scores
from lightning_shard.weight import maps
from lightning_shard.weight.reads import read
from lightning_shard.weight.views import Call, View


def product_of(queries: Tensor | View, rows: Tensor | View, bias: Tensor | View | None, name: str) -> Product | None:
    """`F.linear(queries, rows, bias)`, or None if `add_bias` declines. Call it under `plain_torch_functions`."""
    queries = whole(queries)
    one_query = queries.new_zeros(queries.shape[-1:])
    one_row = torch.empty(1, rows.shape[1], dtype=rows.dtype, device=rows.device)
    dtype = F.linear(one_query, one_row).dtype  # which also raises torch's own errors
    if isinstance(rows, View):  # the product must keep the present values when the table is written to
        if rows.is_here:
            rows = read(rows).clone()
        else:
            rows = rows.derive(rows.as_node())
    product = Product(name, plain(queries.clone()), rows, dtype)
    return product if bias is None else add_bias(product, bias)


def _scores(queries: object, rows: object, bias: Tensor | View | None = None, row_dim: int = -1) -> object:
    """`F.linear(queries, rows, bias)`, with the rows along dimension `row_dim` of the result."""
    if not isinstance(rows, View) or not _is_sharded_matrix(rows):
        return NotImplemented
    if rows.service.is_stepping_whole:  # an optimizer's products are no scores
        return NotImplemented
    if not isinstance(queries, View | Tensor) or not queries.shape:
        return NotImplemented
    if isinstance(queries, Tensor) and (queries.layout != torch.strided or queries.is_nested):
        return NotImplemented
    if bias is not None and len(bias.shape) != 1:
        return NotImplemented
    product = product_of(queries, rows, bias, rows.storage.table.name)
    if product is None:
        return NotImplemented
    return Scores.of(Formula.of(product, row_dim % len(queries.shape)))


def _is_sharded_matrix(rows: View) -> bool:
    """Whether it is [rows, width], not yet gathered, and too large to be simply fetched."""
    is_matrix = len(rows.shape) == 2 and rows.is_row_first and rows.dtype.is_floating_point
    return is_matrix and not rows.is_few_rows and rows.storage.real is None


def _transposed(matrix: object) -> object:
    if not isinstance(matrix, View | Tensor) or len(matrix.shape) < 2:
        return matrix
    if isinstance(matrix, View):
        return matrix.viewed_as(matrix.twin().mT)
    return matrix.mT


def _matmul(call: Call) -> object:
    if len(call.args) != 2 or call.kwargs:
        return NotImplemented
    left, right = call.args
    if call.name == "__rmatmul__":
        left, right = right, left
    are_matrices = len(left.shape) == len(right.shape) == 2
    if call.name == "mm" and not are_matrices:
        return NotImplemented
    is_outer_product = are_matrices and left.shape[1] == right.shape[0] == 1
    if is_outer_product and isinstance(left, View) and left.service.is_stepping_whole:  # a factored second moment
        return maps.apply(maps.Named("torch", "mul"), (left, right), {}) or NotImplemented
    if isinstance(right, View):  # `queries @ weight.T`
        result = _scores(left, _transposed(right))
        if result is not NotImplemented:
            return result
    return _scores(_transposed(right), left, row_dim=-2)  # `weight @ queries.T`


def _addmm(call: Call) -> object:
    if len(call.args) != 3 or call.kwargs:
        return NotImplemented
    bias, queries, columns = call.args
    if len(queries.shape) != 2:
        return NotImplemented
    return _scores(queries, _transposed(columns), bias)


def _linear(call: Call) -> object:
    given = dict(zip(("input", "weight", "bias"), call.args, strict=False)) | call.kwargs
    return _scores(given.get("input"), given.get("weight"), given.get("bias"))


def _einsum(call: Call) -> object:
    """As in "btd,vd->btv" or "bd,dv->bv", with the operands in either order."""
    equation, *operands = call.args
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = list(operands[0])
    inputs, _, output = str(equation).replace(" ", "").partition("->")
    subscripts = inputs.split(",")
    if len(operands) != 2 or len(subscripts) != 2:
        return NotImplemented
    for queries, rows in ((0, 1), (1, 0)):
        if _is_linear(subscripts[queries], subscripts[rows], output):
            return _scores(operands[queries], operands[rows])
        if _is_linear(subscripts[queries], subscripts[rows][::-1], output):
            return _scores(operands[queries], _transposed(operands[rows]))
    return NotImplemented


def _is_linear(of_queries: str, of_rows: str, of_output: str) -> bool:
    """Whether einsum's subscripts have the form "...d,vd->...v", with no letter for two dimensions."""
    if len(of_rows) != 2:
        return False
    row, width = of_rows[0], of_rows[1]
    letters = of_queries.replace("...", ".") + row
    return of_queries.endswith(width) and of_output == of_queries[:-1] + row and len(set(letters)) == len(letters)


def _linear_cross_entropy(call: Call) -> object:
    if len(call.args) != 3:
        return NotImplemented
    queries, rows, targets = call.args
    kwargs = {name: value for name, value in call.kwargs.items() if value is not None and name != "options"}
    scores = _scores(queries, rows, kwargs.pop("linear_bias", None))
    if scores is NotImplemented:
        return NotImplemented
    return Scores.__torch_function__(F.cross_entropy, (), (scores, targets), kwargs)


# The runtime gives these to the model's `Service`, where `weight/dispatch.py` finds them.
PRODUCT_HANDLERS: dict[str, Callable[[Call], object]] = {
    **dict.fromkeys(("matmul", "mm", "__matmul__", "__rmatmul__"), _matmul),
    "addmm": _addmm,
    "linear": _linear,
    "einsum": _einsum,
    "linear_cross_entropy": _linear_cross_entropy,
}
