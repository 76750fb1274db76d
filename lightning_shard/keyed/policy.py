"""A keyed table's settings, and the part of its state that is the same on every rank."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_shard.plan.placement import BUCKET

MOST_COUNT = 255  # at which counts stop
SOON = 32  # steps: a key that is evicted after fewer idle ones shows that the table is too small
_CROWDED = 0.1  # the share of new keys that push out such a key, or find no room, from which that is said


@dataclass(frozen=True)
class Policy:
    """Tables that agree in it can share an index."""

    min_count: int
    eviction: str
    max_idle_steps: int | None

    @property
    def layout(self) -> dict[str, torch.dtype]:
        """The bookkeeping: arrays with one value a slot, by their names in a state dict. They start at zero."""
        held = {"slot_keys": torch.int64, "last_used": torch.int32, "uses": torch.uint8}
        return held | ({"candidate_keys": torch.int64, "candidate_counts": torch.uint8} if self.min_count > 1 else {})

    @property
    def bytes_a_slot(self) -> int:
        return sum(dtype.itemsize for dtype in self.layout.values())

    def oldest(self, clock: int) -> int:
        """The least `last_used` of a slot that holds a key. Idle keys are forgotten by this test, with no sweep."""
        return 1 if self.max_idle_steps is None else max(1, clock - self.max_idle_steps)

    def worth(self, last_used: Any, uses: Any) -> Any:
        """Above 0 and below 2**39. The key of least worth is evicted first."""
        return last_used.long() + (uses.long() << 31) if self.eviction == "lfu" else last_used.long()


@dataclass
class History:
    bucket_counts: tuple[int, ...]  # see Note [Buckets]
    clock: int = 0  # the optimizer steps that have trained the table
    tally: Counter[str] = field(default_factory=Counter)  # on this rank, since it was last read
    has_warned: bool = False

    @property
    def capacity(self) -> int:
        return self.bucket_counts[-1] * BUCKET

    def crowding(self, name: str, tally: Counter[str]) -> str | None:
        """The warning to give, once, if `tally` shows that the table is too small."""
        lost, new = tally["early_evictions"] + tally["rejections"], tally["admissions"] + tally["rejections"]
        if self.has_warned or lost < max(_CROWDED * new, 8):
            return None
        self.has_warned = True
        return (
            f"{name} is too small for its keys. Of {new:,} new ones, {tally['early_evictions']:,} evicted a key that "
            f"was admitted or used in the last {SOON} steps, and {tally['rejections']:,} found no room. Raise its "
            f"`capacity` from {self.capacity:,}, or raise `min_count`."
        )
