"""The state of a tensor that stands for sharded values, and the ways from such a tensor to its view or its values."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.comm.link import RankError
from lightning_shard.lookup.regions import unobserved
from lightning_shard.store.table import table_of
from lightning_shard.tensors.wrappers import Wrapper
from lightning_shard.weight import maps
from lightning_shard.weight.dispatch import dispatch
from lightning_shard.weight.reads import ALWAYS_FITS, pin, read
from lightning_shard.weight.remote.nodes import Weight
from lightning_shard.weight.remote.service import LazyStorage
from lightning_shard.weight.tracing import check_before_use
from lightning_shard.weight.views import Call, View, contiguous_strides

_CPU = torch.device("cpu")


class LazyTensor(Wrapper):
    """The fields of `ShardedTensor`, which is its only subclass, for the modules that that one's methods call."""

    lazy_view: View  # a table's parameter has none: see `view_of`

    # A derived tensor is not in autograd's graph. Where it has to be, an ordinary tensor takes its place there.
    wants_gradient = False  # it was made a leaf by `requires_grad_()`
    leaf_stand_in: Tensor | None = None  # for such a leaf, once it has been used
    hooked_stand_in: Tensor | None = None  # for a tensor that is no leaf, after `register_hook` or `retain_grad`

    @classmethod
    def of(cls, view: View) -> Self:
        tensor = compat.strided_wrapper_tensor(cls, view.shape, view.stride, view.offset, view.dtype, view.device)
        tensor.lazy_view = view
        return tensor

    def become(self, value: View | Tensor) -> None:
        """Stand for other values from now on. Call it under `plain_torch_functions`."""
        if not isinstance(value, View):
            old = self.lazy_view.storage
            node = maps.constant(tuple(value.shape) or (1,), value.dtype)
            storage = LazyStorage(old.service, old.table, node, real=value.contiguous().view(node.shape))
            value = View(storage, tuple(value.shape), contiguous_strides(value.shape), is_attached=True)
        self.lazy_view = value
        self.hooked_stand_in = None
        self.data = self.of(value)  # the shape that callers in C++ see


def view_of(tensor: LazyTensor) -> View:
    table = table_of(tensor)
    return tensor.lazy_view if table is None else View.of_table(table, Weight.of(table))


def unwrap(tensor: Any) -> Any:
    """What a function is called with: the tensor's view, or an ordinary tensor if it is one or has become one."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    table = table_of(tensor)
    if table is not None:
        check_before_use(table)
        return view_of(tensor)
    view = tensor.lazy_view
    if tensor.hooked_stand_in is not None and torch.is_grad_enabled():
        if view.storage.is_alias:  # a view follows the table's changes
            tensor.hooked_stand_in.data = read(view.detach())
        return tensor.hooked_stand_in
    if tensor.wants_gradient and torch.is_grad_enabled():
        return _current_leaf(tensor)
    if view.storage.real is not None and view.storage.on_write is None:
        return read(view)
    return view


def _current_leaf(tensor: LazyTensor) -> Tensor:
    view = tensor.lazy_view
    if view.storage.is_alias:
        values = read(view).clone()
    else:
        values = view.within(pin(view.storage)[view.span.start : view.span.stop])
    if tensor.leaf_stand_in is None:
        tensor.leaf_stand_in = values.detach().requires_grad_()
    tensor.leaf_stand_in.data = values
    return tensor.leaf_stand_in


def real(tensor: Tensor) -> Tensor:
    """An ordinary tensor with its values, and its gradient's path. It must not be written to."""
    with compat.plain_torch_functions(), unobserved():
        value = unwrap(tensor)
        if not isinstance(value, View):
            return value
        if value.is_sparse:
            return dispatch(Call(Tensor.clone, "clone", (value,), {}))
        return read(value)


def on_cpu(tensor: Tensor) -> Tensor:
    """`real`, detached. Values that have to be gathered go straight to the CPU."""
    with compat.plain_torch_functions(), torch.no_grad():
        value = unwrap(tensor)
        if isinstance(value, View) and not value.is_sparse:
            return read(value, _CPU).detach()
        return real(tensor).detach()


def describe(tensor: LazyTensor) -> str:
    """A debugger or a traceback may ask at any moment, when no other rank would answer. So only small ones are read."""
    with compat.plain_torch_functions():
        view = view_of(tensor)
    channel = view.service.channel
    is_small = view.is_few_rows or (channel.is_standby and view.storage.node.nbytes <= ALWAYS_FITS)
    is_cheap = is_small or view.is_here or channel.mesh.size == 1
    if view.storage.real is not None or (view.service.may_ask and is_cheap):
        with torch.no_grad(), suppress(RankError):
            values = real(tensor)
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, tensor.requires_grad)
            return repr(values)
    return f"tensor(<in the shards of table '{view.storage.table.name}'>, size={view.shape}, dtype={view.dtype})"
