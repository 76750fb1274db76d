"""Which recipe fills each table that has no values yet."""

from __future__ import annotations

import logging
import warnings
from collections import defaultdict

import torch

from lightning_shard import deferred
from lightning_shard.deferred import initializer
from lightning_shard.nn.model import ShardedModel
from lightning_shard.store.table import Table

log = logging.getLogger("lightning.pytorch.lightning_shard")
_MOST_NAMES = 5  # in a line of the log


def rank_zeros_recipes(sharded: ShardedModel, tables: list[Table]) -> dict[Table, deferred.Recipe]:
    """A collective. The recipes and the seed that rank 0 has, since its values would win under DDP."""
    channel = sharded.channel
    own = {table.name: sharded.recipes[table] for table in tables if table in sharded.recipes}
    has_option = any(table.options.init is not None for table in tables if table.name in own)
    seed = 0
    if has_option or any(recipe.needs_seed for recipe in own.values()):  # otherwise the generator stays as under DDP
        seed = int(torch.randint(2**31, (), device="cpu"))
    recorded, seed = channel.broadcast_object("the tables' initial values", (own, seed))
    recipes = {}
    for table in tables:
        recipe = _choose(table, recorded.get(table.name))
        if recipe is not None:
            recipes[table] = recipe.seeded(seed, table.name)
    for name, recipe in own.items():  # for the copies of these weights that this rank has kept
        recipe.seeded(seed, name)
    if channel.mesh.rank == 0:
        _log_meta_initializers(recipes)
    return recipes


def _choose(table: Table, recorded: deferred.Recipe | None) -> deferred.Recipe | None:
    init = table.options.init
    if recorded is None:
        if init is not None:
            warnings.warn(
                f"Table '{table.name}' already has values, so its `init` option is not applied. Build the table "
                "on the meta device or in `configure_model`.",
                stacklevel=2,
            )
        return None
    if init is not None:
        recipe = deferred.recipe_from(initializer(init), (table.rows, table.cols), table.padding_idx)
        if recorded.meta_initializer is not None:
            recipe.meta_initializer = f"the option init={getattr(init, '__name__', init)!r}"
        return recipe
    if recorded.misses_a_write:
        raise ValueError(
            f"Table '{table.name}' was initialised on the meta device, which keeps no values, so it would start from "
            f"{recorded.meta_initializer}. Give the initialiser as the table's `init=` option, as in "
            f"tables={{'{table.name}': TableOptions(init='normal(std=0.01)')}}, or build the table in "
            "`configure_model`, where initialisers are recorded."
        )
    return recorded


def _log_meta_initializers(recipes: dict[Table, deferred.Recipe]) -> None:
    """Not every write to a meta tensor leaves a trace, so the user is told what the values are."""
    names = defaultdict(list)
    for table, recipe in recipes.items():
        if recipe.meta_initializer is not None:
            names[recipe.meta_initializer].append(repr(table.name))
    for source, tables in names.items():
        listed = ", ".join(tables[:_MOST_NAMES])
        if len(tables) > _MOST_NAMES:
            listed += f" and {len(tables) - _MOST_NAMES} more"
        log.info(f"Tables on the meta device get their initial values from {source}: {listed}.")
