"""Splitting the dense parameters' optimizer state over the ranks.

Note [Each rank steps one slice of the dense parameters]
Parameters of one dtype are thought of as laid end to end, padded, and cut into equal slices. For the length of a step
each parameter shows the optimizer only its part of this rank's slice, often nothing, so the optimizer makes and steps
state for that part alone. Groups, step counts and missing gradients stay per parameter. The padding exists only in
the buffer that gathers the slices, never in any state.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer, SparseAdam

from lightning_shard import compat
from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.optim import known
from lightning_shard.optim.row_wise_adagrad import RowWiseAdagrad
from lightning_shard.optim.wrappers import parameters_of
from lightning_shard.plan.placement import overlap
from lightning_shard.store.table import table_of


class _FlatGroup(NamedTuple):
    """Parameters that are laid end to end."""

    parameters: list[Tensor]
    slice_length: int  # the same on every rank


class _Whole(NamedTuple):
    """What a parameter had before it was narrowed."""

    data: Tensor
    gradient: Tensor | None


class Partition:
    """One optimizer's split parameters. It has none unless it is enabled."""

    def __init__(self, optimizer: Optimizer, channel: Channel, enabled: bool, keep_whole: Collection[Tensor]) -> None:
        self._optimizer = optimizer
        self._channel = channel
        self._keep_whole = keep_whole
        # Row-wise state is small and needs whole rows; SparseAdam takes no dense parameters.
        self._is_enabled = enabled and channel.mesh.size > 1 and not isinstance(optimizer, RowWiseAdagrad | SparseAdam)
        self.parts: dict[Tensor, range] = {}  # this rank's part of each flattened parameter
        self._array_names: dict[Tensor, Sequence[str]] = {}  # of each parameter's element-wise state
        self._flat_groups: list[_FlatGroup] = []
        self._narrowed: dict[Tensor, _Whole] = {}

    def add_new_parameters(self) -> None:
        """Split the dense parameters that the optimizer has gained since the last call, and their state."""
        if not self._is_enabled:
            return
        if not known.is_known(self._optimizer):
            self._is_enabled = False
            _decline(self._optimizer)
            return
        new: dict[Tensor, Sequence[str]] = {}
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                if parameter in self.parts or parameter in self._keep_whole or _is_sharded(parameter):
                    continue
                new[parameter] = known.array_names(self._optimizer, group)
        self._array_names.update(new)

        # Frozen parameters are laid out apart, so that they do not skew the others' split.
        alike: dict[tuple[torch.dtype, bool], list[Tensor]] = {}
        for parameter in new:
            alike.setdefault((parameter.dtype, parameter.requires_grad), []).append(parameter)
        for parameters in alike.values():
            self._lay_out(parameters)

        states = {parameter: self._optimizer.state.get(parameter, {}) for parameter in new}
        for parameter, names in self.whole_arrays(states).items():
            for name in names:
                states[parameter][name] = self.cut(parameter, states[parameter][name])

    def _lay_out(self, parameters: list[Tensor]) -> None:
        mesh = self._channel.mesh
        *starts, total = accumulate((parameter.numel() for parameter in parameters), initial=0)
        length = wire.aligned(math.ceil(total / mesh.size), parameters[0].itemsize)
        self._flat_groups.append(_FlatGroup(parameters, length))
        for parameter, start in zip(parameters, starts, strict=True):
            slice_start = mesh.rank * length - start  # counted from this parameter's first element
            self.parts[parameter] = overlap(range(parameter.numel()), range(slice_start, slice_start + length))

    def whole_arrays(self, states: Mapping[Tensor, Mapping[str, object]]) -> dict[Tensor, list[str]]:
        """For each parameter, the entries of its unpartitioned state that are to be split."""
        split = [parameter for parameter in states if parameter in self.parts]
        shaped = {parameter: _entries_of_shape(states[parameter], parameter.shape) for parameter in split}
        # A scalar parameter's arrays are shaped like any counter, so they go by name.
        array_names = {name for parameter, names in shaped.items() if parameter.dim() for name in names}
        return {
            parameter: [name for name in names if name in array_names or name in self._array_names[parameter]]
            for parameter, names in shaped.items()
        }

    def split_arrays(self, parameter: Tensor, state: Mapping[str, object]) -> list[str]:
        """The entries of this rank's state that hold only its part."""
        if parameter not in self.parts:
            return []
        return _entries_of_shape(state, (len(self.parts[parameter]),))

    def cut(self, parameter: Tensor, whole: Tensor) -> Tensor:
        """This rank's part of an array of the parameter's state."""
        return _part(whole.to_dense(), self.parts[parameter]).clone()

    def narrow(self) -> None:
        """Before a step: give each parameter, and its gradient, only this rank's part."""
        for parameters, _ in self._flat_groups:
            if all(parameter.grad is None for parameter in parameters):
                continue
            for parameter in parameters:
                whole = self._narrowed[parameter] = _Whole(parameter.data, parameter.grad)
                parameter.grad = None
                parameter.data = _part(whole.data, self.parts[parameter])
                if whole.gradient is not None:
                    parameter.grad = _part(whole.gradient, self.parts[parameter])

    def gather(self) -> None:
        """A collective, after the step. Copy every rank's stepped slice into the whole parameters."""
        if self._narrowed:
            self._channel.exchange_headers("the other ranks' optimizer steps")
        for parameters, slice_length in self._flat_groups:
            if parameters[0] not in self._narrowed:
                continue
            parts = [parameter.data for parameter in parameters]
            padding = parts[0].new_zeros(slice_length - sum(len(part) for part in parts))
            flat = wire.all_gather(self._channel, "the partitioned parameters", torch.cat([*parts, padding]))
            wholes = [self._narrowed[parameter].data for parameter in parameters]
            sizes = [whole.numel() for whole in wholes]
            pieces = flat[: sum(sizes)].split(sizes)
            compat.copy_each(wholes, [piece.view(whole.shape) for piece, whole in zip(pieces, wholes, strict=True)])

    def widen(self) -> None:
        """Undo `narrow`."""
        for parameter, whole in self._narrowed.items():
            parameter.grad = None
            parameter.data = whole.data
            parameter.grad = whole.gradient
        self._narrowed = {}


def _is_sharded(parameter: Tensor) -> bool:
    """The state of a table, or of a parameter under FSDP2, is split already."""
    return isinstance(parameter, DTensor) or table_of(parameter) is not None


def _decline(optimizer: Optimizer) -> None:
    """Tell the user that this optimizer's state cannot be split, unless it has no dense parameters."""
    name = type(optimizer).__name__
    if all(map(_is_sharded, parameters_of(optimizer))):
        return
    if type(optimizer).__module__.startswith("torch.optim"):
        raise ValueError(f"partition_optimizer=True needs an element-wise optimizer, but {name} uses whole tensors.")
    warnings.warn(
        f"partition_optimizer=True splits the state of torch's element-wise optimizers, such as AdamW. {name} may give "
        "another result when a tensor is split, so each rank keeps all of its state for the dense parameters.",
        stacklevel=2,
    )


def _entries_of_shape(state: Mapping[str, object], shape: tuple[int, ...]) -> list[str]:
    """Arrays are found by shape and not by name, since a setting such as momentum can be turned on during a run."""
    return [name for name, value in state.items() if name != "step" and getattr(value, "shape", None) == shape]


def _part(tensor: Tensor, part: range) -> Tensor:
    return tensor.reshape(-1)[part.start : part.stop]
