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
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.results import LookupQueue
from lightning_shard.tensors.arrays import cast, repeat_again
from lightning_shard.tensors.wrappers import Wrapper

_aten = torch.ops.aten
# These never copy. `reshape` and `flatten` arrive whole only in inference mode, and are checked for it.
_VIEWS = {
    *(_aten.view, _aten._unsafe_view, _aten.squeeze, _aten.unsqueeze, _aten.select, _aten.slice, _aten.expand),
    *(_aten.t, _aten.transpose, _aten.permute, _aten.detach, _aten.alias),
}
_VIEWS_IF_CONTIGUOUS = {_aten.reshape, _aten.flatten, _aten.contiguous}


class Pending(Wrapper):
    """Has the shape of a lookup's result, and gives way to that result in any operation."""

    _compute: Callable[[], Tensor] | None
    _value: Tensor
    _lookup: Lookup
    _queue: LookupQueue
    _is_whole = False  # the lookup's result itself, not a view of it

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def of(lookup: Lookup, queue: LookupQueue) -> Pending:
        pending = compat.wrapper_tensor(Pending, lookup.shape, lookup.table.dtype, lookup.device)
        pending.__dict__.update(_compute=partial(queue.value, lookup), _lookup=lookup, _queue=queue, _is_whole=True)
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
        plain_args, plain_kwargs = compat.tree_map_only(Pending, Pending.resolve, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if isinstance(first, Pending) and result is plain_args[0]:
            if torch.Tag.inplace_view in func.tags:  # such as `squeeze_`: the wrapper's shape must follow
                with compat.no_dispatch():
                    func(*args, **kwargs)
            return first
        return result

    def _view(self, func: Any, args: Any, kwargs: Any) -> Pending:
        with compat.no_dispatch():
            twin = torch.empty(self._lookup.shape, dtype=self._lookup.table.dtype, device="meta").view(self.dtype)
            shaped = func(twin.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs)
        view = compat.wrapper_tensor(Pending, shaped.shape, shaped.dtype, self.device, like=shaped)
        base = self._compute or self.resolve
        view._compute, view._lookup = lambda: func(base(), *args, **kwargs), self._lookup
        view._queue = self._queue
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

    def as_data(self) -> Tensor:
        return self.resolve().detach()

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


def plain(tensor: Tensor) -> Tensor:
    return tensor.resolve() if isinstance(tensor, Pending) else tensor


def _joined(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """`cat` along the columns, or `stack` just before them, without making each result first."""
    first = next(tensor for tensor in tensors if isinstance(tensor, Pending))
    queue, shape, is_stack = first._queue, first.shape, func is _aten.stack.default
    if dim not in (len(shape) - 1, -1 - is_stack):
        return None
    dtype, device = first.dtype, first.device
    lookups = [x._lookup if type(x) is Pending and x._is_whole and x._queue is queue else None for x in tensors]
    forms = [
        (x.shape, x.dtype, x.device) if y is None else (y.shape, y.table.dtype, y.device)
        for x, y in zip(tensors, lookups, strict=True)
    ]
    if len(distinct := set(forms)) > 1:
        # CUDA's autocast, unlike the CPU's, lets a 16-bit dense feature reach `cat` as it is.
        if any((x, torch.promote_types(y, dtype), z) != (shape, dtype, device) for x, y, z in distinct):
            return None
        lookups = [lookup if form[1] == dtype else None for lookup, form in zip(lookups, forms, strict=True)]
    joined = queue.side_by_side(lookups) if 2 * lookups.count(None) < len(lookups) else None
    if joined is None:
        return None
    joined = cast(joined, device, dtype)
    others = {index: plain(tensors[index]).reshape(-1, shape[-1]) for index, x in enumerate(lookups) if x is None}
    if len(others) == 1:
        ((index, other),) = others.items()
        joined[:, index] = other
    elif others:
        places = repeat_again(tuple(others), (1,) * len(others), device)
        joined.index_copy_(1, places, torch.stack(list(others.values()), dim=1).to(dtype))
    return joined.view(*shape[:-1], *((len(tensors), shape[-1]) if is_stack else (len(tensors) * shape[-1],)))
