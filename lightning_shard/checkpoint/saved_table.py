"""One table in a saved state dict, which is known only by its entries' names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_shard.checkpoint.contents import load_tensors
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.keyed.entries import CANDIDATES, SCALARS

BOOKKEEPING = ("slot_keys", "last_used", "uses", *CANDIDATES, *SCALARS)  # what a keyed table may save beside its rows


class SavedTable:
    def __init__(self, state: Mapping[str, Any], weight_key: str) -> None:
        self._state = state
        self.prefix = weight_key.removesuffix("weight")  # of the keys of its module's entries
        self.weight: Tensor | StoredTensor = state[weight_key]

    @property
    def is_keyed(self) -> bool:
        return f"{self.prefix}slot_keys" in self._state

    def bookkeeping(self) -> dict[str, Any]:
        """A keyed table's other entries, by their names in its module. Those with a value a slot stay on disk."""
        entries = {}
        for name in BOOKKEEPING:
            if self.prefix + name in self._state:
                value = self._state[self.prefix + name]
                entries[name] = load_tensors(value) if name in SCALARS else value
        return entries


def is_bookkeeping(key: str, state: Mapping[str, object]) -> bool:
    module, _, name = key.rpartition(".")
    return name in BOOKKEEPING and f"{module}.slot_keys" in state
