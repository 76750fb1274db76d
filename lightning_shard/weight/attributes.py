"""What belongs to a tensor object and not to its values: `data`, `grad`, its place in autograd, and its shape.

Everything here runs under `plain_torch_functions`, and returns `NotImplemented` for a call that needs the values.
`access` is as `names.name_of` gives it.
"""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.store.table import Table
from lightning_shard.weight import names, writes
from lightning_shard.weight.assignment import assign
from lightning_shard.weight.gradients import keep_stray_gradient
from lightning_shard.weight.lazy import LazyTensor, unwrap, view_of
from lightning_shard.weight.reads import pin, read
from lightning_shard.weight.remote.nodes import Gradient, Weight
from lightning_shard.weight.remote.service import engine_of, service_of
from lightning_shard.weight.views import Call, View

# The calls that `of_parameter` and `of_derived` may answer.
HANDLED = names.ABOUT_IDENTITY | names.ABOUT_AUTOGRAD | names.RESHAPES_IN_PLACE | {"data", "grad", "detach_"}

# Each table's `weight.grad`, by the table's id, for as long as someone holds it.
_gradients: WeakValueDictionary[int, LazyTensor] = WeakValueDictionary()


def is_gradient_of_table(tensor: LazyTensor) -> bool:
    """Whether it is `weight.grad` itself, and not merely a view of that."""
    storage = tensor.lazy_view.storage
    return storage.is_alias and _gradients.get(id(storage.table)) is tensor


def of_parameter(table: Table, call: Call, access: str) -> object:
    weight = call.args[0]
    if call.name == "grad" and access == "__get__":
        return _get_gradient(table, type(weight))
    if call.name == "grad" and access:
        _set_gradient(table, *call.args[1:])
        return None
    if call.name == "data" and access == "__set__":
        assign(table, Weight, unwrap(call.args[1]))
        return None
    if call.name in names.RESHAPES_IN_PLACE:
        view = view_of(weight)
        if _reshaped_twin(view, call) is not None:
            raise _shape_error(view, call)
        return weight
    return NotImplemented


def _get_gradient(table: Table, tensor_class: type[LazyTensor]) -> Tensor | None:
    engine_of(table).unsummed.build()
    keep_stray_gradient(table)
    if table.gradient.value is None:
        return None
    gradient = _gradients.get(id(table))
    if gradient is None or not is_gradient_of_table(gradient):
        gradient = tensor_class.of(View.of_table(table, Gradient.of(table)))
        _gradients[id(table)] = gradient
    return gradient


def _set_gradient(table: Table, value: Tensor | None = None) -> None:
    if value is None:
        writes.drop_gradient(table, service_of(table))
        return
    engine_of(table).unsummed.build()
    keep_stray_gradient(table)
    assign(table, Gradient, unwrap(value))


def of_derived(tensor: LazyTensor, call: Call, access: str) -> object:
    if call.name in names.ABOUT_IDENTITY:
        return call.func(*call.args, **call.kwargs)
    if call.name in names.RESHAPES_IN_PLACE:
        _reshape(tensor, call)
        return tensor
    if call.name == "data":
        if access != "__set__":
            return NotImplemented
        _set_data(tensor, unwrap(call.args[1]))
        return None
    if call.name == "detach_":
        tensor.lazy_view = tensor.lazy_view.detach()
        tensor.wants_gradient = False
        tensor.leaf_stand_in = None
        tensor.hooked_stand_in = None
        return tensor
    if _has_gradient_path(tensor.lazy_view):
        return _autograd_of_result(tensor, call, access)
    return _autograd_of_leaf(tensor, call, access)


def _has_gradient_path(view: View) -> bool:
    """Whether its gradient would flow on to something else."""
    values = view.storage.real
    return view.tracks and (values is None or values.requires_grad)


def _autograd_of_result(tensor: LazyTensor, call: Call, access: str) -> object:
    if call.name == "requires_grad" and access == "__get__":
        return True
    if call.name in ("register_hook", "retain_grad") and tensor.hooked_stand_in is None:
        with torch.enable_grad():
            tensor.hooked_stand_in = read(tensor.lazy_view)  # which the call then goes to
    return _gradient_of_stand_in(tensor, call)


def _autograd_of_leaf(tensor: LazyTensor, call: Call, access: str) -> object:
    values = [*call.args[1:], *call.kwargs.values()]
    if call.name == "requires_grad" and access == "__get__":
        return tensor.wants_gradient
    if call.name in ("requires_grad", "requires_grad_"):
        tensor.wants_gradient = not values or bool(values[0])
        return None if access else tensor
    if call.name in ("is_leaf", "grad_fn", "grad") and tensor.leaf_stand_in is None:
        if call.name == "is_leaf":
            return True
        if not values or values[0] is None:  # it is read, deleted or set to None
            return None
        return NotImplemented
    return _gradient_of_stand_in(tensor, call)


def _gradient_of_stand_in(tensor: LazyTensor, call: Call) -> object:
    if call.name == "grad":
        for stand_in in (tensor.leaf_stand_in, tensor.hooked_stand_in):
            if stand_in is not None:
                return call.func(stand_in, *call.args[1:])
    return NotImplemented


def _set_data(tensor: LazyTensor, value: View | Tensor) -> None:
    if is_gradient_of_table(tensor):
        table = tensor.lazy_view.storage.table
        assign(table, Gradient, value)
        tensor.become(View.of_table(table, Gradient.of(table)))
        return
    if not _has_gradient_path(tensor.lazy_view):
        tensor.become(value.detach())
        return
    with torch.enable_grad():  # gradients keep their path, as a straight-through estimator needs
        old = unwrap(tensor)
        if isinstance(old, View):
            old = read(old)
        if isinstance(value, View):
            value = read(value.detach()).clone()
        new = old.clone()
        new.data = value.contiguous()
        tensor.become(new)


def _reshape(tensor: LazyTensor, call: Call) -> None:
    view = tensor.lazy_view
    twin = _reshaped_twin(view, call)
    if twin is None:
        return
    has_grown = twin.untyped_storage().nbytes() > view.storage.node.nbytes
    if is_gradient_of_table(tensor) or (has_grown and view.storage.is_alias):
        raise _shape_error(view, call)
    if has_grown:
        tensor.become(_call_on(read(view).clone(), call))
    else:
        tensor.become(view.viewed_as(twin))


def _reshaped_twin(view: View, call: Call) -> Tensor | None:
    """A meta tensor with the shape and strides that the call gives the view. None if it leaves them as they are."""
    twin = _call_on(view.twin(), call)
    if (twin.shape, twin.stride(), twin.storage_offset()) == (view.shape, view.stride, view.offset):
        return None
    return twin


def _call_on(target: Tensor, call: Call) -> Tensor:
    """A reshaping call, with another first argument. Of the other arguments only the shapes matter."""
    args, kwargs = compat.tree_map_only(LazyTensor, lambda other: view_of(other).twin(), (call.args[1:], call.kwargs))
    return call.func(target, *args, **kwargs)


def _shape_error(view: View, call: Call) -> RuntimeError:
    return RuntimeError(
        f"`{call.name}` would change the shape of table '{view.storage.table.name}'. Call `strategy.unshard()` first."
    )


def join_autograd(tensor: LazyTensor) -> None:
    """Before values that need a gradient are written to a derived tensor that needs none."""
    view = tensor.lazy_view
    values = pin(view.storage).detach()
    if not view.is_attached:  # it shares only the memory with what it was detached from
        tensor.lazy_view = replace(view, storage=replace(view.storage), is_attached=True)
    tensor.lazy_view.storage.real = values
