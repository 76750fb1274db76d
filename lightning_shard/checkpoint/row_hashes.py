"""A 64-bit hash of every row of an array, to find the rows that have changed, by whatever means.

A row's hash is the sum of its 32-bit words, each times a random odd 64-bit key, modulo 2^64. A change to one word
always changes it. A change to several is missed with a chance of 2^(b-63) over the keys, where b is the lowest bit that
differs in any word. Each word's high half is folded into its low half first, which makes b small for changes of sign or
exponent too. Words of 64 bits would not do: two changes of sign would cancel under every key.
"""

from __future__ import annotations

import math

import numpy as np

_BLOCK_WORDS = 1 << 16  # hashed at a time, so that the temporaries stay in a core's cache


class RowHasher:
    """Hashes are comparable only if one instance made them."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng()  # not the global one, whose draws belong to the training run
        self._keys = np.empty(0, np.uint64)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """`rows` is [count, bytes a row] of uint8. Returns [count] of unsigned integers."""
        count, width = rows.shape
        if width in (1, 2, 4, 8):  # a row is its own hash
            return rows.view(f"u{width}").reshape(count).copy()
        word_bytes = math.gcd(width, 4)
        words = rows.view(f"u{word_bytes}")  # [count, words a row]
        hashes = np.zeros(count, np.uint64)
        height = max(1, _BLOCK_WORDS // words.shape[1])
        keys = self._first_keys(words.shape[1])
        for start in range(0, count, height):
            block = words[start : start + height]
            if block.itemsize == 4:
                block = block ^ (block >> np.uint32(16))
            np.einsum("rw,w->r", block.astype(np.uint64), keys, out=hashes[start : start + height])
        return hashes

    def _first_keys(self, count: int) -> np.ndarray:
        missing = count - len(self._keys)
        if missing > 0:
            more = self._generator.integers(1 << 64, size=missing, dtype=np.uint64) | np.uint64(1)
            self._keys = np.concatenate([self._keys, more])
        return self._keys[:count]
