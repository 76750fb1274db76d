"""What a keyed table needs of the optimizers that step it, sharded or not."""

from __future__ import annotations

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_shard.nn.kind import ParameterGroup, StateHolder
from lightning_shard.plan.placement import BUCKET
from lightning_shard.store.kernels.rule import initial_state_value
from lightning_shard.store.kernels.stock import fill_rows

# Optimizers that mix a matrix's rows, by a setting that their parameter groups have. Wrappers share those groups.
_MIXING_ROWS = {"beta2_decay": "Adafactor", "scale_parameter": "Adafactor", "ns_steps": "Muon"}
# Each of torch's optimizers that keeps state for each row has an array of one of these names.
_ROW_STATE = ("sum", "exp_avg", "square_avg", "momentum_buffer", "prev", "ax")


def check_steps_rows_apart(label: str, group: ParameterGroup) -> None:
    """Refuse an optimizer under which a key's row would depend on the empty slots, and so on the capacity."""
    for setting, optimizer in _MIXING_ROWS.items():
        if setting in group and group.get("use_muon", True):  # some Muons step their other groups with Adam
            raise ValueError(
                f"{label} cannot be trained by {optimizer}, which mixes rows, so that each key's update would depend "
                "on the table's empty slots. Give its weight to another optimizer, such as Adagrad, RowWiseAdagrad "
                "or Adam."
            )


def check_state_fits(state: Mapping[str, object], weight: Tensor) -> None:
    """Refuse state that is laid out for another capacity. A sparse step would take it for other keys' state."""
    for name in _ROW_STATE:
        array = state.get(name)
        if not isinstance(array, Tensor) or not array.dim():
            continue
        has_rows = name == "sum" or array.shape[1:] == weight.shape[1:]
        if has_rows and len(array) != len(weight) and len(array) % BUCKET == 0:
            raise ValueError(
                f"A keyed table has a capacity of {len(weight):,}, and its optimizer has state for {len(array):,} "
                "slots. State follows a new capacity only in the first step after the table is loaded, so this "
                "optimizer was saved or left out before that step. Load both from the checkpoint that has the earlier "
                "capacity, or begin with a new optimizer."
            )


class StateResets:
    """Keeps an evicted key's optimizer state from its successor, in every optimizer that steps one table."""

    def __init__(self) -> None:
        self._groups: WeakKeyDictionary[StateHolder, ParameterGroup] = WeakKeyDictionary()
        self._rows: Tensor | None = None  # the latest that went to new keys

    def admitted(self, weight: Tensor, rows: Tensor) -> None:
        self._rows = rows
        self._reset(weight, rows)

    def placed(self, weight: Tensor, rows: Tensor) -> None:
        """`admitted`, outside a step. An optimizer that has been loaded and not stepped yet must hear of all."""
        if self._groups:
            self._reset(weight, rows)
        else:
            self._rows = rows if self._rows is None else torch.cat([self._rows, rows])

    def _reset(self, weight: Tensor, rows: Tensor) -> None:
        for holder, group in self._groups.items():
            reset_state(holder.state.get(weight, {}), group, len(weight), rows)

    def stepping(self, weight: Tensor, holder: StateHolder, group: ParameterGroup) -> None:
        """An optimizer that is new here may be inside another, whose step has admitted the keys already."""
        if self._rows is not None and holder not in self._groups:
            reset_state(holder.state.get(weight, {}), group, len(weight), self._rows)
        self._groups[holder] = group


def reset_state(state: Mapping[str, object], group: ParameterGroup, height: int, rows: Tensor) -> None:
    """Make an optimizer's state for these rows what it is for a row that was never stepped."""
    for name, array in state.items():
        if name == "step" or not isinstance(array, Tensor) or array.shape[:1] != (height,):
            continue
        if array.is_sparse:  # SGD's momentum, from sparse gradients
            is_kept = array.new_ones(height, 1, layout=torch.strided).index_fill_(0, rows, 0)
            array.mul_(is_kept)
        else:
            fill_rows(array, rows.to(array.device), initial_state_value(name, group))
