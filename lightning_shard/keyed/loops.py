"""The numba kernel's loops for keyed tables. Each gives exactly what `KeyIndex` and `hashing.py` give with torch."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from lightning_shard.keyed.hashing import GOLDEN, MIXERS, SEGMENTS
from lightning_shard.plan.placement import BUCKET
from lightning_shard.store.kernels.loops import Array, compiled, prefetch

_AHEAD = 8  # buckets
_PROTECTED = 1 << 50


@numba.njit(inline="always")
def _mix(key: Any) -> Any:
    key = (key ^ (key >> 30 & (1 << 34) - 1)) * MIXERS[0]
    key = (key ^ (key >> 27 & (1 << 37) - 1)) * MIXERS[1]
    return key ^ (key >> 31 & (1 << 33) - 1)


@compiled
def find(out: Array, firsts: Array, keys: Array, oldest: Array, held: Array, stamps: Array) -> None:
    """`held` and `stamps` are [buckets, BUCKET]. `oldest` has a value for each key, or one for all."""
    for index in range(len(keys)):
        soon = firsts[min(index + _AHEAD, len(keys) - 1)] // BUCKET
        prefetch(held, soon)
        prefetch(stamps, soon)
        bucket, key, least, found = np.uint64(firsts[index] // BUCKET), keys[index], oldest[index % len(oldest)], 0
        for place in range(BUCKET):  # a sum, which is vectorised: at most one slot matches
            found += ((held[bucket, place] == key) & (stamps[bucket, place] >= least)) * (place + 1)
        out[index] = firsts[index] + found - 1 if found else -1


@compiled
def initial_rows(out: Array, places: Array, keys: Array, seeds: Array, pool: Array) -> None:
    """Write each key's row to its place in `out`."""
    columns = pool.shape[2]
    for index in range(len(keys)):
        prefetch(out, places[min(index + _AHEAD, len(keys) - 1)])
        hashed, row = _mix((_mix(keys[index]) + seeds[index]) * GOLDEN), np.uint64(places[index])
        for segment in range(SEGMENTS):
            pick, start = np.uint64(hashed >> 16 * segment & len(pool) - 1), segment * columns
            for column in range(min(columns, out.shape[1] - start)):
                out[row, np.uint64(start + column)] = pool[pick, segment, column]


@compiled
def assign(
    out: Array, firsts: Array, totals: Array, oldest: Array, last_used: Array, uses: Array, is_lfu: bool, worth: Array
) -> None:
    """`out` starts as the keys' slots. `totals` is 0 for each key that is not to be admitted, and is used up."""
    start = 0
    while start < len(firsts):
        stop, wanting = start, 0
        while stop < len(firsts) and firsts[stop] == firsts[start]:
            wanting += totals[stop] > 0
            stop += 1
        soon = min(start + 2 * _AHEAD, len(firsts) - 1)
        prefetch(last_used, firsts[soon] // BUCKET)
        if wanting:
            bucket, least = np.uint64(firsts[start] // BUCKET), oldest[start % len(oldest)]
            for place in range(BUCKET):
                stamp = np.int64(last_used[bucket, place])
                value = stamp + (np.int64(uses[bucket, place]) << 31) if is_lfu else stamp
                worth[place] = value * (stamp >= least) * BUCKET + place
            for index in range(start, stop):
                if out[index] >= 0:
                    worth[out[index] % BUCKET] = _PROTECTED * BUCKET
            for _ in range(min(wanting, BUCKET)):
                best, victim = start, worth[0]
                for index in range(start, stop):
                    best = index if totals[index] > totals[best] else best
                for place in range(BUCKET):
                    victim = min(victim, worth[place])
                if victim >= _PROTECTED * BUCKET:
                    break
                out[best], totals[best] = firsts[start] + victim % BUCKET, 0
                worth[victim % BUCKET] = _PROTECTED * BUCKET
        start = stop
