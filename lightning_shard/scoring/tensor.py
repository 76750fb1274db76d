"""`Scores`: a tensor that stays a formula for as long as it can, and otherwise becomes the ordinary tensor.

Note [Views of scores]
A view must see later changes to its base, and the other way round. So a tensor and its views form a `_Family`. A
change in place gives a new formula to the member that was changed, and makes the other members stale. If one of those
is read again, the base is worked out, the changes are copied into it, and each view is taken of it.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lightning_shard import compat
from lightning_shard.scoring import steps
from lightning_shard.scoring.consumers import CONSUMERS, pick
from lightning_shard.scoring.state import State
from lightning_shard.tensors.wrappers import Wrapper
from lightning_shard.weight import tensors
from lightning_shard.weight.views import Call, View

_OF_THE_WRAPPER = {
    *("shape", "size", "numel", "nelement", "__len__", "ndim", "dim", "ndimension", "dtype", "device", "layout"),
    *("is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "element_size"),
    *("get_device", "__hash__", "stride", "is_contiguous", "_version", "_cdata", "is_quantized", "is_mps"),
}
_FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
_FACTORIES_LIKE = {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "ravel"}
_CONTIGUOUS_RESULTS = {"masked_fill", "scatter", "softmax", "log_softmax"}  # other changes keep the order in memory
_IN_PLACE = {
    "__iadd__": "add",
    "__isub__": "sub",
    "__imul__": "mul",
    "__itruediv__": "div",
    "__idiv__": "div",
    "__setitem__": "__setitem__",
}


class _Family:
    def __init__(self, base: State, twin: Tensor) -> None:
        self.base, self.twin = base, twin
        self.values: Tensor | None = None
        self.changes: list[tuple[tuple[Call, ...], State]] = []  # the path to a member, and what it became
        self.members: WeakValueDictionary[int, Scores] = WeakValueDictionary()

    def follow(self, path: tuple[Call, ...]) -> Tensor:
        """The ordinary tensor for a member."""
        if self.values is None:
            base = self.base.dense()
            if not self.twin.is_contiguous():
                base = torch.empty_like(self.twin, device=base.device).copy_(base)
            for changed, state in self.changes:
                _viewed(base, changed).copy_(state.dense())
            self.values = base
        return _viewed(self.values, path)


def _viewed(values: Tensor, path: tuple[Call, ...]) -> Tensor:
    for view in path:
        values = (Tensor.reshape if view.name == "view" else view.func)(values, *view.args, **view.kwargs)
    return values


def _usual_form(call: Call) -> Call:
    """With the input by position, and `dim` for NumPy's `axis`."""
    kwargs = {"dim" if name == "axis" else name: value for name, value in call.kwargs.items()}
    args = (kwargs.pop("input"),) if not call.args and "input" in kwargs else call.args
    return call._replace(args=args, kwargs=kwargs)


class Scores(Wrapper):
    goes_first = True  # in a call that also has a table's weight
    _state: State  # with another shape than the tensor's if the rows were flattened into the queries
    _family: _Family
    _path: tuple[Call, ...]  # the views that lead here from the family's base
    _twin: Tensor  # a meta tensor with its strides
    _is_stale = False  # see Note [Views of scores]
    _resolved: Tensor | None = None

    @staticmethod
    def of(state: State, twin: Tensor | None = None, parent: Scores | None = None, view: Call | None = None) -> Scores:
        twin = torch.empty(state.shape, dtype=state.dtype, device="meta") if twin is None else twin
        device = state.product.queries.device
        scores = compat.strided_wrapper_tensor(Scores, twin.shape, twin.stride(), 0, state.dtype, device)
        scores._twin = twin
        scores._join(
            state,
            _Family(state, twin) if parent is None else parent._family,
            () if parent is None else (*parent._path, view),
        )
        return scores

    def _join(self, state: State, family: _Family, path: tuple[Any, ...]) -> None:
        self._state, self._family, self._path = state, family, path
        family.members[id(self)] = self

    def resolve(self) -> Tensor:
        """The ordinary tensor."""
        if self._resolved is None:
            # Activation checkpointing must not count what is saved here, since its second run finds it done.
            unhooked = saved_tensors_hooks(Tensor.detach, lambda x: x) if compat.has_saved_tensor_hooks() else None
            with (
                compat.plain_torch_functions(),
                torch.inference_mode(False),
                torch.enable_grad(),
                unhooked or nullcontext(),
            ):
                self._resolved = self._family.follow(self._path)
        return self._resolved

    def as_data(self) -> Tensor:
        return self.resolve().detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.resolve().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.resolve().detach().clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        """A debugger or a traceback may ask when no other rank would answer."""
        if self._family.values is not None:
            return repr(self.resolve())
        return f"tensor(<scores of table '{self._state.product.name}'>, size={tuple(self._twin.shape)})"

    def __str__(self) -> str:
        return str(self.resolve())

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (name, access), kwargs = tensors.name_of(func), kwargs or {}
        given = [x for x in compat.tree_leaves((args, kwargs)) if isinstance(x, Scores)]
        if len(given) == 1 and given[0]._family.values is None and access in ("", "__get__"):
            with compat.plain_torch_functions():
                if (result := given[0]._lazily(_usual_form(Call(func, name, args, kwargs)))) is not NotImplemented:
                    return result
        real_args, real_kwargs = compat.tree_map_only(Scores, Scores.resolve, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        return next((scores for scores in given if result is scores._resolved), result)

    def _lazily(self, call: Call) -> Any:
        name, state, is_first = call.name, self._state, bool(call.args) and call.args[0] is self
        if name in _OF_THE_WRAPPER or name == "requires_grad":
            return state.product.requires_grad if name == "requires_grad" else call.func(*call.args, **call.kwargs)
        if name in _FACTORIES or (name in ("to", "type_as") and not is_first):
            sample = state.product.queries.new_empty(0, dtype=state.dtype)
            return call.func(*(sample if x is self else x for x in call.args), **call.kwargs)
        if name in _FACTORIES_LIKE and is_first:
            given = {key: value for key, value in call.kwargs.items() if value is not None}
            return call.func(self._twin, *call.args[1:], **{"device": self.device} | given)
        if self._is_stale or (self._twin.shape != state.shape and name not in (*_RESHAPES, "detach", "data")):
            return NotImplemented
        changed = _IN_PLACE.get(name, name[:-1] if name.endswith("_") and not name.endswith("__") else None)
        if not torch.is_grad_enabled() and state.product.requires_grad:
            if changed:
                return NotImplemented
            state = state.detach()
        args, kwargs = compat.tree_map_only(tensors.ShardedTensor, tensors.unwrap, (call.args, call.kwargs))
        call = Call(call.func, name, tuple(state if x is self else x for x in args), kwargs)
        is_any_place = name in ("mul", "multiply", "add", "where") and any(x is state for x in call.args)
        if not (is_first or is_any_place) or compat.in_function_transform() or compat.has_saved_tensor_hooks():
            return NotImplemented
        if name in CONSUMERS:
            return CONSUMERS[name](state, call)
        if name == "__getitem__" and not steps.is_basic(call.args[1]):
            result = steps.get_item(state, call)
            return pick(state, call) if result is None else Scores.of(result)
        if name in steps.VIEWS or name in _RESHAPES:
            return self._view(state, call)
        if name in ("split", "chunk", "unbind"):
            return self._pieces(state, call)
        step = steps.CHANGES.get(changed or name)
        if step is None or (result := step(state, call)) is None:
            return NotImplemented
        if name == "__setitem__" and self._set_in_parent(result, call):
            return None
        if changed:
            return self._change(result, None if name == "__setitem__" else self)
        twin = None if name in _CONTIGUOUS_RESULTS else torch.empty_like(self._twin, dtype=result.dtype)
        return self if result is state else Scores.of(result, twin)

    def _change(self, state: State, result: Scores | None) -> Any:
        """In place. See Note [Views of scores]."""
        family, others = self._family, [member for member in self._family.members.values() if member is not self]
        starts_a_graph = state.product.requires_grad and not self._state.product.requires_grad
        if state.dtype != self._state.dtype or (others and starts_a_graph):
            return NotImplemented
        if not others:
            self._join(state, _Family(state, self._twin), ())
            return result
        if family.changes and family.changes[-1][0] is self._path:
            family.changes.pop()
        family.changes.append((self._path, state))
        self._state = state
        for member in others:
            member._is_stale = True
        return result

    def _set_in_parent(self, state: State, call: Call) -> bool:
        """For `scores[query][ids] = value`, after which it is `scores` that is read."""
        view, index = self._path[-1] if self._path else None, call.args[1]
        if view is None or view.name != "__getitem__" or not isinstance(view.args[0], int):
            return False
        parent = next((x for x in self._family.members.values() if x._path == self._path[:-1]), None)
        if parent is None or parent._is_stale:
            return False
        whole_index = (view.args[0], *(index if isinstance(index, tuple) else (index,)))
        if (whole := steps.set_item(parent._state, call._replace(args=(None, whole_index, call.args[2])))) is None:
            return False
        parent._change(whole, None)
        self._state, self._is_stale = state, False
        return True

    def _view(self, state: State, call: Call) -> Any:
        rest = (call.args[1:], call.kwargs)
        if any(isinstance(x, View | Tensor | torch.dtype) for x in compat.tree_leaves(rest)):
            return NotImplemented
        twin = call.func(self._twin, *rest[0], **rest[1])
        if twin is self._twin:
            return self
        is_alias = compat.is_alias(twin, self._twin)
        if call.name in _RESHAPES:  # flattened scores wait for a reshape that gives the rows their dimension back
            result = steps.reshaped(state, tuple(twin.shape)) or (state if is_alias else None)
        else:
            result = steps.VIEWS[call.name](state, call)
        if result is None or (not is_alias and result.shape != twin.shape):
            return NotImplemented
        if not is_alias:
            return Scores.of(result, twin)
        scores = Scores.of(result, twin, self, call._replace(args=rest[0]))
        if state is not self._state:  # made without gradients
            scores._path += (Call(Tensor.detach, "detach", (), {}),)
        return scores

    def _pieces(self, state: State, call: Call) -> Any:
        """`split`, `chunk` or `unbind`, as a view for each piece."""
        names = ("dim",) if call.name == "unbind" else ("sizes", "dim")
        dim = (dict(zip(names, call.args[1:], strict=False)) | call.kwargs).get("dim", 0)
        pieces, start = [], 0
        for place, twin in enumerate(call.func(self._twin, *call.args[1:], **call.kwargs)):
            if call.name == "unbind":
                view = Call(Tensor.select, "select", (state, dim, place), {})
            else:
                view = Call(Tensor.narrow, "narrow", (state, dim, start, twin.shape[dim]), {})
                start += twin.shape[dim]
            if (piece := self._view(state, view)) is NotImplemented:
                return NotImplemented
            pieces.append(piece)
        return tuple(pieces)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For callers in C++, which pass `__torch_function__` by."""
        args, kwargs = compat.tree_map_only(Scores, lambda scores: scores.resolve().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


LAZY_CLASSES = (tensors.ShardedTensor, Scores)


def real(tensor: Tensor) -> Tensor:
    """An ordinary tensor for one of any of the `LAZY_CLASSES`."""
    return tensor.resolve() if isinstance(tensor, Scores) else tensors.real(tensor)
