"""How keyed tables join a sharded model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from typing_extensions import override

from lightning_shard.compat import profiler_label
from lightning_shard.deferred import Deferred, Recipe
from lightning_shard.keyed.base import KeyedModule
from lightning_shard.keyed.entries import NAMES, REQUIRED, SETTINGS, history_entries
from lightning_shard.keyed.gradients import KeyedGradients, admit
from lightning_shard.keyed.optimizers import check_steps_rows_apart
from lightning_shard.keyed.resizing import Restored
from lightning_shard.keyed.sharded import ShardedKeyed
from lightning_shard.keyed.table import KeyedTable, keyed
from lightning_shard.nn.kind import ParameterGroup, StateHolder, TableKind
from lightning_shard.nn.modules import Sharded
from lightning_shard.nn.patching import replacing
from lightning_shard.store.memory import lazy_zeros
from lightning_shard.store.source import SavedArray, as_tensor
from lightning_shard.store.table import Table
from lightning_shard.store.unsummed import UnsummedGradients

_CPU = torch.device("cpu")


class KeyedKind(TableKind):
    module_classes = (KeyedModule,)
    table_class = KeyedTable

    @override
    def mixin_for(self, plain_class: type[nn.Module], has_own_forward: bool) -> type[Sharded]:
        return ShardedKeyed

    @override
    def check_shardable(self, modules: Mapping[str, nn.Module], obstacle: str | None) -> None:
        """Under DDP each rank would put other keys in the same slots."""
        if len(set(modules.values())) > 1:
            obstacle = "it shares its weight with another table"
        if obstacle is not None:
            raise ValueError(f"Keyed table '{next(iter(modules))}' must be sharded, and cannot be: {obstacle}.")

    @override
    @contextmanager
    def deferring_memory(self, draws: bool) -> Iterator[None]:
        with replacing(KeyedModule, "_allocate", _with_deferred_weight):
            yield

    @override
    def backward_hooks(self, tables: Sequence[Table], unsummed: UnsummedGradients) -> KeyedGradients:
        return KeyedGradients(keyed(tables), unsummed)

    @override
    def before_step(self, groups: Mapping[Table, ParameterGroup], state: StateHolder) -> None:
        tables = keyed(groups)
        with profiler_label("admit_keys"):
            for table in tables:
                if table.gradient.exists:
                    check_steps_rows_apart(f"Keyed table '{table.name}'", groups[table])
                table.resets.stepping(table.local, state, groups[table])
            admit(tables)

    @override
    def fit_saved_entries(self, module: nn.Module, name: str, state: dict[str, SavedArray]) -> None:
        assert isinstance(module, KeyedModule)
        prefix = f"{name}."
        if any(prefix + key not in state for key in REQUIRED):
            return  # the caller reports what is missing
        entries = {key: state.pop(prefix + key) for key in NAMES if prefix + key in state}
        restored = Restored(f"Table '{name}'", entries, module.policy, module.capacity)
        fitted = {key: as_tensor(array) for key, array in restored.arrays.items()}
        fitted |= history_entries(restored.history)
        # What an older file does not record is taken to be as in the module.
        own = module.saved_settings().to_entry()
        saved = as_tensor(entries.get(SETTINGS, own))
        fitted[SETTINGS] = torch.cat([saved, own[len(saved) :]])
        state.update({prefix + key: value for key, value in fitted.items()})

    @override
    def check_saved_entries(self, module: nn.Module, name: str, state: Mapping[str, SavedArray]) -> None:
        assert isinstance(module, KeyedModule)
        module.check_settings(f"Table '{name}'", {SETTINGS: state[f"{name}.{SETTINGS}"]}, f"{name}.")


def _with_deferred_weight(allocate: Callable[..., None]) -> Callable[..., None]:
    def allocate_lazily(module: KeyedModule, device: torch.device, dtype: torch.dtype) -> None:
        allocate(module, torch.device("meta"), dtype)
        recipe = Recipe((module.capacity, module.embedding_dim))
        module.weight = nn.Parameter(Deferred.of(recipe, dtype, _CPU))
        for name, array_dtype in module.policy.layout.items():
            setattr(module, name, lazy_zeros((module.capacity,), array_dtype, _CPU))

    return allocate_lazily
