"""What `optimizer.state` holds for a table in host memory or on disk, whose newest rows are in a cache."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.store.base import RowStore


class CachedState(Tensor):
    """Any use of it, or of a view of it, first takes the table's rows out of the cache.

    So a hook may read or reset the state as in plain torch. See Note [A store owns its memory].
    """

    goes_first = True  # in a call that also has a table's weight
    _store: weakref.ref[RowStore]
    _span: slice

    @classmethod
    def of(cls, view: Tensor, store: weakref.ref[RowStore], span: slice) -> CachedState:
        state = view.as_subclass(cls)
        state._store, state._span = store, span
        return state

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [x for x in compat.tree_leaves((args, kwargs)) if isinstance(x, cls)]
        if getattr(func, "__name__", "") != "__get__":  # an attribute reads no values
            for state in given:
                if (store := state._store()) is not None:
                    store.take_block(state._span)
        if set(types) - {cls, Tensor}:  # the other subclass's turn
            args, kwargs = compat.tree_map_only(cls, unmarked, (args, kwargs or {}))
            return func(*args, **kwargs)
        with compat.plain_torch_functions():
            return compat.tree_map_only(Tensor, partial(_mark_view, given), func(*args, **(kwargs or {})))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unmarked(self.detach()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(unmarked(self.detach()), memo)


def _mark_view(given: list[CachedState], result: Tensor) -> Tensor:
    source = next((state for state in given if type(result) is Tensor and compat.is_alias(result, state)), None)
    return result if source is None else CachedState.of(result, source._store, source._span)


def unmarked(value: Any) -> Any:
    """For the package's own code, which asks the store itself."""
    if not isinstance(value, CachedState):
        return value
    with compat.plain_torch_functions():
        return value.detach()
