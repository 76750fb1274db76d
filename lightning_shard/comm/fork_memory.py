"""Keeping memory from a forked process.

Note [Loader workers get no tables]
A forked process shares its parent's pages until either writes to them. Training writes to all of a table's pages
before long, so a DataLoader's worker would end up holding a second, stale copy. Shared mappings would prevent that,
but they get no huge pages. So the tables' pages are left out of a worker's fork, and of no other. In the worker, every
way to a table calls `refuse_if_withheld` first, and the pages are unreadable, so that nothing can take them for zeros.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Iterable
from functools import cache

from torch import UntypedStorage

_WIPE_ON_FORK, _KEEP_ON_FORK = 18, 19  # Linux's advice to `madvise`, for which Python has no names
_NO_ACCESS = 0


class Withheld:
    """Storages whose pages a child does not get, if it is forked between `__init__` and `end_in_parent`."""

    def __init__(self, storages: Iterable[UntypedStorage]) -> None:
        self.storages: list[UntypedStorage] = []
        if sys.platform != "linux":
            return
        for storage in storages:
            # Unlike MADV_DONTFORK, this leaves the addresses taken in the child, which could otherwise reuse them.
            if _libc().madvise(*_whole_pages(storage), _WIPE_ON_FORK) == 0:
                self.storages.append(storage)

    def end_in_parent(self) -> None:
        for storage in self.storages:
            _libc().madvise(*_whole_pages(storage), _KEEP_ON_FORK)

    def end_in_child(self) -> None:
        for storage in self.storages:
            _libc().mprotect(*_whole_pages(storage), _NO_ACCESS)
        _absent.extend(self.storages)


# In a worker, the storages that it did not get. They are kept for good, or the allocator would reuse unreadable pages.
_absent: list[UntypedStorage] = []


def refuse_if_withheld() -> None:
    if _absent:
        raise RuntimeError(
            "A sharded table cannot be used in this DataLoader's worker, which was started without the tables so that "
            "it would not double their memory. Give the dataset a copy of the rows, `weight.detach().numpy().copy()`, "
            "or keep the table's module in an attribute of the dataset, or use `num_workers=0`."
        )


def _whole_pages(storage: UntypedStorage) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    """The address and the length of the pages that hold nothing else."""
    start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    stop = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE * mmap.PAGESIZE
    return ctypes.c_void_p(start), ctypes.c_size_t(max(stop - start, 0))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
