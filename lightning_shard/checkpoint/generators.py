"""The states of a rank's global random-number generators, as plain values that load with `weights_only=True`."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

GENERATORS = "lightning_shard.generators"  # a checkpoint dict's key for this rank's. In a file it has a list, by rank

States = dict[str, Any]  # they can be compared with `==`


def current_states(device: torch.device) -> States:
    states = {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "python": random.getstate(),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
    }
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device).numpy().tobytes()
    return states


def set_states(states: States, device: torch.device) -> None:
    torch.set_rng_state(_as_tensor(states["torch"]))
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(_as_tensor(states["cuda"]), device)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _without_arrays(state: object) -> object:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
