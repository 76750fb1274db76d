"""The noise that rounds bf16 rows at random. See Note [Half-size rows]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.plan.placement import Shard
from lightning_shard.tensors.waits import upload

HASH_FACTORS = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)  # SplitMix64's, as signed numbers


def _hash(numbers: Tensor, seed: int | Tensor) -> Tensor:
    """Hash int64 values to int32."""
    bits = (numbers * HASH_FACTORS[0]).add_(seed)
    for factor in HASH_FACTORS[1:]:
        high_half = (bits >> 32).bitwise_and_(0xFFFFFFFF)
        bits.bitwise_xor_(high_half).mul_(factor)
    return bits.bitwise_right_shift_(32).int()


class Noise(NamedTuple):
    """The noise for a rectangle of values. The top 16 bits of a row's hash times a column's odd factor are uniform."""

    rows: Tensor  # int32 [rows]
    cols: Tensor  # int32 [cols], or [rows, cols] for rows of several tables

    @staticmethod
    def of(seed: int, rows: Tensor, cols: range) -> Noise:
        """`rows` and `cols` count from the whole table's corner."""
        factors = _hash(torch.arange(cols.start, cols.stop, device=rows.device), ~seed).bitwise_or_(1)
        return Noise(_hash(rows, seed), factors)

    def part(self, rows: slice) -> Noise:
        return Noise(self.rows[rows], self.cols)


class StoreNoise(NamedTuple):
    """The noise for slots of a store, which may belong to several tables. The kernel does the hashing."""

    tables: Tensor  # [4, tables]: each shard's first slot, what turns a slot into a row, its first column, its seed
    slots: Tensor  # from the start of the store, also where the kernel works on a cache

    @staticmethod
    def of(tables: Sequence[tuple[int, Shard, int]], slots: Tensor) -> StoreNoise:
        """`tables` has, in slot order, each one's first slot, shard and seed."""
        fields = [(start, shard.rows.start - start, shard.cols.start, seed) for start, shard, seed in tables]
        return StoreNoise(upload(list(zip(*fields, strict=True)), slots.device), slots)

    def part(self, places: slice | Tensor) -> StoreNoise:
        return StoreNoise(self.tables, self.slots[places])

    def hashed(self, width: int) -> Callable[[slice], Noise]:
        """A function that gives the noise for a stretch of the slots."""
        starts, shifts, first_cols, seeds = self.tables
        table_of_slot = torch.bucketize(self.slots, starts[1:], right=True)
        rows = _hash(self.slots + shifts[table_of_slot], seeds[table_of_slot])
        cols = first_cols[:, None] + torch.arange(width, device=rows.device)
        factors = _hash(cols, ~seeds[:, None]).bitwise_or_(1)  # [tables, width]
        if len(factors) == 1:
            return Noise(rows, factors[0]).part
        return lambda part: Noise(rows[part], factors.index_select(0, table_of_slot[part]))
