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
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_shard.plan.placement import BUCKET
from lightning_shard.tensors.arrays import offsets_of
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.grouping import SortedKeys

POINTS = 1 << 32  # a key hashes to one of this many points, and each bucket has a run of them
SEGMENTS = 4  # of an initial row
# SplitMix64's constants, as signed numbers.
GOLDEN = -0x61C8864680B583EB
MIXERS = (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)
_FEWEST_BITS = 12  # of a key's fingerprint, below which they would collide too often to be worth trying

_Points = TypeVar("_Points", int, Tensor)


def mix(keys: Tensor) -> Tensor:
    """A one-to-one scramble of int64 values."""
    for shift, factor in zip((30, 27), MIXERS, strict=True):
        keys = _shifted(keys, shift).bitwise_xor_(keys).mul_(factor)
    return _shifted(keys, 31).bitwise_xor_(keys)


def _shifted(values: Tensor, bits: int) -> Tensor:
    """Shift to the right, as unsigned numbers."""
    return (values >> bits).bitwise_and_((1 << 64 - bits) - 1)


def bucket_at(point: _Points, bucket_counts: Sequence[_Points | int]) -> _Points:
    """The bucket of a point, or of each in a tensor. It never falls as the point rises."""
    # A fixed-point number: the bucket is in the high bits, and the place within the bucket in the low 32.
    scaled = point * bucket_counts[0]
    bucket = scaled >> 32
    for before, after in pairwise(bucket_counts):
        # Growth split this bucket into those from `first` to `stop`.
        first = (bucket * after + before - 1) // before
        stop = ((bucket + 1) * after + before - 1) // before
        scaled = (scaled & (POINTS - 1)) * (stop - first)
        bucket = first + (scaled >> 32)
    return bucket


def first_slots(keys: Tensor, bucket_counts: Sequence[Tensor | int]) -> Tensor:
    """The first slot of each key's bucket. A count may be a tensor with a value for each key."""
    points = _shifted(mix(keys), 32)
    return bucket_at(points, bucket_counts).mul_(BUCKET)


def initial_rows(pool: Tensor, keys: Tensor, seeds: Tensor | int, width: int) -> Tensor:
    """Each quarter of a row comes from a row of `pool` that the key picks, so any initialiser can serve any key.

    `pool` is [a power of two up to 65,536, SEGMENTS, columns].
    """
    hashes = mix(mix(keys).add_(seeds).mul_(GOLDEN))
    segments = torch.arange(SEGMENTS, device=keys.device)
    pool_rows = (hashes[:, None] >> segments * 16).bitwise_and_(len(pool) - 1)  # [keys, SEGMENTS]
    picks = pool_rows.mul_(SEGMENTS).add_(segments)
    rows = pool.flatten(0, 1).index_select(0, picks.flatten())
    return rows.view(keys.shape[0], SEGMENTS * pool.shape[2])[:, :width]


class SortedPairs(SortedKeys):
    """Groups equal (bucket, key) pairs. `keys` has each group's bucket, and `raw` its key.

    Within a bucket, the order depends on the keys alone.
    """

    def __init__(self, bucket_starts: Tensor, raw: Tensor, limit: int) -> None:
        """`bucket_starts` has the first slot of each key's bucket, in `range(limit)`."""
        scrambled = raw * GOLDEN
        grouped = _by_fingerprint(bucket_starts.numpy(), scrambled.numpy(), limit) if takes_cpu_path(raw) else None
        if grouped is not None:
            self._is_first, order = grouped
            self.order = torch.from_numpy(order)
            self.offsets = torch.from_numpy(np.flatnonzero(self._is_first))
        else:
            by_key = scrambled.argsort()
            self.order = by_key[bucket_starts[by_key].argsort(stable=True)]
            is_first = torch.ones_like(raw, dtype=torch.bool)
            is_first[1:] = (bucket_starts[self.order].diff() != 0) | (raw[self.order].diff() != 0)
            self.offsets = is_first.nonzero().squeeze(1)
        self.leaders = self.order.index_select(0, self.offsets)  # one member of each group
        self.keys = bucket_starts.index_select(0, self.leaders)
        self.raw = raw.index_select(0, self.leaders)


def _by_fingerprint(
    bucket_starts: np.ndarray, scrambled: np.ndarray, limit: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Group by one sort, of words that hold the bucket, the key's top bits and its position.

    Returns whether each place in the order begins a group, and the order. None if two keys share their top bits.
    """
    shift = len(bucket_starts).bit_length()
    bits = 63 - shift - (limit // BUCKET).bit_length()
    if bits < _FEWEST_BITS:
        return None
    fingerprints = (scrambled >> (64 - bits)) + (1 << (bits - 1))  # not negative, and in the order of `scrambled`
    packed = (((bucket_starts // BUCKET) << bits) + fingerprints) << shift
    packed |= np.arange(len(bucket_starts))
    packed.sort()
    order = packed & ((1 << shift) - 1)
    packed >>= shift
    is_first = np.ones(len(bucket_starts), dtype=bool)
    np.not_equal(packed[1:], packed[:-1], out=is_first[1:])
    ordered = scrambled.take(order, mode="clip")
    is_other_key = ordered[1:] != ordered[:-1]
    if (is_other_key & ~is_first[1:]).any():
        return None
    return is_first, order


def ranks_in_buckets(bucket_starts: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct buckets; for each item, which of them it is in, and its rank there by falling score.

    `bucket_starts` ascends. Of equal scores, the earlier item ranks first.
    """
    buckets, which, sizes = bucket_starts.unique_consecutive(return_inverse=True, return_counts=True)
    by_score = scores.argsort(descending=True, stable=True)
    by_bucket = SortedKeys(which.index_select(0, by_score), len(buckets)).order
    order = by_score.index_select(0, by_bucket)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return buckets, which, places - offsets_of(sizes).index_select(0, which)
