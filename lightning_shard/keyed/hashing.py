"""What follows from a key alone: its bucket, and its row before any training.

Note [Buckets]
A key can live only in the 32 slots of the bucket that it hashes to. Shards hold whole buckets, and nothing that happens
in one bucket depends on another, so the plan cannot change which keys a table holds.

A table that has grown keeps its earlier counts of buckets, and each count only splits the buckets of the one before. So
growth never brings keys of two buckets together, and loses none.

Checkpoints depend on these functions, so their results must never change.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_shard.plan.placement import BUCKET
from lightning_shard.tensors.arrays import offsets_of
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.grouping import SortedKeys

POINTS = 1 << 32  # that keys hash to
SEGMENTS = 4  # of an initial row
# SplitMix64's constants, as signed numbers.
GOLDEN, MIXERS = -0x61C8864680B583EB, (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)
_FEWEST_BITS = 12  # of a key's fingerprint, below which they would collide too often to be worth trying


def mix(keys: Tensor) -> Tensor:
    """A one-to-one scramble of int64 values."""
    for shift, factor in zip((30, 27), MIXERS, strict=True):
        keys = _shifted(keys, shift).bitwise_xor_(keys).mul_(factor)
    return _shifted(keys, 31).bitwise_xor_(keys)


def _shifted(values: Tensor, bits: int) -> Tensor:
    """To the right, as unsigned numbers."""
    return (values >> bits).bitwise_and_((1 << 64 - bits) - 1)


def bucket_at(point: Any, bucket_counts: Sequence[Any]) -> Any:
    """For a number or a tensor of points. It never falls as the point rises."""
    scaled = point * bucket_counts[0]
    bucket = scaled >> 32
    for before, after in pairwise(bucket_counts):
        first, stop = (bucket * after + before - 1) // before, ((bucket + 1) * after + before - 1) // before
        scaled = (scaled & POINTS - 1) * (stop - first)
        bucket = first + (scaled >> 32)
    return bucket


def first_slots(keys: Tensor, bucket_counts: Sequence[Any]) -> Tensor:
    """Of each key's bucket. A count may be a tensor with a value for each key."""
    return bucket_at(_shifted(mix(keys), 32), bucket_counts).mul_(BUCKET)


def initial_rows(pool: Tensor, keys: Tensor, seeds: Tensor | int, width: int) -> Tensor:
    """Each quarter of a row comes from a row of `pool` that the key picks, so any initialiser can serve any key.

    `pool` is [a power of two up to 65,536, SEGMENTS, columns].
    """
    hashes = mix(mix(keys).add_(seeds).mul_(GOLDEN))
    segments = torch.arange(SEGMENTS, device=keys.device)
    picks = (hashes[:, None] >> segments * 16).bitwise_and_(len(pool) - 1).mul_(SEGMENTS).add_(segments)
    rows = pool.flatten(0, 1).index_select(0, picks.flatten())
    return rows.view(len(keys), SEGMENTS * pool.shape[2])[:, :width]


class SortedPairs(SortedKeys):
    """Groups equal (bucket, key) pairs. `keys` has each group's bucket, and `raw` its key.

    Within a bucket, the order depends on the keys alone.
    """

    def __init__(self, firsts: Tensor, raw: Tensor, limit: int) -> None:
        """`firsts` has the first slot of each key's bucket, in `range(limit)`."""
        scrambled = raw * GOLDEN
        grouped = _by_fingerprint(firsts.numpy(), scrambled.numpy(), limit) if takes_cpu_path(raw) else None
        if grouped is not None:
            self._is_first, self.order = grouped[0], torch.from_numpy(grouped[1])
            self.offsets = torch.from_numpy(np.flatnonzero(self._is_first))
        else:
            by_key = scrambled.argsort()
            self._is_first, self.order = None, by_key[firsts[by_key].argsort(stable=True)]
            is_first = torch.ones_like(raw, dtype=torch.bool)
            is_first[1:] = (firsts[self.order].diff() != 0) | (raw[self.order].diff() != 0)
            self.offsets = is_first.nonzero().squeeze(1)
        self.leaders = self.order.index_select(0, self.offsets)  # one member of each group
        self.keys, self.raw = firsts.index_select(0, self.leaders), raw.index_select(0, self.leaders)


def _by_fingerprint(firsts: np.ndarray, scrambled: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray] | None:
    """One sort, of words that hold the bucket, the key's top bits and its position. None if two keys share those."""
    shift = len(firsts).bit_length()
    bits = 63 - shift - (limit // BUCKET).bit_length()
    if bits < _FEWEST_BITS:
        return None
    packed = (firsts // BUCKET << bits) + (scrambled >> 64 - bits) + (1 << bits - 1) << shift
    packed |= np.arange(len(firsts))
    packed.sort()
    order, is_first = packed & (1 << shift) - 1, np.ones(len(firsts), dtype=bool)
    packed >>= shift
    np.not_equal(packed[1:], packed[:-1], out=is_first[1:])
    ordered = scrambled.take(order, mode="clip")
    return None if ((ordered[1:] != ordered[:-1]) > is_first[1:]).any() else (is_first, order)


def ranks_in_buckets(firsts: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct buckets; for each item, which of them it is in, and its rank there by falling score.

    `firsts` ascends. Of equal scores, the earlier item ranks first.
    """
    buckets, which, sizes = firsts.unique_consecutive(return_inverse=True, return_counts=True)
    by_score = scores.argsort(descending=True, stable=True)
    order = by_score.index_select(0, SortedKeys(which.index_select(0, by_score), len(buckets)).order)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return buckets, which, places - offsets_of(sizes).index_select(0, which)
