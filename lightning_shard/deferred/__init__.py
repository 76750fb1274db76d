"""Tables that are described but not built.

A `Deferred` tensor is a view of a `UnbuiltStorage`, which holds a `Recipe` instead of values. Initialisers, views and
copies are recorded. Any other operation builds the values, and the tensor becomes an ordinary one.
"""

from lightning_shard.deferred.draws import LARGEST_DRAW
from lightning_shard.deferred.modules import (
    counting_meta_writes,
    deferring_constructor,
    initializer,
    materialize,
    recipe_from,
    recipe_of,
    recording_truncated_normal,
    restore,
    swap_data,
)
from lightning_shard.deferred.recipes import Recipe, Step
from lightning_shard.deferred.tensor import Deferred

__all__ = [
    "LARGEST_DRAW",
    "Deferred",
    "Recipe",
    "Step",
    "counting_meta_writes",
    "deferring_constructor",
    "initializer",
    "materialize",
    "recipe_from",
    "recipe_of",
    "recording_truncated_normal",
    "restore",
    "swap_data",
]
