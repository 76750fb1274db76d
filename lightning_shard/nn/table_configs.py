"""TorchRec's `EmbeddingBagCollection` and `EmbeddingCollection`, recognised by their shape and without importing it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_shard import deferred
from lightning_shard.deferred.meta_writes import writes_made_by
from lightning_shard.store.table import TableModule, table_of


class _Collection(NamedTuple):
    configs: str  # the method that lists its configs
    tables: str  # the attribute that holds its tables, by `config.name`
    initializes_meta_tables: bool  # whether its constructor calls each `init_fn` even with `device="meta"`


_COLLECTIONS = (
    _Collection("embedding_bag_configs", "embedding_bags", initializes_meta_tables=False),
    _Collection("embedding_configs", "embeddings", initializes_meta_tables=True),
)


def record_initializers(model: nn.Module) -> None:
    """Give each meta table its config's `init_fn`, which TorchRec leaves to its own sharding.

    Call it under `recording_initializers`.
    """
    for module in model.modules():
        for collection in _COLLECTIONS:
            for table, init in _tables_with_initializers(module, collection):
                # Under `with torch.device("meta")`, a collection takes itself to be on CPU, and resets its tables too.
                was_reset = str(getattr(module, "device", "meta")) != "meta"
                _record(table, init, earlier_calls=collection.initializes_meta_tables + was_reset)


def _tables_with_initializers(
    module: nn.Module, collection: _Collection
) -> Iterator[tuple[TableModule, Callable[[Tensor], object]]]:
    """Those that are not sharded yet. There are none if the module is no such collection."""
    list_configs = getattr(type(module), collection.configs, None)
    if not callable(list_configs):
        return
    tables = getattr(module, collection.tables, None)
    if not isinstance(tables, nn.ModuleDict):
        return
    by_name = dict(tables.items())
    for config in list_configs(module):
        table = by_name.get(getattr(config, "name", ""))
        init = getattr(config, "init_fn", None)
        if init is not None and isinstance(table, TableModule) and table_of(table.weight) is None:
            yield table, init


def _record(table: TableModule, init: Callable[[Tensor], object], earlier_calls: int) -> None:
    """The collection has called `init` on the meta weight `earlier_calls` times. Any other write is the user's."""
    recipe = deferred.recipe_of(table)
    if recipe is None or not recipe.stands_for_meta:
        return
    users_writes = recipe.missed_writes
    if users_writes and earlier_calls:
        users_writes = max(0, users_writes - earlier_calls * writes_made_by(init, recipe.shape))
    with torch.no_grad():
        init(table.weight)
    recipe.missed_writes = users_writes
    recipe.meta_initializer = "the `init_fn` of the collection's config"
