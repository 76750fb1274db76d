"""The entry of a keyed table's state dict that says how to read the others.

It is one int64 vector, since every file format holds a tensor, and casting a state dict's floats leaves it alone:
`seed`, `max_idle_steps` or 0, and then the bits of some float64 values that describe `init`.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_SAMPLES = 12
_TOLERANCE = 1e-4  # of the largest value. Processors round the same draw differently, so a hash would not do


@dataclass(frozen=True, eq=False)
class Settings:
    seed: int
    max_idle_steps: int | None
    init: np.ndarray  # from `describe_init`

    @classmethod
    def from_entry(cls, entry: Tensor) -> Settings:
        seed, max_idle_steps, *bits = entry.tolist()
        return cls(seed, max_idle_steps or None, np.array(bits, np.int64).view(np.float64))

    def to_entry(self) -> Tensor:
        bits = self.init.view(np.int64).tolist()
        return torch.tensor([self.seed, self.max_idle_steps or 0, *bits], dtype=torch.int64, device="cpu")

    def check_initial_rows(self, saved: Settings, label: str, key: str) -> None:
        """Raise unless a key that is not held reads the row that it read in the saved table. `key` is the entry's."""
        tolerance = _TOLERANCE * np.abs(saved.init).max()
        if saved.seed != self.seed:
            difference, fix = f"has seed={self.seed} and was saved with seed={saved.seed}", f"seed={saved.seed}"
        elif not np.allclose(self.init, saved.init, rtol=0, atol=tolerance):
            difference, fix = "was saved with another `init`", "that `init`"
        else:
            return
        raise ValueError(
            f"{label} {difference}, so keys that it does not hold would read other rows. Build it with {fix}. To "
            f"change those rows on purpose, delete '{key}' from the state dict, as in `on_load_checkpoint`."
        )


def describe_init(pool: Tensor) -> np.ndarray:
    """Some of the values that initial rows are made of, and statistics that depend on all of them."""
    values = pool.numpy().reshape(-1)
    places = np.linspace(0, len(values) - 1, _SAMPLES, dtype=np.int64)
    return np.array([*values[places], values.min(), values.max(), values.mean(), values.std()])
