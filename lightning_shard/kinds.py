"""The kinds of table that the package shards. See `nn/kind.py` for how to add one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby

from torch import nn

from lightning_shard.keyed.kind import KeyedKind
from lightning_shard.nn.kind import TableKind, kind_of
from lightning_shard.nn.patching import recording_initializers
from lightning_shard.store.table import Table

KINDS = (KeyedKind(), TableKind())

_BY_TABLE_CLASS: dict[type, TableKind] = {kind.table_class: kind for kind in KINDS}


def is_table(module: nn.Module) -> bool:
    return kind_of(type(module), KINDS) is not None


def table_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module, TableKind]]:
    """The tables in a plain model, under each of their names, with their kinds."""
    for name, module in model.named_modules(remove_duplicate=False):
        kind = kind_of(type(module), KINDS)
        if kind is not None:
            yield name, module, kind


def by_kind(tables: Iterable[Table]) -> dict[TableKind, list[Table]]:
    groups: dict[TableKind, list[Table]] = {}
    for table_class, alike in groupby(tables, type):
        groups.setdefault(_BY_TABLE_CLASS[table_class], []).extend(alike)
    return groups


@contextmanager
def deferring_tables(draws: bool = True) -> Iterator[None]:
    """A table's constructor would allocate all of it, so it is given a deferred weight.

    Args:
        draws: Whether to spend the time to match plain torch's random values. See Note [Exact draws].
    """
    with ExitStack() as stack:
        stack.enter_context(recording_initializers())
        for kind in KINDS:
            stack.enter_context(kind.deferring_memory(draws))
        yield
