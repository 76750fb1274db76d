"""The entry of a keyed table's state dict that says how to read the others.

It is one int64 vector, since every file format holds a tensor, and casting a state dict's floats leaves it alone:

    0        `seed`
    1        `max_idle_steps`, or 0
    2 to 17  the bits of the float64 values that `describe_init` gives
    18, 19   whether there is a `padding_key`, and that key. Some files end before these
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_SAMPLES = 12
_INIT = slice(2, 18)
_TOLERANCE = 1e-4  # of the largest value. Processors round the same draw differently, so a hash would not do
_OTHER_INITIAL_ROWS = "keys that it does not hold would read other rows"


@dataclass(frozen=True, eq=False)
class Settings:
    seed: int
    max_idle_steps: int | None
    init: np.ndarray  # from `describe_init`
    padding_key: int | None = None
    records_padding_key: bool = True

    @classmethod
    def from_entry(cls, entry: Tensor) -> Settings:
        numbers = entry.tolist()
        seed = numbers[0]
        max_idle_steps = numbers[1] or None
        init = np.array(numbers[_INIT], np.int64).view(np.float64)
        if len(numbers) == _INIT.stop:
            return cls(seed, max_idle_steps, init, records_padding_key=False)
        has_padding_key, padding_key = numbers[_INIT.stop :]
        return cls(seed, max_idle_steps, init, padding_key if has_padding_key else None)

    def to_entry(self) -> Tensor:
        numbers = [self.seed, self.max_idle_steps or 0, *self.init.view(np.int64).tolist()]
        if self.records_padding_key:
            numbers += [int(self.padding_key is not None), self.padding_key or 0]
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")

    def check_initial_rows(self, saved: Settings, label: str, key: str) -> None:
        """Raise unless a key that is not held reads the row that it read in the saved table. `key` is the entry's."""
        tolerance = _TOLERANCE * np.abs(saved.init).max()
        if saved.seed != self.seed:
            problem = f"has seed={self.seed} and was saved with seed={saved.seed}, so {_OTHER_INITIAL_ROWS}"
            fix = f"seed={saved.seed}"
        elif not np.allclose(self.init, saved.init, rtol=0, atol=tolerance):
            problem = f"was saved with another `init`, so {_OTHER_INITIAL_ROWS}"
            fix = "that `init`"
        elif saved.records_padding_key and saved.padding_key != self.padding_key:
            fix = f"padding_key={saved.padding_key}"
            problem = f"has padding_key={self.padding_key} and was saved with {fix}, so other keys would read as zeros"
        else:
            return
        raise ValueError(
            f"{label} {problem}. Build it with {fix}. To change those rows on purpose, delete '{key}' from the state "
            "dict, as in `on_load_checkpoint`."
        )


def describe_init(pool: Tensor) -> np.ndarray:
    """Some of the values that initial rows are made of, and statistics that depend on all of them."""
    values = pool.numpy().reshape(-1)
    places = np.linspace(0, len(values) - 1, _SAMPLES, dtype=np.int64)
    return np.array([*values[places], values.min(), values.max(), values.mean(), values.std()])
