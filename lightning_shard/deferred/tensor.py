"""The weight of a table that has no values yet, and its views and copies.

Note [A function is recorded or builds the table]
`__torch_function__` lets only the functions listed in `functions.py` see a `Deferred`. For any other it builds the
values and turns the object into an ordinary tensor first, so torch itself defines the result. A listed function reaches
`__torch_dispatch__`, which records it or, failing that, has `__torch_function__` start again with ordinary tensors.

The other tensors on the same storage become ordinary when they are next used. An operator that reaches
`__torch_dispatch__` directly runs on the built values, since an object's contents cannot change in the middle of one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from copy import deepcopy
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.deferred import ordinary
from lightning_shard.deferred.draws import LARGEST_DRAW
from lightning_shard.deferred.functions import ARITHMETIC, FACTORIES, may_stay_deferred, tensors_in
from lightning_shard.deferred.recipes import Recipe
from lightning_shard.deferred.steps import ELEMENT_WISE
from lightning_shard.deferred.storage import UnbuiltStorage
from lightning_shard.deferred.views import UnbuiltView
from lightning_shard.store.table import table_of
from lightning_shard.tensors.wrappers import Wrapper, guard_data_assignment

# Whether `__torch_function__` is on the stack, and will catch `_NeedsValues`.
_can_start_again = ContextVar("can_start_again", default=False)


class _NeedsValues(Exception):
    """Raised from `__torch_dispatch__` to `__torch_function__`, before the operator has had any effect."""


class _Origin(NamedTuple):
    """What a tensor is a view or a copy of."""

    tensor: Tensor
    is_view: bool


class Deferred(Wrapper):
    """A view of an `UnbuiltStorage`. See Note [A function is recorded or builds the table]."""

    unbuilt_storage: UnbuiltStorage
    origin: _Origin | None = None  # set if autograd tracks it

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Libraries replace a parameter with `type(parameter)(data, requires_grad)`."""
        return nn.Parameter(data, requires_grad)

    @staticmethod
    def of(recipe: Recipe, dtype: torch.dtype, device: torch.device) -> Deferred:
        """Its random steps draw by block, and leave the generators alone."""
        return Deferred.whole(UnbuiltStorage(recipe, dtype, device))

    @staticmethod
    def whole(storage: UnbuiltStorage) -> Deferred:
        rows, cols = storage.recipe.shape
        return _new_tensor(storage, (rows, cols), (cols, 1), 0)

    @property
    def unbuilt_view(self) -> UnbuiltView:
        return UnbuiltView(self.unbuilt_storage, self)

    @property
    def recipe(self) -> Recipe | None:
        """How to compute it. None if it has values, or is not a matrix of whole rows."""
        storage = self.unbuilt_storage
        rows = self.unbuilt_view.rows
        if rows is None:
            return None
        if len(rows) == storage.recipe.shape[0]:
            return storage.recipe
        return storage.recipe_for(rows, self.dtype)

    # Becoming an ordinary tensor

    def built(self, cause: str | None = None) -> Tensor:
        """An ordinary tensor without a graph, in the memory that all views of the storage share."""
        self.unbuilt_storage.check_not_placed(self)
        values = self.unbuilt_storage.build(cause)
        with compat.plainly():
            return values.as_strided(self.shape, self.stride(), self.storage_offset()).data

    def as_data(self) -> Tensor:
        return self.built("Assigning it to another tensor's `data`")

    def make_ordinary(self, cause: str | None = None) -> None:
        """Turn this object into an ordinary tensor. `cause` names the user's operation that needs it, for a warning."""
        values = self.built(cause)
        if self.is_leaf:
            self._replace_leaf(values)
            return
        with torch.inference_mode(False), torch.enable_grad():
            ordinary.replace_contents(self, self._with_graph(values, cause))

    def _replace_leaf(self, values: Tensor) -> None:
        with compat.plainly():
            if isinstance(self, nn.Parameter):
                values = nn.Parameter(values, requires_grad=False)
            ordinary.replace_leaf(self, values.requires_grad_(self.requires_grad))

    def _with_graph(self, values: Tensor, cause: str | None) -> Tensor:
        """Link `values` to the origin anew. The present graph leads to contents that the origin is about to lose."""
        origin, is_view = self.origin or (None, False)
        if isinstance(origin, Deferred) and not origin.unbuilt_storage.placed:
            origin.make_ordinary(cause)
        if origin is not None and not isinstance(origin, Wrapper) and table_of(origin) is None:
            if compat.is_alias(origin, values):
                return origin.as_strided(values.shape, values.stride(), values.storage_offset())
            if not is_view and origin.shape == values.shape:
                return ordinary.AsCopyOf.apply(values, origin)
        return ordinary.WithLostOrigin.apply(values.requires_grad_())

    # What torch does without asking `__torch_function__`

    @property
    def data(self) -> Tensor:
        return _wrap(self.unbuilt_view)

    @data.setter
    def data(self, value: Tensor) -> None:
        if not self.is_leaf:
            self.make_ordinary("Assigning to `data`")
            self.data = value
        elif isinstance(value, Deferred):
            with compat.plain_torch_functions():
                Tensor.data.__set__(self, value.data)  # type: ignore[attr-defined]
            self.unbuilt_storage = value.unbuilt_storage
        else:
            with torch.inference_mode(False):
                holder = torch.empty(0, dtype=self.dtype, device=self.device, requires_grad=self.requires_grad)
            holder.data = value  # which raises what torch would
            self._replace_leaf(holder.data)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        self.make_ordinary("`set_`")
        return Tensor.set_(self, *args, **kwargs)

    def as_subclass(self, cls: type[Tensor]) -> Any:
        return _call_ordinarily(Tensor.as_subclass, "as_subclass", (self, cls), {})

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        self.make_ordinary("Pickling")
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        storage = self.unbuilt_storage
        if storage.values is not None or not self.is_leaf or self.grad is not None:
            self.make_ordinary("`deepcopy`")
            return deepcopy(self, memo)
        if isinstance(self, nn.Parameter):  # as in torch, it leaves its attributes and the sharers of its memory behind
            return nn.Parameter(self.data.clone(), self.requires_grad)
        if id(storage) not in memo:
            memo[id(storage)] = storage.copy()
        twin = _wrap(UnbuiltView(memo[id(storage)], self)).requires_grad_(self.requires_grad)
        memo[id(self)] = twin
        vars(twin).update(deepcopy(_users_attributes(self), memo))
        return twin

    def __repr__(self) -> str:  # type: ignore[override]
        storage = self.unbuilt_storage
        is_too_large_to_build = storage.values is None and storage.nbytes > LARGEST_DRAW
        if storage.placed or is_too_large_to_build:
            return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype}, not built)"
        self.make_ordinary("Printing")
        return repr(self)

    # Torch's two hooks for subclasses

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if may_stay_deferred(func, args, kwargs, Deferred):
            token = _can_start_again.set(True)
            try:
                with compat.plain_torch_functions():
                    return func(*args, **kwargs)
            except _NeedsValues:
                pass
            finally:
                _can_start_again.reset(token)
        return _call_ordinarily(func, getattr(func, "__name__", ""), args, kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        with compat.plain_torch_functions():
            if args and isinstance(args[0], Deferred):
                result = _run_without_values(func, name, args[0], args[1:], kwargs)
                if result is not None:
                    return result
            if _can_start_again.get():
                raise _NeedsValues
            return _run_on_values(func, name, args, kwargs)


def _new_tensor(storage: UnbuiltStorage, shape: Sequence[int], stride: Sequence[int], offset: int) -> Deferred:
    _prepare_process()
    tensor = compat.strided_wrapper_tensor(Deferred, shape, stride, offset, storage.dtype, storage.device)
    tensor.unbuilt_storage = storage
    return tensor


@cache
def _prepare_process() -> None:
    """Before the first `Deferred` exists."""
    guard_data_assignment()
    ForkingPickler.register(Deferred, _reduce_for_process)


def _wrap(view: UnbuiltView) -> Deferred:
    geometry = view.geometry
    return _new_tensor(view.storage, geometry.shape, geometry.stride(), int(geometry.storage_offset()))


def _users_attributes(tensor: Deferred) -> dict[str, object]:
    own = ("unbuilt_storage", "origin", "_sharded_table")
    return {name: value for name, value in vars(tensor).items() if name not in own}


def _call_ordinarily(
    func: Callable[..., object], name: str, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Call a torch function once its deferred arguments have become ordinary tensors."""
    found = [tensor for tensor in tensors_in([args, kwargs]) if isinstance(tensor, Deferred)]
    if not found or torch.jit.is_tracing():  # it is in a container of another kind, or the tracer holds on to it
        with compat.plain_torch_functions():
            return func(*args, **kwargs)
    for tensor in found:
        if isinstance(tensor, Deferred):  # it may be listed twice, or be another's origin
            tensor.make_ordinary(f"`{name}`")
    return func(*args, **kwargs)


def _run_on_values(func: Any, name: str, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Run an operator on built values, while the deferred objects keep their class."""
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], Deferred):
        raise RuntimeError(
            f"`{name}` cannot change the shape or the memory of a table that is not built yet when it is called in "
            "this way. Call it as a method of the weight, or assign to `weight.data`."
        )
    built: list[tuple[Deferred, Tensor]] = []

    def values_of(tensor: Deferred) -> Tensor:
        values = tensor.built(f"`{name}`")
        built.append((tensor, values))
        return values

    real_args, real_kwargs = compat.tree_map_only(Deferred, values_of, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    if any(tensor.shape != values.shape for tensor, values in built):
        raise RuntimeError(f"`{name}` cannot resize a table that is not built yet. Assign to `weight.data` instead.")
    given = {id(values): tensor for tensor, values in built}  # an in-place operator returns its argument
    return compat.tree_map_only(Tensor, lambda values: given.get(id(values), values), result)


def _run_without_values(
    func: Any, name: str, first: Deferred, args: Sequence[object], kwargs: dict[str, object]
) -> Tensor | None:
    """An operator's result, or None if it needs values. `args` are those after `first`."""
    view = first.unbuilt_view
    if name == "detach":  # even with values, since `nn.Parameter` wants it to keep the class
        return _wrap(view)
    if name in FACTORIES:
        return _as_tensor(view.make_like(func, name, args, kwargs))
    if view.storage.values is not None:
        return None
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in([first, args]))
    if func.is_view or name in ("clone", "_to_copy"):
        result = _as_tensor(view.view(func, args, kwargs) if func.is_view else view.copy(kwargs))
        if is_tracked and isinstance(result, Deferred):
            result.origin = _Origin(first, func.is_view)
        return result
    if is_tracked:
        return None
    if name in ARITHMETIC:
        return _as_tensor(view.compute(name, args, kwargs))
    return first if _record_write(view, name, args, kwargs) else None


def _record_write(view: UnbuiltView, name: str, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    if name != "copy_":
        return name in ELEMENT_WISE and view.record(name, args, kwargs)
    source = args[0]
    if isinstance(source, Deferred):
        return view.record_copy(source.unbuilt_view)
    return view.record("fill_", [source], {})


def _as_tensor(result: UnbuiltView | Tensor | None) -> Tensor | None:
    return _wrap(result) if isinstance(result, UnbuiltView) else result


def _reduce_for_process(tensor: Deferred) -> tuple[Callable[..., Tensor], tuple[object, ...]]:
    """A model that was built under `init_module` reaches spawned ranks without being built."""
    geometry = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    return _rebuild, (tensor.unbuilt_storage, geometry, tensor.requires_grad, _users_attributes(tensor))


def _rebuild(
    storage: UnbuiltStorage,
    geometry: tuple[Sequence[int], Sequence[int], int],
    requires_grad: bool,
    attributes: dict[str, object],
) -> Tensor:
    tensor = _new_tensor(storage, *geometry).requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor
