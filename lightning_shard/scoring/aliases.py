"""The memory that a tensor of scores and its views would share in plain torch.

Note [Views of scores share in-place changes]
A view must see later changes to its base, and the other way round. So a tensor and its views are one group of
`Aliases`. A change in place gives a new formula to the member that was changed, and makes the other members stale. If
one of those is read again, the base is built as an ordinary tensor, the changes are copied into it, and each member
becomes a view of it.
"""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_shard.scoring.formula import Formula
from lightning_shard.weight.views import Call

Member = TypeVar("Member", bound=Tensor)
ViewPath = tuple[Call, ...]  # the views that lead from the base to a member, each without its first argument


class _Change(NamedTuple):
    path: ViewPath
    formula: Formula  # what the member at `path` became


class Aliases(Generic[Member]):
    def __init__(self, base: Formula, meta: Tensor) -> None:
        """`meta` is a meta tensor with the base's strides."""
        self._base = base
        self._meta = meta
        self._changes: list[_Change] = []
        self.values: Tensor | None = None  # the base as an ordinary tensor, once it is built
        self.members: WeakValueDictionary[int, Member] = WeakValueDictionary()  # by `id`

    def record_change(self, path: ViewPath, formula: Formula) -> None:
        if self._changes and self._changes[-1].path is path:  # the new formula includes that member's last change
            self._changes.pop()
        self._changes.append(_Change(path, formula))

    def build(self, path: ViewPath) -> Tensor:
        """The ordinary tensor for the member at `path`."""
        if self.values is None:
            base = self._base.dense()
            if not self._meta.is_contiguous():
                base = torch.empty_like(self._meta, device=base.device).copy_(base)
            for change in self._changes:
                _follow(base, change.path).copy_(change.formula.dense())
            self.values = base
        return _follow(self.values, path)


def _follow(values: Tensor, path: ViewPath) -> Tensor:
    for view in path:
        function = Tensor.reshape if view.name == "view" else view.func
        values = function(values, *view.args, **view.kwargs)
    return values
