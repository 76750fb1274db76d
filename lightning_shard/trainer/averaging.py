"""Lightning's `WeightAveraging` and `StochasticWeightAveraging`, whose copy of the model gets sharded tables too.

They copy the model before the strategy is set up, and load into the copy before the tables have a place.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_shard.nn.model import ShardedModel
from lightning_shard.store.table import Table
from lightning_shard.trainer.packages import package_of
from lightning_shard.weight.copies import sharded_copy
from lightning_shard.weight.tensors import ShardedTensor

_LOADED = "_loaded_tables"  # on the copy: by table name, the values that wait for the tables to be placed


def averages(trainer: Any) -> Iterator[nn.Module]:
    callbacks = package_of(trainer).get("callbacks")
    kinds = (callbacks.StochasticWeightAveraging, getattr(callbacks, "WeightAveraging", ()))  # new in 2.6
    for callback in trainer.callbacks:
        if isinstance(callback, kinds) and (average := callback._average_model) is not None:
            yield average if isinstance(callback, kinds[0]) else average.module


def defer_loading(trainer: Any, sharded: ShardedModel) -> None:
    """Keep the tables that a checkpoint has for the copy, unread, for `shard_averages`."""
    for average in averages(trainer):
        loaded = vars(average)[_LOADED] = {}
        handle = average.register_load_state_dict_pre_hook(partial(_take_tables, sharded, loaded))
        loaded[None] = handle


def _take_tables(
    sharded: ShardedModel, loaded: dict[Any, Any], module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    for name, table in sharded.tables.items():
        for key in (key for key in table.keys if prefix + key in state):
            table.check_shape(state[prefix + key].shape)
            loaded[name], state[prefix + key] = state[prefix + key], module.get_parameter(key)  # a copy onto itself


def shard_averages(trainer: Any, sharded: ShardedModel) -> None:
    """Every rank calls it, once the tables have a place."""
    for average in averages(trainer):
        if keyed := [table for table in sharded.tables.values() if not table.has_fixed_rows]:
            raise ValueError(f"Keyed table '{keyed[0].name}' cannot be averaged over time: its rows change their keys.")
        loaded = vars(average).pop(_LOADED, {})
        if None in loaded:
            loaded[None].remove()
        for name, table in sharded.tables.items():
            if name in loaded or not isinstance(average.get_parameter(table.keys[0]), ShardedTensor):
                _replace(average, table, sharded_copy(table, loaded.get(name)))


def _replace(average: nn.Module, table: Table, values: Tensor) -> None:
    parameter = nn.Parameter(values, requires_grad=False)
    for key in table.keys:
        owner, _, name = key.rpartition(".")
        setattr(average.get_submodule(owner), name, parameter)
