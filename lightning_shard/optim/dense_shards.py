"""Stepping the dense parameters that are under FSDP2."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from lightning_shard.fsdp.blocks import DenseBlocks
from lightning_shard.fsdp.sharding import successor_of
from lightning_shard.optim import known
from lightning_shard.tensors.dtensors import cut_like, from_own_rows, local_parameter, local_values


def follow_sharding(optimizer: Optimizer) -> None:
    """An optimizer that was built before `shard_dense` took effect gets the parameters that replaced its own."""
    for group in optimizer.param_groups:
        for position, parameter in enumerate(group["params"]):
            successor = successor_of(parameter)
            if successor is None:
                continue
            group["params"][position] = successor
            if parameter in optimizer.state:
                state = optimizer.state[successor] = optimizer.state.pop(parameter)
                cut_state(optimizer, successor, state)


def cut_state(optimizer: Optimizer, parameter: DTensor, state: dict[str, Any]) -> None:
    """Replace the whole arrays in a parameter's state, which may still be in a file, by DTensors."""
    shape = parameter.shape[:1] if known.dimensions(optimizer) == 1 else parameter.shape
    for name, value in state.items():
        if not isinstance(value, DTensor) and getattr(value, "shape", None) == shape:
            state[name] = cut_like(parameter, value)


@contextmanager
def stepping_shards(optimizer: Optimizer, in_blocks: Sequence[DTensor]) -> Iterator[None]:
    """A collective, around a step. A known optimizer gets this rank's rows as ordinary tensors, any other the DTensors.

    Torch's foreach and fused kernels refuse a mix of the two, and a DTensor costs more for each operator.
    """
    DenseBlocks.of(in_blocks[0]).prepare_update()
    for parameter in in_blocks:  # `load_state_dict` leaves whole arrays as they are
        cut_state(optimizer, parameter, optimizer.state.get(parameter, {}))
    if not known.is_known(optimizer):
        with implicit_replication():  # the ordinary tensors that it has are the same on all ranks
            yield
        return

    lists = [group["params"] for group in optimizer.param_groups]
    shards = {parameter: local_parameter(parameter) for parameter in in_blocks if parameter.grad is not None}
    for parameter, shard in shards.items():
        state = optimizer.state.get(parameter, {})
        optimizer.state[shard] = {name: local_values(value) for name, value in state.items()}
    for group, parameters in zip(optimizer.param_groups, lists, strict=True):
        group["params"] = [shards.get(parameter, parameter) for parameter in parameters]
    try:
        yield
    finally:
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = parameters
        for parameter, shard in shards.items():
            _keep_state(parameter, optimizer.state[parameter], optimizer.state.pop(shard))


def _keep_state(parameter: DTensor, state: dict[str, Any], stepped: dict[str, Any]) -> None:
    for name, value in stepped.items():
        if not isinstance(value, Tensor) or not value.dim():
            state[name] = value
        elif name not in state or local_values(state[name]) is not value:
            state[name] = from_own_rows(parameter, value)
