"""A strided view of an unbuilt storage, and the operators that can be recorded on one.

Each operator returns None, or False, if it needs the values instead.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_shard.deferred.functions import tensors_in
from lightning_shard.deferred.recipes import Recipe
from lightning_shard.deferred.steps import Step
from lightning_shard.deferred.storage import META, UnbuiltStorage
from lightning_shard.plan.placement import overlap

_CONSTANTS_LIKE = {"empty_like": 0, "zeros_like": 0, "ones_like": 1}
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class UnbuiltView:
    storage: UnbuiltStorage
    geometry: Tensor  # any tensor with the view's shape, strides and offset

    @staticmethod
    def whole(storage: UnbuiltStorage) -> UnbuiltView:
        return UnbuiltView(storage, torch.empty(storage.recipe.shape, dtype=storage.dtype, device=META))

    @property
    def rows(self) -> range | None:
        """The storage's rows that it covers, if it is a matrix of whole rows that has no values yet."""
        if self.storage.values is not None or self.geometry.shape[1:] != self.storage.recipe.shape[1:]:
            return None
        return self.storage.rows_of(self.geometry)

    def on_meta(self) -> Tensor:
        """The same view of a meta tensor, on which torch can work out an operator's shape."""
        base = UnbuiltView.whole(self.storage).geometry
        return base.as_strided(self.geometry.shape, self.geometry.stride(), self.geometry.storage_offset())

    def record(self, action: str, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
        """An element-wise change in place, whose arguments are numbers."""
        rows = self.storage.rows_of(self.geometry)
        if rows is None or self.storage.values is not None:
            return False
        self.storage.check_not_placed(self.geometry)
        arguments = tuple(map(_as_number, args))
        options = {name: _as_number(value) for name, value in kwargs.items()}
        generator = options.pop("generator", None)
        assert generator is None or isinstance(generator, torch.Generator)
        if any(isinstance(value, Tensor) for value in (*arguments, *options.values())):
            return False
        return self.storage.record(Step(action, rows, arguments, options), generator)

    def record_copy(self, source: UnbuiltView) -> bool:
        """`self.copy_(source)`."""
        rows = self.storage.rows_of(self.geometry)
        source_rows = source.storage.rows_of(source.geometry)
        if rows is None or source_rows is None or source.storage.values is not None:
            return False
        if self.geometry.shape != source.geometry.shape or len(rows) != len(source_rows):
            return False
        if self.storage is source.storage:
            if rows == source_rows:  # the last part of `weight.data[2:] *= 2`
                return True
            if overlap(rows, source_rows):  # torch refuses it
                return False
        self.storage.check_not_placed(self.geometry)
        source.storage.check_not_placed(source.geometry)
        return self.storage.record_copy(rows, source.storage, source_rows.start)

    def view(
        self, operator: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> UnbuiltView | None:
        if tensors_in([args, kwargs]):
            return None
        result = operator(self.on_meta(), *args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype != self.storage.dtype or result.is_neg():
            return None
        return UnbuiltView(self.storage, result)

    def copy(self, options: Mapping[str, Any]) -> UnbuiltView | Tensor | None:
        """`clone` or `to`. `options` are the operator's `dtype`, `device` and the like."""
        dtype = options.get("dtype") or self.storage.dtype
        if options.get("device") == META:
            return self.on_meta().to(dtype, copy=True)
        rows = self.rows
        if rows is None:
            return None
        self.storage.check_not_placed(self.geometry)
        recipe = self.storage.recipe_for(rows, dtype)
        return self._new_like(recipe, options, keeps_home=self.storage.home == META)

    def compute(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> UnbuiltView | None:
        """Arithmetic with a number: `view * 2` is `view.clone().mul_(2)`."""
        if tensors_in([args, kwargs]) or any(isinstance(value, complex) for value in args):
            return None
        result = self.copy({})
        if isinstance(result, UnbuiltView) and result.record(f"{name}_", args, kwargs):
            return result
        return None

    def make_like(
        self, factory: Callable[..., Tensor], name: str, args: Sequence[object], options: Mapping[str, Any]
    ) -> UnbuiltView | Tensor:
        """Constants of the table's shape stay deferred: they are an optimizer's state, or come from `to_empty`."""
        value = args[0] if name == "full_like" else _CONSTANTS_LIKE.get(name)
        rows = self.rows
        if value is not None and rows is not None:
            result = self._new_like(Recipe((len(rows), self.storage.recipe.shape[1])), options, keeps_home=False)
            if result is not None:
                result.record("fill_", [value], {})
                return result
        device = options.get("device") or self.storage.device
        return factory(self.on_meta(), *args, **{**options, "device": device})

    def _new_like(self, recipe: Recipe, options: Mapping[str, Any], keeps_home: bool) -> UnbuiltView | None:
        """A new storage, unless `options` ask for a kind of tensor that cannot be deferred."""
        dtype = options.get("dtype") or self.storage.dtype
        device = options.get("device") or self.storage.device
        is_strided = options.get("layout") in (None, torch.strided)
        is_contiguous = options.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
        if not is_strided or not is_contiguous or options.get("pin_memory") or device == META or dtype not in _FLOATS:
            return None
        device = torch.empty(0, device=device).device  # with its index
        home = device
        if keeps_home or options.get("device") is None:
            home = self.storage.home
        return UnbuiltView.whole(UnbuiltStorage(recipe, dtype, device, home))


def _as_number(value: object) -> object:
    """A scalar tensor's value. Anything else stays as it is."""
    if type(value) is Tensor and value.dim() == 0 and not value.requires_grad and not value.is_meta:
        return value.item()
    return value
