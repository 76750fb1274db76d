"""Results that are not there yet.

Note [A lookup returns at once]
A lookup queues its ids and returns a `Pending` tensor whose autograd node already exists. Views of it stay pending;
the first real operation flushes the whole queue. So any number of separate modules cost one round. The wrapper works
below autograd, in `__torch_dispatch__`, because that is the one place that every operator passes through.

Compiled kernels never see a `Pending`: see Note [Compiled lookups]. Every way into this package that a step can take is
marked `torch.compiler.disable`, or the compiler would go on to trace the round itself.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.regions import unobserved
from lightning_shard.lookup.results import LookupQueue
from lightning_shard.tensors.arrays import cast, upload_once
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

    _compute: Callable[[], Tensor] | None  # None once `_value` is there
    _value: Tensor
    _lookup: Lookup
    _queue: LookupQueue
    _is_whole = False  # the lookup's result itself, not a view of it

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def of(lookup: Lookup, queue: LookupQueue, is_kept: bool) -> Pending:
        """A result that `is_kept` for a recomputation is copied, since the caller may write to it."""
        pending = compat.wrapper_tensor(Pending, lookup.shape, lookup.table.dtype, lookup.device)
        pending._compute = partial(queue.value, lookup)
        if is_kept:
            pending._compute = cache(lambda: queue.value(lookup).clone())  # one copy for all its views
        pending._lookup = lookup
        pending._queue = queue
        pending._is_whole = True
        return pending

    @torch.compiler.disable
    def resolve(self) -> Tensor:
        """The ordinary tensor. The first call for any lookup in a queue runs the round."""
        if self._compute is not None:
            with unobserved():
                self._value = self._compute()
            self._compute = None
        return self._value

    @property
    @torch.compiler.disable
    def ordinary_view(self) -> Tensor:
        """What a compiled graph gets in its place. Gradients and in-place changes pass through it."""
        self.resolve()
        with torch.enable_grad():
            return self.view_as(self)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0]
        if isinstance(first, Pending) and first._compute is not None and first._lookup.value is None:
            packet = func.overloadpacket
            if packet in _VIEWS or (packet in _VIEWS_IF_CONTIGUOUS and first.is_contiguous()):
                return first._view(func, args[1:], kwargs)
        if func is _aten.cat.default or func is _aten.stack.default:  # the usual first use
            joined = _joined(func, *args, **kwargs)
            if joined is not None:
                return joined
            return func([plain(tensor) for tensor in first], *args[1:], **kwargs)
        plain_args, plain_kwargs = compat.tree_map_only(Pending, Pending.resolve, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if isinstance(first, Pending) and result is plain_args[0]:  # an operator in place
            if torch.Tag.inplace_view in func.tags:  # such as `squeeze_`: the wrapper's shape must follow
                with compat.no_dispatch():
                    func(*args, **kwargs)
            return first
        return result

    def _view(self, func: Callable[..., Tensor], args: Sequence[object], kwargs: Mapping[str, object]) -> Pending:
        """A view that is pending too. Its shape and strides come from applying `func` to a meta tensor."""
        with compat.no_dispatch():
            whole = torch.empty(self._lookup.shape, dtype=self._lookup.table.dtype, device="meta").view(self.dtype)
            like_self = whole.as_strided(self.shape, self.stride(), self.storage_offset())
            like_view = func(like_self, *args, **kwargs)
        compute_base = self._compute or self.resolve
        view = compat.wrapper_tensor(Pending, like_view.shape, like_view.dtype, self.device, like=like_view)
        view._compute = lambda: func(compute_base(), *args, **kwargs)
        view._lookup = self._lookup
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
        self._value = plain(value).detach()
        self._is_whole = False

    def as_data(self) -> Tensor:
        return self.resolve().detach()

    # The rest read memory without going through an operator.

    def _readable(self) -> Tensor:
        return self.resolve().detach().requires_grad_(self.requires_grad)

    def tolist(self) -> Any:
        return self.resolve().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self._readable().numpy(force=force)

    def data_ptr(self) -> int:
        return self.resolve().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.resolve().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._readable().__dlpack__(**options)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.resolve().clone().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.resolve().clone().requires_grad_(self.requires_grad)

    def __format__(self, format_spec: str) -> str:
        return format(self.resolve(), format_spec)

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return repr(self.resolve())


def plain(tensor: Tensor) -> Tensor:
    """The tensor itself, or its value if it is pending."""
    return tensor.resolve() if isinstance(tensor, Pending) else tensor


def _joined(func: object, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """`cat` along the columns, or `stack` just before them, straight from the fetched rows.

    Returns None unless the tensors have one shape, and most of them are whole results from one queue.
    """
    first = next(tensor for tensor in tensors if isinstance(tensor, Pending))
    if not first.shape:
        return None
    *leading, cols = first.shape
    is_stack = func is _aten.stack.default
    negative_dim = -2 if is_stack else -1
    if dim not in (len(leading), negative_dim):
        return None
    lookups = _joinable_lookups(tensors, first)
    if lookups is None or 2 * lookups.count(None) >= len(lookups):
        return None
    joined = first._queue.side_by_side(lookups)  # [bags, tensors, cols]
    if joined is None:
        return None
    joined = cast(joined, first.device, first.dtype)

    other_places = [place for place, lookup in enumerate(lookups) if lookup is None]
    others = [plain(tensors[place]).reshape(-1, cols) for place in other_places]
    if len(others) == 1:
        joined[:, other_places[0]] = others[0]
    elif others:
        places = upload_once(other_places, first.device)
        joined.index_copy_(1, places, torch.stack(others, dim=1).to(first.dtype))
    if is_stack:
        return joined.view(*leading, len(tensors), cols)
    return joined.view(*leading, len(tensors) * cols)


def _joinable_lookups(tensors: Sequence[Tensor], first: Pending) -> list[Lookup | None] | None:
    """For each tensor, its lookup if it is a whole result like `first`, or else None.

    Returns None if any tensor cannot be put in a tensor like `first`.
    """
    shape, dtype, device = first.shape, first.dtype, first.device
    lookups: list[Lookup | None] = []
    for tensor in tensors:
        lookup = None
        if type(tensor) is Pending and tensor._is_whole and tensor._queue is first._queue:
            lookup = tensor._lookup
            own_shape, own_dtype, own_device = lookup.shape, lookup.table.dtype, lookup.device
        else:
            own_shape, own_dtype, own_device = tensor.shape, tensor.dtype, tensor.device
        if own_shape != shape or own_device != device:
            return None
        if own_dtype != dtype:
            # CUDA's autocast, unlike the CPU's, lets a 16-bit dense feature reach `cat` as it is.
            if torch.promote_types(own_dtype, dtype) != dtype:
                return None
            lookup = None
        lookups.append(lookup)
    return lookups
