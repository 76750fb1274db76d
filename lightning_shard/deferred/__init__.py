"""Tables that are described but not built.

A `Deferred` tensor is a view of an `UnbuiltStorage`, which holds a `Recipe` instead of values. Initialisers, views and
copies are recorded. Any other operation builds the values, and the tensor becomes an ordinary one.

A table on the meta device records nothing. It gets a deferred weight when a run takes the model over.
"""

from lightning_shard.deferred.draws import LARGEST_DRAW
from lightning_shard.deferred.initializers import initializer, recipe_from, recording_truncated_normal
from lightning_shard.deferred.meta_modules import materialize
from lightning_shard.deferred.meta_writes import watch_meta_tables
from lightning_shard.deferred.modules import defer_meta_tables, deferring_constructor, recipe_of, restore, swap_data
from lightning_shard.deferred.recipes import Recipe
from lightning_shard.deferred.steps import Step
from lightning_shard.deferred.tensor import Deferred

__all__ = [
    "LARGEST_DRAW",
    "Deferred",
    "Recipe",
    "Step",
    "defer_meta_tables",
    "deferring_constructor",
    "initializer",
    "materialize",
    "recipe_from",
    "recipe_of",
    "recording_truncated_normal",
    "restore",
    "swap_data",
    "watch_meta_tables",
]
