"""Splitting the dense parameters' optimizer state over the ranks.

Note [Slices]
Parameters of one dtype are thought of as laid end to end, padded, and cut into equal slices. For the length of a step
each parameter shows the optimizer only its part of this rank's slice, often nothing, so the optimizer makes and steps
state for that part alone. Groups, step counts and missing gradients stay per parameter. The padding exists only in
the buffer that gathers the slices, never in any state.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard import compat
from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.plan.placement import overlap


class Partition:
    def __init__(self, optimizer: Optimizer, channel: Channel) -> None:
        self._optimizer, self._channel = optimizer, channel
        self.parts: dict[Tensor, range] = {}  # this rank's part of each flattened parameter
        self._arrays: dict[Tensor, Sequence[str]] = {}  # the names of its element-wise state
        self._flats: list[tuple[list[Tensor], int]] = []  # parameters, and the length of a slice
        self._whole: dict[Tensor, tuple[Tensor, Tensor | None]] = {}

    def add(self, arrays: dict[Tensor, Sequence[str]]) -> None:
        """Take on more parameters. Frozen ones are laid out apart, so that they do not skew the others' split."""
        self._arrays.update(arrays)
        kinds: dict[tuple[torch.dtype, bool], list[Tensor]] = {}
        for parameter in arrays:
            kinds.setdefault((parameter.dtype, parameter.requires_grad), []).append(parameter)
        for (dtype, _), parameters in kinds.items():
            edges = list(accumulate((parameter.numel() for parameter in parameters), initial=0))
            length = wire.aligned(math.ceil(edges[-1] / self._channel.mesh.size), dtype.itemsize)
            self._flats.append((parameters, length))
            for parameter, start in zip(parameters, edges, strict=False):
                first = self._channel.mesh.rank * length - start
                self.parts[parameter] = overlap(range(parameter.numel()), range(first, first + length))
        states = {parameter: self._optimizer.state.get(parameter, {}) for parameter in arrays}
        for parameter, names in self.whole_arrays(states).items():
            states[parameter].update({name: self.cut(parameter, states[parameter][name]) for name in names})

    def whole_arrays(self, states: Mapping[Tensor, Mapping[str, Any]]) -> dict[Tensor, list[str]]:
        """For each parameter, the entries of its unpartitioned state that are to be split."""
        found = {p: _shaped(state, p.shape) for p, state in states.items() if p in self.parts}
        known = {name for parameter, names in found.items() if parameter.dim() for name in names}
        # A scalar parameter's arrays are shaped like any counter, so they go by name.
        return {p: [n for n in names if n in known or n in self._arrays[p]] for p, names in found.items()}

    def split_arrays(self, parameter: Tensor, state: Mapping[str, Any]) -> list[str]:
        """The entries of this rank's state that hold only its part."""
        return _shaped(state, (len(self.parts[parameter]),)) if parameter in self.parts else []

    def cut(self, parameter: Tensor, whole: Tensor) -> Tensor:
        return _part(whole.to_dense(), self.parts[parameter]).clone()

    def narrow(self) -> None:
        for parameters, _ in self._flats:
            if all(parameter.grad is None for parameter in parameters):
                continue
            for parameter in parameters:
                data, gradient = self._whole[parameter] = parameter.data, parameter.grad
                parameter.grad = None
                parameter.data = _part(data, self.parts[parameter])
                parameter.grad = None if gradient is None else _part(gradient, self.parts[parameter])

    def gather(self) -> None:
        """Copy every rank's stepped slice into the whole parameters."""
        if self._whole:
            self._channel.exchange_headers("the other ranks' optimizer steps")
        for parameters, length in self._flats:
            if parameters[0] not in self._whole:
                continue
            parts = [parameter.data for parameter in parameters]
            own = torch.cat([*parts, parts[0].new_zeros(length - sum(len(part) for part in parts))])
            flat = wire.all_gather(self._channel, "the partitioned parameters", own)
            wholes = [self._whole[parameter][0] for parameter in parameters]
            sizes = [whole.numel() for whole in wholes]
            pieces = flat[: sum(sizes)].split(sizes)
            compat.copy_each(wholes, [piece.view(whole.shape) for piece, whole in zip(pieces, wholes, strict=True)])

    def widen(self) -> None:
        for parameter, (data, gradient) in self._whole.items():
            parameter.grad = None
            parameter.data, parameter.grad = data, gradient
        self._whole = {}


def _shaped(state: Mapping[str, Any], shape: tuple[int, ...]) -> list[str]:
    """By shape and not by name, since a setting such as momentum can be turned on during a run."""
    return [name for name, value in state.items() if name != "step" and getattr(value, "shape", None) == shape]


def _part(tensor: Tensor, part: range) -> Tensor:
    return tensor.reshape(-1)[part.start : part.stop]
