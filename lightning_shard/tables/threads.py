"""Keeping gloo's socket threads from stalling a collective when every core is busy.

A thread that sends holds its connection's lock while it writes, and the write wakes a socket thread. If that one takes
the sender's core and then wants the lock, it spins until the scheduler's next tick, which is up to 4 ms away. Under
Linux's batch policy a thread keeps its share of the CPU, but does not take a core from another when it wakes.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def socket_threads() -> set[int]:
    """The ids of this process's gloo socket threads: one for each group. Empty where the system does not tell."""
    found = set()
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            if path.read_bytes() == b"gloo_tcp_loop\n":
                found.add(int(path.parent.name))
    return found


@contextmanager
def patient_socket_threads() -> Iterator[None]:
    """Threads that were given some other policy keep it, and a system that refuses the change is only slower."""
    if sys.platform != "linux":
        yield
        return
    changed = _change_policy(socket_threads(), os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        yield
    finally:
        _change_policy(changed & socket_threads(), os.SCHED_BATCH, os.SCHED_OTHER)


def _change_policy(threads: set[int], old: int, new: int) -> set[int]:
    changed = set()
    for thread in threads:
        with suppress(OSError):
            if os.sched_getscheduler(thread) == old:
                os.sched_setscheduler(thread, new, os.sched_param(0))
                changed.add(thread)
    return changed
