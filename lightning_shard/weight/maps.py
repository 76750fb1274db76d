"""Element-wise and row-wise functions, which become nodes and so stay sharded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.lookup.pending import plain
from lightning_shard.weight.reads import read
from lightning_shard.weight.remote.encoding import digest
from lightning_shard.weight.remote.nodes import Constant, Generated, Local, Map, Node, Operand, detached
from lightning_shard.weight.views import Call, View

POINTWISE = set(
    """
    abs absolute acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil clamp clamp_max clamp_min clip copy copysign cos cosh div divide elu eq erf erfc erfinv exp exp2
    expm1 fill floor floor_divide fmax fmin fmod frac ge gelu greater greater_equal gt hardshrink hardtanh hypot isclose
    isfinite isinf isnan isneginf isposinf le leaky_relu lerp less less_equal log log10 log1p log2 logical_and
    logical_not logical_or logical_xor logit logsigmoid log_sigmoid lt masked_fill maximum minimum mul multiply
    nan_to_num ne neg negative not_equal pow reciprocal relu remainder round rsqrt rsub sgn sigmoid sign silu sin sinh
    softplus softshrink softsign sqrt square sub subtract tan tanh true_divide trunc where xlogy zero
    __abs__ __add__ __and__ __eq__ __floordiv__ __ge__ __gt__ __invert__ __le__ __lt__ __mod__ __mul__ __ne__ __neg__
    __or__ __pow__ __radd__ __rand__ __rdiv__ __rfloordiv__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rtruediv__
    __rxor__ __sub__ __truediv__ __xor__
    """.split()  # noqa: SIM905
)
IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor")}
DEEPEST = 32  # nodes in a chain, which is walked by recursion
OVERWRITES = {"copy_", "fill_", "zero_"}
# Functions along one dimension: the place of `dim` among the arguments, and its default.
_ALONG_A_DIMENSION: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(
        ("softmax", "log_softmax", "cumsum", "cumprod", "logsumexp", "prod", "argmax", "argmin"), (1, None)
    ),
    **dict.fromkeys(("normalize", "cosine_similarity"), (2, 1)),
}
_NAMESPACES: dict[str, Any] = {"Tensor": Tensor, "torch": torch, "F": F, "linalg": torch.linalg}
_PLAIN_VALUES = (Real, str, type(None), torch.dtype, torch.memory_format)


class Named(NamedTuple):
    """A function of torch's, by a name that means the same on every rank."""

    namespace: str
    name: str
    on_copy: bool = False  # it changes its first argument, so it is given a copy of that

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        args = (args[0].clone(), *args[1:]) if self.on_copy else args
        return getattr(_NAMESPACES[self.namespace], self.name)(*args, **kwargs)

    @staticmethod
    def of(call: Call, on_copy: bool = False) -> Named | None:
        name = call.name.removeprefix("linalg_")
        found = [key for key, space in _NAMESPACES.items() if getattr(space, name, None) is call.func]
        if not found and hasattr(Tensor, name) and getattr(call.func, "__qualname__", "").startswith("Tensor"):
            found = ["Tensor"]  # an operator, such as `**`, that wraps the method
        return Named(found[0], name, on_copy) if found else None


def method(name: str, *args: Any, **kwargs: Any) -> View:
    """An element-wise method of a sharded view that `is_row_first` or `is_cover`, with small other arguments."""
    result = apply(Named("Tensor", name), args, kwargs)
    assert result is not None
    return result


def pointwise(call: Call) -> Any:
    function = Named.of(call)
    if function is None or call.kwargs.get("inplace") or (call.name == "where" and len(call.args) == 1):
        return NotImplemented
    return _kept_short(apply(function, call.args, call.kwargs))


def row_wise(call: Call) -> Any:
    """For a function that the caller has found to treat each row apart."""
    function = Named.of(call)
    return _kept_short(function and apply(function, call.args, call.kwargs, is_pointwise=False))


def _kept_short(result: View | None) -> Any:
    """A long chain of functions is evaluated and stored or, if gradients flow through it, left to a gather."""
    if result is None:
        return NotImplemented
    storage = result.storage
    if storage.node.is_differentiable:
        return NotImplemented if storage.node.depth > 2 * DEEPEST else result
    if storage.node.depth > DEEPEST and storage.table.plan is not None:
        storage.node = storage.service.store(storage.node, storage.table)
    return result


def along_a_dimension(call: Call) -> Any:
    place, default = _ALONG_A_DIMENSION[call.name]
    dim = call.args[place] if len(call.args) > place else call.kwargs.get("dim", default)
    shapes = {x.shape for x in (*call.args, *call.kwargs.values()) if isinstance(x, View | Tensor)}
    is_inside_rows = len(shapes) == 1 and isinstance(dim, int) and dim not in (0, -len(shapes.pop()))
    return row_wise(call) if is_inside_rows else NotImplemented


def renorms_rows(call: Call) -> bool:
    return call.name in ("renorm", "renorm_") and (call.args[2] if len(call.args) > 2 else call.kwargs.get("dim")) == 0


HANDLERS: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(POINTWISE, pointwise),
    **dict.fromkeys(_ALONG_A_DIMENSION, along_a_dimension),
    "renorm": lambda call: row_wise(call) if renorms_rows(call) else NotImplemented,
}


def apply(function: Any, args: Any, kwargs: dict[str, Any], is_pointwise: bool = True) -> View | None:
    """A new view for the function's result, or None if that cannot stay sharded."""
    views = [x for x in (*args, *kwargs.values()) if isinstance(x, View) and not x.is_here and not x.is_few_rows]
    if not views:
        return None
    main = max(views, key=lambda view: len(view.span))
    if (node := build(function, args, kwargs, main, is_pointwise)) is None:
        return None
    result = main.derive(node)
    return result if main.is_row_first else replace(result, shape=main.shape, stride=main.stride)


def build(
    function: Any, args: Any, kwargs: dict[str, Any], main: View, is_pointwise: bool, is_kept: bool = True
) -> Any:
    """The node, shaped like the result if `main` `is_row_first`, and otherwise like the rows of its span.

    Unless it `is_kept`, it is evaluated before the caller can change its operands, so those need no copy.
    """
    values = [*args, *kwargs.values()]
    tensors = [value for value in values if isinstance(value, View | Tensor)]
    if kwargs.get("out") is not None or not all(isinstance(x, View | Tensor) or _is_plain(x) for x in values):
        return None
    shape = tuple(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    if len(shape) != len(main.shape) or shape[:1] != main.shape[:1]:
        return None

    def is_like_main(view: View) -> bool:
        if view.service is not main.service or (view is not main and view.is_here):
            return False
        if main.is_row_first:
            return view.is_row_first and len(view.shape) == len(shape) and view.shape[0] == shape[0]
        same_rows = view.storage.node.shape[1:] == main.storage.node.shape[1:]
        return view.is_cover and same_rows and (view.shape, view.stride) == (shape, main.stride)

    others = [x for x in tensors if not (isinstance(x, View) and is_like_main(x))]
    if torch.is_grad_enabled() and any(x.tracks if isinstance(x, View) else x.requires_grad for x in others):
        return None
    if not main.is_row_first and (not is_pointwise or any(x.shape for x in others) or not is_like_main(main)):
        return None

    def argument(value: Any) -> Any:
        if isinstance(value, View) and is_like_main(value):
            return value.as_node() if main.is_row_first else value.spanned
        if not isinstance(value, View | Tensor):
            return value
        value = (read(value) if isinstance(value, View) else plain(value)).detach().to_dense()
        if value.dim() == len(shape) and value.shape[0] > 1:
            return operand(value.clone() if is_kept else value)
        return value.to(main.device, copy=True)

    if main.is_row_first and isinstance(function, Named) and function.name in OVERWRITES:
        args = (constant(main.shape, main.dtype), *args[1:])  # so that it lets go of the earlier values
    args, kwargs = tuple(map(argument, args)), {name: argument(value) for name, value in kwargs.items()}

    def one_row(value: Any) -> Any:
        is_node = isinstance(value, Node)
        return torch.ones(1, *value.shape[1:], dtype=value.dtype, device=main.device) if is_node else value

    with torch.no_grad():
        sample = function(*map(one_row, args), **{name: one_row(value) for name, value in kwargs.items()})
    if sample.is_complex():
        return None
    node = Map((len(main.span), *sample.shape[1:]), sample.dtype, function, args, kwargs, is_pointwise)
    return node if sample.is_floating_point() else detached(node)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, _PLAIN_VALUES)


def operand(tensor: Tensor) -> Operand:
    return Operand(tuple(tensor.shape), tensor.dtype, Local(tensor, digest(tensor)))


def constant(shape: tuple[int, ...], dtype: torch.dtype, value: Any = 0) -> Generated:
    return Generated(shape, dtype, Constant(value))
