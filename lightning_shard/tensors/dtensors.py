"""Dense tensors under FSDP2: DTensors that are cut along their first dimension, over all ranks."""

from __future__ import annotations

import math
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard


@runtime_checkable
class StoredValues(Protocol):
    """A tensor that is still in a file."""

    @property
    def shape(self) -> torch.Size: ...

    def load_flat(self, part: range) -> Tensor:
        """A stretch of the flattened tensor."""


def own_span(tensor: DTensor, dim: int = 0) -> range:
    """This rank's indices along the dimension that is cut. As in `torch.chunk`, the last ranks may have none."""
    mesh = tensor.device_mesh
    length = tensor.shape[dim]
    share = math.ceil(length / mesh.size())
    start = min(share * mesh.get_local_rank(), length)
    return range(start, min(start + share, length))


def bytes_on_a_rank(tensor: Tensor, ranks: int) -> int:
    """The most that any rank holds of a tensor that is cut over so many."""
    whole = tensor.numel() * tensor.element_size()
    if ranks == 1 or not whole:
        return whole
    rows = tensor.shape[0]
    return whole // rows * math.ceil(rows / ranks)


def local_values(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, outside autograd. Any other tensor is returned as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole_values(tensor: Tensor) -> Tensor:
    """For a DTensor, a collective. It is outside autograd."""
    detached = tensor.detach()
    return detached.full_tensor() if isinstance(detached, DTensor) else detached


def local_parameter(parameter: Tensor) -> Tensor:
    """`local_values`, with this rank's part of the gradient as its `.grad`."""
    if not isinstance(parameter, DTensor):
        return parameter
    local = local_values(parameter).detach()
    if parameter.grad is not None:
        local.grad = local_values(parameter.grad)
    return local


def from_own_rows(like: DTensor, rows: Tensor) -> DTensor:
    """A tensor with as many rows as `like`, of which this rank has `rows`."""
    whole = torch.empty(like.shape[0], *rows.shape[1:], device="meta")
    return DTensor.from_local(rows, like.device_mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def read_own_rows(like: DTensor, whole: Tensor | StoredValues) -> Tensor:
    """The rows of `whole` that this rank has of `like`, which may be the longer. Nothing else is read."""
    span = own_span(like)
    span = range(whole.shape[0])[span.start : span.stop]
    if isinstance(whole, Tensor):
        return whole.detach()[span.start : span.stop]
    width = whole.shape[1:].numel()
    flat = whole.load_flat(range(span.start * width, span.stop * width))
    return flat.view(len(span), *whole.shape[1:])


def cut_like(like: DTensor, whole: Tensor | StoredValues) -> DTensor:
    """A copy of `whole` that is cut as `like` is."""
    rows = read_own_rows(like, whole)
    return from_own_rows(like, rows.to(like.device, copy=True, memory_format=torch.contiguous_format))
