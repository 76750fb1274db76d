"""Reading values from a device, and writing them to it, with few waits. See Note [Waiting for the device]."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_shard.tensors.devices import takes_cpu_path

T = TypeVar("T")
Reading = Generator[Tensor, list[int], T]  # work that pauses whenever it needs a flat int64 tensor's values


def values_of(tensor: Tensor) -> Reading[list[int]]:
    """`tolist` inside a `Reading`. On an accelerator it pauses, so that it can share a wait with others."""
    if takes_cpu_path(tensor):
        return tensor.tolist()
    return (yield tensor)


def read_together(readings: Iterable[Reading[None]]) -> None:
    """Run them in order, each up to its next pause, and then wait once for all."""
    answers: dict[Reading[None], Any] = dict.fromkeys(readings)
    while True:
        asked = {}
        for reading, answer in answers.items():
            try:
                asked[reading] = reading.send(answer)
            except StopIteration:
                continue
        if not asked:
            return
        tensors = list(asked.values())
        values = iter((torch.cat(tensors) if len(tensors) > 1 else tensors[0]).tolist())
        answers = {reading: list(islice(values, len(tensor))) for reading, tensor in asked.items()}


def upload(values: Tensor | Sequence[object], device: torch.device) -> Tensor:
    """Integers, or a tensor on the host. From ordinary memory, a copy to CUDA would wait for all earlier work."""
    if not isinstance(values, Tensor):
        values = torch.tensor(values, dtype=torch.int64, device="cpu")
    if device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


class Download:
    """Copies of tensors in pinned memory. The host goes on while they are made."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
        self._done: torch.cuda.Event | None = None
        if tensors[0].is_cuda:
            self._done = torch.cuda.current_stream(tensors[0].device).record_event()

    def result(self) -> list[Tensor]:
        """It returns at once if the host has waited for the device since the download began."""
        if self._done is not None:
            self._done.synchronize()
        return self._copies


def pinned_like(tensor: Tensor, rows: int, device: torch.device) -> Tensor:
    """Host memory for some of its rows, on their way to `device`."""
    return torch.empty(rows, *tensor.shape[1:], dtype=tensor.dtype, device="cpu", pin_memory=device.type == "cuda")
