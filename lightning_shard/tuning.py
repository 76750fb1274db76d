"""Settings of the whole process that speed up CPU steps on Linux. `tune_process=False` turns them all off."""

from __future__ import annotations

import ctypes
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import numpy as np

# In seconds:
_LONGEST_POLL = 0.003
_LONGEST_ABSENCE = 0.0015  # from the core while polling; more means that other processes want it
_PAUSE = 0.1  # in polling, after that


class _Work(Protocol):
    """A collective that has been started."""

    def is_completed(self) -> bool: ...

    def wait(self) -> object: ...


class Poller:
    """Waits for a gloo collective by polling it, yielding the core between polls, and after 3 ms by sleeping.

    Most waits are short, and a core that has gone idle is slow to wake for each of the threads that a message passes.
    But a thread that yields to a busy process is back later than one that sleeps, so a crowded machine is not polled.
    """

    def __init__(self, polls: bool = True) -> None:
        self._yield_core = None
        if polls and sys.platform == "linux":
            # Through ctypes, which lets go of the interpreter lock. `os.sched_yield` keeps it in Python 3.11.
            self._yield_core = ctypes.CDLL(None).sched_yield
        self._paused_until = 0.0

    def wait(self, work: _Work) -> None:
        try:
            self.poll(work)
        finally:  # even if a signal's handler raises, gloo must be done with the memory
            work.wait()

    def poll(self, work: _Work) -> None:
        start = now = time.monotonic()
        if self._yield_core is None or start < self._paused_until or work.is_completed():
            return
        cpu_time_before = time.process_time()
        while now - start < _LONGEST_POLL and not work.is_completed():
            self._yield_core()
            now = time.monotonic()
        on_the_core = time.process_time() - cpu_time_before
        if now - start - on_the_core > _LONGEST_ABSENCE:
            self._paused_until = now + _PAUSE


def socket_threads() -> set[int]:
    """The ids of this process's gloo socket threads: one for each group. Empty where the system does not tell."""
    found = set()
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            if path.read_bytes() == b"gloo_tcp_loop\n":
                found.add(int(path.parent.name))
    return found


@contextmanager
def batch_policy_for_socket_threads() -> Iterator[None]:
    """Put gloo's socket threads under the batch policy: they keep their share of the CPU, but preempt nobody.

    A thread that sends holds its connection's lock while it writes, and the write wakes a socket thread. If that one
    takes the sender's core and then wants the lock, it spins until the scheduler's next tick, some milliseconds away.
    Threads that were given some other policy keep it, and a system that refuses the change is only slower.
    """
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


def keep_freed_memory() -> None:
    """Have glibc reuse the temporaries that operators allocate for themselves, such as gradients.

    It keeps up to twice the largest block that it has ever unmapped, and counts blocks below 32 MiB. This one is never
    touched, so it takes no memory, and it has no effect on another allocator or on one that the user has tuned.
    """
    np.empty(31 << 20, dtype=np.uint8)
