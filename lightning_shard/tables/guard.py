"""Keeping code that expects a whole table from getting one shard of it.

The parameter object itself changes class for a while, so references that were kept elsewhere are covered too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard import internals
from lightning_shard.tables.table import Table, constant, table_of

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
        with internals.plain_torch_functions():
            if name in _HARMLESS or (name in ("to", "type_as") and not isinstance(args[0], cls)):
                return func(*args, **kwargs)
            tables: list[Any] = []
            internals.tree_map_only(cls, lambda weight: tables.append(table_of(weight)), (args, kwargs))
            table = next((table for table in tables if not table.replicated), tables[0])
            if name in _ABOUT_SHAPE:
                return func(constant(0, (table.rows, table.cols), table.dtype), *args[1:], **kwargs)
        if table.replicated:
            with weights_as(nn.Parameter, tables):
                table.exchange.flush_replicas()
                return func(*args, **kwargs)
        raise RuntimeError(
            f"The weight of table '{table.name}' was used directly (`{name}`), but this rank holds only a shard of it. "
            f"Look rows up by calling the module, or keep the table whole on every rank: "
            f"ShardedEmbeddingStrategy(tables={{'{table.name}': {{'sharding': 'data_parallel'}}}})."
        )


internals.hide_from_compiler(GuardedWeight)


class PromisedWeight(nn.Parameter):
    """A table while optimizers are built: state that is made to its measure takes no memory until it has a place."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with internals.plain_torch_functions():
            if func in (torch.zeros_like, torch.full_like) and args:
                weight: Tensor = args[0]
                value = args[1] if len(args) > 1 else kwargs.get("fill_value", 0)
                return constant(value, weight.shape, kwargs.get("dtype") or weight.dtype)
            return func(*args, **kwargs)


@contextmanager
def weights_as(kind: type[nn.Parameter], tables: Iterable[Table]) -> Iterator[None]:
    before = [(table.weight, type(table.weight)) for table in tables]
    for weight, _ in before:
        weight.__class__ = kind
    try:
        yield
    finally:
        for weight, earlier in before:
            weight.__class__ = earlier
