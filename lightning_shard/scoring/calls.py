"""Reading the arguments of a torch function whose first argument is the scores."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from lightning_shard.lookup.pending import plain
from lightning_shard.scoring.formula import Formula
from lightning_shard.weight.views import Call


def call_on(call: Call, first: Tensor) -> Any:
    """Make the call with `first` in place of the scores."""
    return call.func(first, *call.args[1:], **call.kwargs)


def arguments(call: Call, *names: str) -> dict[str, Any] | None:
    """The arguments after the scores, by the `names` of their parameters. None if the call has any other."""
    if len(call.args) > len(names) + 1:
        return None
    given = dict(zip(names, call.args[1:], strict=False))
    given.update({name: value for name, value in call.kwargs.items() if value is not None})
    return given if given.keys() <= set(names) else None


def index_parts(index: object) -> tuple[object, ...]:
    return index if isinstance(index, tuple) else (index,)


def aligned(formula: Formula, operand: object) -> Tensor | None:
    """`operand` as [..., rows], where any size may be 1. None unless it is a tensor that broadcasts to the scores."""
    shape = formula.shape
    if not isinstance(operand, Tensor) or operand.dim() > len(shape):
        return None
    padded = plain(operand)[(None,) * (len(shape) - operand.dim())]
    if any(size not in (1, own) for size, own in zip(padded.shape, shape, strict=True)):
        return None
    return padded.movedim(formula.row_dim, -1)
