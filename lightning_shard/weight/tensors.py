"""The tensor class that stands for a whole table: its parameter, and whatever is derived from that.

Note [A shard never shows]
From the moment a table has a place, its parameter is a `ShardedTensor`: it has the whole table's shape and no memory.
It is still the user's own object, so references that were kept anywhere are covered. The store owns the shard, which
the package reaches through `Table.local`, and users only inside `local_shards()`.

`__torch_function__` turns each torch function into a call on a `View`. A caller in C++ that passes it by arrives in
`__torch_dispatch__`, which gathers. One that passes both by finds no memory, and gets an error.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.comm.channel import RankError
from lightning_shard.store.table import Table, table_of
from lightning_shard.tensors.wrappers import Wrapper
from lightning_shard.weight import maps, writes
from lightning_shard.weight.dispatch import dispatch
from lightning_shard.weight.fallback import fallback
from lightning_shard.weight.foreach import call_on_each
from lightning_shard.weight.gradients import autograd_grad, keep_stray_gradient
from lightning_shard.weight.reads import ALWAYS_FITS, pin, read
from lightning_shard.weight.remote.nodes import Gradient, Weight
from lightning_shard.weight.remote.service import LazyStorage, engine_of, service_of
from lightning_shard.weight.tracing import refuse_tracing
from lightning_shard.weight.views import Call, View, contiguous_strides, map_results

# What the parameter itself knows.
_OF_THE_PARAMETER = {
    *("shape", "size", "numel", "dtype", "device", "layout", "ndim", "dim", "element_size", "is_floating_point"),
    *("is_complex", "is_sparse", "is_meta", "is_nested", "is_leaf", "grad_fn", "requires_grad", "requires_grad_"),
    *("retains_grad", "retain_grad", "output_nr", "register_hook", "register_post_accumulate_grad_hook"),
    *("_backward_hooks", "_post_accumulate_grad_hooks", "__hash__", "_version", "_base", "_is_view", "_cdata", "name"),
    *("grad_dtype", "backward", "__dir__", "_has_compatible_shallow_copy_type", "_use_count"),
}
# These change a tensor's shape or strides, and not its values.
_VIEWS_IN_PLACE = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"}
_RESIZES = {"resize_", "resize_as_"}
_WRITES = {*maps.IN_PLACE_OPERATORS, "__setitem__"}
_CPU = torch.device("cpu")
# Each table's `weight.grad`, by the table's id, for as long as someone holds it.
_gradients: WeakValueDictionary[int, ShardedTensor] = WeakValueDictionary()


def name_of(func: Any) -> tuple[str, str]:
    """The function's or attribute's name, and "__get__", "__set__", "__delete__" or nothing."""
    name = getattr(func, "__name__", "")
    return (func.__self__.__name__, name) if name in ("__get__", "__set__", "__delete__") else (name, "")


def _defers(types: Any) -> bool:
    return any(getattr(kind, "goes_first", False) for kind in types)


def _of_parameter(table: Table, func: Any, name: str, access: str, args: Any, kwargs: Any) -> Any:
    """What belongs to a table's parameter and not to its values, or `NotImplemented`."""
    if name in _OF_THE_PARAMETER:
        return func(*args, **kwargs)
    if access and name == "grad":
        return _gradient_attribute(table, access, *args[1:])
    if access == "__set__" and name == "data":
        return writes.assign(table, Weight, unwrap(args[1]), dispatch)
    if name in _VIEWS_IN_PLACE or name in _RESIZES:
        ShardedTensor.of(view_of(args[0]))._reshape(func, name, args[1:], kwargs, may_change=False)
        return args[0]
    return NotImplemented


def _gradient_attribute(table: Table, access: str, value: Tensor | None = None) -> Tensor | None:
    if access != "__get__" and value is None:
        writes.drop_gradient(table, service_of(table))
        return None
    engine_of(table).unsummed.build()
    keep_stray_gradient(table)
    if value is not None:
        writes.assign(table, Gradient, unwrap(value), dispatch)
        return None
    if table.gradient.value is None:
        return None
    if (gradient := _gradients.get(id(table))) is None or not gradient._is_gradient:
        gradient = _gradients[id(table)] = ShardedTensor.of(View.to(table, Gradient.of(table)))
    return gradient


class ShardedTensor(Wrapper):
    """A table's parameter, or values that are derived from it and are held in shards or not yet worked out at all."""

    lazy_view: View  # a table's parameter has none: see `view_of`
    _leaf: Tensor | None = None  # takes its place in autograd, once it has been used as a leaf that needs a gradient
    _hooked: Tensor | None = None  # does the same for one that is no leaf, once its own gradient has been asked for
    _wants_gradient = False

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Libraries make a parameter like another by `type(weight)(data, requires_grad=...)`."""
        return nn.Parameter(data, requires_grad)

    @staticmethod
    def of(view: View) -> ShardedTensor:
        tensor = compat.strided_wrapper_tensor(
            ShardedTensor, view.shape, view.stride, view.offset, view.dtype, view.device
        )
        tensor.lazy_view = view
        return tensor

    def as_data(self) -> Tensor:
        return real(self).detach().clone()

    def share_with(self, other: Tensor) -> bool:
        """`other` becomes a view of the table too."""
        with compat.plain_torch_functions():
            view = view_of(self).detach()
            if not view.storage.is_alias:
                return False
            if other.requires_grad or table_of(other):
                raise RuntimeError(writes.tied_by_data(view.storage.table))
            is_parameter = isinstance(other, nn.Parameter)
            compat.swap_contents(other, ShardedTensor.of(view))
            vars(other).update(lazy_view=view, _is_param=is_parameter)
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with compat.plain_torch_functions():
            is_between_runs = not view_of(self).service.engine.phases.is_active
        twin = real(self.detach()).clone() if is_between_runs else self.detach().clone()
        twin = nn.Parameter(twin) if isinstance(self, nn.Parameter) else twin
        return memo.setdefault(id(self), twin.requires_grad_(self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = on_cpu(self)
        is_parameter = isinstance(self, nn.Parameter)
        return (nn.Parameter(values, self.requires_grad) if is_parameter else values).__reduce_ex__(protocol)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return _describe(self)

    def __format__(self, format_spec: str) -> str:
        return format(real(self), format_spec) if format_spec or not self.shape else repr(self)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, access = name_of(func)
        if len(types) > 1 and _defers(types):
            return NotImplemented
        if args and type(args[0]) is cls and (table := table_of(args[0])) is not None:
            with compat.plain_torch_functions():
                result = _of_parameter(table, func, name, access, args, kwargs or {})
            return _run(func, name, args, kwargs or {}) if result is NotImplemented else result
        if name in _OF_THE_TENSOR and args and isinstance(args[0], cls) and func is not torch.autograd.grad:
            with compat.plain_torch_functions():
                if (result := args[0]._attribute(func, name, access, args[1:], kwargs or {})) is not NotImplemented:
                    return result
        is_write = bool(args) and (name in _WRITES or (name[-1:] == "_" and name[-2:] != "__"))
        if is_write and type(args[0]) is Tensor:
            _shard_scratch(args[0], (*args[1:], *(kwargs or {}).values()))
        if is_write and isinstance(args[0], cls):
            args[0]._before_write((args[1:], kwargs))
            if name == "zero_" and args[0]._is_gradient:
                args[0].lazy_view.storage.table.note_zeroed_gradient()
        return _run(func, name, args, kwargs or {})

    def _before_write(self, operands: Any) -> None:
        """One that needs no gradient joins autograd when values that need one are written to it."""
        view, storage = self.lazy_view, self.lazy_view.storage
        if storage.is_alias or storage.on_write is not None or not torch.is_grad_enabled() or self.requires_grad:
            return
        if any(isinstance(x, Tensor) and x.requires_grad for x in compat.tree_leaves(operands)):
            with compat.plain_torch_functions():
                values = pin(storage).detach()
            if not view.is_attached:  # it shares only the memory with what it was detached from
                self.lazy_view = replace(view, storage=replace(storage), is_attached=True)
            self.lazy_view.storage.real = values

    @property
    def _is_gradient(self) -> bool:
        """Whether it is `weight.grad` itself, and not merely a view of that."""
        return self.lazy_view.storage.is_alias and _gradients.get(id(self.lazy_view.storage.table)) is self

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Torch does not pass it to `__torch_function__`."""
        is_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        self.data = args[0] if is_tensor else self.new_empty(0).set_(*args, **kwargs)
        return self

    def _attribute(self, func: Any, name: str, access: str, args: Any, kwargs: Any) -> Any:
        """What belongs to this object and not to its values."""
        view, values = self.lazy_view, self.lazy_view.storage.real
        is_tracked = view.tracks and (view.storage.node.is_differentiable if values is None else values.requires_grad)
        if name == "data":
            return self._assign(unwrap(args[0]), is_tracked) if access == "__set__" else NotImplemented
        if name in _VIEWS_IN_PLACE or name in _RESIZES:
            return self._reshape(func, name, args, kwargs)
        if name == "detach_":
            self.lazy_view, self._wants_gradient, self._leaf, self._hooked = view.detach(), False, None, None
            return self
        if name in ("register_hook", "retain_grad") and is_tracked and self._hooked is None:
            with torch.enable_grad():
                self._hooked = read(view)
        if name == "requires_grad" and access == "__get__":
            return is_tracked or self._wants_gradient
        if name in ("requires_grad", "requires_grad_") and not is_tracked:
            self._wants_gradient = bool(next(iter((*args, *kwargs.values())), True))
            return None if access else self
        if name in ("is_leaf", "grad_fn", "grad") and not is_tracked and self._leaf is None:
            return {"is_leaf": True}.get(name) if access == "__get__" or args in ((), (None,)) else NotImplemented
        if name == "grad" and (stand_in := self._hooked if self._leaf is None else self._leaf) is not None:
            return func(stand_in, *args)
        return func(self, *args, **kwargs) if name in _OF_THE_WRAPPER else NotImplemented

    def _assign(self, value: View | Tensor, is_tracked: bool) -> None:
        """`self.data = value`."""
        storage = self.lazy_view.storage
        if self._is_gradient:
            writes.assign(storage.table, Gradient, value, dispatch)
            self.become(View.to(storage.table, Gradient.of(storage.table)))
        elif is_tracked:  # gradients keep their path, as a straight-through estimator needs
            with torch.enable_grad():
                kept = unwrap(self)
                kept = (read(kept) if isinstance(kept, View) else kept).clone()
                kept.data = (read(value.detach()).clone() if isinstance(value, View) else value).contiguous()
                self.become(kept)
        else:
            self.become(value.detach())

    def _reshape(self, func: Any, name: str, args: Any, kwargs: Any, may_change: bool = True) -> Any:
        view = self.lazy_view
        args, kwargs = compat.tree_map_only(ShardedTensor, lambda x: view_of(x).twin(), (args, kwargs))
        twin = func(view.twin(), *args, **kwargs)
        if (twin.shape, twin.stride(), twin.storage_offset()) == (view.shape, view.stride, view.offset):
            return self
        has_grown = twin.untyped_storage().nbytes() > view.storage.node.nbytes
        if not may_change or self._is_gradient or (has_grown and view.storage.is_alias):
            raise RuntimeError(
                f"`{name}` would change the shape of table '{view.storage.table.name}'. "
                "Call `strategy.unshard()` first."
            )
        self.become(func(read(view).clone(), *args, **kwargs) if has_grown else view.viewed_as(twin))
        return self

    def become(self, value: View | Tensor) -> None:
        """Stand for other values from now on. Call it under `plain_torch_functions`."""
        if not isinstance(value, View):
            node, old = maps.constant(tuple(value.shape) or (1,), value.dtype), self.lazy_view.storage
            storage = LazyStorage(old.service, old.table, node, real=value.contiguous().view(node.shape))
            value = View(storage, tuple(value.shape), contiguous_strides(value.shape), 0, True)
        self.lazy_view, self._hooked = value, None
        self.data = ShardedTensor.of(value)  # the shape that callers in C++ see

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For callers in C++, which pass `__torch_function__` by."""
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        given = [x for x in compat.tree_leaves((args, kwargs)) if isinstance(x, ShardedTensor)]
        with compat.plain_torch_functions():
            views = {id(tensor): view_of(tensor).detach() for tensor in given}
        if name in ("detach", "alias") or (name == "view" and list(views[id(args[0])].shape) == args[1]):
            return ShardedTensor.of(views[id(args[0])])
        for view in views.values():
            if not view.storage.is_alias:
                pin(view.storage)
        call = Call(func, name, *compat.tree_map_only(ShardedTensor, lambda x: views[id(x)], (args, kwargs)))
        with compat.plain_torch_functions():
            result = fallback(call)
            originals = {id(views[id(tensor)]): tensor for tensor in given}
            return compat.tree_map_only(
                View, lambda x: originals[id(x)] if id(x) in originals else ShardedTensor.of(x), result
            )


_OF_THE_WRAPPER = {
    "__hash__",
    "_version",
    "_base",
    "_is_view",
    "_cdata",
    "_has_compatible_shallow_copy_type",
    "__dir__",
}
_OF_THE_TENSOR = {
    *(*_OF_THE_WRAPPER, *_VIEWS_IN_PLACE, *_RESIZES, "data", "detach_"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad_fn", "grad", "register_hook", "retain_grad"),
}


def view_of(tensor: ShardedTensor) -> View:
    table = table_of(tensor)
    return tensor.lazy_view if table is None else View.to(table, Weight.of(table))


def unwrap(tensor: Any) -> Any:
    """Its view, or an ordinary tensor if it has become one."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    if (table := table_of(tensor)) is not None:
        refuse_tracing(table)
        return view_of(tensor)
    view = tensor.lazy_view
    if tensor._hooked is not None and torch.is_grad_enabled():
        if view.storage.is_alias:  # a view follows the table's changes
            tensor._hooked.data = read(view.detach())
        return tensor._hooked
    if tensor._wants_gradient and torch.is_grad_enabled():
        values = read(view).clone() if view.storage.is_alias else view.within(_pinned_span(view))
        if tensor._leaf is None:
            tensor._leaf = values.detach().requires_grad_()
        tensor._leaf.data = values
        return tensor._leaf
    return read(view) if view.storage.real is not None and view.storage.on_write is None else view


def _shard_scratch(tensor: Tensor, operands: Any) -> None:
    """An optimizer that writes a table's values into an ordinary tensor would gather them. That tensor is sharded."""
    with compat.plain_torch_functions():
        views = [view_of(x) for x in operands if isinstance(x, ShardedTensor) and x.shape == tensor.shape]
        view = next((x for x in views if x.service.is_stepping_whole and x.is_reshaped and not x.is_here), None)
        if view is None or tensor.requires_grad or tensor.layout != torch.strided or tensor.device != view.device:
            return
        if not tensor.is_contiguous() or compat.is_shared(tensor):  # its views would be left behind
            return
        values = maps.operand(tensor.detach().view(view.storage.node.shape))
        sharded = ShardedTensor.of(view.derive(values).in_shape(tensor.shape))
        compat.swap_contents(tensor, sharded)
        tensor.lazy_view = sharded.lazy_view  # type: ignore[attr-defined]


def _pinned_span(view: View) -> Tensor:
    return pin(view.storage)[view.span.start : view.span.stop]


def _run(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name.startswith("_foreach_"):
        results = call_on_each(name.removeprefix("_foreach_"), args, kwargs)
        if results is not None:
            return args[0] if name.endswith("_") else results
    originals: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Any:
        if id(tensor) not in unwrapped:
            unwrapped[id(tensor)] = value = unwrap(tensor)
            originals[id(value)] = tensor
        return unwrapped[id(tensor)]

    def wrap(value: Any) -> Any:
        return (
            originals[id(value)]
            if id(value) in originals
            else ShardedTensor.of(value)
            if isinstance(value, View)
            else value
        )

    unwrapped: dict[int, Any] = {}
    with compat.plain_torch_functions():
        if func is torch.autograd.grad:
            (outputs, inputs), options = compat.tree_map_only(ShardedTensor, _for_autograd, (args, kwargs))
            return autograd_grad(outputs, inputs, **options)
        if func in (torch.autograd.backward, Tensor.backward):
            args, kwargs = compat.tree_map_only(ShardedTensor, _for_autograd, (args, kwargs))
            return func(*args, **kwargs)
        if name in ("detach", "data") and args and isinstance(args[0], ShardedTensor):  # for `nn.Parameter`'s check
            return ShardedTensor.of(view_of(args[0]).detach())
        args, kwargs = compat.tree_map_only(ShardedTensor, once, (args, kwargs))
        has_views = any(isinstance(value, View) for value in unwrapped.values())
        result = dispatch(Call(func, name, args, kwargs)) if has_views else func(*args, **kwargs)
        return map_results(wrap, result)


def _for_autograd(tensor: Tensor) -> Tensor:
    return tensor if table_of(tensor) else real(tensor)


def real(tensor: Tensor) -> Tensor:
    """An ordinary tensor with its values, and its gradient's path. It must not be written to."""
    with compat.plain_torch_functions():
        value = unwrap(tensor)
        if isinstance(value, View) and value.is_sparse:
            return dispatch(Call(Tensor.clone, "clone", (value,), {}))
        return read(value) if isinstance(value, View) else value


def on_cpu(tensor: Tensor) -> Tensor:
    with compat.plain_torch_functions(), torch.no_grad():
        value = unwrap(tensor)
        return read(value, _CPU).detach() if isinstance(value, View) and not value.is_sparse else real(tensor).detach()


def _describe(tensor: ShardedTensor) -> str:
    """A debugger or a traceback may ask at any moment, when no other rank would answer. So only small ones are read."""
    with compat.plain_torch_functions():
        view = view_of(tensor)
    channel = view.service.channel
    is_small = view.is_few_rows or (channel.is_standby and view.storage.node.nbytes <= ALWAYS_FITS)
    if view.storage.real is not None or (view.service.may_ask and (is_small or view.is_here or channel.mesh.size == 1)):
        with torch.no_grad(), suppress(RankError):
            values = real(tensor)
            return repr(nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values)
    return f"tensor(<in the shards of table '{view.storage.table.name}'>, size={view.shape}, dtype={view.dtype})"
