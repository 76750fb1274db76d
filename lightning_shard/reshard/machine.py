"""How much memory this process may use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def gpu_memory(device: torch.device) -> int:
    """What other processes and the CUDA runtime leave. What this process's tensors hold is part of any plan."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def host_memory(root: Path = Path("/")) -> int:
    """The host's RAM, or less if a container or a job scheduler has set a limit."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """Of this process's control group and of all above it: SLURM limits the job, and runs a task some levels down."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):  # version 2 names no controller
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / mount / level / name for level in (own, *own.parents))
