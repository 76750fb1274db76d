"""Giving the modules that hold a table's weight their sharded classes, in place, and taking them back."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import nn

from lightning_shard.keyed.base import KeyedModule
from lightning_shard.keyed.sharded import ShardedKeyed
from lightning_shard.nn.modules import MIXINS, ComputingWithWeight, Sharded
from lightning_shard.store.table import TableModule, table_of


@cache
def _sharded_class(plain: Any, has_own_forward: bool) -> Any:
    mixin = ComputingWithWeight if has_own_forward else MIXINS.get(plain.forward, ComputingWithWeight)
    mixin = ShardedKeyed if issubclass(plain, KeyedModule) else mixin
    is_table = issubclass(plain, TableModule | KeyedModule)  # a tied module may be one that is saved by its name
    attributes = {"plain_class": plain} | ({} if is_table else {"__module__": plain.__module__})
    return type(plain)(f"Sharded{plain.__name__}" if is_table else plain.__name__, (mixin, plain), attributes)


def convert(model: nn.Module) -> None:
    """Every module that holds the weight of a marked table."""
    for module in model.modules():
        if not isinstance(module, Sharded) and any(map(table_of, module.parameters(recurse=False))):
            module.__class__ = _sharded_class(module.__class__, "forward" in vars(module))  # type: ignore[arg-type]


def revert(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Sharded):
            module.__class__ = module.plain_class  # type: ignore[assignment]
