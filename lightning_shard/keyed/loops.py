"""The numba kernel's loops for keyed tables. Each gives exactly what `KeyIndex` and `hashing.py` give with torch."""

from __future__ import annotations

import numba
import numpy as np

from lightning_shard.keyed.hashing import GOLDEN, MIXERS, SEGMENTS
from lightning_shard.keyed.policy import PROTECTED
from lightning_shard.plan.placement import BUCKET
from lightning_shard.store.kernels.loops import Array, compiled, prefetch

_AHEAD = 8  # buckets


@numba.njit(inline="always")
def _mix(key: int) -> int:
    key = (key ^ (key >> 30 & (1 << 34) - 1)) * MIXERS[0]
    key = (key ^ (key >> 27 & (1 << 37) - 1)) * MIXERS[1]
    return key ^ (key >> 31 & (1 << 33) - 1)


@compiled
def find(out: Array, bucket_starts: Array, keys: Array, oldest: Array, held: Array, stamps: Array) -> None:
    """`held` and `stamps` are [buckets, BUCKET]. `oldest` has a value for each key, or one for all."""
    for index in range(len(keys)):
        soon = bucket_starts[min(index + _AHEAD, len(keys) - 1)] // BUCKET
        prefetch(held, soon)
        prefetch(stamps, soon)
        bucket = np.uint64(bucket_starts[index] // BUCKET)
        key = keys[index]
        least = oldest[index % len(oldest)]
        found = 0  # the matching slot's place in the bucket, plus one
        for place in range(BUCKET):  # a sum, which is vectorised: at most one slot matches
            found += ((held[bucket, place] == key) & (stamps[bucket, place] >= least)) * (place + 1)
        out[index] = bucket_starts[index] + found - 1 if found else -1


@compiled
def initial_rows(out: Array, places: Array, keys: Array, seeds: Array, pool: Array) -> None:
    """Write each key's row to its place in `out`."""
    columns = pool.shape[2]
    for index in range(len(keys)):
        prefetch(out, places[min(index + _AHEAD, len(keys) - 1)])
        hashed = _mix((_mix(keys[index]) + seeds[index]) * GOLDEN)
        row = np.uint64(places[index])
        for segment in range(SEGMENTS):
            pick = np.uint64((hashed >> 16 * segment) & (len(pool) - 1))
            start = segment * columns
            for column in range(min(columns, out.shape[1] - start)):
                out[row, np.uint64(start + column)] = pool[pick, segment, column]


@compiled
def assign(
    out: Array,
    bucket_starts: Array,
    totals: Array,
    oldest: Array,
    last_used: Array,
    uses: Array,
    is_lfu: bool,
    scores: Array,
) -> None:
    """`out` starts as the keys' slots. `totals` is 0 for each key that is not to be admitted, and is used up.

    `scores` is working memory for one bucket, in which each slot has `score * BUCKET + place`.
    """
    start = 0
    while start < len(bucket_starts):
        stop = start  # the keys from `start` to `stop` have one bucket
        wanting = 0  # of those, the ones that are to be admitted
        while stop < len(bucket_starts) and bucket_starts[stop] == bucket_starts[start]:
            wanting += totals[stop] > 0
            stop += 1
        soon = min(start + 2 * _AHEAD, len(bucket_starts) - 1)
        prefetch(last_used, bucket_starts[soon] // BUCKET)
        if wanting:
            bucket = np.uint64(bucket_starts[start] // BUCKET)
            least = oldest[start % len(oldest)]
            for place in range(BUCKET):
                stamp = np.int64(last_used[bucket, place])
                score = stamp
                if is_lfu:
                    score = stamp + (np.int64(uses[bucket, place]) << 31)
                scores[place] = score * (stamp >= least) * BUCKET + place
            for index in range(start, stop):
                if out[index] >= 0:
                    scores[out[index] % BUCKET] = PROTECTED * BUCKET
            for _ in range(min(wanting, BUCKET)):
                best = start
                for index in range(start, stop):
                    if totals[index] > totals[best]:
                        best = index
                victim = scores[0]
                for place in range(BUCKET):
                    victim = min(victim, scores[place])
                if victim >= PROTECTED * BUCKET:
                    break
                out[best] = bucket_starts[start] + victim % BUCKET
                totals[best] = 0
                scores[victim % BUCKET] = PROTECTED * BUCKET
        start = stop
