"""The torch functions that lazy scores support, by name. Any other builds the ordinary tensor."""

from __future__ import annotations

from collections.abc import Callable

from lightning_shard.scoring import arithmetic, consumers, masking, views
from lightning_shard.scoring.formula import Formula
from lightning_shard.tensors.function_names import CONVERSIONS, METADATA_METHODS
from lightning_shard.weight.views import Call

Step = Callable[[Formula, Call], Formula | None]

# What the tensor without memory answers by itself.
METADATA = (
    METADATA_METHODS
    | {"shape", "ndim", "dtype", "device", "layout", "__hash__", "_version", "_cdata", "_base"}
    | {"is_cuda", "is_cpu", "is_mps", "is_meta", "is_sparse", "is_nested", "is_quantized"}
)

RESHAPES = {"view", "reshape", "flatten", "unflatten", "ravel"}
SPLITS = {"split", "chunk", "unbind"}
VIEWS: dict[str, Step] = {
    **dict.fromkeys(("t", "T", "mT", "transpose", "permute", "movedim", "swapaxes"), views.view),
    **dict.fromkeys(("squeeze", "unsqueeze", "select", "narrow", "__getitem__"), views.view),
    **dict.fromkeys(("contiguous", "clone"), views.unchanged),
    **dict.fromkeys(("detach", "data"), views.detach),
}

# Functions whose result has the scores' shape. Each may also be called in place: see `out_of_place_name`.
STEPS: dict[str, Step] = {
    **dict.fromkeys(("mul", "multiply", "__mul__", "__rmul__"), arithmetic.multiply),
    **dict.fromkeys(("div", "divide", "true_divide", "__truediv__"), arithmetic.divide),
    **dict.fromkeys(("add", "__add__", "__radd__"), arithmetic.add),
    **dict.fromkeys(("sub", "subtract", "__sub__"), arithmetic.subtract),
    **dict.fromkeys(CONVERSIONS, arithmetic.convert),
    "neg": arithmetic.negate,
    "exp": arithmetic.exp,
    "tanh": arithmetic.tanh,
    "softmax": arithmetic.softmax,
    "log_softmax": arithmetic.log_softmax,
    "masked_fill": masking.masked_fill,
    "where": masking.where,
    "scatter": masking.scatter,
    "index_fill": masking.index_fill,
    "__setitem__": masking.set_item,
}
TAKE_SCORES_ANYWHERE = {"mul", "multiply", "add", "where"}  # all others need the scores as their first argument
CONTIGUOUS_RESULTS = {"masked_fill", "scatter", "softmax", "log_softmax"}  # other steps keep the order in memory

CONSUMERS: dict[str, Callable[[Formula, Call], object | None]] = {
    **dict.fromkeys(("cross_entropy", "nll_loss"), consumers.loss),
    **dict.fromkeys(("max", "min"), consumers.max_or_min),
    **dict.fromkeys(("argmax", "argmin"), consumers.argmax_or_argmin),
    **dict.fromkeys(("sum", "mean"), consumers.sum_or_mean),
    **dict.fromkeys(("take_along_dim", "index_select"), consumers.pick),
    "logsumexp": consumers.logsumexp,
    "topk": consumers.topk,
    "gather": consumers.gather,
}

_IN_PLACE_OPERATORS = {
    "__iadd__": "add",
    "__isub__": "sub",
    "__imul__": "mul",
    "__itruediv__": "div",
    "__idiv__": "div",
    "__setitem__": "__setitem__",
}


def out_of_place_name(name: str) -> str | None:
    """For a function that works in place, the name under which `STEPS` would list it. None for any other."""
    if name.endswith("_") and not name.endswith("__"):
        return name[:-1]
    return _IN_PLACE_OPERATORS.get(name)
