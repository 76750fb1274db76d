"""The tensor class that stands for a whole table: its parameter, and whatever is derived from that.

Note [A shard never shows]
From the moment a table has a place, its parameter is a `ShardedTensor`: it has the whole table's shape and no memory.
It is still the user's own object, so references that were kept anywhere are covered. The store owns the shard, which
the package reaches through `Table.local`, and users only inside `local_shards()`.

`__torch_function__` turns each torch function into a call on a `View`. A caller in C++ that bypasses it arrives in
`__torch_dispatch__`, which gathers. One that bypasses both finds no memory, and gets an error.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.lookup.regions import unobserved
from lightning_shard.store.table import table_of
from lightning_shard.weight import attributes, maps, names
from lightning_shard.weight.assignment import tied_by_data
from lightning_shard.weight.dispatch import dispatch
from lightning_shard.weight.fallback import fallback
from lightning_shard.weight.foreach import call_on_each
from lightning_shard.weight.gradients import autograd_grad
from lightning_shard.weight.lazy import LazyTensor, describe, on_cpu, real, unwrap, view_of
from lightning_shard.weight.reads import pin
from lightning_shard.weight.views import Call, View, map_results


class ShardedTensor(LazyTensor):
    """A table's parameter, or values that are derived from it and are held in shards or not yet worked out at all."""

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Libraries make a parameter like another by `type(weight)(data, requires_grad=...)`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None) -> object:
        if len(types) > 1 and any(getattr(kind, "goes_first", False) for kind in types):
            return NotImplemented
        name, access = names.name_of(func)
        kwargs = kwargs or {}
        first = args[0] if args else None
        if type(first) is not cls:
            call = Call(func, name, args, kwargs)
            if type(first) is Tensor and names.is_in_place(name):
                _shard_scratch(first, (*args[1:], *kwargs.values()))
            return _call_on_views(call)

        table = table_of(first)
        if table is not None and name in names.OF_THE_PARAMETER:
            with compat.plain_torch_functions():
                return func(*args, **kwargs)
        call = Call(func, name, args, kwargs)
        if name in attributes.HANDLED and func is not torch.autograd.grad:
            with compat.plain_torch_functions():
                if table is None:
                    result = attributes.of_derived(first, call, access)
                else:
                    result = attributes.of_parameter(table, call, access)
            if result is not NotImplemented:
                return result
        if table is None and names.is_in_place(name):
            first._before_write(call)
        return _call_on_views(call)

    def _before_write(self, call: Call) -> None:
        """For a derived tensor, or a view of one of a table's arrays."""
        storage = self.lazy_view.storage
        if call.name == "zero_" and attributes.is_gradient_of_table(self):
            storage.table.note_zeroed_gradient()
        if storage.is_alias or storage.on_write is not None or not torch.is_grad_enabled() or self.requires_grad:
            return
        operands = compat.tree_leaves((call.args[1:], call.kwargs))
        if any(isinstance(operand, Tensor) and operand.requires_grad for operand in operands):
            with compat.plain_torch_functions():
                attributes.join_autograd(self)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None) -> object:
        """For callers in C++, which bypass `__torch_function__`. Autograd has been dealt with above this level."""
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        tensors = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, ShardedTensor)]
        with compat.plain_torch_functions():
            views = {id(tensor): view_of(tensor).detach() for tensor in tensors}
        if name in ("detach", "alias") or (name == "view" and list(views[id(args[0])].shape) == args[1]):
            return ShardedTensor.of(views[id(args[0])])
        for view in views.values():
            if not view.storage.is_alias:
                pin(view.storage)

        arguments = _Arguments()
        for tensor in tensors:
            arguments.add(tensor, views[id(tensor)])
        args, kwargs = compat.tree_map_only(ShardedTensor, arguments.unwrap, (args, kwargs))
        with compat.plain_torch_functions():
            result = fallback(Call(func, name, args, kwargs))
            return compat.tree_map_only(View, arguments.wrap, result)

    # What torch does not pass to either of those

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            self.data = args[0]
        else:
            self.data = self.new_empty(0).set_(*args, **kwargs)
        return self

    def as_data(self) -> Tensor:
        return real(self).detach().clone()

    def share_with(self, other: Tensor) -> bool:
        """`other` becomes a view of the table too."""
        with compat.plain_torch_functions():
            view = view_of(self).detach()
            if not view.storage.is_alias:
                return False
            if other.requires_grad or table_of(other):
                raise RuntimeError(tied_by_data(view.storage.table))
            is_parameter = isinstance(other, nn.Parameter)
            compat.swap_contents(other, ShardedTensor.of(view))
            vars(other).update(lazy_view=view, _is_param=is_parameter)
        return True

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        """During a run the copy stays sharded. Between runs it is an ordinary tensor."""
        with compat.plain_torch_functions():
            is_in_run = view_of(self).service.engine.phases.is_active
        values = self.detach()
        if not is_in_run:
            values = real(values)
        copy = values.clone()
        if isinstance(self, nn.Parameter):
            copy = nn.Parameter(copy)
        return memo.setdefault(id(self), copy.requires_grad_(self.requires_grad))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        values = on_cpu(self)
        if isinstance(self, nn.Parameter):
            values = nn.Parameter(values, self.requires_grad)
        return values.__reduce_ex__(protocol)

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return describe(self)

    def __format__(self, format_spec: str) -> str:
        if format_spec or not self.shape:
            return format(real(self), format_spec)
        return repr(self)


class _Arguments:
    """The tensors of one call. Each is unwrapped once, and is returned as the same object if it is the result."""

    def __init__(self) -> None:
        self._values: dict[int, View | Tensor] = {}  # by the tensor's id
        self._tensors: dict[int, Tensor] = {}  # by the value's id

    @property
    def has_views(self) -> bool:
        return any(isinstance(value, View) for value in self._values.values())

    def add(self, tensor: Tensor, value: View | Tensor) -> None:
        self._values[id(tensor)] = value
        self._tensors[id(value)] = tensor

    def unwrap(self, tensor: Tensor) -> View | Tensor:
        if id(tensor) not in self._values:
            self.add(tensor, unwrap(tensor))
        return self._values[id(tensor)]

    def wrap(self, result: object) -> object:
        if id(result) in self._tensors:
            return self._tensors[id(result)]
        return ShardedTensor.of(result) if isinstance(result, View) else result


def _call_on_views(call: Call) -> object:
    """Unwrap the call's sharded tensors, dispatch it, and wrap the views in its result."""
    func, name, args, kwargs = call
    if name.startswith("_foreach_"):
        results = call_on_each(name.removeprefix("_foreach_"), args, kwargs)
        if results is not None:
            return args[0] if name.endswith("_") else results

    with compat.plain_torch_functions():
        if func is torch.autograd.grad:
            (outputs, inputs), options = compat.tree_map_only(ShardedTensor, _for_autograd, (args, kwargs))
            return autograd_grad(outputs, inputs, **options)
        if func in (torch.autograd.backward, Tensor.backward):
            args, kwargs = compat.tree_map_only(ShardedTensor, _for_autograd, (args, kwargs))
            return func(*args, **kwargs)
        if name in ("detach", "data") and args and isinstance(args[0], ShardedTensor):
            # `nn.Parameter` demands that it keeps its class, even if its values have been gathered.
            return ShardedTensor.of(view_of(args[0]).detach())

        arguments = _Arguments()
        with unobserved():
            args, kwargs = compat.tree_map_only(ShardedTensor, arguments.unwrap, (args, kwargs))
            if arguments.has_views:
                result = dispatch(Call(func, name, args, kwargs))
            else:
                result = func(*args, **kwargs)
        return map_results(arguments.wrap, result)


def _for_autograd(tensor: Tensor) -> Tensor:
    """A table's parameter is in autograd's graph. A derived tensor has an ordinary one in its place there."""
    return tensor if table_of(tensor) else real(tensor)


def _shard_scratch(scratch: Tensor, operands: Iterable[object]) -> None:
    """An optimizer that writes a table's values into an ordinary tensor would gather them. That tensor is sharded."""
    with compat.plain_torch_functions():
        view = _stepped_view(operands, scratch.shape)
        if view is None or scratch.requires_grad or scratch.layout != torch.strided or scratch.device != view.device:
            return
        if not scratch.is_contiguous() or compat.is_shared(scratch):  # its views would be left behind
            return
        values = maps.operand(scratch.detach().view(view.storage.node.shape))
        sharded = view.derive(values).in_shape(scratch.shape)
        compat.swap_contents(scratch, ShardedTensor.of(sharded))
        vars(scratch).update(lazy_view=sharded)


def _stepped_view(operands: Iterable[object], shape: torch.Size) -> View | None:
    """The first operand of this shape that is sharded, if an optimizer is stepping whole tables."""
    for operand in operands:
        if isinstance(operand, ShardedTensor) and operand.shape == shape:
            view = view_of(operand)
            if view.service.is_stepping_whole and view.is_reshaped and not view.is_here:
                return view
    return None
