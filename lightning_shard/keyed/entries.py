"""The entries of a keyed table's state dict, and what can be told from them without a module."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_shard.keyed.policy import History, oldest_held
from lightning_shard.keyed.settings import Settings
from lightning_shard.store.source import SavedArray, ShapedSource

HISTORY = ("clock", "bucket_counts")
SETTINGS = "settings"  # see `Settings`. Release 0.2.0 did not write it
SCALARS = (*HISTORY, SETTINGS)  # those that have no value for each slot
REQUIRED = ("weight", "slot_keys", "last_used", "uses", *HISTORY)
CANDIDATES = ("candidate_keys", "candidate_counts")  # only with `min_count` above 1
NAMES = (*REQUIRED, *CANDIDATES, SETTINGS)

Entries = Mapping[str, SavedArray]  # by those names, without the module's prefix


def history_entries(history: History) -> dict[str, Tensor]:
    return {name: torch.tensor(getattr(history, name), device="cpu") for name in HISTORY}


def read_history(entries: Entries) -> History:
    bucket_counts = tuple(_scalar_entry(entries, "bucket_counts").tolist())
    return History(bucket_counts, int(_scalar_entry(entries, "clock")))


def read_settings(entries: Entries) -> Settings | None:
    return Settings.from_entry(_scalar_entry(entries, SETTINGS)) if SETTINGS in entries else None


def _scalar_entry(entries: Entries, name: str) -> Tensor:
    entry = entries[name]
    assert isinstance(entry, Tensor)  # only the arrays with a value for each slot are left on disk
    return entry


def last_used_to_load(entries: Entries, max_idle_steps: int | None) -> SavedArray:
    """The saved `last_used`, for a table with this `max_idle_steps`.

    A forgotten key stays in its slot, and only its age says that it has gone. A longer limit would bring it back, so
    such slots are marked as empty.
    """
    last_used = entries["last_used"]
    settings = read_settings(entries)
    if settings is None:
        return last_used
    clock = read_history(entries).clock
    oldest = oldest_held(clock, settings.max_idle_steps)
    if oldest <= oldest_held(clock, max_idle_steps):
        return last_used
    if isinstance(last_used, Tensor):
        return last_used.masked_fill(last_used < oldest, 0)
    return _WithoutForgottenKeys(last_used, oldest, last_used.shape, last_used.dtype)


@dataclass(frozen=True)
class _WithoutForgottenKeys:
    """A `ShapedSource` of `last_used`, with zeros for the values below `oldest`."""

    saved: ShapedSource
    oldest: int
    shape: torch.Size
    dtype: torch.dtype

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        self.saved.read_into(target, rows, cols)
        target.masked_fill_(target < self.oldest, 0)
