"""Patches of torch for code that takes a block's parameter for an ordinary tensor.

Unpatched, each such use gives a wrong value, drops a write or hangs. They stay from the first block on, and apply to
every DTensor while some model has blocks.
"""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard

from lightning_shard import compat
from lightning_shard.comm.channel import Channel
from lightning_shard.fsdp.calls import UNWRITTEN_VERSION
from lightning_shard.fsdp.collectives import gather_whole
from lightning_shard.fsdp.internals import call_before_redistributing, replace_operators
from lightning_shard.tensors.dtensors import local_values, whole_values
from lightning_shard.tensors.wrappers import DataProperty

Channels = Callable[[], list[Channel]]  # of the models that have blocks on several ranks

_BY_ROWS = (Shard(0),)
_LEAVE_OUT = "list the blocks in `shard_dense=[...]` and leave its module out"


@cache
def install(channels: Channels) -> None:
    replace_operators(partial(_read_number, channels), _are_equal)
    call_before_redistributing(partial(_announce, channels))
    _guard_pickling(channels)
    _guard_data(channels)


def _running(channels: Channels) -> Channel | None:
    return next((channel for channel in channels() if not channel.is_standby), None)


def _read_number(channels: Channels, tensor: DTensor) -> object:
    """For `weight.norm().item()` and the like, torch would return this rank's part of the sum."""
    if not channels() or all(placement.is_replicate() for placement in tensor.placements):
        return local_values(tensor).item()
    channel = _running(channels)
    if channel is None:
        raise RuntimeError(
            "Each rank has only a part of this number. It comes from parameters under FSDP2: call `.full_tensor()` on "
            "every rank, or `unshard()` first."
        )
    return gather_whole(channel, tensor, "a number that was computed from parameters under FSDP2").item()


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Torch's refuses an ordinary tensor. Lightning's `BaseFinetuning` compares all pairs of parameters."""
    if first.shape != second.shape:
        return False
    if isinstance(first, DTensor) and isinstance(second, DTensor) and first.placements == second.placements == _BY_ROWS:
        differs = (local_values(first) != local_values(second)).any().float()
        return not DTensor.from_local(differs, first.device_mesh, [Partial()]).full_tensor()
    return torch.equal(whole_values(first), whole_values(second))


def _announce(channels: Channels, is_for_view: bool) -> None:
    """Before torch gathers or sums a DTensor, which one rank alone would wait for."""
    if is_for_view and channels():
        raise RuntimeError(
            "Under FSDP2 each rank has some rows of this tensor, so indexing them gives a copy, and a write to that "
            "would be lost. To read rows, call `.full_tensor()` first, on every rank. To write them, "
            f"{_LEAVE_OUT}."
        )
    channel = _running(channels)
    if channel is not None and not compat.in_backward():
        channel.exchange_headers("a computation on the whole of a tensor under FSDP2")


def _guard_pickling(channels: Channels) -> None:
    stock = DTensor.__reduce_ex__

    def reduce(tensor: DTensor, protocol: Any) -> Any:
        if channels() and not all(placement.is_replicate() for placement in tensor.placements):
            raise pickle.PicklingError(
                "Under FSDP2 each rank has a part of this tensor, so the file would lack the rest. Save a checkpoint, "
                "or what `strategy.full_state_dict()` returns, which every rank must call."
            )
        return stock(tensor, protocol)

    DTensor.__reduce_ex__ = reduce  # type: ignore[method-assign, assignment]


def _guard_data(channels: Channels) -> None:
    stock = inspect.getattr_static(Tensor, "data")

    # Compiled, each would become a use of `data`, and so call itself.
    @torch.compiler.disable
    def get(tensor: Tensor) -> Tensor:
        if hasattr(tensor, UNWRITTEN_VERSION):
            setattr(tensor, UNWRITTEN_VERSION, None)  # a write through `data` leaves the version as it is
        return stock.__get__(tensor)

    @torch.compiler.disable
    def assign(tensor: Tensor, value: Tensor) -> None:
        is_guarded = hasattr(tensor, UNWRITTEN_VERSION) or (isinstance(tensor, DTensor) and channels())
        # `tensor.data += x` assigns too.
        if is_guarded and local_values(tensor).data_ptr() != local_values(value).data_ptr():
            raise RuntimeError(
                "Under FSDP2, assigning to `.data` would not change this tensor. Write in place, as with "
                f"`.data.copy_(...)`, or {_LEAVE_OUT}."
            )
        stock.__set__(tensor, value)

    Tensor.data = DataProperty(get, assign)  # type: ignore[assignment]
