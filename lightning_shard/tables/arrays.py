"""Tensor arithmetic shared by both ends of a round. The count of operators never depends on the count of tables."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.dlpack import to_dlpack


def repeat(values: Sequence[int], counts: Sequence[int], device: torch.device) -> Tensor:
    """Each value, as many times as its count."""
    if device.type == "cpu":
        return torch.from_numpy(np.repeat(np.array(values, dtype=np.int64), counts))
    both = torch.tensor([values, counts], dtype=torch.int64, device=device)
    return both[0].repeat_interleave(both[1], output_size=sum(counts))


# Batches mostly keep their shapes from step to step. Callers must not write to the results.
repeat_again = lru_cache(maxsize=16)(repeat)


def bag_of_each(lengths: Tensor, total: int) -> Tensor:
    """For bags of these lengths laid end to end, the bag that each item is in."""
    if lengths.device.type == "cpu":
        return torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths.numpy()))
    return torch.repeat_interleave(lengths, output_size=total)


def starts_of(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0) - lengths


def lengths_of(starts: Tensor, total: int) -> Tensor:
    return starts.diff(append=starts.new_full((1,), total))


def join(pieces: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without the copy when the pieces already lie end to end in one storage."""
    filled = [piece for piece in pieces if piece.numel()] or [pieces[0]]
    first = filled[0]
    if len(filled) == 1:
        return first
    address, storage = first.data_ptr(), first.untyped_storage()
    for piece in filled:
        if piece.data_ptr() != address or piece.dtype != first.dtype or not piece.is_contiguous():
            return torch.cat(filled)
        address += piece.nbytes
    if address > storage.data_ptr() + storage.nbytes():  # neighbours by chance, in different allocations
        return torch.cat(filled)
    return first.as_strided((sum(piece.numel() for piece in filled),), (1,)).view(-1, *first.shape[1:])


def own_storage(view: Tensor) -> Tensor:
    """The same memory, as a storage of its own that starts where the view does."""
    return torch.from_dlpack(to_dlpack(view)) if view.numel() else view.clone()


def sum_bags(rows: Tensor, indices: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sum `rows[indices] * weights` over bags. Deterministic, and twice as fast as `index_add_` on CPU."""
    if not len(indices):
        return rows.new_zeros(len(starts), rows.shape[1])
    return F.embedding_bag(indices, rows, starts, mode="sum", per_sample_weights=weights)


class Groups:
    """Equal keys, grouped by one stable sort that serves routing, expansion and the gradient sum."""

    def __init__(self, keys: Tensor, limit: int) -> None:
        """`keys` is int64, one-dimensional, and in `range(limit)`."""
        shift = len(keys).bit_length()
        if keys.device.type == "cpu" and limit.bit_length() + shift < 64:
            self.order, self.starts, self.keys = map(torch.from_numpy, _group_with_numpy(keys.numpy(), shift))
            return
        ordered, self.order = keys.sort(stable=True)
        self.keys, counts = ordered.unique_consecutive(return_counts=True)  # distinct, ascending
        self.starts = starts_of(counts)  # where each group begins in `order`

    @cached_property
    def inverse(self) -> Tensor:
        """The group of each key, in the keys' first order."""
        groups = bag_of_each(lengths_of(self.starts, len(self.order)), len(self.order))
        return torch.empty_like(self.order).scatter_(0, self.order, groups)

    def sum(
        self, rows: Tensor, sources: Tensor | None = None, weights: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """One sum a group, where key `i` contributes `rows[sources[i]] * weights[i] * scale`."""
        indices = self.order if sources is None else _take(sources, self.order)
        if scale != 1 and weights is None and rows.element_size() >= 4:  # 16 bits would bias the factor
            return sum_bags(rows, indices, self.starts, rows.new_full(indices.shape, scale))
        sums = sum_bags(rows, indices, self.starts, None if weights is None else weights.index_select(0, self.order))
        return sums if scale == 1 else sums.mul_(scale)


def _take(values: Tensor, indices: Tensor) -> Tensor:
    if values.device.type == "cpu":
        return torch.from_numpy(values.numpy().take(indices.numpy(), mode="clip"))
    return values.index_select(0, indices)


def _group_with_numpy(keys: np.ndarray, shift: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # NumPy's vectorised sort has no stable argsort, but the position can ride in the low bits.
    packed = keys << shift
    packed |= np.arange(len(keys))
    packed.sort()
    order = packed & ((1 << shift) - 1)
    packed >>= shift
    is_first = np.ones(len(keys), dtype=bool)
    np.not_equal(packed[1:], packed[:-1], out=is_first[1:])
    starts = np.flatnonzero(is_first)
    return order, starts, packed.take(starts, mode="clip")
