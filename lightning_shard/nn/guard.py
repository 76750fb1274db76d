"""Keeping code that expects a whole table from getting one shard of it.

The parameter object itself changes class with the phase, so references that were kept elsewhere are covered too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.lookup.engine import LookupEngine, engine_of
from lightning_shard.phase import Phase
from lightning_shard.store.table import Table, table_of
from lightning_shard.tensors.arrays import constant

_HARMLESS = {
    *("dtype", "device", "layout", "ndim", "dim", "element_size", "is_floating_point", "is_complex", "get_device"),
    *("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_leaf", "is_nested", "grad_fn", "__hash__", "__repr__"),
    *("grad", "_grad", "requires_grad", "requires_grad_"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
_ABOUT_SHAPE = {"size", "numel", "nelement", "__len__"}


class GuardedWeight(nn.Parameter):
    """A weight during a step. A shard reports the whole table's shape, and refuses to be computed with.

    A data-parallel table allows anything, once the lookups that wait for its present values have been answered.
    """

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        """Not left to `__torch_function__`, which torch 2.11's compiler turns off while it checks its guards."""
        table: Any = table_of(self)
        return torch.Size((table.rows, table.cols))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        with compat.plain_torch_functions():
            if name in _HARMLESS or (name in ("to", "type_as") and not isinstance(args[0], cls)):
                return func(*args, **kwargs)
            tables: list[Any] = []
            compat.tree_map_only(cls, lambda weight: tables.append(table_of(weight)), (args, kwargs))
            table = next((table for table in tables if not table.replicated), tables[0])
            if name in _ABOUT_SHAPE:
                return func(constant(0, (table.rows, table.cols), table.dtype), *args[1:], **kwargs)
        if table.replicated:
            with _unguarded(tables):
                engine_of(table).flush_replicas()
                return func(*args, **kwargs)
        raise RuntimeError(
            f"The weight of table '{table.name}' was used directly (`{name}`), but this rank holds only a shard of it. "
            f"Look rows up by calling the module, or keep the table whole on every rank: "
            f"ShardedEmbeddingStrategy(tables={{'{table.name}': {{'sharding': 'data_parallel'}}}})."
        )


class UnplacedWeight(nn.Parameter):
    """A table while optimizers are built: state of its shape takes no memory until the table has a place."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with compat.plain_torch_functions():
            if func in (torch.zeros_like, torch.full_like) and args:
                weight: Tensor = args[0]
                value = args[1] if len(args) > 1 else kwargs.get("fill_value", 0)
                return constant(value, weight.shape, kwargs.get("dtype") or weight.dtype)
            return func(*args, **kwargs)


def show_weights_for(activity: Phase | None, engine: LookupEngine) -> None:
    """Give every weight the class that it has in the innermost activity."""
    kind = _CLASSES.get(activity)
    for table in engine.tables:
        weight = table.weight
        # Without lazy lookups a replicated weight has no queue to flush, and needs no guard.
        is_exempt = kind is GuardedWeight and table.replicated and not engine.lazy
        wanted = table.plain_class if kind is None or is_exempt else kind
        if type(weight) is not wanted:
            weight.__class__ = wanted


_CLASSES: dict[Phase | None, type] = {Phase.FORWARD: GuardedWeight, Phase.BUILDING_OPTIMIZERS: UnplacedWeight}


@contextmanager
def _unguarded(tables: Iterable[Table]) -> Iterator[None]:
    for table in tables:
        table.weight.__class__ = table.plain_class
    try:
        yield
    finally:
        for table in tables:
            table.weight.__class__ = GuardedWeight
