"""Element-wise and row-wise functions, which become nodes and so stay sharded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.lookup import regions
from lightning_shard.lookup.pending import plain
from lightning_shard.weight import names
from lightning_shard.weight.reads import read
from lightning_shard.weight.remote.encoding import digest
from lightning_shard.weight.remote.nodes import Constant, Generated, Local, Map, Node, Operand, detached
from lightning_shard.weight.views import Call, Handler, View, needs_gradient

DEEPEST = 32  # nodes in a chain, which is walked by recursion
_OVERWRITES = {"copy_", "fill_", "zero_"}
# Functions along one dimension: the place of `dim` among the arguments, and its default.
_ALONG_A_DIMENSION: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "cumprod"), (1, None)),
    **dict.fromkeys(("logsumexp", "prod", "argmax", "argmin"), (1, None)),
    **dict.fromkeys(("normalize", "cosine_similarity"), (2, 1)),
}
_NAMESPACES: dict[str, object] = {"Tensor": Tensor, "torch": torch, "F": F, "linalg": torch.linalg}
_PLAIN_VALUES = (Real, str, type(None), torch.dtype, torch.memory_format)


@dataclass(frozen=True)
class Named:
    """A function of torch's, by a name that means the same on every rank."""

    namespace: str
    name: str
    on_copy: bool = False  # it changes its first argument, so it is given a copy of that

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        if self.on_copy:
            assert isinstance(args[0], Tensor)
            args = (args[0].clone(), *args[1:])
        return getattr(_NAMESPACES[self.namespace], self.name)(*args, **kwargs)

    @staticmethod
    def of(call: Call, on_copy: bool = False) -> Named | None:
        name = call.name.removeprefix("linalg_")
        for key, namespace in _NAMESPACES.items():
            if getattr(namespace, name, None) is call.func:
                return Named(key, name, on_copy)
        if hasattr(Tensor, name) and getattr(call.func, "__qualname__", "").startswith("Tensor"):
            return Named("Tensor", name, on_copy)  # an operator, such as `**`, that wraps the method
        return None


def method(name: str, *args: object) -> View:
    """An element-wise method of a sharded view that `is_row_first` or `is_cover`, with small other arguments."""
    result = apply(Named("Tensor", name), args, {})
    assert result is not None
    return result


def pointwise(call: Call) -> object:
    if call.kwargs.get("inplace") or (call.name == "where" and len(call.args) == 1):
        return NotImplemented
    return _as_node(call, is_pointwise=True)


def row_wise(call: Call) -> object:
    """For a function that the caller has found to treat each row apart."""
    return _as_node(call, is_pointwise=False)


def _as_node(call: Call, is_pointwise: bool) -> object:
    function = Named.of(call)
    if function is None:
        return NotImplemented
    result = apply(function, call.args, call.kwargs, is_pointwise)
    if result is None:
        return NotImplemented
    # A long chain of functions is evaluated and stored or, if gradients flow through it, left to a gather.
    storage = result.storage
    if storage.node.is_differentiable:
        if storage.node.depth > 2 * DEEPEST:
            return NotImplemented
    elif storage.node.depth > DEEPEST and storage.table.plan is not None:
        storage.node = storage.service.store(storage.node, storage.table)
    return result


def _along_a_dimension(call: Call) -> object:
    position, default = _ALONG_A_DIMENSION[call.name]
    dim = call.argument(position, "dim", default)
    shapes = {value.shape for value in (*call.args, *call.kwargs.values()) if isinstance(value, View | Tensor)}
    if len(shapes) != 1 or not isinstance(dim, int):
        return NotImplemented
    (shape,) = shapes
    return NotImplemented if dim in (0, -len(shape)) else row_wise(call)


def renorms_rows(call: Call) -> bool:
    return call.name in ("renorm", "renorm_") and call.argument(2, "dim") == 0


def _renorm(call: Call) -> object:
    return row_wise(call) if renorms_rows(call) else NotImplemented


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(names.POINTWISE, pointwise),
    **dict.fromkeys(_ALONG_A_DIMENSION, _along_a_dimension),
    "renorm": _renorm,
}


def apply(
    function: Callable[..., Tensor], args: Sequence[object], kwargs: Mapping[str, object], is_pointwise: bool = True
) -> View | None:
    """A new view for the function's result, or None if that cannot stay sharded."""
    views = [value for value in (*args, *kwargs.values()) if isinstance(value, View)]
    sharded = [view for view in views if not view.is_here and not view.is_few_rows]
    if not sharded:
        return None
    main = max(sharded, key=lambda view: len(view.span))
    node = build(function, args, kwargs, main, is_pointwise)
    if node is None:
        return None
    result = main.derive(node)
    if main.is_row_first:
        return result
    return replace(result, shape=main.shape, stride=main.stride)


def build(
    function: Callable[..., Tensor],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    main: View,
    is_pointwise: bool,
    is_kept: bool = True,
) -> Node | None:
    """The node, shaped like the result if `main` `is_row_first`, and otherwise like the rows of its span.

    `main` is the argument whose rows the result follows. Unless the node `is_kept`, it is evaluated before the caller
    can change its operands, so those need no copy. Returns None if the result cannot stay sharded.
    """
    values = [*args, *kwargs.values()]
    if kwargs.get("out") is not None or not all(isinstance(x, View | Tensor) or _is_plain(x) for x in values):
        return None
    tensors = [value for value in values if isinstance(value, View | Tensor)]
    shape = tuple(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    operands = _Operands(main, shape, is_kept)
    if not operands.can_stay_sharded(tensors, is_pointwise):
        return None

    if main.is_row_first and isinstance(function, Named) and function.name in _OVERWRITES:
        args = (constant(main.shape, main.dtype), *args[1:])  # so that it lets go of the earlier values
    node_args = tuple(operands.for_node(value) for value in args)
    node_kwargs = {name: operands.for_node(value) for name, value in kwargs.items()}

    def one_row(value: object) -> object:
        if isinstance(value, Node):
            return torch.ones(1, *value.shape[1:], dtype=value.dtype, device=main.device)
        return value

    with torch.no_grad():  # torch works out the result's dtype and the shape of its rows
        sample = function(*map(one_row, node_args), **{name: one_row(value) for name, value in node_kwargs.items()})
    if sample.is_complex():
        return None
    node = Map((len(main.span), *sample.shape[1:]), sample.dtype, function, node_args, node_kwargs, is_pointwise)
    return node if sample.is_floating_point() else detached(node)


class _Operands(NamedTuple):
    """Turns a function's arguments into those of a node."""

    main: View
    shape: tuple[int, ...]  # that the tensors broadcast to
    is_kept: bool

    def can_stay_sharded(self, tensors: Sequence[View | Tensor], is_pointwise: bool) -> bool:
        main = self.main
        if len(self.shape) != len(main.shape) or self.shape[:1] != main.shape[:1]:
            return False
        others = [tensor for tensor in tensors if not (isinstance(tensor, View) and self._lines_up(tensor))]
        if torch.is_grad_enabled() and any(map(needs_gradient, others)):  # gradients only go back to tables
            return False
        if any(tensor.dtype.is_floating_point for tensor in others) and regions.is_reentrant():
            return False
        if main.is_row_first:
            return True
        # A transposed or flattened table is computed in its storage's own rows, which other tensors would not match.
        return is_pointwise and self._lines_up(main) and not any(tensor.shape for tensor in others)

    def _lines_up(self, view: View) -> bool:
        """Whether it is sharded, and its storage's rows correspond to those of `main`."""
        main = self.main
        if view.service is not main.service or (view is not main and view.is_here):
            return False
        if main.is_row_first:
            return view.is_row_first and len(view.shape) == len(self.shape) and view.shape[0] == self.shape[0]
        has_same_rows = view.storage.node.shape[1:] == main.storage.node.shape[1:]
        return view.is_cover and has_same_rows and view.shape == self.shape and view.stride == main.stride

    def for_node(self, value: object) -> object:
        """A node for what has a value for each row. Smaller tensors are copied, and travel with the request."""
        if isinstance(value, View) and self._lines_up(value):
            return value.as_node() if self.main.is_row_first else value.spanned
        if isinstance(value, View):
            tensor = read(value)
        elif isinstance(value, Tensor):
            tensor = plain(value)
        else:
            return value
        tensor = tensor.detach().to_dense()
        if tensor.dim() == len(self.shape) and tensor.shape[0] > 1:
            return operand(tensor.clone() if self.is_kept else tensor)
        return tensor.to(self.main.device, copy=True)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN_VALUES)


def operand(tensor: Tensor) -> Operand:
    return Operand(tuple(tensor.shape), tensor.dtype, Local(tensor, digest(tensor)))


def constant(shape: tuple[int, ...], dtype: torch.dtype, value: bool | int | float = 0) -> Generated:
    return Generated(shape, dtype, Constant(value))
