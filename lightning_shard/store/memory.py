"""Memory for shards and their optimizer state: on the device, in host RAM, or in mapped files."""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from lightning_shard.tensors.arrays import own_storage
from lightning_shard.tensors.devices import takes_cpu_path

_HUGE_PAGE = 2 << 20
_tracked: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()


def allocate(shape: Sequence[int], dtype: torch.dtype, storage: str, device: torch.device, directory: Path) -> Tensor:
    """An uninitialised tensor."""
    nbytes = math.prod(shape) * dtype.itemsize
    if storage != "device":
        device = torch.device("cpu")
    if storage == "disk" and nbytes:
        return _map_file(nbytes, directory).view(dtype).view(shape)
    is_in_host_memory = storage == "host" or takes_cpu_path(device)
    if is_in_host_memory and nbytes >= 8 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Rows are read at random, so with small pages nearly every one misses the TLB.
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device=device)


def track(array: Tensor) -> Tensor:
    """Register an array that steps write to and that only a store reaches, and return it.

    See Note [Loader workers get no tables].
    """
    if array.is_cpu and array.layout == torch.strided:
        storage = array.untyped_storage()
        _tracked[id(storage)] = storage
    return array


def tracked_storages() -> list[UntypedStorage]:
    storages = (reference() for reference in _tracked.valuerefs())  # a copy, since another thread may add one
    return [storage for storage in storages if storage is not None]


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On CPU they take no memory until they are written, so a table that will be sharded costs nothing."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    untouched = np.zeros(math.prod(shape) * dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(untouched).view(dtype).view(shape)


def release_after(view: Tensor, whole: Tensor, storage: str) -> None:
    """Give a part of an offloaded array back to the system, once no tensor shares `view`, its `own_storage`.

    The part must never be used again through `whole`. Where the system cannot do this, it goes when `whole` does.
    """
    if not hasattr(mmap, "MADV_REMOVE"):
        return
    advice = mmap.MADV_REMOVE if storage == "disk" else mmap.MADV_DONTNEED
    finalizer = weakref.finalize(
        view.untyped_storage(), _release, whole, view.data_ptr(), view.nbytes, advice, os.getpid()
    )
    finalizer.atexit = False


def _release(keeps_mapped: Tensor, address: int, nbytes: int, advice: int, process: int) -> None:
    """Release the pages that lie wholly inside the range."""
    start = address + -address % mmap.PAGESIZE
    stop = (address + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < stop and os.getpid() == process:  # a forked loader shares the files, and its parent may still read them
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)


def _map_file(nbytes: int, directory: Path) -> Tensor:
    """Bytes in a file without a name, which goes when its last tensor does, even if the process is killed."""
    try:
        descriptor, name = tempfile.mkstemp(dir=directory, prefix="lightning-shard-")
        with open(descriptor, "r+b") as file:
            try:
                file.truncate(nbytes)
                # Unlike Python's `mmap`, this keeps no descriptor open, and a process may have only 1,024.
                memory = torch.from_file(name, shared=True, size=nbytes, dtype=torch.uint8, device="cpu")
            finally:
                os.unlink(name)
            if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a SIGBUS in some later step
                os.posix_fallocate(descriptor, 0, nbytes)
    except OSError as error:
        message = f"Cannot reserve {nbytes:,} bytes under {directory} for storage='disk': {error.strerror}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message += " Free some space, or point the strategy's `storage_dir` at a larger disk."
        raise OSError(error.errno, message) from error
    # Under a storage of its own, torch does not take it for shared memory that other processes can open by name.
    return own_storage(memory)
