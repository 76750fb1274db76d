"""Results that are not there yet.

Note [A lookup returns at once]
A lookup queues its ids and returns a `Pending` tensor whose autograd node already exists. Views of it stay pending;
the first real operation flushes the whole queue. So any number of separate modules cost one round. The wrapper works
below autograd, in `__torch_dispatch__`, because that is the one place that every operator passes through.

`torch.compile` does not take a `Pending` for a tensor, so it breaks its graph there and runs that one operator eagerly:
compiled kernels never see one, and the lookups still share their round. Every way into this package that a step can
take is marked `torch.compiler.disable`, or the compiler would go on to trace the round itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_shard import internals
from lightning_shard.tables.arrays import cast
from lightning_shard.tables.lookups import Lookup
from lightning_shard.tables.results import Batch

_aten = torch.ops.aten
# These never copy. `reshape` and `flatten` arrive whole only in inference mode, and are checked for it.
_VIEWS = {
    *(_aten.view, _aten._unsafe_view, _aten.squeeze, _aten.unsqueeze, _aten.select, _aten.slice, _aten.expand),
    *(_aten.t, _aten.transpose, _aten.permute, _aten.detach, _aten.alias),
}
_VIEWS_IF_CONTIGUOUS = {_aten.reshape, _aten.flatten, _aten.contiguous}


class Pending(Tensor):
    """Has the shape of a lookup's result, and gives way to that result in any operation."""

    _compute: Callable[[], Tensor] | None
    _value: Tensor
    _lookup: Lookup
    _batch: Batch
    _is_whole = False  # the lookup's result itself, not a view of it

    __torch_function__ = internals.no_torch_function

    @staticmethod
    def of(lookup: Lookup, batch: Batch) -> Pending:
        pending = internals.wrapper_tensor(Pending, lookup.shape, lookup.table.dtype, lookup.device)
        pending._compute, pending._lookup = lambda: batch.value(lookup), lookup
        pending._batch, pending._is_whole = batch, True
        return pending

    @torch.compiler.disable
    def resolve(self) -> Tensor:
        if self._compute is not None:
            self._value, self._compute = self._compute(), None
        return self._value

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, Pending) and first._lookup.value is None:
            packet = func.overloadpacket
            if packet in _VIEWS or (packet in _VIEWS_IF_CONTIGUOUS and first.is_contiguous()):
                return first._view(func, args[1:], kwargs)
        if func is _aten.cat.default or func is _aten.stack.default:  # the usual first use
            joined = _joined(func, *args, **kwargs)
            return func([plain(tensor) for tensor in first], *args[1:], **kwargs) if joined is None else joined
        plain_args, plain_kwargs = internals.tree_map_only(Pending, Pending.resolve, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if isinstance(first, Pending) and result is plain_args[0]:
            if torch.Tag.inplace_view in func.tags:  # such as `squeeze_`: the wrapper's shape must follow
                with internals.no_dispatch():
                    func(*args, **kwargs)
            return first
        return result

    def _view(self, func: Any, args: Any, kwargs: Any) -> Pending:
        with internals.no_dispatch():
            twin = torch.empty(self._lookup.shape, dtype=self._lookup.table.dtype, device="meta").view(self.dtype)
            shaped = func(twin.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs)
        view = internals.wrapper_tensor(Pending, shaped.shape, shaped.dtype, self.device, like=shaped)
        base = self._compute or self.resolve
        view._compute, view._lookup = lambda: func(base(), *args, **kwargs), self._lookup
        view._batch = self._batch
        return view

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise ValueError(
                f"The `data` of a result from table '{self._lookup.table.name}' can be replaced only by a tensor of "
                "the same shape, dtype and device. Clone the result first."
            )
        self.resolve()  # views that were made earlier keep the earlier values, and later ones do not wait
        self._value, self._is_whole = plain(value).detach(), False

    # What reads memory without going through an operator:
    def _readable(self) -> Tensor:
        return self.resolve().detach().requires_grad_(self.requires_grad)

    def tolist(self) -> Any:
        return self.resolve().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._readable().numpy(force=force)

    def data_ptr(self) -> int:
        return self.resolve().data_ptr()

    def untyped_storage(self) -> Any:
        return self.resolve().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._readable().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.resolve().clone().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.resolve().clone().requires_grad_(self.requires_grad)

    def __format__(self, format_spec: str) -> str:
        return format(self.resolve(), format_spec)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.resolve())


internals.hide_from_compiler(Pending)


def plain(tensor: Tensor) -> Tensor:
    return tensor.resolve() if isinstance(tensor, Pending) else tensor


def _joined(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """`cat` along the columns, or `stack` just before them, without making each result first."""
    first = next(tensor for tensor in tensors if isinstance(tensor, Pending))
    batch, shape, is_stack = first._batch, first.shape, func is _aten.stack.default
    if dim not in (len(shape) - 1, -1 - is_stack) or len({(x.shape, x.dtype, x.device) for x in tensors}) > 1:
        return None
    lookups = [x._lookup if isinstance(x, Pending) and x._is_whole and x._batch is batch else None for x in tensors]
    joined = batch.side_by_side(lookups) if sum(lookup is not None for lookup in lookups) > len(lookups) / 2 else None
    if joined is None:
        return None
    joined = cast(joined, first.device, first.dtype)
    others = {index: plain(tensors[index]).reshape(-1, shape[-1]) for index, x in enumerate(lookups) if x is None}
    if len(others) == 1:
        ((index, other),) = others.items()
        joined[:, index] = other
    elif others:
        joined[:, list(others)] = torch.stack(list(others.values()), dim=1)
    return joined.view(*shape[:-1], *((len(tensors), shape[-1]) if is_stack else (len(tensors) * shape[-1],)))


def bag_gradients(lookup: Lookup, gradient: Tensor) -> Tensor:
    """The gradient of a lookup's result as a matrix, in the form of the table's rows."""
    bank = lookup.table.lanes[0].bank
    gradient = cast(plain(gradient), bank.device, bank.kind.dtype)
    return gradient if gradient.ndim == 2 else gradient.reshape(-1, lookup.table.cols)


class _Node(torch.autograd.Function):
    """Ties a result to the table's parameter, so that freezing and `backward(inputs=...)` mean what they say."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, factors: Tensor | None, lookup: Lookup, batch: Batch, lazy: bool) -> Tensor:
        ctx.lookup = lookup
        ctx.set_materialize_grads(False)
        return Pending.of(lookup, batch) if lazy else batch.value(lookup).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        lookup: Lookup = ctx.lookup
        if gradient is None:
            return None, None, None, None, None
        table, gradient, factor_gradient = lookup.table, bag_gradients(lookup, gradient), None
        if lookup.pooling is not None:
            assert lookup.rows is not None and lookup.learned_factors is not None
            with torch.enable_grad():
                inputs = [plain(tensor).detach().requires_grad_() for tensor in (lookup.rows, lookup.learned_factors)]
                gradient, factor_gradient = torch.autograd.grad(lookup.pooling(*inputs), inputs, gradient)
        is_trained = ctx.needs_input_grad[0] and table.weight.requires_grad  # it may have been frozen since
        if is_trained and internals.will_accumulate(ctx.next_functions[0][0]):
            lookup.check_inputs()
            table.exchange.record(lookup, gradient)
        return None, factor_gradient, None, None, None


def look_up(lookup: Lookup) -> Tensor:
    table, exchange = lookup.table, lookup.table.exchange
    if internals.in_backward():
        raise RuntimeError(
            f"Table '{table.name}' was looked up during the backward pass, when no rank is serving. Activation "
            "checkpointing does that: look the table up outside the checkpointed function and pass the result in, "
            "or make the table data_parallel."
        )
    batch = enqueue(lookup)
    return _Node.apply(table.weight, lookup.learned_factors, lookup, batch, exchange.in_step and exchange.lazy)


def enqueue(lookup: Lookup) -> Batch:
    # Ids or weights that are themselves pending would otherwise flush the queue from inside this lookup's round.
    lookup.factors = None if lookup.factors is None else plain(lookup.factors)
    if lookup.learned_factors is not None:
        plain(lookup.learned_factors)
    with internals.plain_torch_functions():  # past the weight's guard, which is slow
        is_trained = lookup.table.weight.requires_grad
    lookup.hold_inputs(is_trained and torch.is_grad_enabled())
    return lookup.table.exchange.enqueue(lookup)
