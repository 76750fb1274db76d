"""Giving the modules that hold a table's weight their sharded classes, in place, and taking them back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import nn

from lightning_shard.nn.kind import TableKind, kind_of
from lightning_shard.nn.modules import ComputingWithWeight, Sharded
from lightning_shard.store.table import table_of


@cache
def _sharded_class(plain: Any, kind: TableKind | None, has_own_forward: bool) -> type:
    metaclass = type(plain)
    if kind is None:  # a module that is tied to a table. It keeps its class's name, which libraries save
        attributes = {"plain_class": plain, "__module__": plain.__module__}
        return metaclass(plain.__name__, (ComputingWithWeight, plain), attributes)
    mixin = kind.mixin_for(plain, has_own_forward)
    return metaclass(f"Sharded{plain.__name__}", (mixin, plain), {"plain_class": plain})


def convert(model: nn.Module, kinds: Sequence[TableKind]) -> None:
    """Give a sharded class to every module that holds the weight of a marked table."""
    for module in model.modules():
        if not isinstance(module, Sharded) and any(map(table_of, module.parameters(recurse=False))):
            plain: type = module.__class__
            module.__class__ = _sharded_class(plain, kind_of(plain, kinds), "forward" in vars(module))


def revert(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Sharded):
            module.__class__ = module.plain_class  # type: ignore[assignment]
