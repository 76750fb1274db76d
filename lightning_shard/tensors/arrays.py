"""Tensor arithmetic for routing and summing. The count of operators never depends on the count of tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.waits import upload

_MAXIMUM = 2  # as a mode of `torch.embedding_bag`


def repeat(values: Sequence[int], counts: Sequence[int], device: torch.device) -> Tensor:
    """Each value, as many times as its count."""
    if takes_cpu_path(device):
        return torch.from_numpy(np.array(values, dtype=np.int64).repeat(counts))
    both = upload([values, counts], device)
    return both[0].repeat_interleave(both[1], output_size=sum(counts))


Result = TypeVar("Result")
_cache_clearers: list[Callable[[], None]] = []


def cache_tensors(function: Callable[..., Result]) -> Callable[..., Result]:
    """For index tensors that follow from a batch's shapes, which mostly repeat. Callers must not write to them."""
    cached = lru_cache(maxsize=32)(function)
    _cache_clearers.append(cached.cache_clear)
    return cached


def clear_tensor_caches() -> None:
    """Their tensors would hold device memory after the Trainer has returned."""
    for clear in _cache_clearers:
        clear()


repeat_again = cache_tensors(repeat)  # `repeat` with a cache. Its arguments must be tuples


def upload_once(values: Sequence[int], device: torch.device) -> Tensor:
    """A read-only tensor of values that are the same in every step."""
    return repeat_again(tuple(values), (1,) * len(values), device)


def bag_of_each(lengths: Tensor, total: int) -> Tensor:
    """For bags of these lengths laid end to end, the bag that each item is in."""
    if takes_cpu_path(lengths):
        return torch.from_numpy(np.arange(lengths.numel()).repeat(lengths.numpy()))
    return torch.repeat_interleave(lengths, output_size=total)


def cast(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`Tensor.to`, at a fraction of its cost when there is nothing to do."""
    if dtype in (None, tensor.dtype) and tensor.device == device:
        return tensor
    return tensor.to(device, dtype)


def where_true(mask: Tensor, count: int | None = None) -> Tensor:
    """The positions in a flat mask. Given their `count`, it does not wait for the device."""
    if takes_cpu_path(mask):
        return torch.from_numpy(np.flatnonzero(mask.numpy()))
    if count is None:
        return mask.nonzero().squeeze(1)
    return torch.searchsorted(mask.cumsum(0), torch.arange(1, count + 1, device=mask.device))


def count_each(values: Tensor, limit: int) -> Tensor:
    """`bincount`, without its wait for the device."""
    if takes_cpu_path(values):
        return torch.bincount(values, minlength=limit)
    return values.new_zeros(limit).index_add_(0, values, torch.ones_like(values))


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each bag begins, for bags of these lengths laid end to end."""
    return lengths.cumsum(0).sub_(lengths)


def lengths_of(offsets: Tensor, total: int) -> Tensor:
    """The inverse of `offsets_of`. The last bag ends at `total`."""
    return offsets.diff(append=offsets.new_full((1,), total))


def counts_between(ordered: Tensor, edges: Tensor) -> list[int]:
    """How many of the ascending values lie from each edge up to the next."""
    if takes_cpu_path(edges):
        places = ordered.numpy().searchsorted(edges.numpy()).tolist()
    else:
        places = torch.searchsorted(ordered, edges).tolist()
    return np.diff(places).tolist()


def constant(value: float, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """A tensor of any size that occupies one element."""
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


def cut(whole: Tensor, rows: range, cols: range) -> Tensor:
    """A rectangle of a table, or some rows of an array with one value a row."""
    band = whole[rows.start : rows.stop]
    return band if whole.dim() == 1 else band[:, cols.start : cols.stop]


def join(pieces: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without the copy when the pieces already lie end to end in one storage."""
    whole = as_one(pieces)
    return torch.cat([piece for piece in pieces if piece.numel()]) if whole is None else whole


def as_one(pieces: Sequence[Tensor]) -> Tensor | None:
    """One view of all the pieces, if they lie end to end in one storage."""
    filled = [piece for piece in pieces if piece.numel()] or [pieces[0]]
    first = filled[0]
    if len(filled) == 1:
        return first
    start = address = first.data_ptr()
    for piece in filled:
        if piece.data_ptr() != address or piece.dtype != first.dtype or not piece.is_contiguous():
            return None
        address += piece.nbytes
    storage = first.untyped_storage()
    if address > storage.data_ptr() + storage.nbytes():  # neighbours by chance, in different allocations
        return None
    flat = first.as_strided(((address - start) // first.itemsize,), (1,))
    return flat if first.ndim == 1 else flat.view(-1, *first.shape[1:])


def own_storage(view: Tensor) -> Tensor:
    """The same memory, as a storage of its own that begins where the view does."""
    return torch.from_dlpack(to_dlpack(view)) if view.numel() else view.clone()


def sum_bags(rows: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sum `rows[indices] * weights` over bags. Deterministic, and twice as fast as `index_add_` on CPU."""
    if not indices.numel():
        return rows.new_zeros(len(offsets), rows.shape[1])
    return torch.embedding_bag(rows, indices, offsets, per_sample_weights=weights)[0]


def max_of_bags(rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """For bags of rows laid end to end: each column's maximum (0 in an empty bag), and its row's place in the bag."""
    if not rows.numel():
        return rows.new_zeros(len(offsets), rows.shape[1]), offsets.new_zeros(len(offsets), rows.shape[1])
    every = torch.arange(len(rows), device=rows.device)
    maxima, _, _, winners = torch.embedding_bag(rows, every, offsets, mode=_MAXIMUM)
    return maxima, winners - offsets[:, None]
