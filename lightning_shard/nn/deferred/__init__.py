"""Tables that are described but not built.

A `Deferred` tensor is a view of a `LazyStorage`, which holds a `Recipe` instead of values. Initialisers, views and
copies are recorded. Any other operation builds the values, and the tensor becomes an ordinary one.
"""

from lightning_shard.nn.deferred.draws import LARGEST_DRAW
from lightning_shard.nn.deferred.modules import (
    counting_meta_writes,
    deferring_constructor,
    deferring_keyed_memory,
    initializer,
    materialize,
    recipe_from,
    recipe_of,
    recording_truncated_normal,
    restore,
    swap_data,
)
from lightning_shard.nn.deferred.recipes import Recipe, Step
from lightning_shard.nn.deferred.tensor import Deferred

__all__ = [
    "LARGEST_DRAW",
    "Deferred",
    "Recipe",
    "Step",
    "counting_meta_writes",
    "deferring_constructor",
    "deferring_keyed_memory",
    "initializer",
    "materialize",
    "recipe_from",
    "recipe_of",
    "recording_truncated_normal",
    "restore",
    "swap_data",
]
