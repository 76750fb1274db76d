"""Lightning's `WeightAveraging` and `StochasticWeightAveraging`, whose copy of the model gets sharded tables too.

They copy the model before the strategy is set up, and load into the copy before the tables have a place.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_shard.nn.model import ShardedModel
from lightning_shard.store.table import Table
from lightning_shard.trainer.packages import callbacks_of, package_of
from lightning_shard.weight.copies import sharded_copy
from lightning_shard.weight.tensors import ShardedTensor

_LOADED = "_loaded_tables"  # the attribute of the copy that holds its `_LoadedTables`


def averages(trainer: Trainer) -> Iterator[nn.Module]:
    """The callbacks' copies of the model."""
    classes = package_of(trainer).get("callbacks")
    weight_averaging = getattr(classes, "WeightAveraging", ())  # new in Lightning 2.6
    for callback in callbacks_of(trainer):
        average = getattr(callback, "_average_model", None)
        if average is None:
            continue
        if isinstance(callback, classes.StochasticWeightAveraging):
            yield average
        elif isinstance(callback, weight_averaging):
            yield average.module  # of torch's AveragedModel


class _LoadedTables:
    """Takes the tables out of the state dict that is loaded into a copy, and keeps them unread."""

    def __init__(self, average: nn.Module, sharded: ShardedModel) -> None:
        self.values: dict[str, Tensor] = {}  # by table name
        self._sharded = sharded
        # A partial, because torch sets an attribute on the hook, which a bound method does not allow.
        self.hook = average.register_load_state_dict_pre_hook(partial(self._take))

    def _take(self, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        for name, table in self._sharded.tables.items():
            for key in table.keys:
                if prefix + key in state:
                    table.check_shape(state[prefix + key].shape)
                    self.values[name] = state[prefix + key]
                    state[prefix + key] = module.get_parameter(key)  # which is then copied onto itself


def defer_loading(trainer: Trainer, sharded: ShardedModel) -> None:
    """Keep the tables that a checkpoint has for the copy, unread, for `shard_averages`."""
    for average in averages(trainer):
        vars(average)[_LOADED] = _LoadedTables(average, sharded)


def shard_averages(trainer: Trainer, sharded: ShardedModel) -> None:
    """Every rank calls it, once the tables have a place."""
    for average in averages(trainer):
        for table in sharded.tables.values():
            if not table.has_fixed_rows:
                raise ValueError(
                    f"Keyed table '{table.name}' cannot be averaged over time: its rows change their keys."
                )
        values = {}
        loaded = vars(average).pop(_LOADED, None)
        if loaded is not None:
            loaded.hook.remove()
            values = loaded.values
        for name, table in sharded.tables.items():
            is_sharded = isinstance(average.get_parameter(table.keys[0]), ShardedTensor)
            if name in values or not is_sharded:
                _replace(average, table, sharded_copy(table, values.get(name)))


def _replace(average: nn.Module, table: Table, values: Tensor) -> None:
    parameter = nn.Parameter(values, requires_grad=False)
    for key in table.keys:
        owner, _, name = key.rpartition(".")
        setattr(average.get_submodule(owner), name, parameter)
