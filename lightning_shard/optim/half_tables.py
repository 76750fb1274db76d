"""Half-size tables under torch's own optimizer code, which takes a parameter's dtype for that of its state and step.

See Note [Half-size rows].
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.optim.wrappers import parameters_of
from lightning_shard.store.kernels.half import Noise, round_into
from lightning_shard.store.table import Table, table_of
from lightning_shard.tensors.devices import takes_cpu_path

_CPU_TILE, _DEVICE_TILE = 1 << 16, 1 << 22  # values that are rounded at a time


def show_float32_copy(table: Table) -> None:
    """For the step of an optimizer that updates the whole shard itself. `round_back` must follow."""
    table.absorb_assigned_data()
    table.show(table.take_block().float())


def round_back(table: Table) -> None:
    values, seed = table.give_block(), table.seeds.next()
    table.show(None)
    if (shard := table.shard) is None:
        return
    stored = table.take_block()
    noise = Noise.of(seed, torch.arange(shard.rows.start, shard.rows.stop, device=stored.device), shard.cols)
    height = max(1, (_CPU_TILE if takes_cpu_path(stored) else _DEVICE_TILE) // len(shard.cols))
    for start in range(0, len(stored), height):
        tile = slice(start, start + height)
        round_into(stored[tile], values[tile], noise.part(tile))


@contextmanager
def loading_state_in_float32(optimizer: Optimizer) -> Iterator[None]:
    """`load_state_dict` casts a parameter's state to the parameter's dtype. Undo that for half-size tables."""
    given: dict[Table, dict[str, Any]] = {}

    def note(_: Optimizer, saved: dict[str, Any]) -> None:
        given.clear()
        indices = [index for group in saved.get("param_groups", ()) for index in group["params"]]
        for index, parameter in zip(indices, parameters_of(optimizer), strict=False):
            if (table := table_of(parameter)) and table.is_half:
                given[table] = saved["state"].get(index, {})

    def restore(_: Optimizer) -> None:
        while given:
            table, saved = given.popitem()
            state = optimizer.state.get(table.weight, {})
            for name, value in state.items():
                if type(value) is Tensor and value.dtype == torch.bfloat16 and name in saved:
                    state[name] = saved[name].to(value.device, torch.float32, copy=True)

    with optimizer.register_load_state_dict_pre_hook(note), optimizer.register_load_state_dict_post_hook(restore):
        yield
