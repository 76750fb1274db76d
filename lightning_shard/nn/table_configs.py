"""TorchRec's `EmbeddingBagCollection` and `EmbeddingCollection`, recognised by their shape and without importing it."""

from __future__ import annotations

import torch
from torch import nn

from lightning_shard import deferred
from lightning_shard.store.table import TableModule, table_of

# The method that lists a collection's configs, and the attribute that holds its tables by `config.name`.
_COLLECTIONS = {"embedding_bag_configs": "embedding_bags", "embedding_configs": "embeddings"}


def record_initializers(model: nn.Module) -> None:
    """Give each meta table its config's `init_fn`, which TorchRec leaves to its own sharding.

    Call it under `recording_initializers`.
    """
    for module in model.modules():
        for method, attribute in _COLLECTIONS.items():
            configs = getattr(type(module), method, None)
            if not callable(configs) or not isinstance(tables := getattr(module, attribute, None), nn.ModuleDict):
                continue
            by_name = dict(tables.items())
            for config in configs(module):
                table, init = by_name.get(getattr(config, "name", "")), getattr(config, "init_fn", None)
                if init is None or not isinstance(table, TableModule) or table_of(table.weight):
                    continue
                if (recipe := deferred.recipe_of(table)) and recipe.stands_for_meta:
                    with torch.no_grad():
                        init(table.weight)
                    recipe.misses_a_write = False
                    recipe.meta_initializer = "the `init_fn` of the collection's config"
