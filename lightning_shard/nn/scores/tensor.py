"""`Scores`: a tensor that stays a formula for as long as it can, and otherwise becomes the ordinary tensor.

Note [Views of scores]
A view must see later changes to its base, and the other way round. So a tensor and its views form a `_Family`, and a
change in place stays lazy only for the last living member. Otherwise the base is worked out, and each view taken of it.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.nn.scores import steps
from lightning_shard.nn.scores.consumers import CONSUMERS
from lightning_shard.nn.scores.state import State
from lightning_shard.nn.view import tensors
from lightning_shard.nn.view.refs import Call, Ref

_OF_THE_WRAPPER = {
    *("shape", "size", "numel", "nelement", "__len__", "ndim", "dim", "ndimension", "dtype", "device", "layout"),
    *("is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "element_size"),
    *("get_device", "__hash__", "stride", "is_contiguous", "_version", "_cdata", "is_quantized", "is_mps"),
}
_FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
_IN_PLACE = {
    "__iadd__": "add",
    "__imul__": "mul",
    "__itruediv__": "div",
    "__idiv__": "div",
    "__setitem__": "__setitem__",
}


class _Family:
    def __init__(self, base: State) -> None:
        self.base, self.values = base, None
        self.members: WeakValueDictionary[int, Scores] = WeakValueDictionary()


class Scores(Tensor):
    goes_first = True  # in a call that also has a table's weight
    _state: State
    _family: _Family
    _path: tuple[Call, ...]  # the views that lead here from the family's base
    _twin: Tensor  # a meta tensor with its strides
    _resolved: Tensor | None = None

    @staticmethod
    def of(state: State, twin: Tensor | None = None, parent: Scores | None = None, view: Call | None = None) -> Scores:
        twin = torch.empty(state.shape, dtype=state.dtype, device="meta") if twin is None else twin
        device = state.product.queries.device
        scores = compat.strided_wrapper_tensor(Scores, twin.shape, twin.stride(), 0, state.dtype, device)
        scores._twin = twin
        scores._join(
            state, _Family(state) if parent is None else parent._family, () if parent is None else (*parent._path, view)
        )
        return scores

    def _join(self, state: State, family: _Family, path: tuple[Any, ...]) -> None:
        self._state, self._family, self._path = state, family, path
        family.members[id(self)] = self

    def resolve(self) -> Tensor:
        """The ordinary tensor."""
        if self._resolved is None:
            family: Any = self._family
            with compat.plain_torch_functions(), torch.inference_mode(False), torch.enable_grad():
                values = family.values = family.base.dense() if family.values is None else family.values
                for view in self._path:
                    values = (Tensor.reshape if view.name == "view" else view.func)(values, *view.args, **view.kwargs)
            self._resolved = values
        return self._resolved

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.resolve().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.resolve().detach().clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        """A debugger or a traceback may ask when no other rank would answer."""
        if self._family.values is not None:
            return repr(self.resolve())
        return f"tensor(<scores of table '{self._state.product.name}'>, size={self._state.shape})"

    def __str__(self) -> str:
        return str(self.resolve())

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (name, access), kwargs = tensors.name_of(func), kwargs or {}
        given = [x for x in compat.tree_leaves((args, kwargs)) if isinstance(x, Scores)]
        if len(given) == 1 and given[0]._family.values is None and access in ("", "__get__"):
            with compat.plain_torch_functions():
                if (result := given[0]._lazily(Call(func, name, args, kwargs))) is not NotImplemented:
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
        changed = _IN_PLACE.get(name, name[:-1] if name.endswith("_") and not name.endswith("__") else None)
        if not torch.is_grad_enabled() and state.product.requires_grad:
            if changed:
                return NotImplemented
            state = State(state.product.detach(), state.axis, state.dtype, state.is_log_softmax)
        args, kwargs = compat.tree_map_only(tensors.VIEW_CLASSES, tensors.unwrap, (call.args, call.kwargs))
        call = Call(call.func, name, tuple(state if x is self else x for x in args), kwargs)
        is_commutative = name in ("mul", "multiply", "add") and any(x is state for x in call.args)
        if not (is_first or is_commutative) or compat.in_function_transform():
            return NotImplemented
        if name in CONSUMERS:
            return CONSUMERS[name](state, call)
        if name in steps.VIEWS:
            return self._view(state, call)
        step = steps.CHANGES.get(changed or name)
        result = step(state, call) if step and (not changed or len(self._family.members) == 1) else None
        if result is None or (changed and result.dtype != state.dtype):
            return NotImplemented
        if not changed:
            return self if result is state else Scores.of(result)
        self._join(result, _Family(result), ())
        return None if name == "__setitem__" else self

    def _view(self, state: State, call: Call) -> Any:
        rest = (call.args[1:], call.kwargs)
        is_copy = call.name == "__getitem__" and not steps.is_basic(call.args[1])
        if not is_copy and any(isinstance(x, Ref | Tensor | torch.dtype) for x in compat.tree_leaves(rest)):
            return NotImplemented
        twin = None if is_copy else call.func(self._twin, *rest[0], **rest[1])
        if twin is self._twin:
            return self
        if (result := steps.VIEWS[call.name](state, call)) is None:
            return NotImplemented
        if twin is None or not compat.is_alias(twin, self._twin):
            return Scores.of(result, twin)
        scores = Scores.of(result, twin, self, call._replace(args=rest[0]))
        if state is not self._state:  # made without gradients
            scores._path += (Call(Tensor.detach, "detach", (), {}),)
        return scores

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For callers in C++, which pass `__torch_function__` by."""
        args, kwargs = compat.tree_map_only(Scores, lambda scores: scores.resolve().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


LAZY_CLASSES = (*tensors.VIEW_CLASSES, Scores)


def real(tensor: Tensor) -> Tensor:
    """An ordinary tensor for one of any of the `LAZY_CLASSES`."""
    return tensor.resolve() if isinstance(tensor, Scores) else tensors.real(tensor)
