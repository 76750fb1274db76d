"""The weight of a table that has no values yet, and its views and copies.

Note [Recorded or ordinary]
`__torch_function__` lets only the functions listed in `functions.py` see a `Deferred`. For any other it builds the
values and turns the object into an ordinary tensor first, so torch itself defines the result. A listed function reaches
`__torch_dispatch__`, which records it or, failing that, has `__torch_function__` start again with ordinary tensors.

The other tensors on the same storage become ordinary when they are next used. An operator that reaches
`__torch_dispatch__` directly runs on the built values, since an object's contents cannot change in the middle of one.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.deferred import ordinary
from lightning_shard.deferred.draws import LARGEST_DRAW
from lightning_shard.deferred.functions import (
    ARITHMETIC,
    CONSTANTS_LIKE,
    FACTORIES,
    as_number,
    may_stay_deferred,
    tensors_in,
)
from lightning_shard.deferred.recipes import ELEMENT_WISE, Recipe, Step
from lightning_shard.deferred.storage import META, UnbuiltStorage
from lightning_shard.plan.placement import overlap
from lightning_shard.store.table import table_of
from lightning_shard.tensors.wrappers import Wrapper, guard_data_assignment

_can_start_again = ContextVar("can_start_again", default=False)


class _NeedsValues(Exception):
    """From `__torch_dispatch__` to `__torch_function__`, before the operator has had any effect."""


class _Origin(NamedTuple):
    """What a tensor is a view or a copy of."""

    tensor: Tensor
    is_view: bool


class Deferred(Wrapper):
    """A view of a `UnbuiltStorage`. See Note [Recorded or ordinary]."""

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
        return _view(storage, storage.recipe.shape, (storage.recipe.shape[1], 1), 0)

    @property
    def rows(self) -> range | None:
        """Those of its storage, if it is a matrix of whole rows that has no values yet."""
        storage = self.unbuilt_storage
        if storage.values is not None or self.shape[1:] != storage.recipe.shape[1:]:
            return None
        return storage.rows_of(self)

    @property
    def recipe(self) -> Recipe | None:
        """How to compute it, or None if it has no `rows`."""
        storage, rows = self.unbuilt_storage, self.rows
        if rows is None:
            return None
        if len(rows) == storage.recipe.shape[0]:
            return storage.recipe
        return storage.recipe_for(rows, self.dtype)

    def record(self, action: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Note an element-wise change in place. False if it has to be computed instead."""
        storage = self.unbuilt_storage
        rows = storage.rows_of(self)
        if rows is None or storage.values is not None:
            return False
        storage.check_not_placed(self)
        options = {name: as_number(value) for name, value in kwargs.items()}
        generator = options.pop("generator", None)
        arguments = tuple(map(as_number, args))
        if any(isinstance(value, Tensor) for value in (*arguments, *options.values())):
            return False
        return storage.record(Step(action, rows, arguments, options), generator)

    # Becoming an ordinary tensor

    def built(self, cause: str | None = None) -> Tensor:
        """An ordinary tensor without a graph, in the memory that all views of the storage share."""
        self.unbuilt_storage.check_not_placed(self)
        values = self.unbuilt_storage.build(cause)
        with compat.plainly():
            return values.as_strided(self.shape, self.stride(), self.storage_offset()).data

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Torch does not pass it to `__torch_function__`."""
        self.make_ordinary("`set_`")
        return Tensor.set_(self, *args, **kwargs)

    def as_data(self) -> Tensor:
        return self.built("Assigning it to another tensor's `data`")

    def make_ordinary(self, cause: str | None = None) -> None:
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
        """The graph that it has leads to its origin's present contents, which the origin is about to lose."""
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
        return _alias(self.unbuilt_storage, self)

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

    def as_subclass(self, cls: Any) -> Any:
        return _call_ordinarily(Tensor.as_subclass, "as_subclass", (self, cls), {})

    def __reduce_ex__(self, protocol: Any) -> Any:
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
            memo[id(storage)] = replace(storage, recipe=storage.recipe.copy(), placed=list(storage.placed))
        twin = memo[id(self)] = _alias(memo[id(storage)], self).requires_grad_(self.requires_grad)
        vars(twin).update(deepcopy(_users_attributes(self), memo))
        return twin

    def __repr__(self) -> str:  # type: ignore[override]
        storage = self.unbuilt_storage
        if storage.placed or (storage.values is None and storage.nbytes > LARGEST_DRAW):
            return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype}, not built)"
        self.make_ordinary("Printing")
        return repr(self)

    # The two boundaries

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if may_stay_deferred(func, args, kwargs, Deferred):
            token = _can_start_again.set(True)
            try:
                with compat.plain_torch_functions():
                    return func(*args, **kwargs)
            except _NeedsValues:
                pass
            finally:
                _can_start_again.reset(token)
        return _call_ordinarily(func, name, args, kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        first = args[0] if args else None
        with compat.plain_torch_functions():
            if isinstance(first, Deferred) and (result := _defer(func, name, first, args[1:], kwargs)) is not None:
                return result
            if _can_start_again.get():
                raise _NeedsValues
            return _run_on_values(func, name, args, kwargs)


def _view(storage: UnbuiltStorage, shape: Sequence[int], stride: Sequence[int], offset: int) -> Deferred:
    guard_data_assignment()
    tensor = compat.strided_wrapper_tensor(Deferred, shape, stride, offset, storage.dtype, storage.device)
    tensor.unbuilt_storage = storage
    return tensor


def _alias(storage: UnbuiltStorage, like: Tensor) -> Deferred:
    return _view(storage, like.shape, like.stride(), int(like.storage_offset()))


def _users_attributes(tensor: Deferred) -> dict[str, Any]:
    own = ("unbuilt_storage", "origin", "_sharded_table")
    return {name: value for name, value in vars(tensor).items() if name not in own}


def _call_ordinarily(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    found = [tensor for tensor in tensors_in([args, kwargs]) if isinstance(tensor, Deferred)]
    if not found or compat.is_tracing():  # it is in a container of another kind, or the tracer holds on to it
        with compat.plain_torch_functions():
            return func(*args, **kwargs)
    for tensor in found:
        if isinstance(tensor, Deferred):  # it may be listed twice, or be another's origin
            tensor.make_ordinary(f"`{name}`")
    return func(*args, **kwargs)


def _run_on_values(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], Deferred):
        raise RuntimeError(
            f"`{name}` cannot change the shape or the memory of a table that is not built yet when it is called in "
            "this way. Call it as a method of the weight, or assign to `weight.data`."
        )
    built: list[tuple[Deferred, Tensor]] = []

    def values_of(tensor: Deferred) -> Tensor:
        built.append((tensor, tensor.built(f"`{name}`")))
        return built[-1][1]

    real_args, real_kwargs = compat.tree_map_only(Deferred, values_of, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    if any(tensor.shape != values.shape for tensor, values in built):
        raise RuntimeError(f"`{name}` cannot resize a table that is not built yet. Assign to `weight.data` instead.")
    given = {id(values): tensor for tensor, values in built}
    return compat.tree_map_only(Tensor, lambda values: given.get(id(values), values), result)


def _defer(func: Any, name: str, first: Deferred, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """An operator's result, if it can be had without values."""
    storage = first.unbuilt_storage
    if name == "detach":  # even with values, since `nn.Parameter` wants it to keep the class
        return _alias(storage, first)
    if name in FACTORIES:
        return _make_like(func, name, first, args, kwargs)
    if storage.values is not None:
        return None
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in([first, args]))
    if func.is_view or name in ("clone", "_to_copy"):
        result = _take_view(func, first, args, kwargs) if func.is_view else _copy(first, kwargs)
        if is_tracked and isinstance(result, Deferred):
            result.origin = _Origin(first, func.is_view)
        return result
    if is_tracked:
        return None
    if name in ARITHMETIC and not tensors_in([args, kwargs]):
        return _compute_copy(name, first, args, kwargs)
    if name == "copy_":
        is_recorded = _record_copy(first, args[0])
    else:
        is_recorded = name in ELEMENT_WISE and first.record(name, args, kwargs)
    return first if is_recorded else None


def _meta_twin(tensor: Deferred) -> Tensor:
    whole = torch.empty(tensor.unbuilt_storage.recipe.shape, dtype=tensor.dtype, device=META)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _take_view(func: Any, base: Deferred, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
    if tensors_in([args, kwargs]):
        return None
    view = func(_meta_twin(base), *args, **kwargs)
    if not isinstance(view, Tensor) or view.dtype != base.dtype or view.is_neg():
        return None
    return _alias(base.unbuilt_storage, view)


def _new_storage(like: Deferred, recipe: Recipe, kwargs: dict[str, Any], keeps_home: bool) -> UnbuiltStorage | None:
    """For the result of an operator that takes `dtype`, `device` and the like, if that can be deferred."""
    dtype = kwargs.get("dtype") or like.dtype
    device = kwargs.get("device") or like.device
    is_plain = kwargs.get("layout") in (None, torch.strided) and not kwargs.get("pin_memory")
    is_plain = is_plain and kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
    if not is_plain or device == META or dtype not in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        return None
    device = torch.empty(0, device=device).device  # with its index
    home = like.unbuilt_storage.home if keeps_home or kwargs.get("device") is None else device
    return UnbuiltStorage(recipe, dtype, device, home)


def _make_like(func: Any, name: str, like: Deferred, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Constants of the table's shape stay deferred: they are an optimizer's state, or come from `to_empty`."""
    if name in CONSTANTS_LIKE and like.rows is not None:
        storage = _new_storage(like, Recipe((like.shape[0], like.shape[1])), kwargs, keeps_home=False)
        if storage is not None:
            result = Deferred.whole(storage)
            result.record("fill_", args[:1] or [CONSTANTS_LIKE[name]], {})
            return result
    return func(_meta_twin(like), *args, **kwargs | {"device": kwargs.get("device") or like.device})


def _copy(source: Deferred, kwargs: dict[str, Any]) -> Tensor | None:
    dtype, rows = kwargs.get("dtype") or source.dtype, source.rows
    if kwargs.get("device") == META:
        return _meta_twin(source).to(dtype, copy=True)
    if rows is None:
        return None
    original = source.unbuilt_storage
    original.check_not_placed(source)
    storage = _new_storage(source, original.recipe_for(rows, dtype), kwargs, keeps_home=original.home == META)
    return None if storage is None else Deferred.whole(storage)


def _compute_copy(name: str, source: Deferred, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """`source * 2` is `source.clone().mul_(2)`."""
    if any(isinstance(value, complex) for value in args):
        return None
    result = _copy(source, {})
    if isinstance(result, Deferred) and result.record(f"{name}_", args, kwargs):
        return result
    return None


def _record_copy(target: Deferred, source: Any) -> bool:
    if not isinstance(source, Deferred):
        return target.record("fill_", [source], {})
    into, out_of = target.unbuilt_storage, source.unbuilt_storage
    rows, source_rows = into.rows_of(target), out_of.rows_of(source)
    if rows is None or source_rows is None or out_of.values is not None or target.shape != source.shape:
        return False
    if len(rows) != len(source_rows):
        return False
    if into is out_of and rows == source_rows:  # the last part of `weight.data[2:] *= 2`
        return True
    if into is out_of and overlap(rows, source_rows):
        return False  # which torch refuses
    into.check_not_placed(target)
    out_of.check_not_placed(source)
    return into.record_copy(rows, out_of, source_rows.start)


def _reduce_for_process(tensor: Deferred) -> Any:
    """A model that was built under `init_module` reaches spawned ranks without being built."""
    geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return _rebuild, (tensor.unbuilt_storage, geometry, tensor.requires_grad, _users_attributes(tensor))


def _rebuild(storage: UnbuiltStorage, geometry: Any, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    tensor = _view(storage, *geometry).requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


ForkingPickler.register(Deferred, _reduce_for_process)
