"""The kernel for bf16 rows in a float32 model.

Note [Half-size rows]
Only the store's rows are bf16. Lookups, gradients, optimizer state and the update itself are float32, and the updated
row is rounded up or down at random, with chances that make the mean exact. Rounding to nearest would lose every update
below 1/512 of its weight. What users write is rounded in the same way. A value that bf16 holds exactly is never
changed, so it does not matter which rows without a gradient are rounded too.

The noise is a hash of the value's row and column in the whole table, so the plan does not change it, and of a seed. The
seed is a hash of the table's name, the step, and the count of earlier roundings in that step. Without that count, a
small write that was rounded away would be rounded away again each time. Nothing in the table shows the count, since
such a write leaves no trace, so checkpoints hold it: see `store/saved_noise.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import xxhash
from torch import Tensor

from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.noise import Noise, StoreNoise
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.kernels.stock import TorchKernel, updating_in_blocks
from lightning_shard.tensors.arrays import sum_bags
from lightning_shard.tensors.scratch import gather_rows, scratch


class NoiseSeeds:
    """One table's seeds, a new one each time that it is rounded."""

    def __init__(self, name: str, read_step: Callable[[], int]) -> None:
        self._name = name
        self._read_step = read_step
        self.position = (-1, 0)  # the latest seed's step, and the count of seeds before it in that step

    def next(self) -> int:
        step = self._read_step()
        last_step, repeats = self.position
        repeats = repeats + 1 if step == last_step else 0
        self.position = (step, repeats)
        return xxhash.xxh3_64_intdigest(ascii((self._name, step, repeats)).encode()) >> 1


def round_into(target: Tensor, values: Tensor, noise: Noise) -> None:
    """Round float32 `values`, which it overwrites, into bf16 `target`. NaN and infinities stay what they are."""
    values.nan_to_num_(torch.nan, torch.inf, -torch.inf)  # adding to another NaN's bits could turn it into a number
    bits = (noise.rows[:, None] * noise.cols).bitwise_right_shift_(16).bitwise_and_(0xFFFF)
    # A bf16 is the top half of a float32, and the noise carries into it with a chance equal to the dropped fraction.
    bits.add_(values.view(torch.int32))
    target.view(torch.int16).copy_(bits.bitwise_right_shift_(16))


class HalfKernel(TorchKernel):
    """Reads bf16 rows as float32, and rounds their updates."""

    def read(
        self, weights: Tensor, slots: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        stored = gather_rows("half rows", weights, slots)
        rows = scratch("answers", stored.shape, torch.float32, stored.device).copy_(stored)
        if offsets is None:
            return rows
        every = torch.arange(len(rows), dtype=offsets.dtype, device=rows.device)
        return sum_bags(rows, every, offsets, per_sample_weights)

    def sum_and_update(
        self, rule: UpdateRule, arrays: Sequence[Tensor], origin: int, gradients: RowGradients, scale: float
    ) -> None:
        assert gradients.noise is not None
        slots, sums, places = self._sum_by_slot(gradients, origin + len(arrays[0]), scale)
        self.update_and_round(rule, arrays, slots - origin, sums, None, gradients.noise.part(places))

    def update_and_round(
        self,
        rule: UpdateRule,
        arrays: Sequence[Tensor],
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None,
        noise: StoreNoise,
    ) -> None:
        """Like `update`, for bf16 weights, with `noise` for each slot."""
        gradients = -gradients if rule.maximize else gradients.contiguous()
        noise_of = noise.hashed(gradients.shape[1])
        for part, (stored, *state) in updating_in_blocks(arrays, slots):
            weight = stored.float()
            own_squares = None if squares is None else squares[part]
            rule.apply(weight, gradients[part], *state, squares=own_squares)
            round_into(stored, weight, noise_of(part))
