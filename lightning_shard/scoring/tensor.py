"""`Scores`: a tensor that stays a formula for as long as it can, and otherwise becomes the ordinary tensor.

Its methods that handle a call return `NotImplemented` if the call needs real values.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lightning_shard import compat
from lightning_shard.lookup import regions
from lightning_shard.scoring import consumers, masking, operations, views
from lightning_shard.scoring.aliases import Aliases, ViewPath
from lightning_shard.scoring.calls import call_on, index_parts
from lightning_shard.scoring.formula import Formula
from lightning_shard.tensors.function_names import LIKE_FACTORIES, NEW_FACTORIES
from lightning_shard.tensors.wrappers import Wrapper
from lightning_shard.weight import lazy
from lightning_shard.weight.names import name_of
from lightning_shard.weight.tensors import ShardedTensor
from lightning_shard.weight.views import Call, View


class Scores(Wrapper):
    goes_first = True  # in a call that also has a table's weight
    _formula: Formula  # of another shape than the tensor's while the rows are flattened into the queries
    _meta: Tensor  # a meta tensor with this one's shape and strides, on which views are tried
    _aliases: Aliases[Scores]
    _path: ViewPath
    _is_stale = False  # see Note [Views of scores share in-place changes]
    _resolved: Tensor | None = None
    _saving_hook: object  # under which it was made

    @staticmethod
    def of(formula: Formula, meta: Tensor | None = None) -> Scores:
        """A tensor that is no view of another. Without `meta`, it is contiguous."""
        if meta is None:
            meta = torch.empty(formula.shape, dtype=formula.dtype, device="meta")
        return _new_scores(formula, meta, Aliases(formula, meta), ())

    def _join(self, formula: Formula, aliases: Aliases[Scores], path: ViewPath) -> None:
        self._formula = formula
        self._aliases = aliases
        self._path = path
        aliases.members[id(self)] = self

    @property
    def table_name(self) -> str:
        return self._formula.product.name

    def resolve(self) -> Tensor:
        """The ordinary tensor."""
        if self._resolved is None:
            with ExitStack() as stack, compat.plain_torch_functions(), torch.inference_mode(False), torch.enable_grad():
                if compat.has_saved_tensor_hooks():
                    stack.enter_context(regions.unobserved())
                    # Activation checkpointing must not count what is saved here, since its second run finds it done.
                    stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda saved: saved))
                self._resolved = self._aliases.build(self._path)
        return self._resolved

    def as_data(self) -> Tensor:
        return self.resolve().detach()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.resolve().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.resolve().detach().clone()

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        """It never gathers, since a debugger or a traceback may ask when no other rank would answer."""
        if self._aliases.values is not None:
            return repr(self.resolve())
        return f"tensor(<scores of table '{self.table_name}'>, size={tuple(self._meta.shape)})"

    def __str__(self) -> str:
        return str(self.resolve())

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, access = name_of(func)
        kwargs = kwargs or {}
        given = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, Scores)]
        if len(given) == 1 and given[0]._aliases.values is None and access in ("", "__get__"):
            with compat.plain_torch_functions(), regions.unobserved():
                result = given[0]._call_lazily(_usual_form(Call(func, name, args, kwargs)))
            if result is not NotImplemented:
                return result
        real_args, real_kwargs = compat.tree_map_only(Scores, Scores.resolve, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        for scores in given:
            if result is not None and result is scores._resolved:  # a change in place returns the user's own object
                return scores
        return result

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        """For callers in C++, which bypass `__torch_function__`."""
        args, kwargs = compat.tree_map_only(Scores, Scores.as_data, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _call_lazily(self, call: Call) -> object:
        result = self._call_on_metadata(call)
        if result is not NotImplemented:
            return result
        if not self._formula_applies_to(call):
            return NotImplemented
        formula = self._formula
        if formula.product.requires_grad and not torch.is_grad_enabled():
            if operations.out_of_place_name(call.name):  # the tensor would keep a graph that lacks this change
                return NotImplemented
            formula = formula.detach()
        args, kwargs = compat.tree_map_only(ShardedTensor, lazy.unwrap, (call.args, call.kwargs))
        args = tuple(formula if argument is self else argument for argument in args)
        return self._call_on_formula(formula, Call(call.func, call.name, args, kwargs))

    def _call_on_metadata(self, call: Call) -> object:
        """For functions that need neither the scores' values nor their formula."""
        name = call.name
        if name == "requires_grad":
            return self._formula.product.requires_grad
        if name in operations.METADATA:
            return call.func(*call.args, **call.kwargs)
        if name == "register_hook" and _is_fsdps(call.argument(1, "hook")):
            self._hook_operands(call.argument(1, "hook"))
            return None
        is_first = bool(call.args) and call.args[0] is self
        is_model_for_a_cast = name in ("to", "type_as") and not is_first
        if name in NEW_FACTORIES or name == "new_tensor" or is_model_for_a_cast:
            sample = self._formula.sample(0)
            args = [sample if argument is self else argument for argument in call.args]
            return call.func(*args, **call.kwargs)
        if name in LIKE_FACTORIES and is_first:
            kwargs = {key: value for key, value in call.kwargs.items() if value is not None}
            kwargs.setdefault("device", self.device)
            return call.func(self._meta, *call.args[1:], **kwargs)
        return NotImplemented

    def _hook_operands(self, hook: Any) -> None:
        """For a hook that reads no gradient, and only has to run before the backward of what made the scores."""
        product = self._formula.product
        bias = product.bias or ()
        for operand in (product.queries, product.rows, *bias):
            if isinstance(operand, Tensor) and operand.requires_grad:
                operand.register_hook(hook)

    def _formula_applies_to(self, call: Call) -> bool:
        if self._is_stale or compat.in_function_transform():
            return False
        if regions.saving_hook() not in (None, self._saving_hook):  # it may have values when the region is recomputed
            return False
        is_flattened = self._meta.shape != self._formula.shape
        if is_flattened and call.name not in operations.RESHAPES and call.name not in ("detach", "data"):
            return False
        places = call.args if call.name in operations.TAKE_SCORES_ANYWHERE else call.args[:1]
        return any(argument is self for argument in places)

    def _call_on_formula(self, formula: Formula, call: Call) -> object:
        """`call` has `formula` in place of this tensor."""
        name = call.name
        if name in operations.CONSUMERS:
            return _or_not_implemented(operations.CONSUMERS[name](formula, call))
        if name == "__getitem__" and not views.is_basic_index(call.args[1]):
            indexed = views.index_queries(formula, call)
            if indexed is None:
                return _or_not_implemented(consumers.pick(formula, call))
            return Scores.of(indexed)
        if name in operations.VIEWS or name in operations.RESHAPES:
            return self._view(formula, call)
        if name in operations.SPLITS:
            return self._split(formula, call)
        return self._step(formula, call)

    def _step(self, formula: Formula, call: Call) -> object:
        out_of_place_name = operations.out_of_place_name(call.name)
        step = operations.STEPS.get(out_of_place_name or call.name)
        if step is None:
            return NotImplemented
        result = step(formula, call)
        if result is None:
            return NotImplemented
        if call.name == "__setitem__":
            is_done = self._set_item_in_parent(result, call) or self._change_in_place(result)
            return None if is_done else NotImplemented
        if out_of_place_name:
            return self if self._change_in_place(result) else NotImplemented
        if result is formula:
            return self
        if call.name in operations.CONTIGUOUS_RESULTS:
            return Scores.of(result)
        return Scores.of(result, torch.empty_like(self._meta, dtype=result.dtype))

    def _change_in_place(self, formula: Formula) -> bool:
        """False if it needs real values. See Note [Views of scores share in-place changes]."""
        others = [member for member in self._aliases.members.values() if member is not self]
        starts_a_graph = formula.product.requires_grad and not self._formula.product.requires_grad
        if formula.dtype != self._formula.dtype or (others and starts_a_graph):
            return False
        if not others:  # nothing can read the earlier values, so this tensor becomes the base
            self._join(formula, Aliases(formula, self._meta), ())
            return True
        self._aliases.record_change(self._path, formula)
        self._formula = formula
        for member in others:
            member._is_stale = True
        return True

    def _set_item_in_parent(self, formula: Formula, call: Call) -> bool:
        """Do `scores[query][ids] = value` as `scores[query, ids] = value`, since it is `scores` that is read next."""
        if not self._path:
            return False
        view = self._path[-1]
        if view.name != "__getitem__" or not isinstance(view.args[0], int):
            return False
        parents = (member for member in self._aliases.members.values() if member._path == self._path[:-1])
        parent = next(parents, None)
        if parent is None or parent._is_stale:
            return False
        _, index, value = call.args
        index_in_parent = (view.args[0], *index_parts(index))
        changed = masking.set_item(parent._formula, call._replace(args=(parent._formula, index_in_parent, value)))
        if changed is None:
            return False
        parent._change_in_place(changed)
        self._formula = formula
        self._is_stale = False
        return True

    def _view(self, formula: Formula, call: Call) -> object:
        """Also for `clone`, and for a `reshape` or `contiguous` that copies."""
        options = compat.tree_leaves((call.args[1:], call.kwargs))
        if any(isinstance(option, View | Tensor | torch.dtype) for option in options):
            return NotImplemented
        meta = call_on(call, self._meta)
        if meta is self._meta:
            return self
        is_alias = compat.is_alias(meta, self._meta)
        if call.name in operations.RESHAPES:
            result = views.reshaped(formula, tuple(meta.shape))
            if result is None and is_alias:  # flattened scores wait for a reshape that gives the rows a dimension again
                result = formula
        else:
            result = operations.VIEWS[call.name](formula, call)
        if result is None:
            return NotImplemented
        if not is_alias:
            return Scores.of(result, meta) if result.shape == meta.shape else NotImplemented
        path = (*self._path, call._replace(args=call.args[1:]))
        if formula is not self._formula:  # the view is taken without gradients
            path += (Call(Tensor.detach, "detach", (), {}),)
        return _new_scores(result, meta, self._aliases, path)

    def _split(self, formula: Formula, call: Call) -> object:
        """`split`, `chunk` or `unbind`, as a view for each piece."""
        dim_position = 1 if call.name == "unbind" else 2
        dim = call.args[dim_position] if len(call.args) > dim_position else call.kwargs.get("dim", 0)
        pieces = []
        start = 0
        for index, meta in enumerate(call_on(call, self._meta)):
            if call.name == "unbind":
                view = Call(Tensor.select, "select", (formula, dim, index), {})
            else:
                view = Call(Tensor.narrow, "narrow", (formula, dim, start, meta.shape[dim]), {})
                start += meta.shape[dim]
            piece = self._view(formula, view)
            if piece is NotImplemented:
                return NotImplemented
            pieces.append(piece)
        return tuple(pieces)


def _new_scores(formula: Formula, meta: Tensor, aliases: Aliases[Scores], path: ViewPath) -> Scores:
    device = formula.product.queries.device
    scores = compat.strided_wrapper_tensor(Scores, meta.shape, meta.stride(), 0, formula.dtype, device)
    scores._meta = meta
    scores._saving_hook = regions.saving_hook()
    scores._join(formula, aliases, path)
    return scores


def _usual_form(call: Call) -> Call:
    """With the input by position, and `dim` for NumPy's `axis`."""
    args = call.args
    kwargs = dict(call.kwargs)
    if "axis" in kwargs:
        kwargs["dim"] = kwargs.pop("axis")
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    return call._replace(args=args, kwargs=kwargs)


def _is_fsdps(hook: object) -> bool:
    """FSDP2 hooks every output of its modules, to gather their parameters in time."""
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.")


def _or_not_implemented(result: object | None) -> object:
    return NotImplemented if result is None else result


LAZY_CLASSES = (ShardedTensor, Scores)


def real(tensor: Tensor) -> Tensor:
    """An ordinary tensor for one of any of the `LAZY_CLASSES`."""
    return tensor.resolve() if isinstance(tensor, Scores) else lazy.real(tensor)
