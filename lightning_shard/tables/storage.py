"""Memory for shards and their optimizer state: on the device, in host RAM, or in mapped files."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from lightning_shard.tables.devices import takes_cpu_path

_HUGE_PAGE = 2 << 20


def allocate(shape: Sequence[int], dtype: torch.dtype, storage: str, device: torch.device, directory: Path) -> Tensor:
    """An uninitialised tensor."""
    nbytes = math.prod(shape) * dtype.itemsize
    device = device if storage == "device" else torch.device("cpu")
    if storage == "disk" and nbytes:
        memory = _map_file(nbytes, directory)
    elif (storage == "host" or takes_cpu_path(device)) and nbytes >= 8 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Rows are read at random, so with small pages nearly every one misses the TLB.
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    else:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _map_file(nbytes: int, directory: Path) -> mmap.mmap:
    # The file has no name, so it goes when its last tensor does, even if the process is killed.
    try:
        with tempfile.TemporaryFile(dir=directory, prefix="lightning-shard-") as file:
            file.truncate(nbytes)
            if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a SIGBUS in some later step
                os.posix_fallocate(file.fileno(), 0, nbytes)
            return mmap.mmap(file.fileno(), nbytes)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot reserve {nbytes:,} bytes under {directory} for storage='disk': {error.strerror}. "
            "Free some space, or point the strategy's `storage_dir` at a larger disk.",
        ) from error
