"""Hidden names for saves that are under way. Each says which process owns it, so that others can clear it later."""

from __future__ import annotations

import os
import re
import socket
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import xxhash

# The checkpoint's name is left out: Lightning would take `.hpc_ckpt_3.ckpt.partial` for checkpoint 3.
_PATTERN = re.compile(r"\.lightning-shard-(?P<host>\w+)-(?P<process>\d+)-(?P<token>\w+)\.partial")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_PID_NAMESPACE = Path("/proc/self/ns/pid")


def new_name() -> str:
    """A name that was never used, so that no NFS client has cached a lookup of it."""
    return f".lightning-shard-{_host_id()}-{os.getpid()}-{uuid.uuid4().hex[:12]}.partial"


def beside(path: Path) -> Path:
    """A new name in the same folder, from which a rename to `path` is atomic."""
    return path.with_name(new_name())


def is_staging(name: str) -> bool:
    return _PATTERN.fullmatch(name) is not None


def token_of(name: str) -> str:
    """The random part of the name. The same save's data files have it in their names too."""
    return _parse(name)["token"]


def has_lost_its_process(name: str) -> bool:
    """Only the host and container that ran the process can tell. Anywhere else the answer is False."""
    fields = _parse(name)
    return fields["host"] == _host_id() and not psutil.pid_exists(int(fields["process"]))


def _parse(name: str) -> re.Match[str]:
    fields = _PATTERN.fullmatch(name)
    assert fields is not None
    return fields


def _host_id() -> str:
    """Equal only for processes that see each other's process ids. The host's name alone does not show that."""
    marks = [socket.gethostname()]
    with suppress(OSError):  # only Linux has these
        marks.append(_BOOT_ID.read_text())
    with suppress(OSError):
        marks.append(str(_PID_NAMESPACE.stat().st_ino))
    return xxhash.xxh3_64_hexdigest(" ".join(marks).encode())
