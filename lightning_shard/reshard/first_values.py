"""Which recipe fills each table that has no values yet."""

from __future__ import annotations

import warnings

import torch

from lightning_shard.nn import deferred
from lightning_shard.nn.deferred import initializer
from lightning_shard.nn.model import ShardedModel
from lightning_shard.store.table import Table


def rank_zeros_recipes(sharded: ShardedModel, tables: list[Table]) -> dict[Table, deferred.Recipe]:
    own = {table.name: sharded.recipes[table] for table in tables if table in sharded.recipes}
    seed = int(torch.randint(2**31, (), device="cpu")) if own else 0
    recorded, seed = sharded.engine.channel.broadcast_object("the tables' initial values", (own, seed))
    recipes = {}
    for table in tables:
        recipe, init = recorded.get(table.name), table.options.init
        if init is not None and recipe is None:
            warnings.warn(
                f"Table '{table.name}' already has values, so its `init` option is not applied. Build the table "
                "on the meta device or in `configure_model`.",
                stacklevel=2,
            )
        elif init is not None:
            recipe = deferred.recipe_from(initializer(init), (table.rows, table.cols), table.padding_idx)
        if recipe is not None:
            recipes[table] = recipe.seeded(seed, table.name)
    return recipes
