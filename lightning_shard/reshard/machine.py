"""How much memory and disk this process may use."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def gpu_memory(device: torch.device) -> int:
    """What other processes and the CUDA runtime leave. What this process's tensors hold is part of any plan."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def free_disk(directory: Path) -> int:
    """On the file system that `directory` is on, or will be on once it is made."""
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    return shutil.disk_usage(existing).free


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
    if not groups.exists():
        return
    for line in groups.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup version 2
            mount, name = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            yield root / mount / level / name
