"""A keyed table's rules for admission and eviction, and the part of its state that is the same on every rank."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_shard.plan.placement import BUCKET

MOST_COUNT = 255  # counts of uses and of sightings stop here
RECENT_STEPS = 32  # evicting a key that was used within this many steps shows that the table is too small
PROTECTED = 1 << 50  # a score above every key's, for slots that may not be evicted
# A warning is due once this share of the new keys, and at least this many, evict a recent key or find no room.
_CROWDED_SHARE = 0.1
_CROWDED_COUNT = 8


@dataclass(frozen=True)
class Policy:
    """Tables that agree in it can share an index."""

    min_count: int
    eviction: str
    max_idle_steps: int | None

    @property
    def layout(self) -> dict[str, torch.dtype]:
        """The bookkeeping: arrays with one value a slot, by their names in a state dict. They start at zero."""
        layout = {"slot_keys": torch.int64, "last_used": torch.int32, "uses": torch.uint8}
        if self.min_count > 1:
            layout |= {"candidate_keys": torch.int64, "candidate_counts": torch.uint8}
        return layout

    def oldest(self, clock: int) -> int:
        """The least `last_used` of a slot that holds a key."""
        return oldest_held(clock, self.max_idle_steps)

    def score(self, last_used: Tensor, uses: Tensor) -> Tensor:
        """Above 0 and below 2**39. The key with the lowest score is evicted first."""
        if self.eviction == "lfu":
            return last_used.long() + (uses.long() << 31)
        return last_used.long()


def oldest_held(clock: int, max_idle_steps: int | None) -> int:
    """The least `last_used` of a slot that holds a key. Idle keys are forgotten by this test, with no sweep."""
    return 1 if max_idle_steps is None else max(1, clock - max_idle_steps)


class History:
    """What has happened to a table. Pickled modules hold this class and `Policy`, so their names must stay."""

    def __init__(self, bucket_counts: tuple[int, ...], clock: int = 0) -> None:
        self.bucket_counts = bucket_counts  # see Note [Buckets]
        # The clock says which slots hold keys. So an exported graph or a process that shares the slots must share it
        # too, and it is a tensor, always on CPU, that is written in place.
        self.clock_tensor = torch.from_numpy(np.array(clock, np.int64))
        self.tally: Counter[str] = Counter()  # events on this rank, since it was last read
        self.has_warned = False
        self.edits = 0  # calls of `set_items`

    def __getstate__(self) -> dict[str, Any]:
        """`torch.multiprocessing` shares every tensor that it pickles, and spawned ranks must each count alone."""
        state = vars(self) | {"clock": self.clock}
        if not self.clock_tensor.is_shared():
            del state["clock_tensor"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "clock_tensor" in state and not state["clock_tensor"].is_cpu:  # `map_location` has moved it
            del state["clock_tensor"]
        defaults = History(state["bucket_counts"], state.pop("clock"))  # release 0.2.0 pickled no `edits`
        vars(self).update(vars(defaults) | state)

    def unshare_clock(self) -> None:
        """For a table that gets other slots. Whoever shares the earlier ones keeps their clock."""
        self.clock_tensor = self.clock_tensor.clone()

    @property
    def clock(self) -> int:
        """The optimizer steps that have trained the table."""
        return int(self.clock_tensor.numpy())

    @clock.setter
    def clock(self, value: int) -> None:
        self.clock_tensor.numpy()[()] = value  # unlike `fill_`, also if it was made in inference mode

    @property
    def version(self) -> int:
        """It changes whenever keys may have moved."""
        return self.clock + self.edits

    def note_edit(self) -> None:
        """Before `set_items` writes. A slot is empty at time 0, so that counts as the first step."""
        self.edits += 1
        self.clock = max(self.clock, 1)

    @property
    def capacity(self) -> int:
        return self.bucket_counts[-1] * BUCKET

    def crowding_warning(self, name: str, events: Counter[str]) -> str | None:
        """The warning to give, once, if `events` show that the table is too small."""
        lost = events["early_evictions"] + events["rejections"]
        new = events["admissions"] + events["rejections"]
        if self.has_warned or lost < max(_CROWDED_SHARE * new, _CROWDED_COUNT):
            return None
        self.has_warned = True
        return (
            f"{name} is too small for its keys. Of {new:,} new ones, {events['early_evictions']:,} evicted a key that "
            f"was admitted or used in the last {RECENT_STEPS} steps, and {events['rejections']:,} found no room. "
            f"Raise its `capacity` from {self.capacity:,}, or raise `min_count`."
        )
