"""The record of a store's memory that the user can reach directly.

Note [Shards are lent under storages of their own]
A tensor from `local_shards()`, or on one rank an array from `numpy()`, leads straight to a store's memory, and the user
may keep it. A forked loader worker must then get that memory: see Note [Loader workers get no tables]. The package has
many references to the same memory, so its use count says nothing. It is therefore handed out under a new storage
object, which lives exactly as long as any tensor or array that was made from it.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor, UntypedStorage

from lightning_shard.tensors.arrays import own_storage

_lent: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()


def can_lend(value: object) -> bool:
    """Only dense host memory is ever kept from a worker."""
    if type(value) is not Tensor or value.layout != torch.strided:
        return False
    return value.is_cpu and value.numel() > 0 and not value.requires_grad


def lend(array: Tensor) -> Tensor:
    """The same memory, for the user."""
    if not can_lend(array):
        return array
    with torch.inference_mode(False):
        lent = own_storage(array)
    record(lent)
    return lent


def record(tensor: Tensor) -> None:
    """`lend`, for a tensor that has a storage of its own already."""
    if tensor.is_cpu:
        storage = tensor.untyped_storage()
        _lent[id(storage)] = storage


def lent_storages() -> list[UntypedStorage]:
    """Those that are still in use."""
    storages = [reference() for reference in _lent.valuerefs()]  # a copy, since another thread may add one
    return [storage for storage in storages if storage is not None]
